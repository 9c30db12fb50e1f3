#include <gpu/cuda.h>
#include <ucp/api/ucpx_device.h>

#include <dlfcn.h>
#include <optional>
#include <thread>

using namespace test;

// Lengths for one frame, several frames, a rendezvous, and several bounce buffers.
static const size_t LENGTHS[] = {1, 8, 5000, 40000, 70000, 256 * 1024, 900001};

static ucp_request_param_t make_memory_type_param(ucs_memory_type_t type)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                 .memory_type = type};
    return param;
}

static ucp_ep_h connect_next(Rank &self)
{
    return self.connect(self.allgather(self.get_address())[self.next]);
}

// Each rank sends to the next rank and receives from the previous one.
static void shift_ring(Rank &self, ucp_ep_h ep, const void *source, void *target, size_t count,
                       const ucp_request_param_t &param = NO_ATTRS)
{
    void *send = ucp_tag_send_nbx(ep, source, count, 1, &param);
    ASSERT_OK(self.wait(ucp_tag_recv_nbx(self.worker, target, count, 1, FULL_MASK, &param)));
    ASSERT_OK(self.wait(send));
}

// A region on each rank, and the rkey of the next rank's region.
struct SharedRegion {
    SharedRegion(Rank &self, ucp_ep_h ep, void *memory, size_t length) : self(self)
    {
        ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                       .address = memory,
                                       .length = length};
        uint8_t *packed;
        size_t size;

        require_ok(ucp_mem_map(self.context, &params, &memh), "ucp_mem_map");
        require_ok(ucp_memh_pack(memh, nullptr, reinterpret_cast<void **>(&packed), &size),
                   "ucp_memh_pack");
        Bytes remote_info(reinterpret_cast<uint8_t *>(&memory),
                          reinterpret_cast<uint8_t *>(&memory + 1));
        remote_info.insert(remote_info.end(), packed, packed + size);
        ucp_memh_buffer_release(packed, nullptr);

        remote_info = self.allgather(remote_info)[self.next];
        memcpy(&remote, remote_info.data(), sizeof(remote));
        require_ok(ucp_ep_rkey_unpack(ep, &remote_info[sizeof(remote)], &rkey),
                   "ucp_ep_rkey_unpack");
    }

    ~SharedRegion()
    {
        ucp_rkey_destroy(rkey);
        self.allgather();
        if (memh)
            ucp_mem_unmap(self.context, memh);
    }

    Rank &self;
    ucp_mem_h memh;
    ucp_rkey_h rkey;
    uint64_t remote;
};

class GpuMemory : public GpuTest
{
};
TEST_BETWEEN_PROCESSES(GpuMemory);

TEST(GpuDriver, DevicePointersFaultOnTheHost)
{
    Process child([](ControlSocket &) {
        start_cuda();
        Buffer buffer(make_pattern(8));
        signal(SIGSEGV, [](int) { _exit(42); });
        *static_cast<volatile uint8_t *>(buffer.data) = 1;
    });
    EXPECT_EQ(42, child.join());
}

static bool dlopen_succeeds_in_child(const char *library)
{
    Process child([&](ControlSocket &) { _exit(!dlopen(library, RTLD_LAZY)); });
    return child.join() == 0;
}

TEST(GpuDriver, OutsideTheSearchPathIsUsedOnceTheProgramLoadsIt)
{
    if (dlopen_succeeds_in_child("libcuda.so.1"))
        GTEST_SKIP() << "this host has a driver in the loader's search path";
    run_ranks(1, {make_settings("self")}, [](Rank &self) {
        ucp_request_param_t cuda = make_memory_type_param(UCS_MEMORY_TYPE_CUDA),
                            rocm = make_memory_type_param(UCS_MEMORY_TYPE_ROCM);
        ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
        ucp_ep_h ep = connect_next(self);
        LogCapture log;

        EXPECT_EQ(UCS_ERR_UNSUPPORTED, self.wait(ucp_tag_send_nbx(ep, "x", 1, 1, &cuda)));
        EXPECT_EQ(1U, log.count_lines("memory type cuda is not supported"));
        ASSERT_OK(ucp_context_query(self.context, &attr));
        EXPECT_EQ(UCS_BIT(UCS_MEMORY_TYPE_HOST), attr.memory_types);
        EXPECT_EQ(nullptr, dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));

        // The first operation that names the type loads the driver; later operations detect the
        // type.
        start_cuda();
        Buffer source(make_pattern(8)), first(Bytes(8)), second(Bytes(8));
        shift_ring(self, ep, source.data, first.data, 8, cuda);
        shift_ring(self, ep, first.data, second.data, 8);
        EXPECT_EQ(make_pattern(8), second.get_bytes());
        Bytes injected(8);
        ASSERT_OK(ucpx_tag_inject(ep, source.data, 8, 1, nullptr));
        ASSERT_OK(
            self.wait(ucp_tag_recv_nbx(self.worker, injected.data(), 8, 1, FULL_MASK, &NO_ATTRS)));
        EXPECT_EQ(make_pattern(8), injected);
        ASSERT_OK(ucp_context_query(self.context, &attr));
        EXPECT_TRUE(attr.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
        EXPECT_EQ(UCS_ERR_UNSUPPORTED, self.wait(ucp_tag_send_nbx(ep, "x", 1, 1, &rocm)));
    });
}

