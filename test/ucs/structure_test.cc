// Containers, pools, the arena, the lock and the event loop.
#include <common/harness.h>

extern "C" {
#include <ucs/arch/copy_profile.h>
#include <ucs/async/loop.h>
#include <ucs/datastruct/ids.h>
#include <ucs/datastruct/map.h>
#include <ucs/memory/arena.h>
#include <ucs/memory/pool.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/lock.h>
}

#include <algorithm>
#include <fcntl.h>
#include <random>
#include <sys/eventfd.h>
#include <thread>
#include <unistd.h>

using namespace test;

TEST(Copy, CopiesExactlyEachLength)
{
    for (size_t length = 0; length < 70; length++) {
        Bytes source = make_pattern(length), target(length + 2), expected = source;
        expected.insert(expected.begin(), 0);
        expected.push_back(0);
        ucs_copy(&target[1], source.data(), length);
        EXPECT_TRUE(target == expected) << length;
    }
}

// The vector loops are tested on each CPU that supports them, even if its profile does not select
// them.
class LongCopy : public testing::Test
{
protected:
    LongCopy()
    {
#ifdef __x86_64__
        static constexpr ucs_copy_profile_t vector_profile = {.use_vector_loops = true,
                                                              .max_vector_length = SIZE_MAX};
        if (__builtin_cpu_supports("avx2"))
            ucs_copy_profile = &vector_profile;
#endif
    }

    ~LongCopy() override
    {
        ucs_copy_profile = original_profile;
    }

    const ucs_copy_profile_t *const original_profile = ucs_copy_profile;
};

TEST_F(LongCopy, CopiesAtAnyAlignmentInEachMode)
{
    Bytes source = make_pattern(UCS_COPY_LONG + 256);

    for (ucs_copy_mode_t mode : {UCS_COPY_PLAIN, UCS_COPY_UNCACHED, UCS_COPY_TO_RING,
                                 UCS_COPY_TO_BUFFER, UCS_COPY_NON_TEMPORAL}) {
        for (size_t start = 0; start < UCS_CACHE_LINE; start++) {
            for (size_t length = UCS_COPY_LONG; length < UCS_COPY_LONG + 130; length++) {
                Bytes target(source.size()), expected = target;
                std::copy_n(&source[start % 3], length, &expected[start]);
                ucs_copy_long(&target[start], &source[start % 3], length, mode);
                ASSERT_TRUE(target == expected) << length << " bytes at " << start << ", " << mode;
            }
        }
    }
}

TEST_F(LongCopy, CopiesBlocksInEitherOrder)
{
    for (size_t length : {1, 65536, 67583, 67584, 300001}) {
        for (bool backwards : {false, true}) {
            Bytes source = make_pattern(length), target(length + 2), expected = target;
            std::copy_n(source.begin(), length, &expected[1]);
            ucs_copy_in_blocks((char *)&target[1], (const char *)source.data(), length, backwards);
            EXPECT_TRUE(target == expected) << length << ", " << backwards;
        }
    }
}

TEST(Range, DoesNotWrapAround)
{
    EXPECT_TRUE(ucs_range_contains(10, 5, 10, 5) && ucs_range_contains(10, 5, 15, 0));
    EXPECT_FALSE(ucs_range_contains(10, 5, 9, 1) || ucs_range_contains(10, 5, 11, 5) ||
                 ucs_range_contains(10, 5, 11, UINT64_MAX) || ucs_range_contains(10, 5, 16, 0));
}

TEST(List, KeepsItsOrderThroughRemovalAndSplicing)
{
    struct Item {
        char name;
        ucs_list_t link;
    } items[] = {{'a'}, {'b'}, {'c'}, {'d'}};
    ucs_list_t first, second;
    std::string names;

    ucs_list_init(&first);
    ucs_list_init(&second);
    ucs_list_append(&first, &items[1].link);
    ucs_list_prepend(&first, &items[0].link);
    ucs_list_splice(&first, &second);
    ucs_list_append(&second, &items[2].link);
    ucs_list_append(&second, &items[3].link);
    ucs_list_splice(&first, &second);
    ucs_list_for_each(Item, item, &first, link) {
        names += item->name;
        ucs_list_detach(&item->link);
    }
    EXPECT_EQ("abcd", names);
    EXPECT_TRUE(ucs_list_is_empty(&first) && ucs_list_is_empty(&second));
}

TEST(Map, AgreesWithStdMap)
{
    std::mt19937_64 random(1);
    std::map<uint64_t, void *> model;
    ucs_map_t map = {};

    for (uintptr_t i = 1; i < 50000; i++) {
        uint64_t key = random() % (i / 16 + 1) << (i % 2 ? 52 : 0);
        ASSERT_EQ(model.contains(key) ? model[key] : nullptr, ucs_map_get(&map, key));
        if (random() % 2) {
            ASSERT_OK(ucs_map_put(&map, key, model[key] = reinterpret_cast<void *>(i)));
        } else {
            model.erase(key);
            ucs_map_remove(&map, key);
        }
    }
    size_t count = 0;
    for (size_t cursor = 0; ucs_map_get_next(&map, &cursor);)
        count++;
    EXPECT_TRUE(count == model.size() && count == map.count);
    ucs_map_cleanup(&map);
}

