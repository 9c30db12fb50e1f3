// Endpoints of the provider, as libfabric loads it.
#ifndef TEST_FABRIC_ENDPOINT_H
#define TEST_FABRIC_ENDPOINT_H

#include <common/harness.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <filesystem>

namespace test
{

using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;
using HintsModifier = std::function<void(fi_info &hints)>;

inline void check_result(ssize_t result)
{
    if (result < 0)
        throw std::runtime_error(fi_strerror(static_cast<int>(-result)));
}

// Returns null if the provider does not support the hints. Requests the API version in
// hints.fabric_attr, by default that of the loaded libfabric, which may be newer than the headers.
inline Info query_provider(const HintsModifier &modify_hints)
{
    auto build = std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../..";
    ScopedEnv path("FI_PROVIDER_PATH", (build / "bindings/libfabric/.libs").c_str());
    ScopedEnv provider("FI_PROVIDER", "ferrule");
    Info hints(fi_allocinfo(), fi_freeinfo);
    fi_info *info = nullptr;

    hints->fabric_attr->prov_name = strdup("ferrule");
    hints->fabric_attr->api_version = fi_version();
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SOURCE | FI_DIRECTED_RECV;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED;
    if (modify_hints)
        modify_hints(*hints);
    fi_getinfo(hints->fabric_attr->api_version, nullptr, nullptr, 0, hints.get(), &info);
    return {info, fi_freeinfo};
}

// A successful or failed completion. With headers before 1.20, `source` is also `src_addr`.
struct Entry : fi_cq_err_entry {
    fi_addr_t source;
};

// An endpoint with its own domain, one queue for both directions, and one counter for all events.
struct FabricEndpoint {
    explicit FabricEndpoint(const HintsModifier &modify_hints = nullptr, uint64_t bind_flags = 0)
        : info(query_provider(modify_hints))
    {
        fi_cq_attr cq_attr = {0, 0, FI_CQ_FORMAT_TAGGED, FI_WAIT_FD};
        fi_cntr_attr counter_attr = {FI_CNTR_EVENTS_COMP, FI_WAIT_UNSPEC};
        fi_av_attr av_attr = {};

        check_result(info ? fi_fabric(info->fabric_attr, &fabric, nullptr) : -FI_ENODATA);
        check_result(fi_domain(fabric, info.get(), &domain, nullptr));
        check_result(fi_cq_open(domain, &cq_attr, &cq, nullptr));
        check_result(fi_cntr_open(domain, &counter_attr, &counter, nullptr));
        check_result(fi_av_open(domain, &av_attr, &av, nullptr));
        check_result(fi_endpoint(domain, info.get(), &ep, nullptr));
        check_result(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV | bind_flags));
        check_result(fi_ep_bind(ep, &counter->fid, FI_SEND | FI_RECV | FI_READ | FI_WRITE));
        check_result(fi_ep_bind(ep, &av->fid, 0));
        check_result(fi_enable(ep));
    }

    FabricEndpoint(const FabricEndpoint &) = delete;

    ~FabricEndpoint()
    {
        for (fid_mr *region : regions)
            EXPECT_EQ(0, fi_close(&region->fid));
        for (fid *object :
             {&ep->fid, &av->fid, &counter->fid, &cq->fid, &domain->fid, &fabric->fid})
            EXPECT_EQ(0, fi_close(object));
    }

    Bytes get_name() const
    {
        Bytes bytes(FI_NAME_MAX);
        size_t length = bytes.size();
        check_result(fi_getname(&ep->fid, bytes.data(), &length));
        return bytes;
    }

    fi_addr_t insert_address(const Bytes &peer) const
    {
        fi_addr_t address;
        check_result(fi_av_insert(av, peer.data(), 1, &address, 0, nullptr) - 1);
        return address;
    }

    uint64_t register_memory(void *memory, size_t length,
                             uint64_t access = FI_REMOTE_READ | FI_REMOTE_WRITE)
    {
        check_result(
            fi_mr_reg(domain, memory, length, access, 0, 0, 0, &regions.emplace_back(), nullptr));
        return fi_mr_key(regions.back());
    }

    bool poll_entry(Entry &entry) const
    {
        entry = {};
        ssize_t result = fi_cq_readfrom(cq, &entry, 1, &entry.source);
        return result == 1 || (result == -FI_EAVAIL && fi_cq_readerr(cq, &entry, 0) == 1);
    }

    Info info;
    fid_fabric *fabric = nullptr;
    fid_domain *domain = nullptr;
    fid_cq *cq = nullptr;
    fid_cntr *counter = nullptr;
    fid_av *av = nullptr;
    fid_ep *ep = nullptr;
    std::vector<fid_mr *> regions;
};

// `a` and `b` are each other's address 0.
class Provider : public testing::TestWithParam<std::string>
{
protected:
    void SetUp() override
    {
        open_endpoints();
    }

    void open_endpoints(const HintsModifier &modify_hints = nullptr, uint64_t bind_flags = 0)
    {
        a = std::make_unique<FabricEndpoint>(modify_hints, bind_flags);
        b = std::make_unique<FabricEndpoint>(modify_hints, bind_flags);
        a->insert_address(b->get_name());
        b->insert_address(a->get_name());
    }

    void progress_endpoints()
    {
        for (const FabricEndpoint *endpoint : {a.get(), b.get(), c.get()}) {
            if (endpoint)
                fi_cq_read(endpoint->cq, nullptr, 0);
        }
    }

    Entry wait_for_entry(const FabricEndpoint &endpoint)
    {
        Entry entry;
        spin_until([&] { return endpoint.poll_entry(entry); }, [this] { progress_endpoints(); });
        return entry;
    }

    void retry_on_eagain(const std::function<ssize_t()> &call)
    {
        ssize_t result = 0;
        spin_until([&] { return (result = call()) != -FI_EAGAIN; },
                   [this] { progress_endpoints(); });
        check_result(result);
    }

    // Returns once `b` has received `data`.
    void deliver_message(const FabricEndpoint &sender, const Bytes &data, uint64_t tag)
    {
        iovec iov = {const_cast<uint8_t *>(data.data()), data.size()};
        fi_msg_tagged message = {&iov, nullptr, 1, 0, tag, 0, nullptr, tag + 1};
        check_result(fi_tsendmsg(sender.ep, &message,
                                 FI_DELIVERY_COMPLETE | FI_COMPLETION | FI_REMOTE_CQ_DATA));
        EXPECT_EQ(0, wait_for_entry(sender).err);
    }

    void expect_no_entry(const FabricEndpoint &endpoint)
    {
        Entry entry;
        progress_endpoints();
        EXPECT_FALSE(endpoint.poll_entry(entry)) << fi_tostr(&entry.flags, FI_TYPE_CQ_EVENT_FLAGS);
    }

    LogCapture log;
    ScopedEnv transport{"UCX_TLS", GetParam().c_str()}, devices{"UCX_NET_DEVICES", "lo"};
    std::unique_ptr<FabricEndpoint> a, b, c;
};

inline uint64_t get_address(const void *memory)
{
    return reinterpret_cast<uintptr_t>(memory);
}

} // namespace test

#endif
