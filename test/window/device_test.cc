// ucpx_device.h, compiled for the host. Host threads emulate GPU threads, and a team of them a
// thread block.
#include <ucp/api/ucpx_device.h>
#include <window/ranks.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

using namespace test;

using Context = const ucpx_group_context_t *;
using Team = ucpx_device_team_t;

static const ucpx_addr_t DATA = make_addr(UCPX_WINDOW_DATA, 0),
                         STATUS = make_addr(UCPX_WINDOW_STATUS, 0);
static const Team SINGLE_THREAD = ucpx_device_thread();
static const unsigned THREAD_COUNT = 3;

// Each thread gets the team of all, and a copy of the context.
static void launch_kernel(Rank &self, const std::function<void(Team, Context)> &kernel)
{
    Context original = ucpx_group_context(self.group);
    std::vector<uint64_t> copy(original->bytes / sizeof(uint64_t));
    auto context = static_cast<Context>(memcpy(copy.data(), original, original->bytes));
    ucpx_device_meeting_t team_state = {};
    std::vector<std::jthread> threads;

    for (unsigned thread = 0; thread < THREAD_COUNT; thread++)
        threads.emplace_back(kernel, Team{thread, THREAD_COUNT, &team_state}, context);
}

static ucpx_group_params_t make_kernel_params(Rank &self, size_t data_size = 4096)
{
    ucpx_group_params_t params = self.make_params(data_size);
    params.flags = UCPX_GROUP_FLAG_KERNEL;
    return params;
}

static std::vector<std::string> get_kernel_transports()
{
    std::vector<std::string> names = get_transports();
    std::erase_if(names, std::not_fn(supports_kernels));
    return names;
}

class Kernel : public MultiRankTest
{
};
INSTANTIATE_TEST_SUITE_P(, Kernel, testing::ValuesIn(get_kernel_transports()),
                         [](const auto &instance) { return instance.param; });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Kernel);

TEST(KernelGroup, IsRejectedIfKernelsCannotReachAllRanks)
{
    run_ranks(2, {make_settings("tcp")}, [](Rank &self) {
        ucpx_group_params_t params = make_kernel_params(self);
        LogCapture log;

        EXPECT_EQ(UCS_ERR_UNREACHABLE, ucpx_group_create(self.worker, &params, &self.group));
        EXPECT_EQ(1U, log.count_lines("send queues for kernels"));
        self.create_group(self.make_params());
        EXPECT_EQ(UCS_ERR_UNREACHABLE,
                  ucpx_device_put(SINGLE_THREAD, ucpx_group_context(self.group), self.next, "x", 1,
                                  DATA));
    });
}

// The data is inline, passes through one bounce slot or more than all slots, or is in a window.
TEST_P(Kernel, PutsAndGetsAnyLengthFromAnyBuffer)
{
    run(2, [](Rank &self) {
        const size_t half = 80000;

        self.create_group(make_kernel_params(self, 2 * half));
        for (size_t length : {1, 28, 29, 496, 497, 4100, 70001}) {
            for (int variant = 0; variant < 4; variant++) {
                bool uses_team = variant & 1, in_window = variant & 2;
                size_t offset = length % 7 * 4 + length % 2;
                Bytes heap(half), bytes = make_pattern(length, variant + self.rank);
                uint8_t *buffer = in_window ? self.get_local_pointer(DATA + half) : heap.data();

                memcpy(buffer, bytes.data(), length);
                launch_kernel(self, [&](Team team, Context context) {
                    if (!uses_team && team.thread > 0)
                        return;
                    team = uses_team ? team : SINGLE_THREAD;
                    EXPECT_OK(
                        ucpx_device_put(team, context, self.next, buffer, length, DATA + offset));
                    if (team.thread == 0)
                        memset(buffer, 0, length + 1);
                    EXPECT_OK(ucpx_device_quiet(team, context));
                    EXPECT_OK(
                        ucpx_device_get(team, context, self.next, buffer, length, DATA + offset));
                    EXPECT_EQ(0, memcmp(buffer, bytes.data(), length)) << length;
                    EXPECT_EQ(0, buffer[length]);
                });
                ASSERT_OK(ucpx_group_barrier(self.group));
                ASSERT_EQ(0, memcmp(self.get_local_pointer(DATA + offset),
                                    make_pattern(length, variant + self.previous).data(), length));
                ASSERT_OK(ucpx_group_barrier(self.group));
            }
        }
    });
}