static void load_driver_late(Rank &self)
{
    ucp_ep_h ep = connect_next(self);
    Bytes host = make_pattern(8), copy(8);

    shift_ring(self, ep, host.data(), copy.data(), 8);
    int device;
    EXPECT_EQ(3, DRIVER(cuCtxGetDevice)(&device)); // CUDA_ERROR_NOT_INITIALIZED: fork is still safe

    start_cuda();
    Buffer source(host), target(Bytes(8));
    shift_ring(self, ep, source.data, target.data, 8);
    EXPECT_EQ(host, target.get_bytes());
}

// The loader reads LD_LIBRARY_PATH only at startup, so this test runs in a new process.
TEST(GpuDriver, MayBeInitializedAfterConnecting)
{
    std::string directory = CUDA_MOCK_PATH;
    std::optional<ScopedEnv> path;
    if (!is_real_gpu())
        path.emplace("LD_LIBRARY_PATH", directory.erase(directory.rfind('/')).c_str());

    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_EXIT((run_ranks(1, {make_settings("self")}, load_driver_late), _exit(HasFailure())),
                testing::ExitedWithCode(0), "");
}

TEST(GpuDriver, OneWorkerCopiesWithinItsOwnGpu)
{
    run_ranks(1, {make_settings("self")}, [](Rank &self) {
        start_cuda();
        ucp_ep_h ep = connect_next(self);
        Buffer source(make_pattern(900001)), target(Bytes(900001)), last(Bytes(900001));

        shift_ring(self, ep, source.data, target.data, source.size);
        SharedRegion region(self, ep, last.data, last.size);
        ASSERT_OK(self.wait(
            ucp_put_nbx(ep, target.data, last.size, region.remote, region.rkey, &NO_ATTRS)));
        ASSERT_OK(self.wait(ucp_ep_flush_nbx(ep, &NO_ATTRS)));
        EXPECT_TRUE(last.get_bytes() == source.get_bytes());
    });
}

TEST_P(GpuMemory, TaggedMessagesTransferBetweenAnyMemoryTypes)
{
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);

        for (size_t length : LENGTHS) {
            for (int gpu_mask = 1; gpu_mask < 4; gpu_mask++) {
                Buffer source(make_pattern(length, self.rank), gpu_mask & 1),
                    target(Bytes(length), gpu_mask & 2);
                shift_ring(self, ep, source.data, target.data, length,
                           gpu_mask == 3 && length % 2
                               ? make_memory_type_param(UCS_MEMORY_TYPE_CUDA)
                               : NO_ATTRS);
                ASSERT_TRUE(target.get_bytes() == make_pattern(length, self.previous)) << length;
            }
        }
        self.allgather();
    });
}

enum class Allocator {
    DEVICE,
    MANAGED,
    VMM
};

// The memory lasts as long as the process.
static void *allocate_memory(Allocator allocator, size_t length)
{
    void *pointer = nullptr;

    EXPECT_EQ(0, allocator == Allocator::DEVICE    ? DRIVER(cuMemAlloc_v2)(&pointer, length)
                 : allocator == Allocator::MANAGED ? DRIVER(cuMemAllocManaged)(&pointer, length, 1)
                                                   : DRIVER(cuda_mock_alloc_vmm)(&pointer, length));
    return pointer;
}

// Round 0 has a copy pending when Ferrule first sees the allocation.
static void check_transfers_after_memcpy(Rank &self, Allocator allocator)
{
    ucp_ep_h ep = connect_next(self);

    for (size_t length : {64, 1 << 20}) {
        void *source = allocate_memory(allocator, length),
             *target = allocate_memory(allocator, length);
        for (unsigned round = 0; round < 2; round++) {
            Buffer expected(make_pattern(length, round)), overwritten(Bytes(length, 7));
            ASSERT_EQ(0, DRIVER(cuMemcpy)(source, expected.data, length));
            ASSERT_EQ(0, DRIVER(cuMemcpy)(target, overwritten.data, length));
            shift_ring(self, ep, source, target, length);
            EXPECT_TRUE(download(target, length) == make_pattern(length, round)) << length;
        }
    }
    self.allgather();
}

TEST_P(GpuMemory, TransfersAreOrderedAfterMemcpyToDeviceMemory)
{
    run_with_cuda(2, [](Rank &self) { check_transfers_after_memcpy(self, Allocator::DEVICE); });
}

