#include <libfabric/fabric_endpoint.h>

#include <atomic>
#include <csignal>
#include <thread>

using namespace test;

static constexpr size_t SIZES[] = {0, 9, 3000, 50001, 600001};

INSTANTIATE_TEST_SUITE_P(, Provider, testing::Values("sm", "tcp"),
                         [](const auto &each) { return each.param; });

TEST(ProviderInfo, ReturnsOnlyTheRequestedPrimaryCapabilities)
{
    Info info = query_provider([](fi_info &hints) {
        hints.caps = FI_TAGGED | FI_SEND;
        hints.domain_attr->mr_mode = 0;
        hints.domain_attr->threading = FI_THREAD_DOMAIN;
    });

    ASSERT_TRUE(info);
    EXPECT_EQ(FI_TAGGED | FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM, info->caps);
    EXPECT_EQ(0, info->domain_attr->mr_mode);
    EXPECT_EQ(FI_THREAD_DOMAIN, info->domain_attr->threading);
}

TEST(ProviderInfo, RejectsUnsupportedHints)
{
    EXPECT_TRUE(query_provider(nullptr));
    EXPECT_FALSE(query_provider([](fi_info &hints) { hints.ep_attr->type = FI_EP_MSG; }));
    EXPECT_FALSE(query_provider([](fi_info &hints) { hints.caps |= FI_RMA_EVENT; }));
    EXPECT_FALSE(query_provider([](fi_info &hints) { hints.tx_attr->msg_order = FI_ORDER_RAW; }));
    EXPECT_FALSE(query_provider([](fi_info &hints) { hints.tx_attr->inject_size = 1 << 20; }));
    EXPECT_FALSE(query_provider([](fi_info &hints) { hints.ep_attr->mem_tag_format = ~0UL; }));
    EXPECT_FALSE(query_provider([](fi_info &hints) { hints.domain_attr->mr_mode = FI_MR_LOCAL; }));
    EXPECT_FALSE(query_provider([](fi_info &hints) { hints.addr_format = FI_SOCKADDR_IN; }));
}

TEST(ProviderInfo, ServesEveryApiVersionOfTheLoadedLibrary)
{
    for (uint32_t version : {FI_VERSION(1, 5), FI_VERSION(1, 17), static_cast<int>(fi_version())}) {
        Info info =
            query_provider([=](fi_info &hints) { hints.fabric_attr->api_version = version; });
        ASSERT_TRUE(info) << FI_MAJOR(version) << "." << FI_MINOR(version);
        EXPECT_EQ(version, info->fabric_attr->api_version);
    }
}

TEST(ProviderInfo, RejectsPeerGroups)
{
#if FI_MAJOR_VERSION > 1
    EXPECT_FALSE(query_provider([](fi_info &hints) { hints.domain_attr->max_group_id = 1; }));
#else
    GTEST_SKIP() << "max_group_id needs the headers of libfabric 2";
#endif
}

TEST(ProviderInfo, ReportsTheNameSizeAndRejectsAnInvalidOne)
{
    ScopedEnv long_name("FI_FERRULE_NAME_SIZE", "200");
    EXPECT_EQ(200, query_provider(nullptr)->src_addrlen);
    ScopedEnv too_short("FI_FERRULE_NAME_SIZE", "8");
    EXPECT_FALSE(query_provider(nullptr));
}

TEST_P(Provider, DeliversMessagesWithDataAndSource)
{
    for (size_t length : SIZES) {
        Bytes data = make_pattern(length), target(length + 1);

        check_result(
            fi_recv(b->ep, target.data(), target.size(), nullptr, FI_ADDR_UNSPEC, &target));
        check_result(fi_senddata(a->ep, data.data(), length, nullptr, ~length, 0, &data));
        Entry received = wait_for_entry(*b), sent = wait_for_entry(*a);
        EXPECT_EQ(&data, sent.op_context);
        EXPECT_EQ(FI_MSG | FI_SEND, sent.flags);
        EXPECT_EQ(&target, received.op_context);
        EXPECT_EQ(FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA, received.flags);
        EXPECT_EQ(length, received.len);
        EXPECT_EQ(~length, received.data);
        EXPECT_EQ(0, received.source);
        EXPECT_TRUE(std::equal(data.begin(), data.end(), target.begin()));
    }
    EXPECT_EQ(std::size(SIZES), fi_cntr_read(a->counter));
    EXPECT_EQ(std::size(SIZES), fi_cntr_read(b->counter));
}

