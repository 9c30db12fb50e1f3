"""Tags, streams and active messages."""

import array
import ctypes
import gc
import mmap
import sys
import weakref
from unittest import mock

import ferrule
from support import (
    LONG_SIZE,
    SIZES,
    WAIT_TIMEOUT,
    WorkerPairTestCase,
    make_random_bytes,
    run_in_thread,
)


class Tags(WorkerPairTestCase):
    def test_every_size_arrives_expected_or_not(self) -> None:
        for size in SIZES:
            early, late = bytearray(size + 1), bytearray(size)
            request = self.remote_worker.irecv(early, 7)
            self.to_remote.send(make_random_bytes(size), 7)
            self.assertEqual((self.wait_for_request(request), request.tag), (size, 7))
            self.assertEqual(early, make_random_bytes(size) + b"\0")

            request = self.to_local.isend(make_random_bytes(size), tag=2**64 - 1)
            self.wait_until(self.local_worker, lambda: self.local_worker.probe(mask=0))
            self.assertEqual(self.local_worker.probe(2**64 - 1), (2**64 - 1, size))
            self.assertEqual(self.to_remote.recv(late, 2**64 - 1), size)
            self.assertEqual(late, make_random_bytes(size))
            self.assertIsNone(self.wait_for_request(request))
        self.assertEqual(self.to_remote.transport, self.transport)

    def test_mask_selects_messages_in_order(self) -> None:
        for tag in 0x21, 0x11, 0x12:
            self.to_local.isend(b"x", tag)
        requests = [self.local_worker.irecv(bytearray(1), 0x10, mask=0xF0) for _ in range(2)]
        self.assertEqual([(each.wait(), each.tag) for each in requests], [(1, 0x11), (1, 0x12)])
        self.assertEqual(self.local_worker.probe(mask=0), (0x21, 1))

    def test_an_endpoint_receives_only_from_its_peer(self) -> None:
        buffer = bytearray(4)
        self.local_worker.connect(self.local_worker.address).send(b"self")
        request = self.to_remote.irecv(buffer)
        self.to_local.isend(b"peer")
        request.wait()
        self.assertEqual(buffer, b"peer")

    def test_truncation_reports_the_length(self) -> None:
        for size in 9, LONG_SIZE:
            self.to_local.isend(bytes(size))
            with self.assertRaisesRegex(ferrule.TruncatedError, str(size)) as caught:
                self.local_worker.recv(bytearray(8))
            self.assertEqual(caught.exception.length, size)

    def test_a_synchronous_send_waits_for_its_match(self) -> None:
        request = self.to_remote.isend(b"x", sync=True)
        self.assertRaises(TimeoutError, request.wait, 0.02)
        self.remote_worker.irecv(bytearray(1))
        self.assertIsNone(request.wait())

    def test_a_cancelled_receive_consumes_no_message(self) -> None:
        buffer = bytearray(1)
        request = self.local_worker.irecv(buffer)
        request.cancel()
        self.assertRaises(ferrule.CancelledError, request.wait)
        self.assertIsNone(request.tag)
        self.to_local.isend(b"x")
        self.assertEqual((self.local_worker.recv(bytearray(1)), buffer), (1, b"\0"))

    def test_a_cancelled_send_is_never_received(self) -> None:
        request = self.to_remote.isend(bytes(LONG_SIZE), sync=True)
        self.wait_until(self.local_worker, self.remote_worker.probe)
        request.cancel()
        self.assertRaises(ferrule.CancelledError, request.wait)
        self.assertIsNone(self.remote_worker.probe())


