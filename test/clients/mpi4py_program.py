"""mpi4py requests MPI_THREAD_MULTIPLE, so several threads exchange messages concurrently."""

from concurrent.futures import ThreadPoolExecutor

from mpi4py import MPI

world = MPI.COMM_WORLD
next_rank = (world.rank + 1) % world.size
previous_rank = (world.rank - 1) % world.size


def exchange_messages(tag: int) -> None:
    for length in (0, 10, 5000, 700000) * 5:
        message = (world.rank, bytes([tag]) * length)
        received = world.sendrecv(message, next_rank, tag, source=previous_rank, recvtag=tag)
        assert received == (previous_rank, bytes([tag]) * length)


assert MPI.Query_thread() == MPI.THREAD_MULTIPLE
with ThreadPoolExecutor(4) as pool:
    list(pool.map(exchange_messages, range(4)))
assert world.allgather(world.rank) == list(range(world.size))
if world.rank == 0:
    print("all correct")
