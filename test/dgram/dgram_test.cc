// Tests specific to the datagram transports. The UCT and UCP suites cover the rest.
#include <failure/support.h>
#include <uct/fixture.h>

#include <filesystem>
#include <fstream>
#include <malloc.h>
#include <random>

using namespace test;

namespace
{

const Settings UDP = {{"TLS", "udp"}}, LOCAL_UDP = make_settings("udp");

// Replies on the connection that the parent opened.
void run_echo_server(ControlSocket &parent, const Settings &settings)
{
    Rank rank(settings);
    Bytes buffer(4096);

    parent.send(rank.get_address());
    rank.wait(rank.receive(buffer, 2));
    rank.echo_messages(rank.connect(buffer), parent, 4 * MIB);
}

ucp_ep_h connect_and_ping(const Rank &rank, const ControlSocket &peer, ucp_ep_params_t params = {})
{
    ucp_ep_h ep = rank.connect(peer.receive(), params);

    require_ok(rank.wait(rank.send(ep, rank.get_address(), 2)), "sending the address");
    for (size_t length : {size_t{8}, size_t{5000}, size_t{100001}, 2 * MIB + 3})
        rank.ping(ep, length);
    return ep;
}

void expect_transfers_work(const std::string &local_commands, const std::string &remote_commands)
{
    run_isolated([&] {
        LogCapture log;
        RemoteHost other([](ControlSocket &parent) { run_echo_server(parent, UDP); },
                         local_commands, remote_commands);
        Rank rank(UDP);
        EXPECT_EQ("udp/left", get_transport_name(connect_and_ping(rank, other)));
        EXPECT_EQ("", log.get_text());
    });
}

// The first UDP socket of this process, which carries data.
int find_udp_socket()
{
    for (int fd = 0; fd < 1024; fd++) {
        int protocol = 0;
        socklen_t size = sizeof(protocol);
        if (getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) == 0 &&
            protocol == IPPROTO_UDP)
            return fd;
    }
    return -1;
}

TEST(Udp, IsOpenedOnlyWhenNamed)
{
    for (const char *list : {"all", "^tcp"}) {
        Rank rank({{"TLS", list}, {"NET_DEVICES", "lo"}});
        EXPECT_EQ(-1, find_udp_socket()) << list;
    }
    Rank rank({{"TLS", "sm,udp"}, {"NET_DEVICES", "lo"}});
    EXPECT_NE(-1, find_udp_socket());
}

TEST(Udp, ConnectsOverIpv4)
{
    expect_transfers_work("address del fd07::1/64 dev left", "address del fd07::2/64 dev right");
}

TEST(Udp, ConnectsOverIpv6)
{
    expect_transfers_work("address del 10.7.0.1/24 dev left", "address del 10.7.0.2/24 dev right");
}

TEST(Udp, UsesTheSmallerMtu)
{
    expect_transfers_work("link set left mtu 9000", "link set right mtu 1400");
    expect_transfers_work("link set left mtu 1400", "link set right mtu 9000");
}

TEST(Udp, SkipsAnUnreachableAddress)
{
    expect_transfers_work("neighbour add 10.7.0.2 lladdr 02:00:00:00:00:01 dev left", "");
    expect_transfers_work("route add unreachable 10.7.0.2/32", "");
}

// The first candidate address belongs to a third host, which counts the datagrams that are too long
// for a liveness probe.
TEST(Udp, ThirdHostGetsNoTokenAndNoPayload)
{
    run_isolated([] {
        RemoteHost third_host(
            [](ControlSocket &parent) {
                run_shell(
                    "nft 'add table inet filter; add chain inet filter input { type filter hook "
                    "input priority 0; }; add rule inet filter input udp length > 72 counter "
                    "drop; add rule inet filter input meta l4proto udp drop'");
                parent.send();
                parent.receive();
                run_shell("nft list ruleset | grep -q 'packets 0 '");
            },
            "address del fd07::1/64 dev left\nlink set left down\nlink set left name bridge0\n"
            "link set bridge0 up");
        third_host.receive();
        RemoteHost peer([](ControlSocket &parent) { run_echo_server(parent, UDP); },
                        "address del 10.7.0.1/24 dev left");
        Rank rank(UDP);

        EXPECT_EQ("udp/left", get_transport_name(connect_and_ping(rank, peer)));
        third_host.send();
        EXPECT_EQ(0, third_host.join());
    });
}

