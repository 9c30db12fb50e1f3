"""DLPack objects as buffers: NumPy's export, and capsules that are built with ctypes."""

import ctypes
import os
import unittest
import weakref
from ctypes import (
    POINTER,
    c_char_p,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)

import ferrule
from support import LONG_SIZE, WorkerPairTestCase, make_random_bytes

CPU, CUDA, CUDA_HOST, ROCM = 1, 2, 3, 10
READ_ONLY, IS_COPIED = 1, 2
Deleter = ctypes.CFUNCTYPE(None, c_void_p)
create_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class DLManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", c_void_p), ("deleter", Deleter))


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


class Tensor:
    """A versioned producer. It must outlive its operations. fields override those of DLTensor."""

    def __init__(
        self,
        data: bytearray | int,
        shape: list[int] | None = None,
        strides: list[int] | None = None,
        flags: int = 0,
        major: int = 1,
        **fields: int,
    ) -> None:
        self.data, self.delete_count = data, 0
        shape = [len(data)] if shape is None else shape
        address = data if isinstance(data, int) else ctypes.addressof(c_uint8.from_buffer(data))
        tensor = DLTensor(
            data=address,
            shape=(c_int64 * len(shape))(*shape),
            strides=(c_int64 * len(strides))(*strides) if strides else None,
            **{"device_type": CPU, "ndim": len(shape), "code": 1, "bits": 8, "lanes": 1} | fields,
        )
        deleter = Deleter(self.count_delete)
        self.legacy = DLManagedTensor(tensor=tensor, deleter=deleter)
        self.versioned = DLManagedTensorVersioned(
            major=major, deleter=deleter, flags=flags, tensor=tensor
        )

    def count_delete(self, address: int) -> None:
        self.delete_count += 1

    def __dlpack__(self, *, max_version: tuple[int, int], copy: bool) -> object:
        assert max_version[0] == 1 and copy is False
        return create_capsule(ctypes.addressof(self.versioned), b"dltensor_versioned", None)


class LegacyTensor(Tensor):
    def __dlpack__(self) -> object:
        return create_capsule(ctypes.addressof(self.legacy), b"dltensor", None)


class DLPackOnly:
    """Hides the buffer protocol of array."""

    def __init__(self, array: object) -> None:
        self.__dlpack__ = array.__dlpack__


