// Two hosts, and hosts with many addresses.
#include <failure/support.h>

#include <algorithm>
#include <sys/socket.h>

using namespace test;

// Replies on the connection that the parent opened.
static void run_echo_server(ControlSocket &parent, const Settings &settings = {})
{
    Rank rank(settings);
    Bytes buffer(4096);

    parent.send(rank.get_address());
    rank.wait(rank.receive(buffer, 2));
    rank.echo_messages(rank.connect(buffer), parent, 8 * MIB);
}

// Returns the endpoint's transport.
static std::string ping_server(const Rank &rank, const ControlSocket &other)
{
    ucp_ep_h ep = rank.connect(other.receive());
    Bytes address = rank.get_address();
    void *sent = rank.send(ep, address, 2);

    EXPECT_TRUE(rank.wait_until(1000, [&] { return is_completed(sent); }));
    EXPECT_OK(rank.wait(sent));
    for (size_t length : {size_t{8}, size_t{100001}, 2 * MIB + 3})
        rank.ping(ep, length);
    return get_transport_name(ep);
}

static void expect_transport(const std::string &expected, const std::string &local_commands,
                             const std::string &remote_commands,
                             const Settings &local_settings = {},
                             const Settings &remote_settings = {})
{
    run_isolated([&] {
        LogCapture log;
        RemoteHost other([&](ControlSocket &parent) { run_echo_server(parent, remote_settings); },
                         local_commands, remote_commands);
        EXPECT_EQ(expected, ping_server(Rank(local_settings), other));
        EXPECT_EQ("", log.get_text());
    });
}

// Returns `ip` commands for a device that has a carrier but no peer host.
static std::string make_stub_device(const std::string &name, const std::string &address)
{
    return "link add " + name + " type veth peer name " + name + "p\nlink set " + name +
           "p up\nlink set " + name + " up\naddress add " + address + " dev " + name + "\n";
}

TEST(Hosts, ConnectOverIpv4)
{
    expect_transport("tcp/left", "address del fd07::1/64 dev left",
                     "address del fd07::2/64 dev right");
}

TEST(Hosts, ConnectOverIpv6)
{
    expect_transport("tcp/left", "address del 10.7.0.1/24 dev left",
                     "address del 10.7.0.2/24 dev right");
}

TEST(Hosts, ConnectAcrossSubnets)
{
    expect_transport("tcp/left", "address del fd07::1/64 dev left\nroute add default dev left",
                     "address flush dev right\naddress add 10.8.0.2/24 dev right\n"
                     "route add default dev right");
}

// In the next two tests the reachable address is IPv6, which is last in the peer's list.
TEST(Hosts, SkipAnAddressThatBothHave)
{
    Settings same_port = {{"TCP_PORT_RANGE", "20000"}};
    expect_transport("tcp/left", make_stub_device("docker0", "172.17.0.1/16"),
                     make_stub_device("docker0", "172.17.0.1/16") +
                         "address del 10.7.0.2/24 dev right",
                     same_port, same_port);
}

TEST(Hosts, SkipAddressesThatDropPackets)
{
    std::string remote_commands = "address del 10.7.0.2/24 dev right\n";
    for (int i = 0; i < 8; i++)
        remote_commands +=
            make_stub_device("dead" + std::to_string(i), "10.9.0." + std::to_string(i + 2) + "/24");
    expect_transport("tcp/left", make_stub_device("dead", "10.9.0.1/24"), remote_commands);
}

// The first address belongs to another worker with the same port, which either rejects the hello or
// makes no progress calls.
TEST(Hosts, SkipAnotherWorkerOnTheSamePort)
{
    for (bool is_idle : {false, true}) {
        run_isolated([&] {
            Settings same_port = {{"TCP_PORT_RANGE", "20000"}};
            RemoteHost third_host(
                [&](ControlSocket &parent) {
                    Rank rank(same_port);
                    parent.send();
                    parent.receive(is_idle ? nullptr : rank.progress);
                },
                "address del fd07::1/64 dev left\nlink set left down\nlink set left name bridge0\n"
                "link set bridge0 up");
            third_host.receive();
            RemoteHost other([&](ControlSocket &parent) { run_echo_server(parent, same_port); },
                             "address del 10.7.0.1/24 dev left");
            EXPECT_EQ("tcp/left", ping_server(Rank({}), other));
        });
    }
}

