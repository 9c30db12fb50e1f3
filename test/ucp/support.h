// Buffers, operations and the fixture of the UCP test suite.
//
// The suite runs on every transport, so it assumes only what ucp.h guarantees: an operation may
// complete immediately or later, and connecting may take several progress calls.
#ifndef TEST_UCP_SUPPORT_H
#define TEST_UCP_SUPPORT_H

#include <common/harness.h>

#include <deque>

namespace test
{

// Lengths on both sides of each protocol threshold.
constexpr size_t SIZES[] = {0,    1,    16,    17,    1024,  1025,  4096,
                            4097, 8209, 32768, 32769, 65536, 65537, 600001};
// One length for each protocol: inline slot, single frame, pipeline, and more than the capacity of
// a connection.
constexpr size_t FEW_SIZES[] = {0, 9, 3000, 50001, 600001};
constexpr size_t LONG_SIZE = 600001;

enum BufferKind : size_t {
    CONTIG,
    IOV,
    GENERIC,
    ALLOCATED // contiguous, in memory from ucp_mem_map
};
constexpr BufferKind DATATYPES[] = {CONTIG, IOV, GENERIC};
constexpr BufferKind BUFFER_KINDS[] = {CONTIG, IOV, GENERIC, ALLOCATED};

// A region from ucp_mem_map. A null `address` allocates the memory.
class Mapping
{
public:
    Mapping(const Node &node, size_t length, void *address = nullptr, unsigned prot = ~0U);
    Mapping(const Mapping &) = delete;
    ~Mapping();

    void unmap();
    Bytes pack_key() const;
    uint64_t get_address(size_t offset = 0) const;

    ucp_context_h context;
    ucp_mem_h handle = nullptr;
    uint8_t *data;
};

using Key = std::shared_ptr<ucp_rkey>;
Key unpack_key(ucp_ep_h ep, const Bytes &packed);

// A user buffer with a datatype. Fails the test on an overrun, and when the library calls the
// generic callbacks in a way that ucp.h forbids.
class Buffer
{
public:
    // For a receive, pass `make_blank(length)` as `content`. Only ALLOCATED needs `node`.
    Buffer(const Bytes &content, BufferKind kind = CONTIG, const Node *node = nullptr);
    Buffer(const Buffer &) = delete;
    ~Buffer();

    Bytes get_bytes() const;
    // Whether the buffer starts with `expected` and the rest is blank.
    bool has_content(const Bytes &expected) const;
    // Overwrites the buffer, as a caller may after a send has completed.
    void overwrite();

    void *pointer;
    size_t count;
    ucp_datatype_t datatype = ucp_dt_make_contig(1);

    // For GENERIC.
    size_t pack_limit = SIZE_MAX;            // maximum length of one pack call
    size_t fail_offset = SIZE_MAX;           // a callback that passes this offset fails
    bool allows_unaligned_fragments = false; // offsets need not be multiples of 16
    int start_count = 0, finish_count = 0;

private:
    static void *start(void *context, void *buffer, size_t count);
    static size_t pack(void *state, size_t offset, void *target, size_t max_length);
    static ucs_status_t unpack(void *state, size_t offset, const void *source, size_t length);

    size_t length, position = 0;
    uint8_t *data;
    Bytes storage;
    std::unique_ptr<Mapping> mapping;
    std::vector<ucp_dt_iov_t> segments;
};

Bytes make_blank(size_t length);

// One operation, tracked through its callback. Fails the test if the callback runs twice, or
// without a request.
//
//     Op op;
//     op = ucp_tag_send_nbx(ep, data, count, tag, op.make_send_param(&buffer));
class Op
{
public:
    Op() = default;
    Op(const Op &) = delete;
    ~Op();