class DLPack(WorkerPairTestCase):
    def test_numpy_views_of_any_shape(self) -> None:
        numpy = self.import_or_skip("numpy")
        views = [
            lambda a: a,
            lambda a: a.T,
            lambda a: a[::2],
            lambda a: a[::-1, 1:, ::3],
            lambda a: a[1:2, :, 2:3],
            lambda a: a[1, 2, 3, ...],
            lambda a: a[:0, ::2],
        ]
        for shape, dtype in ((4, 3, 5), "u1"), ((4, 3, 5), "c16"), ((61, 67, 71), "f8"):
            source = numpy.arange(numpy.prod(shape)).astype(dtype).reshape(shape)
            for view in views:
                packed = bytearray(view(source).nbytes)
                target, expected = numpy.zeros(shape, dtype), numpy.zeros(shape, dtype)
                view(expected)[...] = view(source)
                self.transfer_buffer(DLPackOnly(view(source)), packed)
                self.transfer_buffer(packed, DLPackOnly(view(target)))
                self.assertTrue(packed == view(source).tobytes())
                self.assertTrue(numpy.array_equal(target, expected))

    def test_an_operation_references_its_array_until_it_completes(self) -> None:
        array = self.import_or_skip("numpy").zeros(1)
        array_ref, request = weakref.ref(array), self.local_worker.irecv(DLPackOnly(array))
        del array
        self.assertIsNotNone(array_ref())
        request.cancel()
        self.assertIsNone(array_ref())

    def test_strides_are_in_elements_and_the_offset_is_in_bytes(self) -> None:
        for tensor_class in Tensor, LegacyTensor:
            source = tensor_class(
                bytearray(b"-aabbccdd"), [2, 2], [1, 2], bits=4, lanes=4, byte_offset=1
            )
            target = tensor_class(bytearray(8), [2, 2], bits=16, device_type=CUDA_HOST)
            self.transfer_buffer(source, target)
            self.assertEqual(target.data, b"aaccbbdd")
            self.transfer_buffer([b"x", source], [bytearray(2), target])
            self.assertEqual(target.data, b"accbbddd")
            self.assertEqual((source.delete_count, target.delete_count), (2, 2))

    def test_a_capsule_is_consumed_once(self) -> None:
        tensor, target = LegacyTensor(bytearray(b"abc")), bytearray(3)
        capsule = tensor.__dlpack__()
        self.transfer_buffer(capsule, target)
        self.assertRaisesRegex(TypeError, "used_dltensor", self.to_remote.send, capsule)
        self.assertEqual((target, tensor.delete_count), (b"abc", 1))

    def test_a_read_only_tensor_or_a_copy_is_never_written(self) -> None:
        for flags, message in (READ_ONLY, "read-only"), (IS_COPIED, "a copy"):
            tensor, target = Tensor(bytearray(b"abc"), flags=flags), bytearray(3)
            self.assertRaisesRegex(BufferError, message, self.local_worker.irecv, tensor)
            self.transfer_buffer(tensor, target)
            self.assertEqual(target, b"abc")
            with self.remote_worker.map(tensor) as memory:
                self.assertRaises(ferrule.InvalidError, self.to_remote.remote(memory.key).put, b"x")

    def test_dlpack_does_not_override_a_read_only_buffer(self) -> None:
        tensor = LegacyTensor(bytearray(1))
        immutable = type("Immutable", (bytes,), {"__dlpack__": tensor.__dlpack__})(b"x")
        self.assertRaisesRegex(BufferError, "not writable", self.local_worker.irecv, immutable)

    def test_a_contiguous_tensor_can_be_mapped(self) -> None:
        tensor, strided = Tensor(bytearray(3)), Tensor(bytearray(3), [2], [2])
        with self.remote_worker.map(tensor) as memory:
            self.to_remote.remote(memory.key).put(b"abc")
            self.to_remote.flush()
            self.assertEqual((tensor.data, tensor.delete_count), (b"abc", 0))
        self.assertEqual(tensor.delete_count, 1)
        self.assertRaisesRegex(BufferError, "contiguous", self.local_worker.map, strided)

    def test_an_unsupported_tensor_is_rejected_and_not_consumed(self) -> None:
        data = bytearray(8)
        for message, tensor in (
            ("device type 10", Tensor(data, device_type=ROCM)),
            ("major version 2", Tensor(data, major=2)),
            ("4 bits", Tensor(data, bits=4)),
            ("opaque handles", Tensor(data, code=3)),
            ("ndim -1", Tensor(data, ndim=-1)),
            ("dimension 0", Tensor(data, [-1])),
            ("dimension 0", Tensor(data, [2**40, 2**40])),
            ("dimension 1", Tensor(data, [1, 2], [1, 2**62], bits=64)),
            ("NULL", Tensor(0, [1])),
        ):
            self.assertRaisesRegex((BufferError, TypeError), message, self.to_remote.send, tensor)
            self.assertEqual(tensor.delete_count, 0)

    def test_a_cuda_tensor_needs_a_driver(self) -> None:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            tensor = Tensor(4096, [1], device_type=CUDA)
            for call in self.to_remote.send, self.local_worker.irecv, self.local_worker.map:
                self.assertRaisesRegex(BufferError, "driver for CUDA", call, tensor)
            self.assertEqual(tensor.delete_count, 3)
        else:
            self.skipTest("this host has a CUDA driver")

    def test_gpu_tensors_on_the_mock_driver(self) -> None:
        if "FERRULE_TEST_CUDA_MOCK" not in os.environ:
            self.skipTest("FERRULE_TEST_CUDA_MOCK is not set; test/python/run sets it")
        # A driver cannot be unloaded, so these checks run in a child process.
        program = """
            sys.path.insert(0, sys.argv[1])
            import dlpack_test
            dlpack_test.run_gpu_checks(sys.argv[2])
            print("passed")
            """
        self.assert_prints(
            self.start_process(program, os.path.dirname(__file__), self.transport), "passed"
        )