TEST_P(GpuMemory, TransfersAreOrderedAfterMemcpyToManagedMemory)
{
    run_with_cuda(2, [](Rank &self) { check_transfers_after_memcpy(self, Allocator::MANAGED); });
}

TEST_P(GpuMemory, TransfersAreOrderedAfterMemcpyToVmmMemory)
{
    REQUIRE_CUDA_MOCK();
    run_with_cuda(2, [](Rank &self) { check_transfers_after_memcpy(self, Allocator::VMM); });
}

TEST_P(GpuMemory, EachIovSegmentIsOrderedAfterMemcpy)
{
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        Buffer head(make_pattern(8)), tail(Bytes(8)), expected(make_pattern(8, 1));
        Bytes received(16);
        ucp_dt_iov_t from[] = {{head.data, 8}, {tail.data, 8}},
                     to[] = {{received.data(), 8}, {&received[8], 8}};

        shift_ring(self, ep, head.data, received.data(), 8);
        ASSERT_EQ(0, DRIVER(cuMemcpy)(tail.data, expected.data, 8));
        shift_ring(self, ep, from, to, 2, make_typed_param(ucp_dt_make_iov()));
        EXPECT_EQ(make_pattern(8, 1), Bytes(received.begin() + 8, received.end()));
        self.allgather();
    });
}

TEST_P(GpuMemory, GetIsOrderedAfterMemcpyToAnAllocatedWindow)
{
    run_with_cuda(2, [](Rank &self) {
        const ucpx_addr_t data = make_addr(UCPX_WINDOW_DATA, 0);
        ucpx_group_params_t params = self.make_params();
        Buffer expected(make_pattern(8));
        Bytes fetched(8);

        params.memory_type[UCPX_WINDOW_DATA] = UCS_MEMORY_TYPE_CUDA;
        self.create_group(params);
        ASSERT_EQ(0, DRIVER(cuMemcpy)(self.get_local_pointer(data), expected.data, 8));
        ASSERT_OK(ucpx_group_barrier(self.group));
        auto remote = self.resolve_address(self.next, data);
        ASSERT_OK(self.wait(
            ucp_get_nbx(remote.ep, fetched.data(), 8, remote.remote_addr, remote.rkey, &NO_ATTRS)));
        EXPECT_EQ(make_pattern(8), fetched);
        ASSERT_OK(ucpx_group_barrier(self.group));
    });
}

TEST_P(GpuMemory, ManagedMemoryHasItsOwnTypeAndSupportsAtomics)
{
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        auto *words = static_cast<uint64_t *>(allocate_memory(Allocator::MANAGED, 16));
        ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE};
        ucp_request_param_t param = make_typed_param(ucp_dt_make_contig(8));

        words[0] = 1;
        words[1] = 2;
        SharedRegion region(self, ep, words, 8);
        ASSERT_OK(ucp_mem_query(region.memh, &attr));
        EXPECT_EQ(UCS_MEMORY_TYPE_CUDA_MANAGED, attr.mem_type);
        ASSERT_OK(self.wait(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &words[1], 1, region.remote,
                                              region.rkey, &param)));
        ASSERT_OK(self.wait(ucp_ep_flush_nbx(ep, &NO_ATTRS)));
        self.allgather();
        EXPECT_EQ(3U, words[0]);
    });
}

TEST_P(GpuMemory, TransfersWorkAfterADeviceReset)
{
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        LogCapture log;

        for (unsigned round = 0; round < 2; round++) {
            for (size_t length : {64, 1 << 20}) {
                Buffer source(make_pattern(length, round)), target((Bytes(length)));
                shift_ring(self, ep, source.data, target.data, length);
                ASSERT_TRUE(target.get_bytes() == source.get_bytes()) << length;
            }
            // The region and the key outlive the context.
            SharedRegion region(self, ep, allocate_memory(Allocator::DEVICE, 8), 8);
            self.allgather();
            ASSERT_EQ(0, DRIVER(cuDevicePrimaryCtxReset_v2)(0));
            start_cuda();
        }
        EXPECT_EQ(0U, log.count_lines("CUDA error"));
    });
}

TEST_P(GpuMemory, TransfersDoNotInvalidateAnotherThreadsGraphCapture)
{
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        Buffer source(make_pattern(1 << 20)), target(Bytes(1 << 20));
        void *stream, *graph;
        auto call_in_thread = [](auto function) {
            std::jthread([&] {
                start_cuda();
                function();
            });
        };

        ASSERT_EQ(0, DRIVER(cuStreamCreate)(&stream, UCT_CU_STREAM_NON_BLOCKING));
        ASSERT_EQ(0, DRIVER(cuStreamBeginCapture_v2)(stream, 0));
        call_in_thread([&] {
            for (size_t length : {64, 1 << 20})
                shift_ring(self, ep, source.data, target.data, length);
        });
        ASSERT_EQ(0, DRIVER(cuStreamEndCapture)(stream, &graph));
        EXPECT_TRUE(target.get_bytes() == source.get_bytes());
        self.allgather();
    });
}

