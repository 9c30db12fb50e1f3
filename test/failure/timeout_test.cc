// Tests that wait for timeouts of several seconds.
#include <failure/support.h>

#include <chrono>
#include <fstream>
#include <optional>
#include <sys/resource.h>

using namespace test;

static double get_seconds()
{
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
}

static const Settings SHORT_KEEPALIVE = {{"KEEPALIVE_INTERVAL", "2s"}};

static void drop_all_packets()
{
    run_shell(
        "nft 'add table inet filter; add chain inet filter in { type filter hook input priority 0; "
        "policy drop; }; add chain inet filter out { type filter hook output priority 0; policy "
        "drop; }'");
}

class Keepalive : public testing::TestWithParam<std::string>
{
};

INSTANTIATE_TEST_SUITE_P(, Keepalive,
                         testing::Values("idle", "sending", "window_full", "connecting",
                                         "connecting_to_listener"),
                         [](const auto &instance) { return instance.param; });

// The rank blocks in ucp_worker_wait, so the keepalive timer must also wake it.
TEST_P(Keepalive, DetectsAnUnresponsiveHost)
{
    run_isolated([] {
        const std::string &state = GetParam();
        RemoteHost other([](ControlSocket &parent) {
            Rank rank({});
            parent.send(rank.get_address());
            parent.receive(rank.progress);
            parent.receive();
            drop_all_packets();
            parent.send();
            parent.receive();
        });
        LogCapture log;
        ErrorRecorder recorder;
        Rank rank(SHORT_KEEPALIVE, UCP_FEATURE_WAKEUP);
        Bytes address = other.receive(), data(64 * MIB), small(8);
        ucp_ep_h ep = nullptr;
        void *request = nullptr;

        if (state != "connecting" && state != "connecting_to_listener") {
            ep = rank.connect(address, recorder.make_params());
            ASSERT_OK(rank.wait(rank.send(ep, small)));
        }
        other.send();
        if (state == "window_full")
            request = ucp_stream_send_nbx(ep, data.data(), data.size(), &NO_ATTRS);
        rank.wait_until(300, [] { return false; });
        other.send();
        other.receive();

        double start = get_seconds();
        if (state == "connecting")
            ep = rank.connect(address, recorder.make_params());
        if (state == "connecting_to_listener")
            ep = connect_to_listener(rank, Address("10.7.0.2", 13337), recorder.make_params());
        if (state != "idle" && !request)
            request = ucp_tag_send_sync_nbx(ep, small.data(), small.size(), 1, &NO_ATTRS);
        alarm(30);
        while (recorder.call_count == 0) {
            ucp_worker_wait(rank.worker);
            rank.progress();
        }
        printf("detected after %.2f s\n", get_seconds() - start);
        // The timeout is 2 s, with a margin for a loaded machine. The kernel's own takes minutes.
        EXPECT_LT(get_seconds() - start, 8);
        EXPECT_EQ(state == "connecting"               ? UCS_ERR_UNREACHABLE
                  : state == "connecting_to_listener" ? UCS_ERR_TIMED_OUT
                                                      : UCS_ERR_ENDPOINT_TIMEOUT,
                  recorder.status);
        EXPECT_EQ(request ? recorder.status : UCS_OK, rank.wait(request));
    });
}

// Both sides send more than the socket buffers hold. One makes no progress call for three keepalive
// intervals.
TEST(NoProgress, PeerIsNeverDeclaredDead)
{
    run_isolated([] {
        const Bytes out = make_pattern(32 * MIB);
        auto exchange_streams = [&](ControlSocket &control, bool pauses_progress) {
            ErrorRecorder recorder;
            Rank rank(SHORT_KEEPALIVE);
            Bytes in(out.size());
            control.send(rank.get_address());
            ucp_ep_h ep = rank.connect(control.receive(), recorder.make_params());
            void *sent = ucp_stream_send_nbx(ep, out.data(), out.size(), &NO_ATTRS);
            if (pauses_progress) {
                rank.wait_until(1, [] { return false; });
                sleep(6);
            }

            ucp_request_param_t wait_all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                            .flags = UCP_STREAM_RECV_FLAG_WAITALL};
            size_t length;
            EXPECT_OK(rank.wait(ucp_stream_recv_nbx(ep, in.data(), in.size(), &length, &wait_all)));
            EXPECT_OK(rank.wait(sent));
            EXPECT_TRUE(in == out);
            EXPECT_EQ(0, recorder.call_count);
            control.send();
            control.receive();
        };
        RemoteHost other([&](ControlSocket &parent) { exchange_streams(parent, true); });
        exchange_streams(other, false);
        EXPECT_EQ(0, other.join());
    });
}