TEST_P(Provider, SeparatesTaggedFromUntaggedAndScatters)
{
    char tagged[2][3] = {}, untagged[8] = {};
    iovec parts[] = {{tagged[1], 2}, {tagged[0], 2}};

    check_result(fi_trecvv(b->ep, parts, nullptr, 2, FI_ADDR_UNSPEC, 0, ~0UL, tagged));
    retry_on_eagain([&] { return fi_inject(a->ep, "notag", 5, 0); });
    retry_on_eagain([&] { return fi_tinject(a->ep, "abcd", 4, 0, 0x7123456789abcdef); });
    EXPECT_EQ(0x7123456789abcdef, wait_for_entry(*b).tag);
    EXPECT_STREQ("ab", tagged[1]);
    EXPECT_STREQ("cd", tagged[0]);
    check_result(fi_recv(b->ep, untagged, sizeof(untagged), nullptr, FI_ADDR_UNSPEC, nullptr));
    EXPECT_EQ(5, wait_for_entry(*b).len);
    expect_no_entry(*a);
    EXPECT_EQ(2, fi_cntr_read(a->counter));
}

TEST_P(Provider, InjectFlagFreesTheBufferBehindALongMessage)
{
    Bytes large_buffer(4 << 20), data = make_pattern(a->info->tx_attr->inject_size),
                                 target(data.size());
    iovec iov = {data.data(), data.size()};
    fi_msg_tagged message = {&iov, nullptr, 1, 0, 2};

    check_result(fi_write(a->ep, large_buffer.data(), large_buffer.size(), nullptr, 0,
                          get_address(large_buffer.data()),
                          b->register_memory(large_buffer.data(), large_buffer.size()), nullptr));
    check_result(fi_tsendmsg(a->ep, &message, FI_INJECT));
    data.assign(data.size(), 0);
    iov.iov_len++;
    EXPECT_EQ(-FI_EMSGSIZE, fi_tsendmsg(a->ep, &message, FI_INJECT));
    check_result(fi_trecv(b->ep, target.data(), target.size(), nullptr, 0, 2, 0, nullptr));
    EXPECT_EQ(0, wait_for_entry(*b).err);
    EXPECT_TRUE(target == make_pattern(target.size()));
    EXPECT_EQ(0, wait_for_entry(*a).err | wait_for_entry(*a).err);
}

TEST_P(Provider, MatchesDirectedReceivesFromADisconnectedPeer)
{
    uint8_t byte = 0;

    c = std::make_unique<FabricEndpoint>();
    c->insert_address(b->get_name());
    Bytes name = c->get_name();
    for (uint8_t value : {1, 2})
        deliver_message(*c, {value}, 5);
    deliver_message(*a, {3}, 5);
    c = nullptr;

    check_result(fi_trecv(b->ep, &byte, 1, nullptr, 0, 5, 0, nullptr));
    EXPECT_EQ(0, wait_for_entry(*b).source);
    EXPECT_EQ(3, byte);
    check_result(fi_trecv(b->ep, &byte, 1, nullptr, FI_ADDR_UNSPEC, 5, 0, nullptr));
    EXPECT_EQ(FI_ADDR_NOTAVAIL, wait_for_entry(*b).source);
    check_result(fi_trecv(b->ep, &byte, 1, nullptr, b->insert_address(name), 5, 0, nullptr));
    EXPECT_EQ(1, wait_for_entry(*b).source);
    EXPECT_EQ(2, byte);
}