TEST_P(GpuMemory, KeyToAnotherGpuOfTheProcessEnablesPeerAccess)
{
    REQUIRE_CUDA_MOCK();
    if (GetParam() != "sm")
        GTEST_SKIP() << "only shared memory maps GPU memory";
    run_with_cuda(1, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        Buffer memory(Bytes(8));
        void *context, *pointer;

        DRIVER(cuDevicePrimaryCtxRetain)(&context, 1);
        DRIVER(cuCtxPushCurrent_v2)(context);
        SharedRegion region(self, ep, memory.data, 8);
        ASSERT_OK(ucp_rkey_ptr(region.rkey, region.remote, &pointer));
        EXPECT_TRUE(DRIVER(cuda_mock_is_visible)(pointer));
    });
}

TEST_P(GpuMemory, MultiReceiveBufferMayBeOnTheGpu)
{
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        const Bytes expected = make_pattern(300008);
        Buffer target((Bytes(expected.size())));
        ucpx_recv_params_t options = {.field_mask = UCPX_RECV_PARAM_FIELD_MESSAGE_CB};

        options.message_cb = [](void *, ucs_status_t status, const ucp_tag_recv_info_t *,
                                const ucpx_origin_t *, void *) { EXPECT_EQ(UCS_OK, status); };
        void *receive = ucpx_tag_recv_nbx(self.worker, target.data, target.size, 1, FULL_MASK,
                                          &options, &NO_ATTRS);
        ASSERT_OK(self.wait(ucp_tag_send_nbx(ep, expected.data(), 8, 1, &NO_ATTRS)));
        ASSERT_OK(self.wait(ucp_tag_send_nbx(ep, &expected[8], 300000, 1, &NO_ATTRS)));
        ASSERT_OK(self.wait(receive));
        EXPECT_TRUE(target.get_bytes() == expected);
        self.allgather();
    });
}

TEST_P(GpuMemory, OperationsThatNameHostMemoryDoNotQueryTheDriver)
{
    REQUIRE_CUDA_MOCK();
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        Bytes source = make_pattern(8), target(8);
        unsigned query_count = DRIVER(cuda_mock_get_call_count)("cuPointerGetAttributes");

        shift_ring(self, ep, source.data(), target.data(), 8,
                   make_memory_type_param(UCS_MEMORY_TYPE_HOST));
        EXPECT_EQ(query_count, DRIVER(cuda_mock_get_call_count)("cuPointerGetAttributes"));
        EXPECT_EQ(source, target);
        self.allgather();
    });
}

TEST_P(GpuMemory, ShortMessageDoesNotModifyTheRestOfTheBuffer)
{
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);

        for (size_t length : LENGTHS) {
            Buffer source(make_pattern(length + 3)), target(Bytes(length + 100, 7));
            Bytes expected = source.get_bytes();
            expected.erase(expected.begin(), expected.begin() + 3);
            expected.resize(target.size, 7);

            void *receive =
                ucp_tag_recv_nbx(self.worker, target.data, target.size, 1, FULL_MASK, &NO_ATTRS);
            ASSERT_OK(self.wait(ucp_tag_send_sync_nbx(ep, source.data + 3, length, 1, &NO_ATTRS)));
            ASSERT_OK(self.wait(receive));
            ASSERT_TRUE(target.get_bytes() == expected) << length;
        }
        self.allgather();
    });
}

TEST_P(GpuMemory, StridedIovAndManagedBuffersAreTransferred)
{
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);

        // The second stride exceeds the mock's maximum pitch.
        for (auto [stride, rows] : {std::pair<size_t, size_t>{150, 6000}, {(1 << 20) + 1, 3}}) {
            Bytes strided_data = make_strided_bytes(make_pattern(100 * rows), 100, stride);
            Buffer source(strided_data), target(Bytes(strided_data.size()));
            shift_ring(self, ep, source.data, target.data, rows,
                       make_typed_param(make_strided_type(100, stride)));
            ASSERT_TRUE(target.get_bytes() == strided_data);
        }

        Buffer head(make_pattern(10, 1), false), body(make_pattern(300000, 2));
        Buffer first(Bytes(10)), rest(Bytes(300000), false);
        ucp_dt_iov_t from[] = {{head.data, 10}, {nullptr, 0}, {body.data, 300000}},
                     to[] = {{nullptr, 0}, {first.data, 10}, {rest.data, 300000}};
        shift_ring(self, ep, from, to, 3, make_typed_param(ucp_dt_make_iov()));
        EXPECT_TRUE(first.get_bytes() == head.get_bytes() && rest.get_bytes() == body.get_bytes());

        void *managed;
        ASSERT_EQ(0, DRIVER(cuMemAllocManaged)(&managed, body.size, 1));
        shift_ring(self, ep, body.data, managed, body.size,
                   make_memory_type_param(UCS_MEMORY_TYPE_CUDA_MANAGED));
        EXPECT_EQ(0, memcmp(managed, rest.data, body.size));
        self.allgather();
    });
}