// The receiver makes no progress calls, and its socket buffer overflows.
TEST(Udp, CloseDestroyAndExitLoseNoCompletedSend)
{
    constexpr unsigned MESSAGE_COUNT = 30;
    enum Ending {
        CLOSE,
        DESTROY,
        EXIT
    };

    for (Ending ending : {CLOSE, DESTROY, EXIT}) {
        Rank receiver(LOCAL_UDP);
        Bytes address = receiver.get_address(), in(4096);
        int buffer_size = 16384;
        ASSERT_EQ(0,
                  setsockopt(find_udp_socket(), SOL_SOCKET, SO_RCVBUF, &buffer_size, sizeof(int)));
        Process sender([&](ControlSocket &parent) {
            Rank rank(LOCAL_UDP);
            ucp_ep_h ep = rank.connect(address);
            for (unsigned i = 0; i < MESSAGE_COUNT; i++)
                ASSERT_OK(rank.wait(rank.send(ep, make_pattern(in.size(), i))));
            parent.send();
            if (ending == EXIT)
                exit(0);
            if (ending == CLOSE) {
                ASSERT_OK(rank.close(ep));
                _exit(0);
            }
        });

        sender.receive();
        usleep(300000);
        for (unsigned i = 0; i < MESSAGE_COUNT; i++) {
            ASSERT_OK(receiver.wait(receiver.receive(in))) << i;
            ASSERT_TRUE(in == make_pattern(in.size(), i));
        }
        EXPECT_EQ(0, sender.join()); // with no progress call, so the last ACK may be unsent
    }
}

// The receiver's socket buffer overflows, and only this thread can progress the receiver.
TEST(Udp, DestroyedWorkersSendsReachAnotherWorkerOfItsProcess)
{
    constexpr unsigned MESSAGE_COUNT = 30;
    Rank receiver(LOCAL_UDP);
    Bytes buffer(4096);
    int buffer_size = 16384;

    ASSERT_EQ(0, setsockopt(find_udp_socket(), SOL_SOCKET, SO_RCVBUF, &buffer_size, sizeof(int)));
    {
        Rank sender(LOCAL_UDP);
        ucp_ep_h ep = sender.connect(receiver.get_address());
        for (unsigned i = 0; i < MESSAGE_COUNT; i++)
            ASSERT_OK(sender.wait(sender.send(ep, make_pattern(buffer.size(), i))));
    }
    for (unsigned i = 0; i < MESSAGE_COUNT; i++) {
        ASSERT_OK(receiver.wait(receiver.receive(buffer))) << i;
        ASSERT_TRUE(buffer == make_pattern(buffer.size(), i));
    }
}