TEST_P(Provider, PeeksClaimsAndDiscards)
{
    Bytes target(SIZES[4]);
    fi_context context;
    iovec iov = {target.data(), target.size()};
    fi_msg_tagged message = {&iov, nullptr, 1, 0, 7, 0, &context};
    auto receive = [&](uint64_t flags) {
        check_result(fi_trecvmsg(b->ep, &message, flags));
        return wait_for_entry(*b);
    };

    EXPECT_EQ(FI_ENOMSG, receive(FI_PEEK).err);
    for (size_t length : {size_t{1}, size_t{2}, target.size()})
        deliver_message(*a, make_pattern(length), 7);
    EXPECT_EQ(1, receive(FI_PEEK).len);
    EXPECT_EQ(1, receive(FI_PEEK | FI_DISCARD).len);
    EXPECT_EQ(2, receive(FI_PEEK | FI_CLAIM).len);
    EXPECT_EQ(target.size(), receive(FI_PEEK).len);
    EXPECT_EQ(0, receive(FI_CLAIM | FI_DISCARD).err);
    EXPECT_EQ(8, receive(FI_PEEK | FI_CLAIM).data);
    EXPECT_EQ(FI_ENOMSG, receive(FI_PEEK).err);
    Entry claimed = receive(FI_CLAIM);
    EXPECT_EQ(FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, claimed.flags);
    EXPECT_EQ(8, claimed.data);
    EXPECT_EQ(0, claimed.source);
    EXPECT_TRUE(target == make_pattern(target.size()));
    EXPECT_EQ(1, fi_cntr_read(b->counter));
}

TEST_P(Provider, FillsAndReleasesAMultiReceive)
{
    char buffer[14] = {};
    size_t min_free = 4;
    iovec iov = {buffer, sizeof(buffer)};
    fi_msg message = {&iov, nullptr, 1, FI_ADDR_UNSPEC, buffer};

    check_result(
        fi_setopt(&b->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &min_free, sizeof(size_t)));
    check_result(fi_recvmsg(b->ep, &message, FI_MULTI_RECV));
    for (const char *word : {"one ", "two ", "six ", "ten "})
        retry_on_eagain([&] { return fi_injectdata(a->ep, word, 4, word[1], 0); });
    for (size_t offset : {0, 4, 8}) {
        Entry entry = wait_for_entry(*b);
        EXPECT_EQ(buffer + offset, entry.buf);
        EXPECT_EQ(buffer[offset + 1], entry.data);
        EXPECT_EQ(FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA, entry.flags);
    }
    EXPECT_EQ(FI_MULTI_RECV, wait_for_entry(*b).flags);
    EXPECT_STREQ("one two six ", buffer);
    EXPECT_EQ(3, fi_cntr_read(b->counter));
}

TEST_P(Provider, ReportsErrorsWithSelectiveCompletion)
{
    uint8_t bytes[3];

    open_endpoints(nullptr, FI_SELECTIVE_COMPLETION);
    for (uint64_t tag = 0; tag < 3; tag++)
        check_result(fi_trecv(b->ep, &bytes[tag], 1, nullptr, 0, tag, 0, &bytes[tag]));
    check_result(fi_trecv(b->ep, nullptr, 0, nullptr, 0, 9, 0, nullptr));
    deliver_message(*a, {}, 9);
    expect_no_entry(*b);

    deliver_message(*a, make_pattern(5), 0);
    Entry entry = wait_for_entry(*b);
    EXPECT_EQ(FI_ETRUNC, entry.err);
    EXPECT_EQ(5, entry.len + entry.olen);
    EXPECT_STREQ(ucs_status_string(UCS_ERR_MESSAGE_TRUNCATED),
                 fi_cq_strerror(b->cq, entry.prov_errno, nullptr, nullptr, 0));
    check_result(fi_cancel(&b->ep->fid, &bytes[1]));
    EXPECT_EQ(FI_ECANCELED, wait_for_entry(*b).err);
    a = nullptr;
    entry = wait_for_entry(*b);
    EXPECT_EQ(FI_ECONNRESET, entry.err);
    EXPECT_EQ(&bytes[2], entry.op_context);
    EXPECT_EQ(3, fi_cntr_readerr(b->counter));
    EXPECT_EQ(1, fi_cntr_read(b->counter));
}