class Streams(WorkerPairTestCase):
    def test_bytes_keep_their_order(self) -> None:
        expected = b"".join(map(make_random_bytes, SIZES))
        buffer = bytearray(len(expected))
        request = self.to_local.iread(buffer, exact=True)
        for size in SIZES:
            self.to_remote.write(make_random_bytes(size))
        self.assertEqual(self.wait_for_request(request), len(expected))
        self.assertEqual(buffer, expected)

    def test_a_read_returns_the_available_bytes(self) -> None:
        self.to_local.iwrite(b"abc")
        self.assertEqual(self.to_remote.read(bytearray(100)), 3)

    def start_partial_read(self, buffer: bytearray | memoryview, data: bytes) -> ferrule.Request:
        request = self.to_remote.iread(buffer, exact=True)
        self.to_local.iwrite(data)
        self.wait_until(self.local_worker, lambda: data in bytes(buffer))
        return request

    def test_a_cancelled_exact_read_leaves_its_bytes_in_the_stream(self) -> None:
        for step in (1, 2, -1):
            for data in (b"abc", b"de"):
                request = self.start_partial_read(memoryview(bytearray(20))[::step], data)
                request.cancel()
                self.assertRaises(ferrule.CancelledError, request.wait)
            head, tail = bytearray(2), memoryview(bytearray(5 * abs(step)))[::step]
            self.assertEqual(self.to_remote.read(head), 2)
            self.to_local.iwrite(b"fg")
            self.assertEqual(self.to_remote.read(tail, exact=True), 5)
            self.assertEqual(head + bytes(tail), b"abcdefg")

    def test_an_exact_read_is_cancelled_only_with_all_later_reads(self) -> None:
        buffer = bytearray(10)
        first, second = self.start_partial_read(buffer, b"abc"), self.to_remote.iread(bytearray(1))
        first.cancel()
        self.assertFalse(first.done())
        second.cancel()
        self.assertRaises(ferrule.CancelledError, first.wait)
        self.assertRaises(ferrule.CancelledError, second.wait)
        self.assertEqual(self.to_remote.read(buffer), 3)

    def test_a_failed_read_reports_the_partial_length(self) -> None:
        self.wait_for_request(self.to_local.iwrite(b"abc"))
        self.remote_worker.close()
        with self.assertRaises(ferrule.PeerError) as caught:
            self.to_remote.read(bytearray(100), exact=True)
        self.assertEqual(caught.exception.length, 3)


class ActiveMessages(WorkerPairTestCase):
    def test_data_can_be_received_in_the_handler(self) -> None:
        received = []
        self.local_worker.set_handler(
            65535, lambda message: received.append((message.id, message.header, message.read()))
        )
        for size in SIZES:
            self.to_local.isend_am(65535, make_random_bytes(size), header=b"%d" % size)
        self.wait_until(self.local_worker, lambda: len(received) == len(SIZES))
        self.assertTrue(
            received == [(65535, b"%d" % size, make_random_bytes(size)) for size in SIZES]
        )

    def test_data_can_be_received_later_but_only_once(self) -> None:
        messages = []
        self.local_worker.set_handler(1, messages.append)
        for size in 5, LONG_SIZE:
            self.to_local.isend_am(1, make_random_bytes(size))
            self.wait_until(self.local_worker, lambda: messages)
            message, buffer = messages.pop(), bytearray(size)
            self.assertRaisesRegex(ValueError, "too short", message.recv, bytearray(size - 1))
            self.assertEqual((message.length, message.recv(buffer)), (size, size))
            self.assertEqual(buffer, make_random_bytes(size))
            self.assertRaisesRegex(ValueError, "already", message.read)
            self.assertRaisesRegex(AttributeError, "reply=True", getattr, message, "reply")

    def test_a_handler_can_wait_for_a_long_send_to_a_busy_handler(self) -> None:
        received = []
        self.local_worker.set_handler(
            1, lambda message: message.reply.send_am(2, make_random_bytes(LONG_SIZE))
        )
        self.local_worker.set_handler(2, lambda message: received.append(message.read()))
        self.local_worker.connect(self.local_worker.address).isend_am(1, b"", reply=True)
        run_in_thread(self.wait_until, self.local_worker, lambda: received).result(WAIT_TIMEOUT)
        self.assertTrue(received == [make_random_bytes(LONG_SIZE)])

    def test_a_dropped_message_completes_the_send(self) -> None:
        for handler in lambda message: None, None:
            self.local_worker.set_handler(1, handler)
            self.assertIsNone(self.wait_for_request(self.to_local.isend_am(1, bytes(LONG_SIZE))))

    def test_a_reply_needs_no_prior_connect(self) -> None:
        server, replies, buffer = self.create_worker(), [], bytearray(2)
        server.set_handler(1, lambda message: replies.append(message.reply))
        endpoint = self.remote_worker.connect(server.address)
        for _ in range(2):
            endpoint.isend_am(1, b"", reply=True)
        self.wait_until(server, lambda: len(replies) == 2)
        self.assertIs(replies[0], replies[1])
        self.assertIs(replies[0], server.connect(self.remote_worker.address))
        replies[0].send(b"ok")
        self.assertEqual((endpoint.recv(buffer), buffer), (2, b"ok"))

    def test_a_handlers_exception_does_not_reach_the_waiting_call(self) -> None:
        self.local_worker.set_handler(1, lambda message: 1 / 0)
        self.to_local.isend_am(1, b"")
        self.to_local.isend(b"x")
        with mock.patch("sys.unraisablehook") as hook:
            self.assertEqual(self.local_worker.recv(bytearray(1)), 1)
        self.assertIs(hook.call_args.args[0].exc_type, ZeroDivisionError)

    def test_a_handler_can_exit_or_close(self) -> None:
        for handler, error in (
            (sys.exit, SystemExit),
            (lambda _: self.local_worker.close(), ferrule.Error),
        ):
            self.local_worker.set_handler(1, handler)
            self.to_local.isend_am(1, b"")
            self.assertRaises(error, self.local_worker.recv, bytearray(1))

    def test_a_long_header_is_rejected_by_the_call(self) -> None:
        self.assertRaisesRegex(
            ValueError, "header", self.to_remote.isend_am, 1, b"", bytes(100_000)
        )