// Each process sends to the other's second worker, which never makes a progress call.
TEST(Udp, TwoDestroysDoNotDeadlock)
{
    auto run_rank = [](ControlSocket &parent) {
        Rank receiver(LOCAL_UDP), sender(LOCAL_UDP);
        parent.send(receiver.get_address());
        EXPECT_OK(sender.wait(sender.send(sender.connect(parent.receive()), make_pattern(8))));
        parent.send();
        parent.receive();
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

TEST(Udp, FailureOfAnIdlePeerWakesABlockedWorker)
{
    Process peer([](ControlSocket &parent) { run_echo_server(parent, LOCAL_UDP); });
    Rank rank(LOCAL_UDP, UCP_FEATURE_WAKEUP);
    ErrorRecorder recorder;

    connect_and_ping(rank, peer, recorder.make_params());
    rank.wait_until(20, [] { return false; });
    peer.send_signal();
    spin_until([&] { return recorder.call_count > 0; },
               [&] {
                   if (!ucp_worker_progress(rank.worker))
                       ucp_worker_wait(rank.worker);
               });
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, recorder.status);
}

TEST(Udp, UnresponsivePeerFailsOnlyIfUdTimeoutIsSet)
{
    for (bool has_timeout : {false, true}) {
        Process peer([](ControlSocket &parent) { run_echo_server(parent, LOCAL_UDP); });
        Settings settings = LOCAL_UDP;
        if (has_timeout)
            settings["UD_TIMEOUT"] = "300ms";
        Rank rank(settings);
        ErrorRecorder recorder;
        Bytes message(8), echo(8);
        ucp_ep_h ep = connect_and_ping(rank, peer, recorder.make_params());

        peer.send_signal(SIGSTOP);
        EXPECT_OK(rank.wait(rank.send(ep, message)));
        EXPECT_EQ(has_timeout, rank.wait_until(has_timeout ? 5000 : 600,
                                               [&] { return recorder.call_count > 0; }));
        peer.send_signal(SIGCONT);
        EXPECT_EQ(has_timeout ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_OK,
                  has_timeout ? recorder.status : rank.wait(rank.receive(echo)));
    }
}

const Settings SHORT_KEEPALIVE = {{"TLS", "udp"}, {"KEEPALIVE_INTERVAL", "2s"}};

TEST(Udp, PeerThatMakesNoProgressCallsStaysAliveUntilItsHostIsDown)
{
    run_isolated([] {
        RemoteHost other([](ControlSocket &parent) {
            Rank rank(SHORT_KEEPALIVE);
            Bytes message(8);
            parent.send(rank.get_address());
            rank.wait(rank.receive(message));
            parent.receive();
            run_shell("nft 'add table inet filter; add chain inet filter input { type filter hook "
                      "input priority 0; policy drop; }'");
            parent.receive();
        });
        Rank rank(SHORT_KEEPALIVE);
        ErrorRecorder recorder;
        Bytes message(8), long_message(MIB);
        ucp_ep_h ep = rank.connect(other.receive(), recorder.make_params());

        EXPECT_OK(rank.wait(rank.send(ep, message)));
        void *request = rank.send(ep, long_message);
        EXPECT_FALSE(rank.wait_until(3000, [&] { return recorder.call_count > 0; }));
        other.send();
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, rank.wait(request));
    });
}

TEST(Udp, StoppedPeerOnTheSameHostIsNotDeclaredDead)
{
    run_isolated([] {
        Process peer([](ControlSocket &parent) { run_echo_server(parent, SHORT_KEEPALIVE); });
        Rank rank(SHORT_KEEPALIVE);
        ErrorRecorder recorder;
        ucp_ep_h ep = connect_and_ping(rank, peer, recorder.make_params());

        peer.send_signal(SIGSTOP);
        EXPECT_FALSE(rank.wait_until(3000, [&] { return recorder.call_count > 0; }));
        peer.send_signal(SIGCONT);
        rank.ping(ep);
    });
}

// Each close sends a control frame, which the stopped peer cannot acknowledge.
TEST(Udp, CloseAndDestroyWithNoUserDataNeedNothingOfThePeer)
{
    Process peer([](ControlSocket &parent) { run_echo_server(parent, LOCAL_UDP); });
    LogCapture log;
    {
        Rank rank(LOCAL_UDP);
        ucp_ep_h ep = connect_and_ping(rank, peer);

        ASSERT_OK(rank.wait(ucp_ep_flush_nbx(ep, &NO_ATTRS)));
        rank.wait_until(50, [] { return false; }); // for the last ACK
        peer.send_signal(SIGSTOP);
        EXPECT_OK(rank.close(ep));
    }
    EXPECT_EQ("", log.take_text());
}

// The SigBlk mask of each internal liveness thread.
std::vector<uint64_t> get_probe_thread_masks()
{
    std::vector<uint64_t> masks;
    for (const auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::ifstream file(task.path() / "status");
        std::string status(std::istreambuf_iterator<char>(file), {});
        if (status.contains("ferrule-probe"))
            masks.push_back(std::stoull(status.substr(status.find("SigBlk:") + 7), nullptr, 16));
    }
    return masks;
}

TEST(Udp, WorkersShareOneThreadThatBlocksSignalsAndExitsWithTheLast)
{
    Rank tcp_rank(make_settings("tcp"));
    EXPECT_TRUE(get_probe_thread_masks().empty());
    {
        Rank first(LOCAL_UDP), second(LOCAL_UDP);
        std::vector<uint64_t> masks = get_probe_thread_masks();
        ASSERT_EQ(1, masks.size());
        for (int number : {SIGINT, SIGTERM, SIGALRM, SIGCHLD, SIGUSR1, SIGRTMIN})
            EXPECT_TRUE(masks[0] >> (number - 1) & 1) << number;

        Process child([](ControlSocket &) {
            Rank rank(LOCAL_UDP);
            exit(get_probe_thread_masks().size() != 1); // with the worker open
        });
        EXPECT_EQ(0, child.join());
    }
    spin_until([] { return get_probe_thread_masks().empty(); }, [] {});
}

