// A worker that threads share.
#include <uct/fixture.h>

#include <thread>

using namespace test;

namespace
{

constexpr uint64_t THREAD_COUNT = 4, ROUND_COUNT = 300;

// The interface connects to itself, so each thread's progress calls also serve the other threads.
class UctThreads : public testing::TestWithParam<std::string>
{
protected:
    void retry_until_posted(const std::function<ssize_t()> &operation)
    {
        ssize_t status;
        spin_until([&] { return (status = operation()) != UCS_ERR_NO_RESOURCE; },
                   iface.get_progress_fn());
        EXPECT_GE(status, 0);
    }

    void flush(uct_ep_h ep)
    {
        spin_until([&] { return uct_ep_flush(ep, 0, nullptr) == UCS_OK; },
                   [&] { uct_iface_progress(iface.iface); });
    }

    // Messages share one endpoint. Word 0 counts rounds, and each thread has a word after it.
    void run_thread(uint64_t thread)
    {
        uct_ep_h private_ep = iface.connect(iface.get_address());
        uint64_t word_address = key.address + 8 * (1 + thread);

        for (uint64_t round = 0; round < ROUND_COUNT; round++) {
            Bytes number(8), actual;
            memcpy(number.data(), &round, 8);
            retry_until_posted(
                [&] { return uct_ep_am_short(shared_ep, AM_ID, thread, &round, 8); });
            retry_until_posted([&] {
                return uct_ep_atomic64_post(shared_ep, UCT_ATOMIC_OP_ADD, 1, key.address, key.rkey);
            });
            retry_until_posted([&] {
                return uct_ep_put_bcopy(private_ep, pack_bytes, &number, word_address, key.rkey);
            });
            EXPECT_OK(uct_ep_fence(private_ep, 0));
            retry_until_posted([&] {
                return uct_ep_get_bcopy(private_ep, unpack_bytes, &actual, 8, word_address,
                                        key.rkey, nullptr);
            });
            flush(private_ep);
            EXPECT_TRUE(number == actual);
        }
        uct_ep_destroy(private_ep);
    }

    Iface iface{GetParam(), UCS_THREAD_MODE_MULTI};
    Memory memory{iface, 8 * (1 + THREAD_COUNT)};
    Key key{iface, memory.pack_remote_info()};
    uct_ep_h shared_ep = iface.connect(iface.get_address());
};

TEST_ON_ALL_TRANSPORTS(UctThreads);

TEST_P(UctThreads, ShareAWorkerAndAnEndpoint)
{
    std::vector<std::thread> threads;
    for (uint64_t thread = 0; thread < THREAD_COUNT; thread++)
        threads.emplace_back([this, thread] { run_thread(thread); });
    for (std::thread &thread : threads)
        thread.join();
    flush(shared_ep);
    spin_until([&] { return iface.messages.size() == THREAD_COUNT * ROUND_COUNT; },
               iface.get_progress_fn());

    std::vector<uint64_t> next(THREAD_COUNT);
    for (const Bytes &message : iface.messages) {
        uint64_t words[2];
        memcpy(words, message.data(), sizeof(words));
        ASSERT_EQ(next.at(words[0])++, words[1]);
    }
    EXPECT_EQ(THREAD_COUNT * ROUND_COUNT, *reinterpret_cast<uint64_t *>(memory.data));
}

} // namespace
