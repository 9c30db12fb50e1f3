// Containers and resource exhaustion.
#include <failure/support.h>

#include <fcntl.h>
#include <fstream>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>

using namespace test;

static const Settings LOCAL = {{"NET_DEVICES", "lo"}};

static void deny_cma()
{
    forbid_system_call(SYS_process_vm_readv);
}

// Sends messages of each protocol in both directions, from the heap and from allocated memory. The
// sender pauses its progress, which triggers CMA reads by the receiver.
static void exchange_messages(const ControlSocket &control, bool sends_first,
                              const Callback &between_rounds)
{
    constexpr size_t MAX_LENGTH = 2 * MIB;
    Rank rank(LOCAL);
    control.send(rank.get_address());
    ucp_ep_h ep = rank.connect(control.receive());
    EXPECT_EQ("sm/memory", get_transport_name(ep));

    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = MAX_LENGTH,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t allocated = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memory;
    ASSERT_OK(ucp_mem_map(rank.context, &params, &memory));
    ASSERT_OK(ucp_mem_query(memory, &allocated));

    Bytes heap(MAX_LENGTH);
    const Bytes expected = make_pattern(MAX_LENGTH);
    for (void *buffer : {(void *)heap.data(), allocated.address, (void *)heap.data()}) {
        for (size_t length : {size_t{8}, size_t{50000}, MAX_LENGTH}) {
            for (bool sends : {sends_first, !sends_first}) {
                memset(buffer, 0, length);
                if (sends)
                    memcpy(buffer, expected.data(), length);
                void *request =
                    sends ? ucp_tag_send_nbx(ep, buffer, length, 1, &NO_ATTRS)
                          : ucp_tag_recv_nbx(rank.worker, buffer, length, 1, FULL_MASK, &NO_ATTRS);
                if (sends && length == MAX_LENGTH)
                    usleep(2000);
                ASSERT_OK(rank.wait(request));
                ASSERT_EQ(0, memcmp(buffer, expected.data(), length));
            }
        }
        between_rounds();
    }
    control.send();
    control.receive(rank.progress);
}

// `setup_both` runs before the two ranks start; `setup_second` then restricts only the second rank.
static void run_pair(
    const Callback &setup_both, const Callback &setup_second,
    const Callback &between_rounds = [] {})
{
    run_isolated([&] {
        LogCapture log;
        setup_both();
        Process peer([&](ControlSocket &parent) {
            setup_second();
            // Only a child enters a new pid namespace.
            EXPECT_EQ(0, Process([&](ControlSocket &) {
                             exchange_messages(parent, false, between_rounds);
                         }).join());
        });
        exchange_messages(peer, true, between_rounds);
        EXPECT_EQ(0, peer.join());
        EXPECT_EQ("", log.get_text());
    });
}

static void do_nothing() {}

TEST(Container, DevShmMayBeTinyFullOrAbsent)
{
    for (const char *command :
         {"mount -t tmpfs -o size=4k none /dev/shm",
          "mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero >/dev/shm/full",
          "mount -t tmpfs none /dev"}) {
        run_pair(
            [&] {
                ASSERT_EQ(0, unshare(CLONE_NEWNS));
                run_shell(std::string("mount --make-rprivate / && ") + command);
            },
            do_nothing);
    }
}

TEST(Container, NamespacesMayDiffer)
{
    for (int flags : {CLONE_NEWPID, CLONE_NEWIPC, CLONE_NEWUSER,
                      CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWUTS})
        run_pair(do_nothing, [&] { ASSERT_TRUE(enter_namespaces(flags)); });
}

TEST(Container, UnprivilegedUserMayHaveAUserNamespace)
{
    run_pair(drop_privileges, do_nothing);
    run_pair(drop_privileges, [] { ASSERT_TRUE(enter_namespaces(CLONE_NEWUSER)); });
}

TEST(Container, CmaMayBeDeniedFromTheStartOrLater)
{
    run_pair(deny_cma, do_nothing);
    run_pair(do_nothing, do_nothing, deny_cma);
}

TEST(Container, OtherUserIsReachedByTcp)
{
    if (geteuid() != 0)
        GTEST_SKIP() << "only root can become another user";

    Rank rank(LOCAL);
    Process peer([&](ControlSocket &parent) {
        drop_privileges();
        Rank other(LOCAL);
        parent.send(other.get_address());
        other.echo_messages(other.connect(parent.receive()), parent);
    });
    peer.send(rank.get_address());
    ucp_ep_h ep = rank.connect(peer.receive());
    rank.ping(ep, MIB);
    EXPECT_EQ("tcp/lo", get_transport_name(ep));
}