TEST(Udp, FullReceiverPausesItsSenderAndLosesNothing)
{
    constexpr size_t COUNT = 1000;
    LogCapture log;
    Settings limited = LOCAL_UDP;
    limited["MAX_UNEXPECTED"] = "100k";
    Rank sender(LOCAL_UDP), receiver(limited);
    ucp_ep_h ep = sender.connect(receiver.get_address());
    const Bytes sent = make_pattern(20000 + COUNT);
    std::vector<void *> requests;

    share_progress({&sender, &receiver});
    for (size_t i = 0; i < COUNT; i++)
        requests.push_back(ucp_tag_send_nbx(ep, &sent[i], 20000, 1, &NO_ATTRS));
    EXPECT_FALSE(sender.wait_until(300, [&] { return is_completed(requests.back()); }));

    Bytes received(20000);
    for (size_t i = 0; i < COUNT; i++) {
        ASSERT_OK(receiver.wait(receiver.receive(received)));
        ASSERT_EQ(0, memcmp(&sent[i], received.data(), received.size())) << i;
        EXPECT_OK(sender.wait(requests[i]));
    }
}

TEST(Udp, UnauthenticatedDatagramsCreateAndDisturbNoConnection)
{
    Iface iface("udp");
    sockaddr_storage address = {};
    socklen_t size = sizeof(address);
    ASSERT_EQ(0, getsockname(find_udp_socket(), reinterpret_cast<sockaddr *>(&address), &size));
    int raw_fd = socket(address.ss_family, SOCK_DGRAM, 0);
    ASSERT_EQ(0, connect(raw_fd, reinterpret_cast<sockaddr *>(&address), size));

    // A HELLO for connection 1 with an invalid token. The reply is a RESET.
    Bytes hello(256), reply(64);
    hello[0] = 1;
    memcpy(&hello[32], "FHel\1", 5);
    ASSERT_EQ(256, send(raw_fd, hello.data(), hello.size(), 0));
    spin_until([&] { return recv(raw_fd, reply.data(), reply.size(), MSG_DONTWAIT) == 32; },
               iface.get_progress_fn());
    EXPECT_EQ(4, reply[28]);

    uct_ep_h ep = iface.connect(iface.get_address());
    std::minstd_rand random(1); // NOLINT(cert-msc32-c,cert-msc51-cpp): the same bytes each time
    for (size_t i = 0; i < 500; i++) {
        Bytes random_bytes = make_pattern(random() % 300 + 29, random());
        random_bytes[28] = i % 6;
        send(raw_fd, random_bytes.data(), i % 50 ? random_bytes.size() : i / 50, 0);
        spin_until([&] { return uct_ep_am_short(ep, AM_ID, i, nullptr, 0) == UCS_OK; },
                   iface.get_progress_fn());
        spin_until([&] { return iface.messages.size() == i + 1; }, iface.get_progress_fn());
    }
    EXPECT_TRUE(iface.errors.empty());
    close(raw_fd);
}

// The figure includes UCT's endpoint, which takes about 400 bytes.
TEST(Udp, IdlePeersShareOneSocketAndTakeLittleMemory)
{
    constexpr size_t COUNT = 1000;
    Iface a("udp"), b("udp");
    auto step = [&] { return a.progress() + b.progress(); };
    auto get_heap_bytes = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
    Bytes address = b.get_address();
    size_t descriptors = count_open_fds(), initial_bytes = get_heap_bytes();

    for (size_t i = 0; i < COUNT; i++) {
        ASSERT_OK(uct_ep_am_short(a.connect(address), AM_ID, i, nullptr, 0));
        spin_until([&] { return !b.messages.empty(); }, step);
        b.messages.clear();
    }
    EXPECT_EQ(descriptors, count_open_fds());
    spin_until([&] { return get_heap_bytes() < initial_bytes + 2 * COUNT * (1024 + 400); }, step);
    RecordProperty("bytes_per_endpoint",
                   static_cast<int>((get_heap_bytes() - initial_bytes) / (2 * COUNT)));
}

} // namespace
