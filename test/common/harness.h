// Fixtures and helpers for tests of the public UCP API.
#ifndef TEST_HARNESS_H
#define TEST_HARNESS_H

#include <common/process.h>
#include <ucp/api/ucp.h>

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#define ASSERT_OK(call) ASSERT_EQ(UCS_OK, call)
#define EXPECT_OK(call) EXPECT_EQ(UCS_OK, call)

void PrintTo(ucs_status_t status, std::ostream *stream);

namespace test
{

using Settings = std::map<std::string, std::string>; // names without UCX_

constexpr ucp_tag_t FULL_MASK = ~ucp_tag_t{0};
constexpr uint64_t ALL_FEATURES = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM |
                                  UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64;
extern const ucp_request_param_t NO_ATTRS;

// Returns `length` bytes, each a function of its offset and of `seed`.
Bytes make_pattern(size_t length, unsigned seed = 1);

// Throws an exception that names `operation` unless `status` is UCS_OK.
void require_ok(ucs_status_t status, const char *operation);

// The names in FERRULE_TEST_TRANSPORTS, or else all that need no device.
std::vector<std::string> get_transports();

// Returns settings that allow only `transport`, on the loopback device.
Settings make_settings(const std::string &transport);

// Whether the NIC executes puts and gets on `transport`. A remote access error then fails the
// connection.
bool has_hardware_rma(const std::string &transport);

struct Options {
    Settings settings;
    uint64_t features = ALL_FEATURES;
    ucs_thread_mode_t thread_mode = UCS_THREAD_MODE_SINGLE;
};

// A context with one worker.
class Node
{
public:
    explicit Node(const Options &options);
    Node(const Node &) = delete;
    ~Node();

    Bytes get_address() const;
    ucp_ep_h connect(const Bytes &address, ucp_ep_params_t params = {}) const;

    ucp_context_h context = nullptr;
    ucp_worker_h worker = nullptr;
};

// Calls `step` until `request` completes, frees the request, and returns its status.
ucs_status_t wait_request(ucs_status_ptr_t request, const std::function<void()> &step);

// Two nodes in this process, with an endpoint each way. On `self` they are one node.
// Run a suite on every transport with TEST_ON_ALL_TRANSPORTS.
class NodePair : public testing::TestWithParam<std::string>
{
protected:
    void SetUp() override;

    // Creates new nodes and endpoints. `options.settings` extends the transport's settings.
    void open_nodes(Options options = {});
    void progress();
    void progress_until(const std::function<bool()> &done);
    ucs_status_t wait(ucs_status_ptr_t request);

    std::shared_ptr<Node> a, b;
    ucp_ep_h a_to_b = nullptr, b_to_a = nullptr;
};

#define TEST_ON_ALL_TRANSPORTS(suite)                                            \
    INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(test::get_transports()), \
                             [](const auto &info) { return info.param; })

} // namespace test

#endif