TEST_P(GpuMemory, ActiveMessagesAndStreamsSupportGpuBuffers)
{
    run_with_cuda(2, [](Rank &self) {
        ucp_am_handler_param_t handler = {
            .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                          UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG};
        void *arrived = nullptr;
        handler.flags = UCP_AM_FLAG_PERSISTENT_DATA;
        handler.arg = &arrived;
        handler.cb = [](void *arg, const void *, size_t, void *data, size_t,
                        const ucp_am_recv_param_t *) {
            *static_cast<void **>(arg) = data;
            return UCS_INPROGRESS;
        };
        ASSERT_OK(ucp_worker_set_am_recv_handler(self.worker, &handler));
        ucp_request_param_t wait_all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                        .flags = UCP_STREAM_RECV_FLAG_WAITALL};
        ucp_ep_h ep = connect_next(self);

        for (size_t length : LENGTHS) {
            Buffer source(make_pattern(length)), message((Bytes(length))), stream((Bytes(length)));
            size_t received;

            arrived = nullptr;
            self.allgather();
            void *send = ucp_am_send_nbx(ep, 0, "header", 6, source.data, length, &NO_ATTRS);
            spin_until([&] { return arrived; }, [&] { ucp_worker_progress(self.worker); });
            ASSERT_OK(self.wait(
                ucp_am_recv_data_nbx(self.worker, arrived, message.data, length, &NO_ATTRS)));
            ASSERT_OK(self.wait(send));

            send = ucp_stream_send_nbx(ep, message.data, length, &NO_ATTRS);
            ASSERT_OK(
                self.wait(ucp_stream_recv_nbx(ep, stream.data, length, &received, &wait_all)));
            ASSERT_OK(self.wait(send));
            ASSERT_TRUE(stream.get_bytes() == make_pattern(length)) << length;
        }
        self.allgather();
    });
}

static void put_and_get(Rank &self, ucp_ep_h ep, bool local_on_gpu, bool remote_on_gpu)
{
    Buffer memory(Bytes(1 << 20), remote_on_gpu);
    SharedRegion region(self, ep, memory.data + 16, memory.size - 16);
    ucp_request_param_t rows = make_typed_param(ucp_dt_make_contig(1), make_strided_type(8, 24));

    for (size_t length : LENGTHS) {
        const ucp_request_param_t &param = length == 40000 ? rows : NO_ATTRS;
        Bytes expected = make_pattern(length, length + self.previous);
        Buffer source(make_pattern(length, length + self.rank), local_on_gpu),
            fetched(Bytes(length), local_on_gpu);

        upload(memory.data, Bytes(3 * 40000 + 24));
        self.allgather();
        ASSERT_OK(self.wait(
            ucp_put_nbx(ep, source.data, length, region.remote + 8, region.rkey, &param)));
        ASSERT_OK(self.wait(ucp_ep_flush_nbx(ep, &NO_ATTRS)));
        ASSERT_OK(self.wait(
            ucp_get_nbx(ep, fetched.data, length, region.remote + 8, region.rkey, &param)));
        ASSERT_TRUE(fetched.get_bytes() == source.get_bytes()) << length;
        self.allgather();
        expected = &param == &rows ? make_strided_bytes(expected, 8, 24) : expected;
        ASSERT_TRUE(download(memory.data + 24, expected.size()) == expected) << length;
    }
}

TEST_P(GpuMemory, PutAndGetWorkWithAnyMemoryTypes)
{
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        for (int gpu_mask = 1; gpu_mask < 4; gpu_mask++)
            put_and_get(self, ep, gpu_mask & 1, gpu_mask & 2);
    });
}

TEST_P(GpuMemory, HostOnlyPeerAccessesGpuMemory)
{
    run(2, [](Rank &self) {
        std::unique_ptr<Buffer> buffer;
        Bytes bytes = make_pattern(300000), fetched(bytes.size());

        if (self.rank == 0) {
            start_cuda();
            buffer = std::make_unique<Buffer>(Bytes(bytes.size()));
        }
        ucp_ep_h ep = connect_next(self);
        SharedRegion region(self, ep, buffer ? buffer->data : fetched.data(), bytes.size());
        for (size_t length : {size_t{8}, bytes.size()}) {
            if (self.rank == 0)
                break;
            ASSERT_OK(self.wait(
                ucp_put_nbx(ep, bytes.data(), length, region.remote, region.rkey, &NO_ATTRS)));
            ASSERT_OK(self.wait(ucp_ep_flush_nbx(ep, &NO_ATTRS)));
            ASSERT_OK(self.wait(
                ucp_get_nbx(ep, fetched.data(), length, region.remote, region.rkey, &NO_ATTRS)));
            ASSERT_EQ(0, memcmp(bytes.data(), fetched.data(), length));
        }
        self.allgather();
        EXPECT_TRUE(!buffer || buffer->get_bytes() == bytes);
    });
}