// The initiator's first packets are dropped, so its connections are established while it makes no
// progress calls, and the acceptor closes them at the hello timeout.
TEST(NoProgress, InitiatorReconnectsAfterTheHelloTimeout)
{
    run_isolated([] {
        RemoteHost other([](ControlSocket &parent) {
            Rank rank({});
            Server server(rank, Address("10.7.0.2", 13337));
            Bytes in(8);
            drop_all_packets();
            parent.send(rank.get_address());
            parent.receive();
            run_shell("nft flush ruleset");
            server.accept();
            for (int i = 0; i < 2; i++)
                EXPECT_OK(rank.wait(rank.receive(in)));
        });
        Rank rank({});
        Bytes out(8), address = other.receive();
        void *sends[] = {rank.send(rank.connect(address), out),
                         rank.send(connect_to_listener(rank, Address("10.7.0.2", 13337)), out)};

        other.send();
        sleep(7);
        for (void *sent : sends)
            EXPECT_OK(rank.wait(sent));
        EXPECT_EQ(0, other.join(rank.progress));
    });
}

class FullBacklog : public testing::TestWithParam<std::string>
{
};

INSTANTIATE_TEST_SUITE_P(, FullBacklog, testing::Values("sm", "tcp", "listener4", "listener6"),
                         [](const auto &instance) { return instance.param; });

// The backlog holds 3 connections, and the receiver makes no progress calls for longer than
// KEEPALIVE_INTERVAL.
TEST_P(FullBacklog, PeerIsNotDeclaredDead)
{
    run_isolated([] {
        constexpr int SENDER_COUNT = 8;
        const bool uses_listener = GetParam().starts_with("listener");
        const Settings settings = {{"TLS", uses_listener ? "tcp" : GetParam()},
                                   {"KEEPALIVE_INTERVAL", "1s"}};
        ASSERT_TRUE(std::ofstream("/proc/sys/net/core/somaxconn") << 2 << std::flush);
        Rank receiver(settings);
        Server server(receiver, Address(GetParam() == "listener6" ? "::1" : "127.0.0.1"));
        std::deque<Rank> senders;
        std::vector<Rank *> ranks;
        std::vector<void *> requests;
        ErrorRecorder recorder;
        Bytes out = make_pattern(8), in(8);

        for (int i = 0; i < SENDER_COUNT; i++) {
            Rank &sender = senders.emplace_back(settings);
            ucp_ep_h ep = uses_listener
                              ? connect_to_listener(sender, server.address, recorder.make_params())
                              : sender.connect(receiver.get_address(), recorder.make_params());
            requests.push_back(sender.send(ep, out));
            ranks.push_back(&sender);
        }
        share_progress(ranks);
        ASSERT_FALSE(senders[0].wait_until(2000, [&] { return recorder.call_count > 0; }));

        ranks.push_back(&receiver);
        share_progress(ranks);
        for (int i = 0; i < SENDER_COUNT; i++) {
            if (uses_listener)
                server.accept();
            EXPECT_OK(receiver.wait(receiver.receive(in)));
            EXPECT_EQ(out, in);
        }
        for (void *request : requests)
            EXPECT_OK(receiver.wait(request));
        EXPECT_EQ(0, recorder.call_count);
    });
}