class DLPackOverTcp(DLPack):
    transport = "tcp"


class GpuChecks(WorkerPairTestCase):
    """The CPU faults on the mock driver's device pointers. run_gpu_checks runs these methods."""

    driver: ctypes.CDLL

    def allocate_tensor(self, size: int) -> Tensor:
        pointer = c_void_p()
        self.assertEqual(self.driver.cuMemAlloc_v2(ctypes.byref(pointer), c_size_t(size)), 0)
        return Tensor(pointer.value, [size], device_type=CUDA)

    def read_tensor(self, tensor: Tensor, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self.assertEqual(self.driver.cuMemcpy(buffer, c_void_p(tensor.data), c_size_t(size)), 0)
        return buffer.raw

    def check_contiguous_tensors(self) -> None:
        for size in 8, LONG_SIZE:
            first, second = self.allocate_tensor(size), self.allocate_tensor(size)
            self.transfer_buffer(make_random_bytes(size), first)
            self.transfer_buffer(first, second)
            self.assertTrue(self.read_tensor(second, size) == make_random_bytes(size))

    def check_strides_and_lists(self) -> None:
        tensor, target = self.allocate_tensor(6), bytearray(10)
        transposed = Tensor(tensor.data, [3, 2], [1, 3], device_type=CUDA)
        strided = Tensor(tensor.data, [3], [2], device_type=CUDA)
        self.transfer_buffer(b"adbecf", transposed)
        self.assertEqual(self.read_tensor(tensor, 6), b"abcdef")
        self.transfer_buffer(b"ACE", strided)
        self.transfer_buffer([b"-", tensor, strided], target)
        self.assertEqual(target, b"-AbCdEfACE")

    def check_mapped_tensors(self) -> None:
        mapped, target = self.allocate_tensor(3), self.allocate_tensor(3)
        with self.remote_worker.map(mapped) as memory:
            remote = self.to_remote.remote(memory.key)
            remote.put(b"abc")
            self.to_remote.flush()
            remote.get(target)
            self.assertRaisesRegex(BufferError, "GPU", memoryview, memory)
        self.assertEqual(self.read_tensor(target, 3), b"abc")
        self.assertRaisesRegex(BufferError, "header", self.to_remote.send_am, 1, b"", target)

    def check_cancelled_reads(self) -> None:
        tensor, buffer = self.allocate_tensor(4), bytearray(4)
        request = self.to_remote.iread(buffer, exact=True)
        self.to_local.iwrite(b"ab")
        self.wait_until(self.local_worker, lambda: b"ab" in buffer)
        request.cancel()
        self.assertRaisesRegex(BufferError, "2 bytes", self.to_remote.read, tensor)
        self.assertEqual(self.to_remote.read(buffer), 2)
        request = self.to_remote.iread(tensor, exact=True)
        request.cancel()
        self.to_local.iwrite(b"cdef")
        self.assertEqual((request.wait(), self.read_tensor(tensor, 4)), (4, b"cdef"))


def run_gpu_checks(transport: str) -> None:
    driver, context = ctypes.CDLL(os.environ["FERRULE_TEST_CUDA_MOCK"]), c_void_p()
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxPushCurrent_v2(context) == 0
    GpuChecks.driver, GpuChecks.transport = driver, transport
    loader = unittest.TestLoader()
    loader.testMethodPrefix = "check"
    suite = loader.loadTestsFromTestCase(GpuChecks)
    assert suite.countTestCases() > 0
    suite.debug()