TEST_P(GpuMemory, TargetExecutesAtomicsAndRejectsStaleRkeys)
{
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        Buffer memory(Bytes(16));
        SharedRegion region(self, ep, memory.data, 16);
        ucp_request_param_t param = make_typed_param(ucp_dt_make_contig(4));
        uint32_t operand = 0x01020304, old = 1;
        LogCapture log;
        auto add = [&](const void *from) {
            return self.wait(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, from, 1, region.remote + 4,
                                               region.rkey, &param));
        };

        ASSERT_OK(add(&operand));
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        param.reply_buffer = &old;
        ASSERT_OK(add(&operand));
        EXPECT_EQ(operand, old);
        EXPECT_EQ(UCS_ERR_UNSUPPORTED, add(memory.data));
        self.allgather();
        EXPECT_EQ((Bytes{0, 0, 0, 0, 8, 6, 4, 2, 0, 0, 0, 0, 0, 0, 0, 0}), memory.get_bytes());

        ASSERT_OK(ucp_mem_unmap(self.context, region.memh));
        region.memh = nullptr;
        self.allgather();
        EXPECT_EQ(UCS_ERR_INVALID_ADDR,
                  self.wait(ucp_get_nbx(ep, &old, 4, region.remote, region.rkey, &NO_ATTRS)));
    });
}

TEST_P(GpuMemory, GpuWindowSignalsAreOrderedAfterTheData)
{
    run_with_cuda(3, [](Rank &self) {
        const ucpx_addr_t data = make_addr(UCPX_WINDOW_DATA, 0);
        const ucpx_wait_params_t reset = {.field_mask = UCPX_WAIT_PARAM_FIELD_FLAGS,
                                          .flags = UCPX_WAIT_RESET};
        ucpx_group_params_t params = self.make_params(1 << 20);

        params.memory_type[UCPX_WINDOW_DATA] = params.memory_type[UCPX_WINDOW_DEBUG] =
            UCS_MEMORY_TYPE_CUDA;
        self.create_group(params);
        ASSERT_TRUE(download(self.get_local_pointer(data), 1 << 20) == Bytes(1 << 20));
        EXPECT_EQ(GetParam() == "sm", self.resolve_address(self.next, data).pointer != nullptr);
        for (size_t length : {8, 900001}) {
            for (ucpx_addr_t signal :
                 {make_addr(UCPX_WINDOW_STATUS, 8), make_addr(UCPX_WINDOW_DEBUG, 8)}) {
                unsigned seed = signal >> UCPX_ADDR_WINDOW_SHIFT;
                Buffer source(make_pattern(length, seed + self.rank));
                ASSERT_OK(ucpx_group_barrier(self.group));
                void *put = ucpx_put_signal_nbx(self.group, self.next, source.data, length, data,
                                                signal, UCPX_SIGNAL_ADD, 5, &NO_ATTRS);
                ASSERT_OK(ucpx_wait_until(self.group, signal, UCPX_CMP_EQ, 5, &reset, nullptr));
                ASSERT_TRUE(download(self.get_local_pointer(data), length) ==
                            make_pattern(length, seed + self.previous));
                EXPECT_EQ(Bytes(8), download(self.get_local_pointer(signal), 8));
                ASSERT_OK(self.wait(put));
            }
        }
    });
}

TEST_P(GpuMemory, MemMapAllocatesGpuMemoryAndReportsItsType)
{
    run_with_cuda(1, [](Rank &self) {
        ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                     UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                                                     UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE};
        ucp_mem_attr_t attr = {.field_mask =
                                   UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_MEM_TYPE};
        ucp_mem_h memh;
        LogCapture log;

        params.length = 1000;
        params.flags = UCP_MEM_MAP_ALLOCATE;
        params.memory_type = UCS_MEMORY_TYPE_CUDA;
        ASSERT_OK(ucp_mem_map(self.context, &params, &memh));
        ASSERT_OK(ucp_mem_query(memh, &attr));
        EXPECT_EQ(UCS_MEMORY_TYPE_CUDA, attr.mem_type);
        EXPECT_EQ(Bytes(1000), download(attr.address, 1000));
        ASSERT_OK(ucp_mem_unmap(self.context, memh));
        EXPECT_NE(0, DRIVER(cuMemFree_v2)(attr.address));

        params.length = 1UL << 44;
        EXPECT_EQ(UCS_ERR_NO_MEMORY, ucp_mem_map(self.context, &params, &memh));
        params.length = 1000;
        params.memory_type = UCS_MEMORY_TYPE_CUDA_MANAGED;
        EXPECT_EQ(UCS_ERR_UNSUPPORTED, ucp_mem_map(self.context, &params, &memh));
    });
}