class Drain : public testing::TestWithParam<std::string>
{
protected:
    static constexpr size_t MESSAGE_SIZE = 4096;

    // Sends until a request stays incomplete. Returns the number of completed sends.
    static unsigned fill_connection(const Rank &rank, ucp_ep_h ep)
    {
        static Bytes message;
        for (unsigned count = 0;; count++) {
            message = make_pattern(MESSAGE_SIZE, count);
            void *request = rank.send(ep, message);
            if (!rank.wait_until(100, [&] { return is_completed(request); }))
                return count;
            EXPECT_OK(rank.wait(request));
        }
    }

    const Settings settings = make_settings("tcp");
};

INSTANTIATE_TEST_SUITE_P(, Drain, testing::Values("destroy", "exit"),
                         [](const auto &instance) { return instance.param; });

// The receiver's reply would reset a connection that the sender had closed.
TEST_P(Drain, CompletedSendsReachAReceiverWithoutProgress)
{
    Rank receiver(settings);
    Bytes address = receiver.get_address(), in(MESSAGE_SIZE), reply(8);
    Process sender([&](ControlSocket &parent) {
        Rank rank(settings);
        ucp_ep_h ep = rank.connect(address);
        ASSERT_OK(rank.wait(rank.send(ep, rank.get_address())));
        parent.receive(rank.progress);
        parent.send_value(fill_connection(rank, ep));
        if (GetParam() == "exit")
            exit(0);
    });
    ASSERT_OK(receiver.wait(receiver.receive(in)));
    ErrorRecorder recorder;
    ucp_ep_h ep = receiver.connect(in, recorder.make_params());
    sender.send();
    unsigned count = sender.receive_value<unsigned>();

    sleep(11); // until after the drain's warning
    receiver.wait(receiver.send(ep, reply));
    for (unsigned i = 0; i < count; i++) {
        ASSERT_OK(receiver.wait(receiver.receive(in))) << i;
        ASSERT_TRUE(in == make_pattern(MESSAGE_SIZE, i));
    }
    EXPECT_EQ(0, sender.join(receiver.progress));
}

// Each process fills a connection to the other's second worker, which never makes a progress call.
TEST_P(Drain, TwoProcessesDoNotDeadlock)
{
    auto run_rank = [&](ControlSocket &parent) {
        Rank receiver(settings), sender(settings);
        parent.send(receiver.get_address());
        fill_connection(sender, sender.connect(parent.receive()));
        parent.send();
        parent.receive();
        if (GetParam() == "exit")
            exit(0);
    };
    Process first(run_rank), second(run_rank);

    first.send(second.receive());
    second.send(first.receive());
    first.receive();
    second.receive();
    first.send();
    second.send();
    EXPECT_EQ(0, first.join());
    EXPECT_EQ(0, second.join());
}

// The receiver's socket buffer overflows, so the sender would have to retransmit.
TEST_F(Drain, CompletedUdpSendsReachAReceiverWithoutProgress)
{
    const Settings udp_settings = {{"TLS", "udp"}, {"KEEPALIVE_INTERVAL", "2s"}};
    Rank receiver(udp_settings);
    Bytes address = receiver.get_address();
    for (int fd = 0, buffer_size = 16384; fd < 1024; fd++) {
        int protocol = 0;
        socklen_t length = sizeof(protocol);
        if (getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &length) == 0 &&
            protocol == IPPROTO_UDP)
            setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &buffer_size, sizeof(buffer_size));
    }
    LogCapture log;
    Process sender([&](ControlSocket &parent) {
        Rank rank(udp_settings);
        parent.send_value(fill_connection(rank, rank.connect(address)));
    });
    unsigned count = sender.receive_value<unsigned>();
    spin_until([&] { return log.count_lines("waiting for a peer") == 1; }, [] { usleep(100000); });

    Bytes in(MESSAGE_SIZE);
    for (unsigned i = 0; i < count; i++) {
        ASSERT_OK(receiver.wait(receiver.receive(in))) << i;
        ASSERT_TRUE(in == make_pattern(MESSAGE_SIZE, i));
    }
    EXPECT_EQ(0, sender.join(receiver.progress));
}