TEST(Ids, IncreaseAndAreNeverReused)
{
    ucs_ids_t ids = {};
    std::vector<uint64_t> issued_ids = {0};
    char objects[300];

    for (size_t i = 1; i < sizeof(objects); i++) {
        issued_ids.push_back(ucs_ids_add(&ids, &objects[i]));
        ASSERT_GT(issued_ids[i], issued_ids[i - 1]);
        if (i % 3)
            ucs_ids_remove(&ids, issued_ids[i]);
    }
    for (size_t i = 0; i < issued_ids.size(); i++)
        EXPECT_TRUE(ucs_ids_find(&ids, issued_ids[i]) == (i % 3 || !i ? nullptr : &objects[i]))
            << i;
    EXPECT_EQ(nullptr, ucs_ids_find(&ids, UINT64_MAX));
    ucs_ids_cleanup(&ids);
}

TEST(Pool, InitializesEachObjectOnceAndPreservesItsUserArea)
{
    static int live;
    ucs_pool_params_t params = {
        .object_size = 100,
        .scratch_size = 16,
        .init = [](void *user_area) { *static_cast<int *>(user_area) = ++live; },
        .cleanup = [](void *) { live--; }};
    std::map<char *, int> objects;
    ucs_pool_t pool;

    ucs_pool_init(&pool, &params);
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < 3000; i++) {
            char *object = static_cast<char *>(ucs_pool_get(&pool));
            int user_area = *reinterpret_cast<int *>(object + 16);
            ASSERT_EQ(0, reinterpret_cast<uintptr_t>(object) % UCS_CACHE_LINE);
            ASSERT_EQ(objects.emplace(object, user_area).first->second, user_area);
            ASSERT_TRUE(!UCS_DEBUG_BUILD || uint8_t(object[15]) == UCS_POOL_POISON);
            memset(object, 0, 16);
        }
        ASSERT_EQ(3000, objects.size());
        for (auto [object, user_area] : objects)
            ucs_pool_put(&pool, object);
    }
    ucs_pool_cleanup(&pool);
    EXPECT_EQ(0, live);
}

TEST(Arena, SharesABlockUntilItIsFreedAndNeverReusesIt)
{
    ucs_arena_t arena;
    ucs_arena_block_t block, view, replacement, unused;

    ucs_arena_init(&arena);
    ASSERT_OK(ucs_arena_alloc(&arena, 10, nullptr, &block));
    ASSERT_TRUE(ucs_arena_attach(getpid(), &block.ref, &view));
    view.data[9] = 7;
    EXPECT_TRUE(block.data[9] == 7 && ucs_arena_is_live(&view));

    ucs_arena_ref_t too_long = block.ref;
    too_long.length *= 2;
    EXPECT_FALSE(ucs_arena_attach(getpid(), &too_long, &unused));

    ucs_arena_free(&arena, &block);
    ASSERT_OK(ucs_arena_alloc(&arena, 10, nullptr, &replacement));
    view.data[9] = 8;
    EXPECT_TRUE(replacement.data[9] == 0 && !ucs_arena_is_live(&view));
    EXPECT_FALSE(ucs_arena_attach(getpid(), &view.ref, &unused));
    ucs_arena_detach(&view);
    ucs_arena_free(&arena, &replacement);
    ucs_arena_cleanup(&arena);
}

TEST(Descriptors, ForkedChildClosesLibraryDescriptors)
{
    int library_fd = ucs_fd_own(eventfd(0, 0)), user_fd = eventfd(0, 0);
    unsigned generation = ucs_get_fork_generation();

    Process child([&](ControlSocket &) {
        EXPECT_TRUE(fcntl(library_fd, F_GETFD) < 0 && fcntl(user_fd, F_GETFD) >= 0);
        EXPECT_NE(generation, ucs_get_fork_generation());
    });
    EXPECT_EQ(0, child.join());
    ucs_fd_close(library_fd);
    close(user_fd);
}

TEST(Lock, IsReentrantAndExcludesThreadsDuringBiasRevocation)
{
    constexpr int ROUND_COUNT = 2000;

    for (int attempt = 0; attempt < 30; attempt++) {
        ucs_lock_t lock;
        volatile int count = 0;
        auto work = [&] {
            for (int i = 0; i < ROUND_COUNT; i++) {
                ucs_lock_acquire(&lock);
                int old_count = count;
                ucs_lock_acquire(&lock);
                if (i == attempt)
                    std::this_thread::yield();
                ucs_lock_release(&lock);
                count = old_count + 1;
                ucs_lock_release(&lock);
            }
        };

        ucs_lock_init(&lock);
        std::thread first(work), second(work);
        work();
        first.join();
        second.join();
        ucs_lock_cleanup(&lock);
        ASSERT_EQ(3 * ROUND_COUNT, count);
    }
}