class Buffers(WorkerPairTestCase):
    def test_any_buffer_type_is_accepted(self) -> None:
        with mmap.mmap(-1, 16) as target:
            self.transfer_buffer(array.array("d", [1.5, 2.5]), target)
            self.assertEqual(array.array("d", target[:]).tolist(), [1.5, 2.5])
        matrix = (ctypes.c_char * 2 * 2)()
        self.transfer_buffer(ctypes.c_int32(-1), matrix)
        self.assertEqual(bytes(matrix), b"\xff" * 4)
        target = bytearray(6)
        self.transfer_buffer(memoryview(b"abc")[::-1], memoryview(target)[::2])
        self.assertEqual(target, b"c\0b\0a\0")

    def test_numpy_views_of_any_shape(self) -> None:
        numpy = self.import_or_skip("numpy")
        views = [
            lambda a: a,
            lambda a: a.T,
            lambda a: a[::2],
            lambda a: a[:, 1],
            lambda a: a[::-1, 1:, ::3],
            lambda a: a[1:2, :, 2:3],
            lambda a: a[:0, ::2],
        ]
        small = [((4, 3, 5), kind) for kind in ("u1", "u2", "f4", "c16", "S3")]
        for shape, kind in [*small, ((61, 67, 71), "f8")]:
            source = numpy.arange(numpy.prod(shape)).astype(kind).reshape(shape)
            for view in views:
                packed = numpy.zeros(view(source).shape, kind)
                target, expected = numpy.zeros(shape, kind), numpy.zeros(shape, kind)
                view(expected)[...] = view(source)
                self.transfer_buffer(view(source), packed)
                self.transfer_buffer(packed, view(target))
                self.assertTrue(numpy.array_equal(packed, view(source)))
                self.assertTrue(numpy.array_equal(target, expected))

    def test_references_to_objects_are_rejected(self) -> None:
        numpy = self.import_or_skip("numpy")
        for kind in "O", [("a", "i4"), ("b", "O")]:
            for call in self.to_remote.send, self.local_worker.irecv, self.local_worker.map:
                self.assertRaisesRegex(TypeError, "pickle", call, numpy.zeros(2, kind))
        for kind in "M8[s]", "c8", [("ONE", "i8")], [("z", "M8[s]")]:
            target = numpy.zeros(1, kind)
            self.transfer_buffer(b"12345678", target)
            self.assertEqual(target.tobytes(), b"12345678")

    def assert_every_call_rejects(self, buffer: object) -> None:
        memory, messages = self.remote_worker.allocate(1024), []
        remote = self.to_remote.remote(memory.key)
        self.local_worker.set_handler(1, messages.append)
        self.to_local.isend_am(1, b"")
        self.wait_until(self.local_worker, lambda: messages)
        calls = [
            self.local_worker.irecv,
            self.local_worker.map,
            messages[0].irecv,
            remote.iget,
            remote.iput,
        ]
        calls += [
            self.to_remote.irecv,
            self.to_remote.iread,
            self.to_remote.isend,
            self.to_remote.iwrite,
        ]
        calls += [lambda data: self.to_remote.isend_am(1, data)]
        calls += [lambda header: self.to_remote.isend_am(1, b"", header)]
        for call in calls:
            self.assertRaisesRegex(TypeError, "pickle", call, buffer)

    def test_objects_that_the_format_does_not_show_are_rejected(self) -> None:
        numpy = self.import_or_skip("numpy")
        self.assert_every_call_rejects(numpy.zeros(2, [("time", "M8[s]"), ("value", "O")]))
        self.assert_every_call_rejects(numpy.zeros(2, [("a:b", "O")]))
        self.assert_every_call_rejects(numpy.zeros(2, [("value", "O"), ("id", "i8")])[["id"]])

    def test_ctypes_pointers_are_rejected(self) -> None:
        kinds = [ctypes.py_object, ctypes.c_char_p, ctypes.c_wchar_p]
        for kind in [*kinds, ctypes.POINTER(ctypes.c_int), ctypes.CFUNCTYPE(None)]:
            self.assert_every_call_rejects((kind * 2)())
        address = ctypes.c_void_p()
        self.transfer_buffer(ctypes.c_void_p(4096), address)
        self.assertEqual(address.value, 4096)

    def test_an_operation_holds_its_buffer_until_it_ends(self) -> None:
        source = array.array("B", make_random_bytes(LONG_SIZE))
        source_ref, target = weakref.ref(source), bytearray(LONG_SIZE)
        self.to_remote.isend(source, sync=True)
        del source
        gc.collect()
        self.assertIsNotNone(source_ref())

        request = self.remote_worker.irecv(target)
        self.assertRaises(BufferError, target.clear)
        self.wait_for_request(request)
        self.assertEqual(target, make_random_bytes(LONG_SIZE))
        target.clear()
        self.wait_until(self.local_worker, lambda: source_ref() is None)

    def test_short_buffers_are_held_too(self) -> None:
        source, target = bytearray(b"12345678"), bytearray(8)
        send = self.to_remote.isend(source, sync=True)
        self.assertRaises(BufferError, source.clear)
        self.wait_for_request(self.remote_worker.irecv(target))
        send.wait()
        source.clear()

        def resize(message: ferrule.Message) -> None:
            try:
                target.clear()
            except BufferError:
                self.to_local.send(b"held")
            else:
                self.to_local.send(b"")

        self.local_worker.set_handler(1, resize)
        self.to_local.isend_am(1, b"")
        self.assertEqual(self.local_worker.recv(target), 4)
        self.assertEqual(target, b"held5678")
        target.clear()

    def test_bad_arguments_are_named(self) -> None:
        send, receive = self.to_remote.send, self.local_worker.irecv
        self.assertRaisesRegex(TypeError, "bytes-like", send, "text")
        self.assertRaisesRegex(BufferError, "not writable", receive, b"constant")
        self.assertRaisesRegex(TypeError, "'buffer'", send, tag=1)
        self.assertRaisesRegex(TypeError, "unexpected keyword argument 'tga'", send, b"", tga=1)
        self.assertRaisesRegex(TypeError, "multiple values", send, b"", 1, tag=1)
        self.assertRaisesRegex(TypeError, "at most 3", send, b"", 1, False, 4)
        self.assertRaises(TypeError, send, b"", 1.5)
        for tag in -1, 2**64:
            self.assertRaisesRegex(ValueError, f"the tag is {tag}", send, b"", tag)
        for timeout in -1, float("nan"):
            self.assertRaisesRegex(ValueError, "timeout", self.local_worker.progress, timeout)
        self.assertRaisesRegex(ValueError, "65535", self.to_remote.send_am, 65536, b"")
        self.assertRaisesRegex(TypeError, "handler", self.local_worker.set_handler, 1, "text")


class TagsOverTcp(Tags):
    transport = "tcp"


class StreamsOverTcp(Streams):
    transport = "tcp"


class ActiveMessagesOverTcp(ActiveMessages):
    transport = "tcp"


class BuffersOverTcp(Buffers):
    transport = "tcp"