// The first candidate address belongs to a third host, whose server on the same port reads and
// never replies. The peer makes no progress calls at first.
TEST(Hosts, ThirdHostOnTheSamePortGetsNoTokenAndNoPayload)
{
    run_isolated([] {
        const Bytes data = make_pattern(1000);
        RemoteHost third_host(
            [&](ControlSocket &parent) {
                Address local("10.7.0.2", 20000);
                int listen_fd = socket(AF_INET, SOCK_STREAM, 0);
                ucs_sock_addr_t address = local.get();
                ASSERT_EQ(0, bind(listen_fd, address.addr, address.addrlen));
                ASSERT_EQ(0, listen(listen_fd, 8));
                parent.send();
                int fd = accept(listen_fd, nullptr, nullptr);
                parent.receive();
                Bytes received(4096);
                received.resize(std::max<ssize_t>(0, recv(fd, received.data(), 4096, MSG_WAITALL)));
                parent.send(received);
            },
            "address del fd07::1/64 dev left\nlink set left down\nlink set left name bridge0\n"
            "link set bridge0 up");
        third_host.receive();
        RemoteHost peer(
            [&](ControlSocket &parent) {
                Rank rank({{"TCP_PORT_RANGE", "20000"}});
                Bytes in(data.size());
                parent.send(rank.get_address());
                parent.receive();
                EXPECT_OK(rank.wait(rank.receive(in)));
                EXPECT_EQ(data, in);
            },
            "address del 10.7.0.1/24 dev left");
        Rank rank({});
        void *request = rank.send(rank.connect(peer.receive()), data);

        EXPECT_FALSE(rank.wait_until(600, [&] { return is_completed(request); }));
        peer.send();
        EXPECT_OK(rank.wait(request));
        EXPECT_EQ(0, peer.join());
        third_host.send();
        Bytes received = third_host.receive(), expected = {'F', 'W', 'h', 'o'};
        expected.resize(received.size());
        EXPECT_LT(4, received.size());
        EXPECT_EQ(expected, received);
    });
}

TEST(Hosts, SendCompletesWithoutProgressOfAPeerWithOneAddress)
{
    run_isolated([] {
        Bytes data = make_pattern(1000);
        RemoteHost other(
            [&](ControlSocket &parent) {
                Rank rank({});
                Bytes in(data.size());
                parent.send(rank.get_address());
                parent.receive();
                EXPECT_OK(rank.wait(rank.receive(in)));
                EXPECT_EQ(data, in);
            },
            "", "address del fd07::2/64 dev right");
        {
            Rank rank({});
            ucp_ep_h ep = rank.connect(other.receive());
            EXPECT_OK(rank.wait(rank.send(ep, data)));
            EXPECT_OK(rank.close(ep));
        }
        other.send();
        EXPECT_EQ(0, other.join());
    });
}

TEST(Hosts, NetDevicesSelectsTheNetworkOnEitherSide)
{
    for (bool is_local : {true, false}) {
        run_isolated([&] {
            RemoteHost other([&](ControlSocket &parent) {
                parent.receive();
                run_shell("ip address add 10.8.0.2/24 dev fast && ip link set fast up");
                parent.send();
                run_echo_server(parent, {{"NET_DEVICES", is_local ? "all" : "fast"}});
            });
            run_shell("ip link add fast type veth peer name fast netns " +
                      std::to_string(other.pid) +
                      " && ip address add 10.8.0.1/24 dev fast && ip link set fast up");
            other.send();
            other.receive();
            EXPECT_EQ("tcp/fast",
                      ping_server(Rank({{"NET_DEVICES", is_local ? "^left" : "all"}}), other));
        });
    }
}

TEST(Hosts, OneWorkerUsesSmLocallyAndTcpRemotely)
{
    run_isolated([] {
        RemoteHost remote_peer([](ControlSocket &parent) { run_echo_server(parent); });
        Process local_peer([](ControlSocket &parent) { run_echo_server(parent); });
        Rank rank({});

        EXPECT_EQ("tcp/left", ping_server(rank, remote_peer));
        EXPECT_EQ("sm/memory", ping_server(rank, local_peer));
    });
}

