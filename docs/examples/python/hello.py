from multiprocessing import Process

import ferrule


def run_client(address: tuple[str, int]) -> None:
    with ferrule.Worker() as worker, worker.connect(address) as server:
        server.send(b"hello", tag=7)


if __name__ == "__main__":
    with ferrule.Worker() as worker, worker.listen(("localhost", 0)) as listener:
        Process(target=run_client, args=[listener.address]).start()
        buffer = bytearray(100)
        length = listener.accept().recv(buffer, tag=7)
        print(buffer[:length].decode())  # hello