// fi_cq_err_entry has `src_addr` since API 1.20, and ends before that field in earlier versions.
TEST_P(Provider, ReportsTheSourceOfAnErrorSinceApi120)
{
    constexpr size_t SRC_ADDR_INDEX = offsetof(fi_cq_err_entry, err_data_size) / 8 + 1;
    constexpr uint64_t UNWRITTEN = 0xabcdef;

    for (uint32_t version : {uint32_t{FI_VERSION(1, 17)}, fi_version()}) {
        std::array<uint64_t, SRC_ADDR_INDEX + 1> entry = {};
        entry[SRC_ADDR_INDEX] = UNWRITTEN;

        open_endpoints([=](fi_info &hints) { hints.fabric_attr->api_version = version; });
        check_result(fi_trecv(b->ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, 1, 0, nullptr));
        deliver_message(*a, Bytes(1), 1);
        // The fi_cq_readerr wrapper of newer headers would overwrite `src_addr` itself.
        retry_on_eagain([&] {
            return b->cq->ops->readerr(b->cq, reinterpret_cast<fi_cq_err_entry *>(&entry), 0);
        });
        EXPECT_EQ(version >= FI_VERSION(1, 20) ? 0 : UNWRITTEN, entry[SRC_ADDR_INDEX]);
    }
}

TEST_P(Provider, RefusesToProhibitCudaCalls)
{
    constexpr int CUDA_API_PERMITTED = 10; // the headers have FI_OPT_CUDA_API_PERMITTED since 1.18
    auto set_option = [&](bool is_permitted, size_t length) {
        return fi_setopt(&a->ep->fid, FI_OPT_ENDPOINT, CUDA_API_PERMITTED, &is_permitted, length);
    };

    EXPECT_EQ(0, set_option(true, sizeof(bool)));
    EXPECT_EQ(-FI_EOPNOTSUPP, set_option(false, sizeof(bool)));
    EXPECT_EQ(-FI_EINVAL, set_option(true, 0));
}

TEST_P(Provider, ReadsAndWritesWithRemoteData)
{
    Bytes memory(SIZES[4] + 1), read_target(SIZES[4]);
    uint64_t key = b->register_memory(memory.data(), memory.size()),
             address = get_address(&memory[1]);

    for (size_t length : SIZES) {
        Bytes data = make_pattern(length, length);

        check_result(fi_writedata(a->ep, data.data(), length, nullptr, 77, 0, address, key, &data));
        Entry remote = wait_for_entry(*b);
        EXPECT_TRUE(std::equal(data.begin(), data.end(), &memory[1]));
        EXPECT_EQ(FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, remote.flags);
        EXPECT_EQ(77, remote.data);
        EXPECT_EQ(length, remote.len);
        EXPECT_EQ(FI_RMA | FI_WRITE, wait_for_entry(*a).flags);
        check_result(fi_read(a->ep, read_target.data(), length, nullptr, 0, address, key, nullptr));
        EXPECT_EQ(FI_RMA | FI_READ, wait_for_entry(*a).flags);
        EXPECT_TRUE(std::equal(data.begin(), data.end(), read_target.begin()));
    }
}