TEST_F(Drain, DestroyDoesNotWaitForAWorkerOfItsOwnProcess)
{
    Rank receiver(settings);
    auto sender = std::make_unique<Rank>(settings);
    Bytes in(MESSAGE_SIZE), reply(8);
    ErrorRecorder recorder;
    ucp_ep_h forward = sender->connect(receiver.get_address());
    ASSERT_OK(sender->wait(sender->send(forward, sender->get_address())));
    ASSERT_OK(receiver.wait(receiver.receive(in)));
    ucp_ep_h backward = receiver.connect(in, recorder.make_params());
    unsigned count = fill_connection(*sender, forward);

    sender.reset();
    receiver.wait(receiver.send(backward, reply));
    for (unsigned i = 0; i < count; i++) {
        ASSERT_OK(receiver.wait(receiver.receive(in))) << i;
        ASSERT_TRUE(in == make_pattern(MESSAGE_SIZE, i));
    }
}

TEST_P(Drain, EndsWhenThePeerHostIsUnresponsive)
{
    run_isolated([] {
        RemoteHost receiver(
            [](ControlSocket &parent) {
                Rank rank({});
                parent.send(rank.get_address());
                parent.receive();
                drop_all_packets();
                parent.receive();
            },
            "", "address del fd07::2/64 dev right");
        Bytes address = receiver.receive();
        Process sender([&](ControlSocket &parent) {
            Rank rank(SHORT_KEEPALIVE);
            fill_connection(rank, rank.connect(address));
            parent.send();
            if (GetParam() == "exit")
                exit(0);
        });
        sender.receive();
        receiver.send();
        EXPECT_EQ(0, sender.join());
    });
}

class SilentThirdHost : public testing::TestWithParam<std::string>
{
};

INSTANTIATE_TEST_SUITE_P(, SilentThirdHost, testing::Values("server", "worker"),
                         [](const auto &instance) { return instance.param; });

// One of the peer's addresses belongs to a third host, which accepts connections on the same port
// and never replies. The peer makes no progress calls either, and is then killed.
TEST_P(SilentThirdHost, ConnectWaitsForALivePeerAndFailsForADeadOne)
{
    run_isolated([] {
        const Settings same_port = {{"TCP_PORT_RANGE", "20000"}};
        RemoteHost third_host(
            [&](ControlSocket &parent) {
                std::optional<Rank> rank;
                if (GetParam() == "worker") {
                    rank.emplace(same_port);
                } else {
                    Address local("10.7.0.2", 20000);
                    int listen_fd = socket(AF_INET, SOCK_STREAM, 0);
                    ASSERT_EQ(0, bind(listen_fd, local.get().addr, local.get().addrlen));
                    ASSERT_EQ(0, listen(listen_fd, 64));
                }
                parent.send();
                parent.receive();
            },
            "address del fd07::1/64 dev left\nlink set left down\nlink set left name bridge0\n"
            "link set bridge0 up");
        third_host.receive();
        RemoteHost peer(
            [&](ControlSocket &parent) {
                Rank rank(same_port);
                parent.send(rank.get_address());
                parent.receive();
            },
            "address del 10.7.0.1/24 dev left");
        Bytes address = peer.receive(), data(8);
        Rank rank({{"KEEPALIVE_INTERVAL", "2s"}});
        ErrorRecorder errors;
        void *request = rank.send(rank.connect(address, errors.make_params()), data);

        ASSERT_FALSE(rank.wait_until(4000, [&] { return is_completed(request); }));
        peer.send_signal();
        EXPECT_EQ(UCS_ERR_UNREACHABLE, rank.wait(request));
        EXPECT_EQ(1, errors.call_count);
    });
}