TEST(Loop, TimerFiresOnceAfterItsDelayAndWakesABlockedThread)
{
    static int fired;
    ucs_timer_t timer = {.expired = [](ucs_timer_t *) -> unsigned { return ++fired; }},
                stopped = timer;
    uint64_t start = ucs_now();
    epoll_event event;
    ucs_loop_t loop;

    ASSERT_OK(ucs_loop_init(&loop));
    ucs_timer_start(&loop, &stopped, 0);
    ucs_timer_start(&loop, &timer, UCS_SEC * 1000);
    ucs_timer_start(&loop, &timer, 3 * UCS_MSEC);
    ucs_timer_stop(&stopped);
    spin_until([&] { return ucs_loop_progress(&loop); },
               [&] {
                   if (ucs_loop_arm(&loop) == UCS_OK) {
                       ASSERT_EQ(1, epoll_wait(loop.epoll_fd, &event, 1, 60000));
                   }
               });
    EXPECT_GE(ucs_now() - start, 3 * UCS_MSEC);
    EXPECT_TRUE(fired == 1 && ucs_loop_check(&loop) == 0);
    ucs_loop_cleanup(&loop);
}

TEST(Loop, TimersFireInDeadlineOrderAfterRandomStartsAndStops)
{
    static std::vector<ucs_timer_t *> fired;
    std::vector<ucs_timer_t> timers(
        2000, {[](ucs_timer_t *timer) -> unsigned { return fired.push_back(timer), 1; }});
    std::mt19937 generator(1);
    ucs_loop_t loop;

    ASSERT_OK(ucs_loop_init(&loop));
    for (int iteration = 0; iteration < 20000; iteration++) {
        ucs_timer_t *timer = &timers[generator() % timers.size()];
        if (generator() % 3 == 0)
            ucs_timer_stop(generator() % 2 && loop.timers ? loop.timers : timer);
        else
            ucs_timer_start(&loop, timer, generator() % (20 * UCS_MSEC));
    }

    std::vector<ucs_timer_t> before = timers;
    size_t running_count = std::ranges::count_if(timers, &ucs_timer_t::deadline);
    fired.clear();
    spin_until([&] { return !loop.timers; }, [&] { ucs_loop_progress(&loop); });
    EXPECT_EQ(running_count, fired.size());
    EXPECT_EQ(0, std::ranges::count_if(timers, &ucs_timer_t::deadline));
    EXPECT_TRUE(std::ranges::is_sorted(
        fired, {}, [&](ucs_timer_t *timer) { return before[timer - timers.data()].deadline; }));
    ucs_loop_cleanup(&loop);
}

TEST(Loop, LazyTimerNeedsNoTimerFdAndFiresOncePerCheckIfRestarted)
{
    static ucs_loop_t loop;
    ucs_timer_t timer = {
        .expired = [](ucs_timer_t *self) -> unsigned { return ucs_timer_start(&loop, self, 0), 1; },
        .lazy = true};
    unsigned work = 0;

    ASSERT_OK(ucs_loop_init(&loop));
    ucs_timer_start(&loop, &timer, 0);
    ASSERT_OK(ucs_loop_arm(&loop));
    EXPECT_EQ(-1, loop.timer_fd.fd);
    spin_until([&] { return work > 0; }, [&] { work = ucs_loop_check(&loop); });
    EXPECT_EQ(1U, work);
    ucs_timer_stop(&timer);
    ucs_loop_cleanup(&loop);
}

TEST(Loop, HandlerClosedByAnotherIsNotCalled)
{
    static ucs_loop_t loop;
    static ucs_fd_handler_t fd_handlers[2];
    unsigned work = 0;

    ASSERT_OK(ucs_loop_init(&loop));
    for (ucs_fd_handler_t &fd_handler : fd_handlers) {
        fd_handler = {[](ucs_fd_handler_t *, uint32_t) {
                          for (ucs_fd_handler_t &other_handler : fd_handlers)
                              ucs_fd_handler_close(&loop, &other_handler);
                          return 1U;
                      },
                      ucs_fd_own(eventfd(1, 0))};
        ASSERT_OK(ucs_fd_handler_set(&loop, &fd_handler, EPOLLIN));
    }
    EXPECT_EQ(UCS_ERR_BUSY, ucs_loop_arm(&loop));
    spin_until([&] { return work > 0; }, [&] { work = ucs_loop_progress(&loop); });
    EXPECT_EQ(1, work);
    ucs_loop_cleanup(&loop);
}