TEST_P(Provider, ReportsInvalidAccessAtTheInitiator)
{
    uint64_t words[2] = {}, one = 1, address = get_address(words);
    uint64_t key = b->register_memory(&words[0], 8),
             read_only = b->register_memory(&words[1], 8, FI_REMOTE_READ);

    check_result(fi_read(a->ep, &one, 8, nullptr, 0, address + 1, key, nullptr));
    check_result(fi_writedata(a->ep, &one, 8, nullptr, 1, 0, address + 8, read_only, nullptr));
    check_result(fi_inject_write(a->ep, &one, 8, 0, address, ~key));
    check_result(
        fi_atomic(a->ep, &one, 1, nullptr, 0, address + 8, key, FI_UINT64, FI_SUM, nullptr));
    check_result(fi_write(a->ep, &one, 8, nullptr, 0, address, key, &one));
    for (int i = 0; i < 5; i++) {
        Entry entry = wait_for_entry(*a);
        EXPECT_EQ(entry.op_context ? 0 : FI_EACCES, entry.err);
    }
    expect_no_entry(*b);
    EXPECT_EQ(1, words[0]);
    EXPECT_EQ(0, words[1]);
}

TEST_P(Provider, AppliesAtomicsToArraysInOrder)
{
    int32_t memory[3] = {1, 2, 3}, operands[3] = {10, -20, 30}, expected[3] = {11, 0, 33};
    int32_t swapped[3], fetched[3];
    uint64_t key = b->register_memory(memory, sizeof(memory)), address = get_address(memory);
    fi_atomic_attr attr;

    EXPECT_EQ(0, fi_query_atomic(a->domain, FI_DOUBLE, FI_ATOMIC_READ, &attr, FI_FETCH_ATOMIC));
    EXPECT_EQ(8, attr.size);
    EXPECT_EQ(-FI_EOPNOTSUPP, fi_query_atomic(a->domain, FI_DOUBLE, FI_SUM, &attr, 0));
    EXPECT_EQ(-FI_EOPNOTSUPP,
              fi_atomic(a->ep, operands, 1, nullptr, 0, address, key, FI_INT8, FI_SUM, nullptr));

    check_result(fi_inject_atomic(a->ep, operands, 3, 0, address, key, FI_INT32, FI_SUM));
    check_result(fi_compare_atomic(a->ep, operands, 3, nullptr, expected, nullptr, swapped, nullptr,
                                   0, address, key, FI_INT32, FI_CSWAP, nullptr));
    check_result(fi_fetch_atomic(a->ep, nullptr, 3, nullptr, fetched, nullptr, 0, address, key,
                                 FI_INT32, FI_ATOMIC_READ, nullptr));
    for (int i = 0; i < 2; i++)
        EXPECT_EQ(FI_ATOMIC | FI_READ, wait_for_entry(*a).flags);
    EXPECT_EQ((std::vector<int32_t>{11, -18, 33}), std::vector<int32_t>(swapped, swapped + 3));
    EXPECT_EQ((std::vector<int32_t>{10, -18, 30}), std::vector<int32_t>(fetched, fetched + 3));
    EXPECT_EQ(3, fi_cntr_read(a->counter));
}

TEST_P(Provider, ManagesAddresses)
{
    Bytes names = b->get_name(), found(FI_NAME_MAX);
    fi_addr_t addresses[2];
    int errors[2];
    size_t length = found.size();

    names.resize(2UL * FI_NAME_MAX);
    EXPECT_EQ(1, fi_av_insert(a->av, names.data(), 2, addresses, FI_SYNC_ERR, errors));
    EXPECT_EQ(1, addresses[0]);
    EXPECT_EQ(FI_ADDR_NOTAVAIL, addresses[1]);
    EXPECT_EQ(FI_EADDRNOTAVAIL, errors[1]);
    check_result(fi_av_lookup(a->av, 1, found.data(), &length));
    EXPECT_EQ(b->get_name(), found);

    deliver_message(*a, {}, 1);
    addresses[0] = 0;
    check_result(fi_av_remove(a->av, addresses, 1, 0));
    EXPECT_EQ(-FI_EINVAL, fi_inject(a->ep, nullptr, 0, 0));
    EXPECT_EQ(0, a->insert_address(b->get_name()));
    deliver_message(*a, {}, 1);
    for (fid *busy : {&a->av->fid, &a->cq->fid, &a->counter->fid, &a->domain->fid, &a->fabric->fid})
        EXPECT_EQ(-FI_EBUSY, fi_close(busy));
}