TEST(PendingConnections, MissingAndPartialHellosTimeOutAndUseFewDescriptors)
{
    Process server_process([](ControlSocket &parent) {
        rlimit limit = {.rlim_cur = 200, .rlim_max = 200};
        ASSERT_EQ(0, setrlimit(RLIMIT_NOFILE, &limit));
        Rank rank(make_settings("tcp"));
        Server server(rank);
        size_t initial = count_open_fds(), max_count = 0;

        parent.send_value(get_listening_ports().at(0));
        parent.send_value(server.address);
        parent.receive([&] {
            rank.wait_until(5, [] { return false; });
            max_count = std::max(max_count, count_open_fds());
        });
        EXPECT_LE(max_count, initial + 100);
        EXPECT_EQ(initial, count_open_fds());
    });
    Address ports[] = {Address("127.0.0.1", server_process.receive_value<uint16_t>()),
                       server_process.receive_value<Address>()};
    std::deque<Socket> sockets;

    for (int i = 0; i < 160; i++) {
        sockets.emplace_back(ports[i % 2]);
        if (i % 4 < 2)
            sockets.back().write({'F', uint8_t(i % 2 ? 'C' : 'H')});
    }
    for (const Socket &socket : sockets)
        spin_until([&] { return socket.is_closed_by_peer(); }, [] { usleep(10000); });
    server_process.send();
    EXPECT_EQ(0, server_process.join());
}

class Flood : public TransportTest
{
};

TEST_ON_SM_AND_TCP(Flood);

TEST_P(Flood, TenMillionMessagesTakeLittleMemoryAndArriveInOrder)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "a sanitizer changes the use of memory";
#endif
    constexpr uint64_t COUNT = 10000000;
    Rank rank(settings);
    Bytes address = rank.get_address(), last(8);
    Process sender([&](ControlSocket &parent) {
        Rank other(settings);
        ucp_ep_h ep = other.connect(address);
        std::vector<uint64_t> values(1000);
        std::vector<void *> sends(values.size());
        for (uint64_t next = 0; next < COUNT;) {
            for (size_t i = 0; i < values.size(); i++)
                sends[i] = ucp_tag_send_nbx(ep, &(values[i] = next++), 8, 1, &NO_ATTRS);
            for (void *sent : sends)
                ASSERT_OK(other.wait(sent));
        }
        for (ucp_tag_t tag : {2, 3})
            ASSERT_OK(other.wait(other.send(ep, last, tag)));
        parent.receive();
    });

    size_t initial = get_resident_bytes();
    ucp_tag_recv_info_t info;
    EXPECT_OK(rank.wait(rank.receive(last, 3)));
    EXPECT_OK(rank.wait(rank.receive(last, 2))); // the newest of the backlog
    size_t growth = get_resident_bytes() - initial;
    printf("the backlog takes %zu MiB\n", growth / MIB);
    EXPECT_LT(growth, 256 * MIB);

    for (uint64_t i = 0, value; i < COUNT; i++) {
        if (rank.wait(ucp_tag_recv_nbx(rank.worker, &value, 8, 1, FULL_MASK, &NO_ATTRS)) !=
                UCS_OK ||
            value != i)
            FAIL() << "message " << i << " holds " << value;
    }
    EXPECT_EQ(nullptr, ucp_tag_probe_nb(rank.worker, 0, 0, 0, &info));
    EXPECT_LT(get_resident_bytes(), initial + 16 * MIB);
}

TEST_P(Flood, NewestMessagesAreFoundAmongAMillionTags)
{
    constexpr uint64_t COUNT = 1000000;
    Rank rank(settings), other(settings);
    share_progress({&rank, &other});
    ucp_ep_h ep = other.connect(rank.get_address());
    Bytes data(8);

    for (uint64_t i = 0; i < COUNT; i++) {
        if (void *sent = other.send(ep, data, i); i % 1000 == 999)
            ASSERT_OK(other.wait(sent));
        else if (sent)
            ucp_request_free(sent);
    }
    rank.wait_until(50, [] { return false; });
    for (uint64_t i = COUNT; i-- > COUNT - 1000;)
        ASSERT_OK(rank.wait(rank.receive(data, i)));
}