static void exchange_signals(Rank &self, Team team, Context context, unsigned channel_index,
                             size_t length)
{
    const ucpx_addr_t data = DATA + channel_index * 2048, ready = STATUS + channel_index * 64,
                      consumed = ready + 8;

    for (unsigned round = 1; round <= 20; round++) {
        uint64_t value = 0;
        ASSERT_OK(ucpx_device_put_signal(team, context, self.next,
                                         make_pattern(length, round).data(), length, data, ready,
                                         UCPX_SIGNAL_ADD, round));
        ASSERT_OK(
            ucpx_device_wait_until(team, context, ready, UCPX_CMP_NE, 0, UCPX_WAIT_RESET, &value));
        EXPECT_EQ(round, value);
        EXPECT_EQ(0,
                  memcmp(self.get_local_pointer(data), make_pattern(length, round).data(), length));
        ASSERT_OK(ucpx_device_put_signal(team, context, self.previous, nullptr, 0, 0, consumed,
                                         UCPX_SIGNAL_SET, round));
        ASSERT_OK(ucpx_device_wait_until(team, context, consumed, UCPX_CMP_EQ, round, 0, nullptr));
    }
}

TEST_P(Kernel, DataIsVisibleBeforeItsSignal)
{
    run(2, [](Rank &self) {
        self.create_group(make_kernel_params(self, 4 * 2048));
        launch_kernel(self, [&](Team team, Context context) {
            exchange_signals(self, SINGLE_THREAD, context, team.thread, 8 + 300 * team.thread);
            exchange_signals(self, team, context, THREAD_COUNT, 2000);
        });
    });
}

TEST_P(Kernel, FenceOrdersPutsAndQuietDeliversThem)
{
    run(2, [](Rank &self) {
        const uint64_t count = 300; // more than a queue holds

        self.create_group(make_kernel_params(self, THREAD_COUNT * count * 8));
        launch_kernel(self, [&](Team team, Context context) {
            ucpx_addr_t row = DATA + team.thread * count * 8, latest = STATUS + team.thread * 8;
            for (uint64_t i = 1; i <= count; i++) {
                ASSERT_OK(
                    ucpx_device_put(SINGLE_THREAD, context, self.next, &i, 8, row + (i - 1) * 8));
                ucpx_device_fence(SINGLE_THREAD);
                ASSERT_OK(ucpx_device_put_signal(SINGLE_THREAD, context, self.next, nullptr, 0, 0,
                                                 latest, UCPX_SIGNAL_SET, i));
            }
            for (uint64_t value = 0; value < count;) {
                ASSERT_OK(ucpx_device_wait_until(SINGLE_THREAD, context, latest, UCPX_CMP_GT, value,
                                                 0, &value));
                ASSERT_EQ(value, *self.get_local_pointer<uint64_t>(row + (value - 1) * 8));
            }
            ASSERT_OK(ucpx_device_put(team, context, self.next, "last", 4, STATUS + 64));
            ASSERT_OK(ucpx_device_quiet(team, context));
        });
        self.allgather();
        EXPECT_STREQ("last", self.get_local_pointer<char>(STATUS + 64));
    });
}

// Each counter value is fetched exactly once, by an add or a compare-swap. A team performs one add.
static void increment_shared_counter(Rank &self)
{
    const uint64_t increment_count = 50,
                   total = self.rank_count * (THREAD_COUNT * increment_count + 1);
    std::atomic<uint64_t> sum = 0;

    launch_kernel(self, [&](Team team, Context context) {
        uint64_t old = 0;
        for (uint64_t i = 0; i < increment_count; i++, sum += old) {
            if (i % 10) {
                ASSERT_OK(ucpx_device_fetch_add(SINGLE_THREAD, context, 0, STATUS, 1, &old));
                continue;
            }
            for (uint64_t expected = ~old; expected != old;) {
                expected = old;
                ASSERT_OK(ucpx_device_compare_swap(SINGLE_THREAD, context, 0, STATUS, expected,
                                                   expected + 1, &old));
            }
        }
        ASSERT_OK(ucpx_device_fetch_add(team, context, 0, STATUS, 1, &old));
        if (team.thread == THREAD_COUNT - 1)
            sum += old;
    });
    ASSERT_OK(ucpx_device_fetch_add(SINGLE_THREAD, ucpx_group_context(self.group), 0, STATUS + 8,
                                    sum, nullptr));
    ASSERT_OK(ucpx_group_barrier(self.group));
    if (self.rank == 0) {
        EXPECT_EQ(total, *self.get_local_pointer<uint64_t>(STATUS));
        EXPECT_EQ(total * (total - 1) / 2, *self.get_local_pointer<uint64_t>(STATUS + 8));
    }
}