    ucp_request_param_t *make_send_param(const Buffer *buffer = nullptr, uint32_t flags = 0);
    ucp_request_param_t *make_tag_param(const Buffer *buffer = nullptr);
    // For a stream receive or ucp_am_recv_data_nbx.
    ucp_request_param_t *make_length_param(const Buffer *buffer = nullptr, uint32_t flags = 0);
    // Stores the return value of the UCP call.
    Op &operator=(ucs_status_ptr_t result);

    bool is_done() const;
    void cancel(const Node &node) const;

    ucs_status_t status = UCS_INPROGRESS;
    ucp_tag_recv_info_t info = {};
    void *request = nullptr;           // null after completion
    std::function<void()> on_complete; // runs in the callback

private:
    void complete(void *completed_request, ucs_status_t result);

    ucp_request_param_t param = {};
};

ucp_request_param_t make_attr_param(uint32_t attrs);
ucp_request_param_t make_flags_param(uint32_t flags);
ucp_request_param_t make_datatype_param(ucp_datatype_t datatype);

using AmHandler = std::function<ucs_status_t(const Bytes &header, void *data, size_t length,
                                             const ucp_am_recv_param_t &param)>;

// A pair of nodes. The test fails if `log` has text that the test did not consume.
class UcpTest : public NodePair
{
protected:
    void TearDown() override;

    using NodePair::wait;
    ucs_status_t wait(const Op &op);
    // Returns when `b` has processed all frames that `a` has sent, and `a` has processed the
    // replies.
    void sync_nodes();
    // Progresses only `node`, for a few milliseconds.
    void progress_node(const Node &node);
    // Posts more data than the connection accepts at once, so later operations from `a` are queued.
    void fill_send_queue();

    // Tagged messages from `a` to `b`.
    void send(Op &op, const Buffer &buffer, ucp_tag_t tag);
    void send_sync(Op &op, const Buffer &buffer, ucp_tag_t tag);
    void receive(Op &op, const Buffer &buffer, ucp_tag_t tag, ucp_tag_t mask = FULL_MASK);
    // Starts a send and frees its request.
    void post_send(const Bytes &bytes, ucp_tag_t tag);
    // Waits for a message, and returns it.
    Bytes receive_message(ucp_tag_t tag, ucp_tag_t mask = FULL_MASK);
    bool has_unexpected(ucp_tag_t tag);
    void expect_transfers_work();

    void set_handler(const Node &node, unsigned id, AmHandler handler, uint32_t flags = 0);

    // Checks that `status` equals `expected` and that exactly one line, containing `substring`, was
    // logged.
    void expect_logged_status(ucs_status_t expected, ucs_status_t status, const char *substring);
    void expect_logged_status(ucs_status_t expected, ucs_status_ptr_t result,
                              const char *substring);

    LogCapture log;

private:
    std::deque<Bytes> posted_buffers;
    std::deque<AmHandler> handlers;
};

// Returns options with UCX_RNDV_THRESH=`size`.
Options make_rndv_options(const char *size);
Options make_thread_options(ucs_thread_mode_t mode, uint64_t extra_features = 0);

// Adds the names and values of the arguments to each failure in the scope.
#define TRACE(...) SCOPED_TRACE(test::format_values(#__VA_ARGS__, {__VA_ARGS__}))
std::string format_values(const char *names, std::initializer_list<size_t> values);

// Returns the transports under test for which `transport == name` is `is_equal`.
std::vector<std::string> filter_transports(bool is_equal, const char *name);

#define TEST_ON_TRANSPORTS(suite, transports)                        \
    GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(suite);            \
    INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(transports), \
                             [](const auto &each) { return each.param; })
#define TEST_BETWEEN_WORKERS(suite) \
    TEST_ON_TRANSPORTS(suite, test::filter_transports(false, "self"))
#define TEST_ON_SHARED_MEMORY(suite) TEST_ON_TRANSPORTS(suite, test::filter_transports(true, "sm"))

#define UCP_TEST_SUITE(suite)    \
    using suite = test::UcpTest; \
    TEST_ON_ALL_TRANSPORTS(suite)

} // namespace test

#endif
