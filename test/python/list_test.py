"""Lists and tuples of buffers."""

import array
import ctypes
import gc
import weakref

import ferrule
from support import SIZES, WorkerPairTestCase, make_random_bytes


def split_buffer(buffer: bytes | bytearray) -> list[memoryview]:
    """Returns views of unequal lengths, of which one is empty."""
    view, first, second = memoryview(buffer), len(buffer) // 7, len(buffer) // 2
    return [view[:first], view[:0], view[first:second], view[second:]]


class Lists(WorkerPairTestCase):
    def test_every_operation_gathers_and_scatters(self) -> None:
        memory, messages = self.remote_worker.map(bytearray(max(SIZES))), []
        remote = self.to_remote.remote(memory.key)
        self.local_worker.set_handler(1, messages.append)
        for size in SIZES:
            expected = make_random_bytes(size)
            source, targets = split_buffer(expected), [bytearray(size) for _ in range(4)]
            self.transfer_buffer(source, tuple(split_buffer(targets[0])))
            self.to_local.iwrite(source)
            self.assertEqual(self.to_remote.read(split_buffer(targets[1]), exact=True), size)
            self.to_local.isend_am(1, source)
            self.wait_until(self.local_worker, lambda: messages)
            self.assertEqual(messages.pop().recv(split_buffer(targets[2])), size)
            remote.put(source)
            self.to_remote.flush()
            remote.get(split_buffer(targets[3]))
            self.assertEqual([target == expected for target in targets], [True] * 4)

    def test_elements_can_have_any_layout(self) -> None:
        first, second = bytearray(6), bytearray(4)
        source = [memoryview(b"abc")[::-1], ctypes.c_int16(-1), (ctypes.c_char * 1)(b"d")]
        self.transfer_buffer(source, [memoryview(first)[::2], second])
        self.assertEqual((first, second), (b"c\0b\0a\0", b"\xff\xffd\0"))

    def test_an_empty_list_has_no_bytes(self) -> None:
        self.to_local.isend([])
        self.assertEqual(self.local_worker.recv(()), 0)
        self.to_local.isend([b"ab", b"c"])
        self.assertRaises(ferrule.TruncatedError, self.local_worker.recv, [])

    def test_an_operation_exports_the_elements_until_it_completes(self) -> None:
        first, second = bytearray(1), bytearray(1)
        elements = [first, second]
        request = self.remote_worker.irecv(elements)
        elements.clear()
        self.assertRaises(BufferError, second.clear)
        self.to_remote.send(b"ab")
        self.wait_for_request(request)
        self.assertEqual(first + second, b"ab")
        second.clear()

    def test_an_invalid_element_releases_the_others(self) -> None:
        first, receive = bytearray(1), self.local_worker.irecv
        self.assertRaisesRegex(BufferError, "not writable", receive, [first, b"x"])
        self.assertRaisesRegex(TypeError, "'list'", receive, [first, [first]])
        self.assertRaisesRegex(TypeError, "pickle", receive, [first, ctypes.c_char_p()])
        first.clear()

    def test_a_cancelled_exact_read_leaves_its_bytes_in_the_stream(self) -> None:
        for data, expected in (b"abc", b"abc"), (b"defg", b"abcdefg"):
            buffer = bytearray(10)
            request = self.to_remote.iread(split_buffer(buffer), exact=True)
            self.to_local.iwrite(data)
            while expected not in buffer:
                self.local_worker.progress(0.001)
            request.cancel()
            self.assertRaises(ferrule.CancelledError, request.wait)
        buffer = bytearray(9)
        self.to_local.iwrite(b"hi")
        self.assertEqual(self.to_remote.read(split_buffer(buffer), exact=True), 9)
        self.assertEqual(buffer, b"abcdefghi")

    def test_a_cycle_through_a_list_is_collected(self) -> None:
        worker, element = ferrule.Worker({"TLS": "self"}), array.array("B", b"x")
        element_ref = weakref.ref(element)
        worker.irecv([element, worker.allocate(1)])
        del worker, element
        gc.collect()
        self.assertIsNone(element_ref())


class ListsOverTcp(Lists):
    transport = "tcp"