TEST_P(GpuMemory, LocalPeersOpenIpcOnceAndOthersUseBounceBuffers)
{
    REQUIRE_CUDA_MOCK();
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        bool is_same_host = GetParam() == "sm";
        Buffer target(Bytes(1 << 20));

        // Each source buffer is likely to reuse the previous address.
        for (unsigned round = 1; round <= 3; round++) {
            Buffer source(make_pattern(1 << 20, round));
            shift_ring(self, ep, source.data, target.data, 1 << 20);
            shift_ring(self, ep, source.data, target.data, 1 << 20);
            ASSERT_TRUE(target.get_bytes() == source.get_bytes());
            EXPECT_EQ(is_same_host ? round : 0,
                      DRIVER(cuda_mock_get_call_count)("cuIpcOpenMemHandle_v2"));
        }
        unsigned bounce_buffer_count = DRIVER(cuda_mock_get_call_count)("cuMemHostAlloc");
        EXPECT_TRUE(is_same_host ? bounce_buffer_count == 0
                                 : bounce_buffer_count >= 2 && bounce_buffer_count <= 4)
            << bounce_buffer_count;
        self.allgather();
    });
}

TEST_P(GpuMemory, BounceBuffersAreUsedIfIpcFails)
{
    REQUIRE_CUDA_MOCK();
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        Buffer source(make_pattern(1 << 20)), target(Bytes(1 << 20));

        DRIVER(cuda_mock_set_result)("cuIpcOpenMemHandle_v2", 217);
        if (self.rank == 1)
            DRIVER(cuda_mock_set_result)("cuIpcGetMemHandle", 1);
        shift_ring(self, ep, source.data, target.data, 1 << 20);
        EXPECT_TRUE(target.get_bytes() == source.get_bytes());
        put_and_get(self, ep, true, true);
    });
}

TEST_P(GpuMemory, SecondGpuNeedsNoCurrentContext)
{
    REQUIRE_CUDA_MOCK();
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        Buffer source(make_pattern(1 << 20));
        void *context;
        int device;

        DRIVER(cuDevicePrimaryCtxRetain)(&context, 1);
        DRIVER(cuCtxPushCurrent_v2)(context);
        Buffer target(Bytes(1 << 20));
        while (DRIVER(cuCtxPopCurrent_v2)(&context) == 0) {
        }
        shift_ring(self, ep, source.data, target.data, 1 << 20);
        shift_ring(self, ep, source.data, target.data, 100);
        EXPECT_NE(0, DRIVER(cuCtxGetDevice)(&device));
        start_cuda();
        EXPECT_TRUE(target.get_bytes() == source.get_bytes());
        self.allgather();
    });
}

TEST_P(GpuMemory, FailedCopyFailsItsOperation)
{
    REQUIRE_CUDA_MOCK();
    run_with_cuda(2, [](Rank &self) {
        ucp_ep_h ep = connect_next(self);
        Buffer buffer(Bytes(100));
        LogCapture log;

        DRIVER(cuda_mock_set_result)("cuMemcpyAsync", 700);
        self.allgather();
        EXPECT_EQ(UCS_ERR_IO_ERROR,
                  self.wait(ucp_tag_send_nbx(ep, buffer.data, 100, 1, &NO_ATTRS)));
        ASSERT_OK(self.wait(ucp_tag_send_nbx(ep, "short", 5, 1, &NO_ATTRS)));
        EXPECT_EQ(UCS_ERR_IO_ERROR, self.wait(ucp_tag_recv_nbx(self.worker, buffer.data, 100, 1,
                                                               FULL_MASK, &NO_ATTRS)));
        EXPECT_EQ(2U, log.count_lines("CUDA error 700"));
        self.allgather();
    });
}

