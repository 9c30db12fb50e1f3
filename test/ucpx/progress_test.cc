// Automatic progress.
#include <ucp/api/ucpx.h>
#include <ucp/support.h>

#include <filesystem>
#include <fstream>
#include <poll.h>
#include <thread>

using namespace test;

namespace
{

struct ThreadStats {
    long switch_count = 0; // random and negative while a thread is running
    int thread_count = 0;
};

// Returns the totals over the progress threads of this process.
ThreadStats get_thread_stats()
{
    ThreadStats stats;

    for (const auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::ifstream status(task.path() / "status");
        std::string key, value;
        if (!(status >> key >> value) || value != "ferrule-auto")
            continue;
        stats.thread_count++;
        for (std::string line; std::getline(status, line);) {
            if (line.contains("ctxt_switches"))
                stats.switch_count += std::stol(line.substr(line.find(':') + 1));
            if (line.starts_with("State:\tR"))
                stats.switch_count = -1 - random();
        }
    }
    return stats;
}

class ProgressThread : public UcpTest
{
protected:
    void SetUp() override
    {
        ucpx_worker_params_t options = {.field_mask = UCPX_WORKER_PARAM_FIELD_FLAGS,
                                        .flags = UCPX_WORKER_FLAG_AUTO_PROGRESS};
        ucp_worker_params_t params = {};

        UcpTest::SetUp();
        for (const auto &node : {a, b}) {
            ucp_worker_destroy(node->worker);
            require_ok(ucpx_worker_create(node->context, &params, &options, &node->worker),
                       "ucpx_worker_create");
        }
        a_to_b = a->connect(b->get_address());
    }

    // Calls only ucp_request_check_status.
    static ucs_status_t wait_without_progress(ucs_status_ptr_t request)
    {
        return wait_request(request,
                            [] { std::this_thread::sleep_for(std::chrono::microseconds(50)); });
    }
};

} // namespace

TEST_ON_ALL_TRANSPORTS(ProgressThread);

TEST_P(ProgressThread, CompletesTransfersWithoutApplicationProgress)
{
    for (size_t length : FEW_SIZES) {
        TRACE(length);
        Bytes data = make_pattern(length), target(length), fetched(length);

        void *sent = ucp_tag_send_sync_nbx(a_to_b, data.data(), length, 1, &NO_ATTRS);
        ASSERT_OK(wait_without_progress(
            ucp_tag_recv_nbx(b->worker, target.data(), length, 1, FULL_MASK, &NO_ATTRS)));
        ASSERT_OK(wait_without_progress(sent));
        EXPECT_TRUE(target == data);
        if (length == 0)
            continue;

        Mapping mapping(*b, length, target.data());
        Key key = unpack_key(a_to_b, mapping.pack_key());
        ASSERT_OK(wait_without_progress(ucp_get_nbx(a_to_b, fetched.data(), length,
                                                    mapping.get_address(), key.get(), &NO_ATTRS)));
        EXPECT_TRUE(fetched == data);
    }
}

TEST_P(ProgressThread, TakesOverWhenTheApplicationStopsPolling)
{
    for (int round = 0; round < 5; round++) {
        progress_node(*a);
        progress_node(*b);
        void *sent = ucp_tag_send_sync_nbx(a_to_b, nullptr, 0, 1, &NO_ATTRS);
        ASSERT_OK(wait_without_progress(
            ucp_tag_recv_nbx(b->worker, nullptr, 0, 1, FULL_MASK, &NO_ATTRS)));
        ASSERT_OK(wait_without_progress(sent));
    }
}

TEST_P(ProgressThread, BlocksWhenIdleAndExitsWithItsWorker)
{
    expect_transfers_work();
    EXPECT_EQ(a == b ? 1 : 2, get_thread_stats().thread_count);
    spin_until(
        [] {
            long before = get_thread_stats().switch_count;
            std::this_thread::sleep_for(std::chrono::milliseconds(20));
            return get_thread_stats().switch_count == before;
        },
        [] {});
    a = b = nullptr;
    spin_until([] { return get_thread_stats().thread_count == 0; }, std::this_thread::yield);
}

// The progress thread consumes the events for which the application is blocked.
TEST_P(ProgressThread, WakesABlockedApplication)
{
    constexpr int ROUND_COUNT = 200;
    pollfd descriptor = {.fd = -1, .events = POLLIN};

    ASSERT_OK(ucp_worker_get_efd(b->worker, &descriptor.fd));
    std::thread sender([this] {
        for (int round = 0; round < ROUND_COUNT; round++) {
            std::this_thread::sleep_for(std::chrono::microseconds(round % 5 * 30));
            EXPECT_OK(
                wait_without_progress(ucp_tag_send_sync_nbx(a_to_b, nullptr, 0, 1, &NO_ATTRS)));
        }
    });
    for (int round = 0; round < ROUND_COUNT; round++) {
        EXPECT_OK(
            wait_request(ucp_tag_recv_nbx(b->worker, nullptr, 0, 1, FULL_MASK, &NO_ATTRS), [&] {
                if (ucp_worker_arm(b->worker) == UCS_OK) {
                    EXPECT_EQ(1, poll(&descriptor, 1, 30000));
                }
            }));
    }
    sender.join();
}