TEST(Hosts, ListenerNeedsOnlyItsOwnPort)
{
    run_isolated([] {
        RemoteHost other([](ControlSocket &parent) {
            Rank rank({});
            Server server(rank, Address("::", 13337));
            run_shell(
                "nft 'add table inet filter; add chain inet filter in { type filter hook input "
                "priority 0; }; add rule inet filter in tcp dport != 13337 drop'");
            parent.send();
            for (int i = 0; i < 2; i++) {
                rank.echo_messages(server.accept(), parent);
                parent.receive();
            }
        });
        Rank rank({});

        other.receive();
        for (const char *ip : {"10.7.0.2", "fd07::2"}) {
            ucp_ep_h ep = connect_to_listener(rank, Address(ip, 13337));
            rank.ping(ep, MIB);
            EXPECT_EQ("tcp/left", get_transport_name(ep));
            other.send();
        }
        EXPECT_EQ(0, other.join());
    });
}

TEST(Hosts, DestroyedWorkerIsUnreachable)
{
    run_isolated([] {
        LogCapture log;
        ErrorRecorder recorder;
        RemoteHost other([](ControlSocket &parent) {
            Bytes address = Rank({}).get_address();
            parent.send(address);
            parent.receive();
        });
        Rank rank({});
        Bytes address = other.receive();
        ucp_ep_params_t params = recorder.make_params();
        params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
        params.address = reinterpret_cast<ucp_address_t *>(address.data());
        ucp_ep_h ep;

        ucs_status_t status = ucp_ep_create(rank.worker, &params, &ep);
        if (status == UCS_OK && rank.wait_until(5000, [&] { return recorder.call_count == 1; }))
            status = recorder.status;
        EXPECT_EQ(UCS_ERR_UNREACHABLE, status);
        EXPECT_EQ(1, log.count_lines());
        for (const std::string &substring :
             {":" + std::to_string(other.pid), {"no longer exists"}, {"UCX_"}})
            EXPECT_EQ(1, log.count_lines(substring)) << substring;
    });
}

TEST(Hosts, LoopbackOnlyPeerIsUnreachable)
{
    run_isolated([] {
        LogCapture log;
        RemoteHost other(
            [](ControlSocket &parent) { run_echo_server(parent, {{"NET_DEVICES", "lo"}}); });

        EXPECT_THROW(Rank({}).connect(other.receive()), std::runtime_error);
        EXPECT_EQ(1, log.count_lines("UCX_NET_DEVICES"));
    });
}

TEST(Ports, AreAllocatedFromTheRangeUntilItIsExhausted)
{
    run_isolated([] {
        LogCapture log;
        Rank first({{"TCP_PORT_RANGE", "20000-20001"}}),
            second({{"TCP_PORT_RANGE", "20000-20001"}});
        std::vector<uint16_t> ports = get_listening_ports();
        ucp_worker_params_t params = {};
        ucp_worker_h third;

        std::sort(ports.begin(), ports.end());
        EXPECT_EQ((std::vector<uint16_t>{20000, 20001}), ports);
        EXPECT_EQ(UCS_ERR_BUSY, ucp_worker_create(first.context, &params, &third));
        EXPECT_EQ(1, log.count_lines("UCX_TCP_PORT_RANGE=20000-20001"));
    });
}

TEST(Devices, TwoHundredShareOnePortAndFewDescriptors)
{
    run_isolated([] {
        std::string devices;
        for (int i = 0; i < 100; i++)
            devices += make_stub_device("many" + std::to_string(i),
                                        "10.100." + std::to_string(i) + ".1/24");
        RemoteHost other([](ControlSocket &parent) { run_echo_server(parent); }, devices);

        size_t initial_fd_count = count_open_fds();
        double start = get_cpu_seconds();
        Rank rank({});
        printf("CPU time for a context and a worker: %.2f ms\n", (get_cpu_seconds() - start) * 1e3);
        EXPECT_EQ(1, get_listening_ports().size());
        EXPECT_LT(count_open_fds(), initial_fd_count + 20);
        EXPECT_EQ("tcp/left", ping_server(rank, other));
    });
}
