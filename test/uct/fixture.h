// Fixtures and helpers for tests of the public UCT API.
#ifndef TEST_UCT_FIXTURE_H
#define TEST_UCT_FIXTURE_H

#include <common/harness.h>
#include <uct/api/uct.h>

namespace test
{

constexpr uint8_t AM_ID = 7;

// A completion for one operation, which counts the calls of its callback.
struct Completion : uct_completion_t {
    Completion();
    int call_count = 0;
};

// A memory domain, a worker and an interface on the first device of `transport`. Stores the
// messages with AM_ID, and the errors of its endpoints.
class Iface
{
public:
    explicit Iface(const std::string &transport, ucs_thread_mode_t mode = UCS_THREAD_MODE_SINGLE);
    Iface(const Iface &) = delete;
    ~Iface();

    // Returns the interface address followed by the device address.
    Bytes get_address() const;
    ucs_status_t connect(const Bytes &address, uct_ep_h *ep) const;
    uct_ep_h connect(const Bytes &address) const;
    unsigned progress() const;
    std::function<void()> get_progress_fn() const;

    uct_component_h component = nullptr;
    uct_md_h md = nullptr;
    uct_worker_h worker = nullptr;
    uct_iface_h iface = nullptr;
    uct_iface_attr_t attr = {};
    uct_md_attr_t md_attr = {};
    std::vector<Bytes> messages;
    std::vector<ucs_status_t> errors;
    std::function<void()> on_message;

private:
    ucs_async_context_t *async = nullptr;
};

// Zero-filled memory that is registered, or allocated by the domain.
class Memory
{
public:
    Memory(const Iface &owner, size_t length, bool is_allocated = false,
           unsigned access = UCT_MD_MEM_ACCESS_ALL);
    Memory(const Memory &) = delete;
    ~Memory();

    // Returns the packed rkey followed by the address of `data`.
    Bytes pack_remote_info() const;
    uct_iov_t make_iov(size_t offset, size_t length) const;
    Bytes read(size_t offset, size_t length) const;
    void write(size_t offset, const Bytes &bytes) const;
    // Deregisters the memory, or frees it if the domain allocated it.
    void release();

    uint8_t *data;

private:
    const Iface &owner;
    Bytes storage;
    uct_allocated_memory_t mem = {};
};

// The rkey and address from Memory::pack_remote_info.
class Key
{
public:
    Key(const Iface &iface, const Bytes &remote_info);
    Key(const Key &) = delete;
    ~Key();

    uct_rkey_bundle_t bundle = {};
    uct_rkey_t rkey;
    uint64_t address = 0;

private:
    uct_component_h component;
};

// Callbacks for the bcopy operations; `bytes` points to a Bytes.
size_t pack_bytes(void *dest, void *bytes);
void unpack_bytes(void *bytes, const void *data, size_t length);

// Two interfaces in this process, and an endpoint from `a` to `b`. On `self` they are one.
class UctPair : public testing::TestWithParam<std::string>
{
protected:
    void SetUp() override;
    void progress();
    void progress_until(const std::function<bool()> &done);
    // Calls `operation` until its result is not UCS_ERR_NO_RESOURCE, and returns that result.
    ssize_t retry_until_posted(const std::function<ssize_t()> &operation);
    // Like retry_until_posted, and also waits for the completion.
    ucs_status_t
    run_to_completion(const std::function<ucs_status_t(uct_completion_t *)> &operation);
    ucs_status_t flush();
    void send(uint64_t header);
    // Sends numbered messages without progress calls until UCS_ERR_NO_RESOURCE. Returns their
    // count.
    uint64_t fill_send_queue();
    void expect_numbered_messages(uint64_t count);

    std::shared_ptr<Iface> a, b;
    uct_ep_h ep = nullptr;
};

} // namespace test

#endif