// Sets the soft limit of a resource during its lifetime.
class ScopedRlimit
{
public:
    ScopedRlimit(int limited_resource, rlim_t value) : resource(limited_resource)
    {
        getrlimit(resource, &old);
        rlimit lower = {.rlim_cur = value, .rlim_max = old.rlim_max};
        setrlimit(resource, &lower);
    }
    ScopedRlimit(const ScopedRlimit &) = delete;
    ~ScopedRlimit()
    {
        setrlimit(resource, &old);
    }

private:
    int resource;
    rlimit old;
};

static int get_lowest_free_fd()
{
    int fd = dup(0);
    close(fd);
    return fd;
}

class ResourceLimit : public TransportTest
{
protected:
    LogCapture log;
};

TEST_ON_SM_AND_TCP(ResourceLimit);

// Each round allows one more descriptor, so each call that creates a descriptor fails in some
// round.
TEST_P(ResourceLimit, DescriptorExhaustionIsAnErrorThatNamesTheLimit)
{
    Rank rank(settings);
    size_t initial_count = count_open_fds();
    int failure_count = 0;

    for (bool done = false; !done; failure_count += !done) {
        ASSERT_LT(failure_count, 50);
        ucp_worker_params_t params = {};
        ucp_worker_h worker = nullptr;
        Bytes address = rank.get_address();
        ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                     .address = reinterpret_cast<ucp_address_t *>(address.data())};
        ucp_ep_h ep;
        ucs_status_t status;
        {
            ScopedRlimit limit(RLIMIT_NOFILE, get_lowest_free_fd() + failure_count);
            if ((status = ucp_worker_create(rank.context, &params, &worker)) == UCS_OK)
                status = ucp_ep_create(worker, &ep_params, &ep);
        }
        if (!(done = status == UCS_OK)) {
            EXPECT_EQ(UCS_ERR_EXCEEDS_LIMIT, status);
            EXPECT_NE(std::string::npos, log.take_text().find("ulimit -n"));
        }
        if (worker)
            ucp_worker_destroy(worker);
        EXPECT_EQ(initial_count, count_open_fds());
    }
    EXPECT_GE(failure_count, 3);
}

TEST_P(ResourceLimit, DescriptorExhaustionOnlyDelaysAPeer)
{
    for (int spare_fd_count = 0; spare_fd_count <= (GetParam() == "sm"); spare_fd_count++) {
        Rank rank(settings), other(settings);
        Bytes out = make_pattern(100), in(100);
        EXPECT_OK(other.wait(other.send(other.connect(rank.get_address()), out)));
        void *receive_request = rank.receive(in);
        {
            ScopedRlimit limit(RLIMIT_NOFILE, get_lowest_free_fd() + spare_fd_count);
            EXPECT_FALSE(rank.wait_until(30, [&] { return is_completed(receive_request); }));
        }
        EXPECT_EQ(1, log.count_lines("ulimit -n"));
        log.take_text();
        EXPECT_OK(rank.wait(receive_request));
        EXPECT_EQ(out, in);
    }
}

// The kernel counts descriptors in flight against an ordinary user's `ulimit -n`.
TEST(UnprivilegedLimit, ConnectionsWaitAtTheLimitOfDescriptorsInFlight)
{
    Process user([](ControlSocket &) {
        constexpr int COUNT = 6, TARGET_COUNT = 12;
        drop_privileges();
        ScopedRlimit limit(RLIMIT_NOFILE, 60);
        std::vector<std::unique_ptr<Process>> targets, senders;
        std::vector<Bytes> addresses;

        for (int i = 0; i < TARGET_COUNT; i++) {
            targets.push_back(std::make_unique<Process>([](ControlSocket &parent) {
                Rank rank({{"TLS", "sm"}});
                Bytes in(8);
                parent.send(rank.get_address());
                parent.receive();
                for (int j = 0; j < COUNT; j++)
                    EXPECT_OK(rank.wait(rank.receive(in)));
            }));
            addresses.push_back(targets.back()->receive());
        }
        for (int i = 0; i < COUNT; i++) {
            senders.push_back(std::make_unique<Process>([&](ControlSocket &parent) {
                Rank rank({{"TLS", "sm"}});
                Bytes out(8);
                std::vector<void *> sends;
                for (const Bytes &address : addresses)
                    sends.push_back(rank.send(rank.connect(address), out));
                parent.send();
                for (void *sent : sends)
                    EXPECT_OK(rank.wait(sent));
            }));
            senders.back()->receive();
        }
        for (auto &target : targets)
            target->send();
        for (auto *group : {&senders, &targets}) {
            for (auto &process : *group)
                EXPECT_EQ(0, process->join());
        }
    });
    EXPECT_EQ(0, user.join());
}

