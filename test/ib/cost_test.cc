// Sends whose instructions .ci/steps/rdma counts with callgrind. Each takes the fast path.
#include <uct/fixture.h>

using namespace test;

// Callgrind resets its counters at this function.
extern "C" __attribute__((noinline)) void start_counting()
{
    __asm__ volatile("");
}

namespace
{

constexpr uint64_t SEND_COUNT = 1024, BURST_SIZE = 16;

using CostUct = UctPair;
using CostUcp = NodePair;

} // namespace

TEST_ON_ALL_TRANSPORTS(CostUct);
TEST_ON_ALL_TRANSPORTS(CostUcp);

TEST_P(CostUct, ShortMessagesNeverLackResourcesIfTheReceiverProgresses)
{
    send(0);
    start_counting();
    for (uint64_t i = 1; i <= SEND_COUNT; i++) {
        ASSERT_OK(uct_ep_am_short(ep, AM_ID, i, &i, sizeof(i)));
        if (i % BURST_SIZE == 0) {
            progress_until([&] { return b->messages.size() > i; });
        }
    }
}

TEST_P(CostUcp, ShortMessagesNeedNoRequestIfTheReceiverProgresses)
{
    ASSERT_OK(wait(ucp_tag_send_nbx(a_to_b, nullptr, 0, 0, &NO_ATTRS)));
    start_counting();
    for (uint64_t i = 1, received; i <= SEND_COUNT; i++) {
        ASSERT_EQ(nullptr, ucp_tag_send_nbx(a_to_b, &i, sizeof(i), i, &NO_ATTRS));
        if (i % BURST_SIZE == 0) {
            ASSERT_OK(wait(
                ucp_tag_recv_nbx(b->worker, &received, sizeof(received), i, FULL_MASK, &NO_ATTRS)));
        }
    }
}