TEST_P(GpuMemory, PutWithAFailedGpuCopyRaisesNoSignal)
{
    REQUIRE_CUDA_MOCK();
    run_with_cuda(3, [](Rank &self) {
        const ucpx_addr_t data = make_addr(UCPX_WINDOW_DATA, 0),
                          signal = make_addr(UCPX_WINDOW_STATUS, 0);
        ucpx_group_params_t params = self.make_params();
        LogCapture log;

        DRIVER(cuda_mock_set_result)("cuIpcOpenMemHandle_v2", 217);
        params.memory_type[UCPX_WINDOW_DATA] = UCS_MEMORY_TYPE_CUDA;
        self.create_group(params);
        DRIVER(cuda_mock_set_result)("cuMemcpyAsync", 700);
        ASSERT_OK(ucpx_group_barrier(self.group));
        self.allgather();
        if (self.rank == 0)
            self.wait(ucpx_put_signal_nbx(self.group, 1, "x", 1, data, signal, UCPX_SIGNAL_SET, 1,
                                          &NO_ATTRS));
        // No connection of rank 2 fails, so it learns of the failure from the other ranks.
        EXPECT_LT(ucpx_wait_until(self.group, signal, UCPX_CMP_NE, 0, nullptr, nullptr), UCS_OK);
        EXPECT_EQ(0U, *self.get_local_pointer<uint64_t>(signal));
        EXPECT_EQ(self.rank == 2, ucpx_group_destroy(self.group) == UCS_OK);
        self.group = nullptr;
        self.allgather();
    });
}

TEST_P(GpuMemory, SignalDoesNotOvertakeOneThatWaitsForItsData)
{
    run(2, [](Rank &self) {
        const ucpx_addr_t data = make_addr(UCPX_WINDOW_DATA, 0),
                          signal = make_addr(UCPX_WINDOW_STATUS, 0);
        ucpx_group_params_t params = self.make_params();

        // Rank 0 can map the status window at most.
        if (self.rank == 1) {
            start_cuda();
            params.memory_type[UCPX_WINDOW_DATA] = UCS_MEMORY_TYPE_CUDA;
        }
        self.create_group(params);
        ASSERT_OK(ucpx_group_barrier(self.group));
        if (self.rank == 0) {
            void *put = ucpx_put_signal_nbx(self.group, 1, "x", 1, data, signal, UCPX_SIGNAL_SET, 1,
                                            &NO_ATTRS);
            ASSERT_OK(self.send_signal(1, signal, UCPX_SIGNAL_SET, 2));
            ASSERT_OK(self.wait(put));
        }
        ASSERT_OK(ucpx_group_barrier(self.group));
        EXPECT_EQ(self.rank == 1 ? 2U : 0U, *self.get_local_pointer<uint64_t>(signal));
    });
}

TEST_P(GpuMemory, KernelsCanAccessEveryPointerInTheContext)
{
    REQUIRE_CUDA_MOCK();
    if (!supports_kernels(GetParam()))
        GTEST_SKIP() << "kernels cannot use this transport";
    run_with_cuda(2, [](Rank &self) {
        ucpx_group_params_t params = self.make_params();
        std::vector<const void *> pointers;

        // The mlx5 model cannot access the mock's GPU memory.
        params.memory_type[UCPX_WINDOW_DATA] =
            GetParam() == "sm" ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
        params.flags = UCPX_GROUP_FLAG_KERNEL;
        self.create_group(params);
        ucpx_group_h first = self.group;
        self.create_group(params);
        ASSERT_OK(ucpx_group_destroy(first));

        const ucpx_group_context_t *context = ucpx_group_context(self.group);
        for (unsigned rank = 0; rank < 2; rank++) {
            const ucpx_rank_t *entry = ucpx_context_rank(context, rank);
            pointers.insert(pointers.end(), {context->failure, entry->base[0], entry->base[1]});
            if (const uct_mlx5_queue_t *queue = entry->queue)
                pointers.insert(pointers.end(),
                                {&queue->slot_key, queue->ring, queue->completions,
                                 queue->send_dbrec, queue->completion_dbrec, queue->doorbell[1]});
        }
        for (const void *pointer : pointers)
            EXPECT_TRUE(!pointer || DRIVER(cuda_mock_is_visible)(pointer));
        ASSERT_OK(ucpx_group_destroy(self.group));
        self.group = nullptr;
        for (const void *pointer : pointers)
            EXPECT_FALSE(DRIVER(cuda_mock_is_visible)(pointer));
    });
}

TEST_P(GpuMemory, KernelWindowsOverRdmaNeedAGpuThatOrdersWrites)
{
    REQUIRE_CUDA_MOCK();
    if (GetParam() == "sm")
        GTEST_SKIP() << "mapped ranks use no NIC";
    run_with_cuda(2, [](Rank &self) {
        ucpx_group_params_t params = self.make_params();
        ucpx_group_h group;
        void *context;
        LogCapture log;

        DRIVER(cuDevicePrimaryCtxRetain)(&context, 1);
        DRIVER(cuCtxPushCurrent_v2)(context);
        params.memory_type[UCPX_WINDOW_DATA] = UCS_MEMORY_TYPE_CUDA;
        params.flags = UCPX_GROUP_FLAG_KERNEL;
        EXPECT_EQ(UCS_ERR_UNSUPPORTED, ucpx_group_create(self.worker, &params, &group));
        EXPECT_EQ(1U, log.count_lines("does not order RDMA writes"));
    });
}
