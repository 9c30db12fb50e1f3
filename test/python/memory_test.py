"""Puts, gets and atomics."""

import ferrule
from support import LONG_SIZE, SIZES, WorkerPairTestCase, make_random_bytes


class Memory(WorkerPairTestCase):
    def map_and_allocate(self, size: int) -> list[tuple[ferrule.Memory, ferrule.RemoteMemory]]:
        memories = self.remote_worker.map(bytearray(size)), self.remote_worker.allocate(size)
        return [(memory, self.to_remote.remote(memory.key)) for memory in memories]

    def test_put_and_get_each_size(self) -> None:
        for memory, remote in self.map_and_allocate(LONG_SIZE + 3):
            self.assertEqual((len(memory), len(remote)), (LONG_SIZE + 3, LONG_SIZE + 3))
            for size in SIZES:
                remote.put(make_random_bytes(size), offset=3)
                self.local_worker.fence()
                self.local_worker.flush()
                self.assertTrue(bytes(memory)[: size + 3] == bytes(3) + make_random_bytes(size))
                buffer = bytearray(size)
                remote.iget(buffer, 3).wait()
                self.assertEqual(buffer, make_random_bytes(size))

    def test_scattered_buffers(self) -> None:
        for memory, remote in self.map_and_allocate(3):
            remote.put(memoryview(b"abc")[::-1])
            self.to_remote.flush()
            buffer = bytearray(6)
            remote.get(memoryview(buffer)[::2])
            self.assertEqual((bytes(memory), buffer), (b"cba", b"c\0b\0a\0"))

    def test_atomics_return_the_old_word(self) -> None:
        for size in 4, 8:
            max_value = 2 ** (8 * size) - 1
            for memory, remote in self.map_and_allocate(24):
                steps = [("add", -1), ("swap", 12), ("and", 6), ("or", 3), ("xor", 2)]
                old_values = [remote.atomic(op, 8, value, size) for op, value in steps]
                old_values.append(remote.compare_swap(8, expected=4, value=9, size=size))
                old_values.append(remote.icompare_swap(8, 5, max_value, size).wait())
                self.assertEqual(old_values, [0, max_value, 12, 4, 7, 5, 5])
                self.assertEqual(bytes(memory), bytes(8) + b"\xff" * size + bytes(16 - size))

    def test_invalid_accesses_are_rejected_immediately(self) -> None:
        for memory, remote in self.map_and_allocate(16):
            for offset in 9, 2**64 - 1:
                self.assertRaisesRegex(ValueError, "do not fit", remote.iput, bytes(8), offset)
            self.assertRaisesRegex(ValueError, "align", remote.iatomic, "add", 1, 1)
            self.assertRaisesRegex(ValueError, "'xor'", remote.atomic, "sub", 0, 1)
            self.assertRaisesRegex(ValueError, "4 or 8", remote.atomic, "add", 0, 1, 2)
            for value in 2**32, -(2**31) - 1:
                self.assertRaisesRegex(ValueError, "value", remote.atomic, "add", 0, value, 4)
            self.assertEqual(bytes(memory), bytes(16))

    def test_read_only_memory_rejects_a_put(self) -> None:
        for memory in (
            self.remote_worker.map(b"abc"),
            self.remote_worker.map(bytearray(b"abc"), readonly=True),
        ):
            remote, buffer = self.to_remote.remote(memory.key), bytearray(3)
            self.assertRaisesRegex(ferrule.InvalidError, "does not allow", remote.put, b"xyz")
            remote.get(buffer)
            self.assertEqual(buffer, b"abc")

    def test_a_corrupt_or_stale_key_is_rejected(self) -> None:
        for memory, remote in self.map_and_allocate(8):
            for key in b"", memory.key[:36], memory.key[:-1] + bytes([memory.key[-1] ^ 1]):
                self.assertRaisesRegex(ferrule.InvalidError, "key", self.to_remote.remote, key)
            memory.close()
            self.assertRaises(ferrule.InvalidError, remote.get, bytearray(8))
            self.assertRaises(ferrule.ClosedError, memoryview, memory)

    def test_a_view_keeps_its_memory(self) -> None:
        memory = self.remote_worker.allocate(4096)
        view = memoryview(memory)
        self.assertRaises(BufferError, memory.close)
        self.remote_worker.close()
        del memory
        view[4095] = 1
        self.assertEqual(sum(view), 1)

    def test_empty_and_oversized_allocations(self) -> None:
        self.assertEqual(bytes(self.local_worker.allocate(0)), b"")
        self.assertRaisesRegex(
            ferrule.Error, "more than there is", self.local_worker.allocate, 2**46
        )


class MemoryOverTcp(Memory):
    transport = "tcp"