// Allocates the heap's free blocks, which would otherwise be available beyond the limit.
static void exhaust_heap()
{
    static void *blocks;

    for (void *block; (block = malloc(4000)); blocks = block)
        memcpy(block, &blocks, sizeof(blocks));
}

static void flood_limited_receiver(const Settings &settings, size_t size)
{
    const uint64_t count = 16 * MIB / size;
    LogCapture log;
    Process receiver([&](ControlSocket &parent) {
        Rank other(settings);
        Bytes in(size);
        size_t pages;
        parent.send(other.get_address());
        std::ifstream("/proc/self/statm") >> pages;
        {
            ScopedRlimit no_headroom(RLIMIT_AS, pages * getpagesize());
            exhaust_heap();
            ScopedRlimit limit(RLIMIT_AS, pages * getpagesize() + 4 * MIB);
            for (int i = 0; i < 20000 && !parent.is_readable(1); i++) {
                for (int j = 0; j < 100; j++)
                    other.progress();
            }
        }
        for (uint64_t i = 0; i < count; i++) {
            ASSERT_OK(other.wait(other.receive(in)));
            ASSERT_EQ(0, memcmp(in.data(), &i, sizeof(i)));
        }
    });
    Rank rank(settings);
    ucp_ep_h ep = rank.connect(receiver.receive());

    Bytes out(size);
    bool is_notified = false;
    for (uint64_t i = 0; i < count; i++) {
        memcpy(out.data(), &i, sizeof(i));
        ASSERT_OK(wait_request(rank.send(ep, out), [&] {
            rank.progress();
            if (!is_notified && (is_notified = log.count_lines() > 0))
                receiver.send();
        }));
    }
    EXPECT_OK(rank.close(ep));
    EXPECT_EQ(0, receiver.join());
    EXPECT_GE(log.count_lines("ulimit -v"), 1);
    EXPECT_LE(log.count_lines(), 3);
}

// Short and long unexpected messages use different allocators.
TEST_P(ResourceLimit, MemoryExhaustionPausesTheSenderAndLosesNothing)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "a sanitizer cannot run under a limit on address space";
#endif
    flood_limited_receiver(settings, 1000);
    flood_limited_receiver(settings, 4000);
}

static thread_local int yield_count;

// Interposes the C library's function.
extern "C" int sched_yield() noexcept
{
    yield_count++;
    return syscall(SYS_sched_yield);
}

// On one core each round trip needs a context switch. A rank that does not yield gets that switch
// only at the end of its time slice.
TEST(Oversubscription, TwoRanksOnOneCoreYieldToEachOther)
{
    Process pinned([](ControlSocket &) {
        constexpr int ROUND_COUNT = 100;
        cpu_set_t cpu_set = {};
        CPU_SET(sched_getcpu(), &cpu_set);
        ASSERT_EQ(0, sched_setaffinity(0, sizeof(cpu_set), &cpu_set));

        Rank rank(LOCAL);
        Bytes address = rank.get_address(), data(8);
        Process peer([&](ControlSocket &parent) {
            Rank other(LOCAL);
            ucp_ep_h reverse_ep = other.connect(address);
            for (parent.send(other.get_address());;) {
                other.wait(other.receive(data));
                other.wait(other.send(reverse_ep, data));
            }
        });
        ucp_ep_h ep = rank.connect(peer.receive());

        int yielding_round_count = 0;
        for (int i = 0; i < ROUND_COUNT; i++) {
            yield_count = 0;
            rank.ping(ep);
            yielding_round_count += yield_count > 0;
        }
        EXPECT_GT(yielding_round_count, ROUND_COUNT / 2);
    });
    EXPECT_EQ(0, pinned.join());
}