TEST_P(Kernel, AtomicsOfAllThreadsAndRanksAgree)
{
    run(3, [](Rank &self) {
        self.create_group(make_kernel_params(self));
        increment_shared_counter(self);
    });
}

TEST_P(Kernel, MappedAndRemoteRanksWorkTogether)
{
    run(3, [](Rank &self) {
        Node node({make_settings(self.rank < 2 ? "sm," + GetParam() : GetParam())});
        ucpx_group_params_t params = make_kernel_params(self);

        ASSERT_OK(ucpx_group_create(node.worker, &params, &self.group));
        EXPECT_EQ(self.rank == 0 || GetParam() == "sm",
                  self.resolve_address(self.next, DATA).pointer != nullptr);
        increment_shared_counter(self);
        exchange_signals(self, SINGLE_THREAD, ucpx_group_context(self.group), 1, 1000);
        EXPECT_OK(ucpx_group_destroy(std::exchange(self.group, nullptr)));
    });
}

TEST_P(Kernel, RejectsRanksAndAddressesOutsideTheGroup)
{
    run(2, [](Rank &self) {
        self.create_group(make_kernel_params(self));
        launch_kernel(self, [&](Team team, Context context) {
            char bytes[8] = "invalid";
            for (ucs_status_t status :
                 {ucpx_device_put(team, context, 2, bytes, 8, DATA),
                  ucpx_device_get(team, context, self.next, bytes, 8, DATA + 4089),
                  ucpx_device_put_signal(team, context, self.next, bytes, 8, DATA, STATUS + 4,
                                         UCPX_SIGNAL_SET, 1),
                  ucpx_device_put_signal(team, context, self.next, bytes, 8, 0, STATUS,
                                         UCPX_SIGNAL_SET, 1),
                  ucpx_device_fetch_add(team, context, self.next, STATUS + 4096, 1, nullptr),
                  ucpx_device_wait_until(team, context, STATUS, ucpx_cmp_t{}, 0, 0, nullptr)})
                EXPECT_EQ(UCS_ERR_INVALID_PARAM, status);
        });
        ASSERT_OK(ucpx_group_barrier(self.group));
        EXPECT_EQ(0U, *self.get_local_pointer<uint64_t>(DATA) |
                          *self.get_local_pointer<uint64_t>(STATUS));
    });
}

TEST_P(Kernel, WaitsAndQueuesFailWhenAMemberIsKilled)
{
    auto body = [](Rank &self) {
        LogCapture log;

        self.create_group(make_kernel_params(self));
        ASSERT_OK(ucpx_group_barrier(self.group));
        self.allgather();
        if (self.rank == 1)
            raise(SIGKILL);

        std::thread host([&] {
            EXPECT_LT(ucpx_wait_until(self.group, STATUS, UCPX_CMP_NE, 0, nullptr, nullptr),
                      UCS_OK);
        });
        launch_kernel(self, [&](Team team, Context context) {
            EXPECT_LT(ucpx_device_wait_until(team, context, STATUS, UCPX_CMP_NE, 0, 0, nullptr),
                      UCS_OK);
            ucs_status_t status = UCS_OK;
            while (GetParam() != "sm" && status == UCS_OK)
                status = ucpx_device_put(SINGLE_THREAD, context, 1, "x", 1, DATA);
            EXPECT_EQ(GetParam() == "sm" ? UCS_OK : UCS_ERR_ENDPOINT_TIMEOUT, status);
        });
        host.join();
        EXPECT_LT(ucpx_group_destroy(std::exchange(self.group, nullptr)), UCS_OK);
    };
    run(2, body, 128 + SIGKILL);
}