TEST_P(Provider, SleepsOnItsDescriptorAndWakesOnASignal)
{
    pollfd descriptor = {-1, POLLIN};
    fid *queue = &b->cq->fid;
    Entry entry;

    deliver_message(*a, {}, 1);
    check_result(fi_control(queue, FI_GETWAIT, &descriptor.fd));
    check_result(fi_recv(b->ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr));
    EXPECT_EQ(-FI_EAGAIN, fi_cq_sread(b->cq, &entry, 1, nullptr, 2));
    EXPECT_EQ(-FI_ETIMEDOUT, fi_cntr_wait(b->counter, 1, 2));
    check_result(fi_cq_signal(b->cq));
    EXPECT_EQ(-FI_EAGAIN, fi_cq_sread(b->cq, &entry, 1, nullptr, -1));

    retry_on_eagain([&] { return fi_trywait(b->fabric, &queue, 1); });
    check_result(fi_inject(a->ep, nullptr, 0, 0));
    EXPECT_EQ(1, poll(&descriptor, 1, 30000));
    EXPECT_EQ(0, fi_cntr_wait(b->counter, 1, 30000));
    EXPECT_EQ(-FI_EAGAIN, fi_trywait(b->fabric, &queue, 1));
}

namespace
{

// A thread that makes one blocking call, and has a handler for SIGUSR1.
class BlockedThread
{
public:
    explicit BlockedThread(const std::function<ssize_t()> &call)
    {
        struct sigaction action = {};
        action.sa_handler = [](int) {};
        action.sa_flags = SA_RESTART;
        sigaction(SIGUSR1, &action, nullptr);
        thread = std::thread([this, call] {
            result = call();
            sigset_t mask;
            pthread_sigmask(SIG_BLOCK, nullptr, &mask);
            EXPECT_FALSE(sigismember(&mask, SIGUSR1));
            has_returned = true;
        });
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }

    void send_signal()
    {
        pthread_kill(thread.native_handle(), SIGUSR1);
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }

    // Repeats the signal, because one that arrives before the call blocks has no effect.
    ssize_t signal_until_return()
    {
        spin_until([this] { return has_returned.load(); }, [this] { send_signal(); });
        thread.join();
        return result;
    }

    std::atomic<bool> has_returned = false;

private:
    ssize_t result = 0;
    std::thread thread; // not a jthread, whose destructor would hang if the call never returns
};

} // namespace

// With FI_WAIT_FD the first reader polls the descriptor, and the second waits for the first.
TEST_P(Provider, SignalInterruptsOnlyTheSignalledReader)
{
    for (fi_wait_obj wait_obj : {FI_WAIT_FD, FI_WAIT_YIELD}) {
        fi_cq_attr attr = {0, 0, FI_CQ_FORMAT_CONTEXT, wait_obj};
        fid_cq *cq;

        check_result(fi_cq_open(b->domain, &attr, &cq, nullptr));
        auto read_entry = [cq] {
            fi_cq_entry entry;
            return fi_cq_sread(cq, &entry, 1, nullptr, -1);
        };
        BlockedThread first(read_entry), second(read_entry);
        EXPECT_EQ(-FI_EAGAIN, second.signal_until_return());
        EXPECT_FALSE(first.has_returned);
        EXPECT_EQ(-FI_EAGAIN, first.signal_until_return());
        EXPECT_EQ(0, fi_close(&cq->fid));
    }
}

TEST_P(Provider, SignalDoesNotInterruptACounterWait)
{
    BlockedThread waiter([this] { return fi_cntr_wait(b->counter, 1, -1); });

    for (int i = 0; i < 5; i++)
        waiter.send_signal();
    EXPECT_FALSE(waiter.has_returned);
    check_result(fi_cntr_add(b->counter, 1));
    EXPECT_EQ(0, waiter.signal_until_return());
}

