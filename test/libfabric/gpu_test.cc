// FI_HMEM.
#include <gpu/cuda.h>
#include <libfabric/fabric_endpoint.h>

using namespace test;

namespace
{

// A buffer on the GPU that is registered with an endpoint's domain.
struct RegisteredBuffer : Buffer {
    RegisteredBuffer(const FabricEndpoint &endpoint, const Bytes &content, uint64_t flags = 0)
        : Buffer(content)
    {
        iovec iov = {data, size};
        fi_mr_attr attr = {};

        attr.mr_iov = &iov;
        attr.iov_count = 1;
        attr.access = FI_SEND | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE;
        attr.iface = FI_HMEM_CUDA;
        check_result(fi_mr_regattr(endpoint.domain, &attr, flags, &region));
        desc = fi_mr_desc(region);
    }

    RegisteredBuffer(const RegisteredBuffer &) = delete;

    ~RegisteredBuffer()
    {
        fi_close(&region->fid);
    }

    fid_mr *region = nullptr;
    void *desc;
};

class ProviderOnGpu : public Provider
{
protected:
    void SetUp() override {}

    // Runs `body` in a child, since a process cannot unload CUDA. CUDA starts after the endpoints.
    void run_in_child(const std::function<void()> &body)
    {
        Process child([&](ControlSocket &) {
            open_endpoints([](fi_info &hints) {
                hints.caps |= FI_HMEM;
                hints.domain_attr->mr_mode |= FI_MR_HMEM;
            });
            start_cuda();
            body();
            a = nullptr;
            b = nullptr;
        });
        EXPECT_EQ(0, child.join());
    }
};

} // namespace

INSTANTIATE_TEST_SUITE_P(, ProviderOnGpu, testing::Values("sm", "tcp"),
                         [](const auto &each) { return each.param; });

TEST(ProviderInfo, RequiresMrHmemForGpus)
{
    EXPECT_FALSE(query_provider([](fi_info &hints) { hints.caps |= FI_HMEM; }));
}

TEST_P(ProviderOnGpu, SendsAndInjectsIntoAMultiReceive)
{
    run_in_child([this] {
        Bytes content = make_pattern(700000);
        RegisteredBuffer source(*a, content), target(*b, Bytes(content.size()));
        iovec iov = {target.data, target.size};
        fi_msg message = {&iov, &target.desc, 1, FI_ADDR_UNSPEC};
        size_t offset = 0;

        check_result(fi_recvmsg(b->ep, &message, FI_MULTI_RECV));
        message = {&iov, &source.desc, 1, 0};
        for (size_t length : {9, 3000, 50001, 646990}) {
            iov = {source.data + offset, length};
            check_result(fi_sendmsg(a->ep, &message, length < 4000 ? FI_INJECT : 0));
            EXPECT_EQ(0, wait_for_entry(*a).err);
            EXPECT_EQ(target.data + offset, wait_for_entry(*b).buf);
            offset += length;
        }
        EXPECT_EQ(FI_MULTI_RECV, wait_for_entry(*b).flags);
        EXPECT_TRUE(target.get_bytes() == content);
    });
}

TEST_P(ProviderOnGpu, ReceivesWritesAndReads)
{
    run_in_child([this] {
        for (size_t length : {9, 50001, 600001}) {
            Bytes content = make_pattern(length), zeros(length);
            RegisteredBuffer source(*a, content), read_target(*a, zeros), received(*b, zeros),
                window(*b, zeros);
            uint64_t key = fi_mr_key(window.region), address = get_address(window.data);

            check_result(fi_tsend(a->ep, source.data, length, source.desc, 0, 1, nullptr));
            check_result(fi_trecv(b->ep, received.data, length, received.desc, 0, 1, 0, nullptr));
            check_result(
                fi_write(a->ep, source.data, length, source.desc, 0, address, key, nullptr));
            EXPECT_EQ(0, wait_for_entry(*a).err | wait_for_entry(*b).err);
            EXPECT_EQ(0, wait_for_entry(*a).err);
            EXPECT_TRUE(received.get_bytes() == content && window.get_bytes() == content);
            check_result(fi_read(a->ep, read_target.data, length, read_target.desc, 0, address, key,
                                 nullptr));
            EXPECT_EQ(0, wait_for_entry(*a).err);
            EXPECT_TRUE(read_target.get_bytes() == content);
        }
    });
}

TEST_P(Provider, RejectsHmemRegionFlagsWithoutHmem)
{
    uint64_t memory = 0;
    fid_mr *region;

    for (uint64_t flags : {FI_HMEM_DEVICE_ONLY, FI_HMEM_HOST_ALLOC})
        EXPECT_EQ(-FI_EBADFLAGS, fi_mr_reg(a->domain, &memory, sizeof(memory), FI_SEND, 0, 0, flags,
                                           &region, nullptr));
}

TEST_P(ProviderOnGpu, WritesFromDeviceOnlyToHostAllocatedMemory)
{
    run_in_child([this] {
        Bytes content = make_pattern(50001), target(content.size());
        RegisteredBuffer source(*a, content, FI_HMEM_DEVICE_ONLY);
        iovec iov = {target.data(), target.size()};
        fi_mr_attr attr = {};

        attr.mr_iov = &iov;
        attr.iov_count = 1;
        attr.access = FI_REMOTE_WRITE;
        attr.iface = FI_HMEM_CUDA;
        check_result(
            fi_mr_regattr(b->domain, &attr, FI_HMEM_HOST_ALLOC, &b->regions.emplace_back()));
        check_result(fi_write(a->ep, source.data, source.size, source.desc, 0,
                              get_address(target.data()), fi_mr_key(b->regions.back()), nullptr));
        EXPECT_EQ(0, wait_for_entry(*a).err);
        EXPECT_TRUE(target == content);
    });
}

TEST_P(ProviderOnGpu, ReadsAndWritesAtomicArraysInGpuMemory)
{
    run_in_child([this] {
        RegisteredBuffer words(*b, {1, 0, 0, 0, 2, 0, 0, 0}), values(*a, {7, 0, 0, 0, 8, 0, 0, 0});
        RegisteredBuffer expected(*a, {1, 0, 0, 0, 3, 0, 0, 0}), results(*a, Bytes(8));

        check_result(fi_compare_atomic(a->ep, values.data, 2, values.desc, expected.data,
                                       expected.desc, results.data, results.desc, 0,
                                       get_address(words.data), fi_mr_key(words.region), FI_UINT32,
                                       FI_CSWAP, nullptr));
        EXPECT_EQ(0, wait_for_entry(*a).err);
        EXPECT_EQ((Bytes{7, 0, 0, 0, 2, 0, 0, 0}), words.get_bytes());
        EXPECT_EQ((Bytes{1, 0, 0, 0, 2, 0, 0, 0}), results.get_bytes());
    });
}