TEST_P(Provider, ProgressThreadServesATargetThatMakesNoCall)
{
    Bytes memory(SIZES[4]), data = make_pattern(memory.size());

    open_endpoints([](fi_info &hints) { hints.domain_attr->data_progress = FI_PROGRESS_AUTO; });
    check_result(fi_write(a->ep, data.data(), data.size(), nullptr, 0, get_address(memory.data()),
                          b->register_memory(memory.data(), memory.size()), nullptr));
    EXPECT_EQ(0, fi_cntr_wait(a->counter, 1, 30000));
    fi_cq_read(b->cq, nullptr, 0); // takes a lock, which gives ThreadSanitizer an ordering edge
    EXPECT_TRUE(memory == data);
}

// Each thread waits on a counter or a queue that all the others use too.
TEST_P(Provider, ThreadsShareEndpointsQueuesAndCounters)
{
    constexpr uint64_t THREADS = 3, ROUNDS = 150, TOTAL = THREADS * ROUNDS;

    for (fi_progress mode : {FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO}) {
        std::vector<uint64_t> received(TOTAL), numbers(TOTAL);
        std::vector<std::thread> threads;

        open_endpoints([&](fi_info &hints) { hints.domain_attr->data_progress = mode; });
        for (uint64_t first = 0; first < TOTAL; first += ROUNDS) {
            threads.emplace_back([&, first] {
                for (uint64_t i = first; i < first + ROUNDS; i++) {
                    numbers[i] = i + 1;
                    EXPECT_EQ(0, fi_tsend(a->ep, &numbers[i], 8, nullptr, 0, i, nullptr));
                    EXPECT_EQ(0, fi_cntr_wait(a->counter, i - first + 1, 30000));
                }
            });
            threads.emplace_back([&, first] {
                Entry entry;
                for (uint64_t i = first; i < first + ROUNDS; i++) {
                    EXPECT_EQ(0, fi_trecv(b->ep, &received[i], 8, nullptr, 0, i, 0, nullptr));
                    EXPECT_EQ(1, fi_cq_sread(b->cq, &entry, 1, nullptr, 30000));
                }
            });
        }
        threads.emplace_back([&] { EXPECT_EQ(0, fi_cntr_wait(a->counter, TOTAL, 30000)); });
        EXPECT_EQ(0, fi_cntr_wait(b->counter, TOTAL, 30000));
        for (std::thread &thread : threads)
            thread.join();
        EXPECT_EQ(numbers, received);
    }
}

// Injects `chunk_count` writes of 1 KiB into `b`, and closes `a` while `b` makes no progress for
// `target_delay`, or with no delay until the close has returned.
static void expect_injected_writes_arrive(std::unique_ptr<FabricEndpoint> &a, FabricEndpoint &b,
                                          size_t chunk_count,
                                          std::optional<std::chrono::milliseconds> target_delay)
{
    constexpr size_t CHUNK_SIZE = 1024;
    Bytes expected(chunk_count * CHUNK_SIZE, 0x5a), memory(expected.size());
    uint64_t key = b.register_memory(memory.data(), memory.size());

    for (size_t offset = 0; offset < memory.size(); offset += CHUNK_SIZE)
        check_result(fi_inject_write(a->ep, &expected[offset], CHUNK_SIZE, 0,
                                     get_address(&memory[offset]), key));
    std::jthread closer([&] { a.reset(); });
    if (target_delay)
        std::this_thread::sleep_for(*target_delay);
    else
        closer.join();
    spin_until([&] { return memory.back() != 0; }, [&] { fi_cq_read(b.cq, nullptr, 0); });
    EXPECT_TRUE(memory == expected);
}

TEST_P(Provider, CloseWaitsForQueuedInjectedWrites)
{
    deliver_message(*a, Bytes(1), 0);
    expect_injected_writes_arrive(a, *b, 16000, std::chrono::milliseconds(1300));
}

TEST_P(Provider, CloseNeedsNoTargetProgressForTransmittedWrites)
{
    deliver_message(*a, Bytes(1), 0);
    expect_injected_writes_arrive(a, *b, 4, std::nullopt);
}
