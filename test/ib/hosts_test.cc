// Two hosts on one fabric, which have TCP between them as well.
#include <failure/support.h>
#include <ib/model.h>
#include <ucp/api/ucpx.h>

#include <chrono>
#include <fstream>

using namespace test;

namespace
{

// A network namespace exists only while it has a process or the returned file is open.
std::ifstream hold_namespace(const RemoteHost &host)
{
    return std::ifstream("/proc/" + std::to_string(host.pid) + "/ns/net");
}

class RdmaHosts : public testing::TestWithParam<std::string>
{
protected:
    void SetUp() override
    {
        REQUIRE_MODEL();
    }

    // Makes progress for longer than UCX_KEEPALIVE_INTERVAL.
    void progress_past_timeout(const Rank &rank) const
    {
        auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(2600);
        spin_until([&] { return std::chrono::steady_clock::now() > end; },
                   [&] { rank.wait_until(1, [] { return false; }); });
    }

    void block_until_error(const Rank &rank) const
    {
        spin_until([&] { return recorder.call_count > 0; },
                   [&] {
                       if (!ucp_worker_progress(rank.worker))
                           ucp_worker_wait(rank.worker);
                   });
    }

    // The peer makes no progress call until the parent's message, and then receives one message.
    void receive_on_request(ControlSocket &parent) const
    {
        Rank rank(settings);
        Bytes in(message.size());

        parent.send(rank.get_address());
        parent.receive();
        EXPECT_OK(rank.wait(rank.receive(in)));
        EXPECT_EQ(message, in);
        parent.send();
        parent.receive(rank.progress);
    }

    void expect_delivery_after_timeout(const Process &peer, bool is_stopped)
    {
        Rank rank(settings);
        Bytes address = peer.receive();
        if (is_stopped)
            peer.send_signal(SIGSTOP);
        ucp_ep_h ep = rank.connect(address, recorder.make_params());
        void *sent = rank.send(ep, message);

        progress_past_timeout(rank);
        peer.send_signal(SIGCONT);
        peer.send();
        EXPECT_OK(rank.wait(sent));
        peer.receive(rank.progress);
        EXPECT_EQ(GetParam() + "/mlx5_0:1", get_transport_name(ep));
        EXPECT_EQ(0, recorder.call_count);
        EXPECT_EQ("", log.get_text());
    }

    Settings settings = {{"TLS", GetParam() + ",tcp"}, {"KEEPALIVE_INTERVAL", "2s"}};
    Bytes message = make_pattern(100);
    LogCapture log;
    ErrorRecorder recorder;
};

} // namespace

INSTANTIATE_TEST_SUITE_P(, RdmaHosts, testing::Values("rc_mlx5", "ud_verbs"),
                         [](const auto &instance) { return instance.param; });

TEST_P(RdmaHosts, DestroyedWorkerIsUnreachableWithAndWithoutTcp)
{
    for (const char *fallback : {"", ",tcp"}) {
        settings["TLS"] = GetParam() + fallback;
        run_isolated([&] {
            RemoteHost other([&](ControlSocket &parent) {
                Bytes address = Rank(settings).get_address();
                Rank replacement(settings);
                parent.send(address);
                parent.receive(replacement.progress);
            });
            Rank rank(settings);
            Bytes data(MIB);
            void *sent = rank.send(rank.connect(other.receive(), recorder.make_params()), data);

            EXPECT_EQ(UCS_ERR_UNREACHABLE, rank.wait(sent));
            spin_until([&] { return recorder.call_count > 0; }, rank.progress);
            EXPECT_EQ(UCS_ERR_UNREACHABLE, recorder.status);
        });
    }
}

TEST_P(RdmaHosts, BlockedWorkerDetectsAPeerKilledBeforeItsConnectReply)
{
    settings["TLS"] = GetParam();
    run_isolated([&] {
        RemoteHost other([&](ControlSocket &parent) { receive_on_request(parent); });
        Rank rank(settings, UCP_FEATURE_WAKEUP);

        rank.connect(other.receive(), recorder.make_params());
        EXPECT_FALSE(rank.wait_until(100, [&] { return recorder.call_count > 0; }));
        other.send_signal();
        block_until_error(rank);
        EXPECT_EQ(UCS_ERR_UNREACHABLE, recorder.status);
    });
}

TEST_P(RdmaHosts, BlockedWorkerDetectsAKilledConnectedPeer)
{
    run_isolated([&] {
        RemoteHost other([&](ControlSocket &parent) { receive_on_request(parent); });
        Rank rank(settings, UCP_FEATURE_WAKEUP);
        ucp_ep_h ep = rank.connect(other.receive(), recorder.make_params());

        other.send();
        EXPECT_OK(rank.wait(rank.send(ep, message)));
        other.receive(rank.progress);
        rank.wait_until(50, [] { return false; });
        other.send_signal();
        block_until_error(rank);
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, recorder.status);
    });
}

// A stopped process emulates a dead one whose QPs a forked child keeps open.
TEST_P(RdmaHosts, ConnectedPeerIsAliveWhileItRepliesToProbes)
{
    run_isolated([&] {
        RemoteHost other([&](ControlSocket &parent) {
            Rank rank(settings);
            ucp_ep_h ep = rank.connect(parent.receive());
            EXPECT_OK(rank.wait(rank.send(ep, message)));
            parent.send(rank.get_address());
            parent.receive(rank.progress);
            parent.receive();
        });
        Rank rank(settings);
        Bytes actual(message.size());

        other.send(rank.get_address());
        EXPECT_OK(rank.wait(rank.receive(actual)));
        rank.connect(other.receive(rank.progress), recorder.make_params());
        other.send();
        progress_past_timeout(rank);
        EXPECT_EQ(0, recorder.call_count);
        other.send_signal(SIGSTOP);
        spin_until([&] { return recorder.call_count > 0; }, rank.progress);
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, recorder.status);
    });
}

TEST_P(RdmaHosts, PeerThatMakesNoProgressCallsIsNotDeclaredDead)
{
    run_isolated([&] {
        RemoteHost other([&](ControlSocket &parent) { receive_on_request(parent); });
        expect_delivery_after_timeout(other, false);
    });
}

TEST_P(RdmaHosts, StoppedPeerOnTheSameHostIsNotDeclaredDead)
{
    run_isolated([&] {
        Process other([&](ControlSocket &parent) { receive_on_request(parent); });
        expect_delivery_after_timeout(other, true);
    });
}

TEST_P(RdmaHosts, ListenerWithoutTcpDetectsAClientKilledBeforeTheAccept)
{
    settings["TLS"] = GetParam();
    run_isolated([&] {
        RemoteHost other([&](ControlSocket &parent) {
            auto server = parent.receive_value<Address>();
            Rank rank(settings);
            rank.echo_messages(connect_to_listener(rank, server), parent);
            connect_to_listener(rank, server);
            parent.receive();
            parent.receive(rank.progress);
        });
        Rank rank(settings);
        Server server(rank, Address("10.7.0.1"));
        ErrorRecorder first;

        other.send_value(server.address);
        ucp_ep_h ep = server.accept(first.make_params());
        rank.ping(ep, MIB);
        EXPECT_EQ(GetParam() + "/mlx5_0:1", get_transport_name(ep));

        other.send();
        spin_until([&] { return !server.requests.empty(); }, rank.progress);
        auto host = hold_namespace(other);
        other.send_signal();
        server.accept(recorder.make_params());
        EXPECT_TRUE(rank.wait_until(500, [&] { return recorder.call_count > 0; }));
        EXPECT_EQ(UCS_ERR_CONNECTION_RESET, recorder.status);
    });
}

TEST_P(RdmaHosts, ListenerClientWithoutProgressIsNotDeclaredDead)
{
    settings["TLS"] = GetParam();
    run_isolated([&] {
        Rank rank(settings), client(settings);
        Server server(rank);
        ucp_ep_h client_ep = connect_to_listener(client, server.address);
        server.accept(recorder.make_params());

        for (int round = 0; round < 4; round++) { // through each stage of the handshake
            EXPECT_FALSE(rank.wait_until(50, [&] { return recorder.call_count > 0; }));
            client.wait_until(3, [] { return false; });
        }
        share_progress({&rank, &client});
        Bytes in(message.size());
        EXPECT_OK(client.wait(client.send(client_ep, message)));
        EXPECT_OK(rank.wait(rank.receive(in)));
        EXPECT_EQ(0, recorder.call_count);
    });
}

TEST_P(RdmaHosts, CompactAddressOf192BytesIncludesTcpWithAllOtherTransports)
{
    run_isolated([&] {
        Rank all({{"TLS", "self,sm,ib,tcp"}}), tcp_only({{"TLS", "tcp"}});
        Bytes compact(192), address(compact.size() + UCPX_BRIEF_ADDRESS_GROWTH);

        ASSERT_OK(ucpx_address_shorten((ucp_address_t *)all.get_address().data(), compact.data(),
                                       compact.size()));
        ASSERT_OK(
            ucpx_address_expand(compact.data(), compact.size(), (ucp_address_t *)address.data()));
        EXPECT_EQ("tcp/lo", get_transport_name(tcp_only.connect(address)));
    });
}

TEST_P(RdmaHosts, UnreachablePortFallsBackToTcpAndKeepsTheOrder)
{
    ScopedFault drop_all("drop_percent=100", "drop_percent=0");
    run_isolated([&] {
        Rank sender(settings, UCP_FEATURE_RMA), receiver(settings, UCP_FEATURE_RMA);
        share_progress({&sender, &receiver});
        ucp_ep_h ep = sender.connect(receiver.get_address(), recorder.make_params());
        ucp_ep_h reverse_ep = receiver.connect(sender.get_address(), recorder.make_params());
        ASSERT_EQ(GetParam() + "/mlx5_0:1", get_transport_name(ep));

        Bytes target(MIB), source = make_pattern(MIB, 1), result(MIB);
        ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                       .address = target.data(),
                                       .length = target.size()};
        ucp_mem_h memh;
        void *packed_key;
        size_t key_length;
        ucp_rkey_h rkey;
        ASSERT_OK(ucp_mem_map(receiver.context, &params, &memh));
        ASSERT_OK(ucp_memh_pack(memh, nullptr, &packed_key, &key_length));
        ASSERT_OK(ucp_ep_rkey_unpack(ep, packed_key, &rkey));

        auto address = uintptr_t(target.data());
        std::vector<void *> requests = {
            ucp_put_nbx(ep, source.data(), 8, address, rkey, &NO_ATTRS),
            ucp_put_nbx(ep, &source[8], MIB - 8, address + 8, rkey, &NO_ATTRS)};
        ASSERT_OK(ucp_worker_fence(sender.worker));
        requests.push_back(ucp_get_nbx(ep, result.data(), MIB, address, rkey, &NO_ATTRS));
        const std::vector<Bytes> messages = {make_pattern(8), make_pattern(MIB),
                                             make_pattern(20000), make_pattern(9)};
        for (const Bytes &payload : messages)
            requests.push_back(sender.send(ep, payload));
        requests.push_back(ucp_ep_flush_nbx(ep, &NO_ATTRS));
        requests.push_back(receiver.send(reverse_ep, message));

        for (const Bytes &expected : messages) {
            Bytes actual(expected.size());
            EXPECT_OK(receiver.wait(receiver.receive(actual)));
            EXPECT_TRUE(expected == actual);
        }
        Bytes reply(message.size());
        EXPECT_OK(sender.wait(sender.receive(reply)));
        for (void *request : requests)
            EXPECT_OK(sender.wait(request));
        EXPECT_TRUE(reply == message && target == source && result == source);
        EXPECT_EQ("tcp/lo", get_transport_name(ep));
        EXPECT_EQ(0, recorder.call_count);
        EXPECT_EQ(2, log.count_lines("so tcp is tried"));

        ucp_rkey_destroy(rkey);
        ucp_memh_buffer_release(packed_key, nullptr);
        ucp_mem_unmap(receiver.context, memh);
    });
}

TEST_P(RdmaHosts, ListenersConnectionFallsBackToTcp)
{
    ScopedFault drop_all("drop_percent=100", "drop_percent=0");
    settings["TLS"] = "ib,tcp";
    run_isolated([&] {
        Rank rank(settings), client(settings);
        share_progress({&rank, &client});
        Server server(rank);
        ucp_ep_h ep = connect_to_listener(client, server.address);
        void *sent = client.send(ep, message);
        Bytes actual(message.size());

        server.accept(recorder.make_params());
        EXPECT_OK(rank.wait(rank.receive(actual)));
        EXPECT_OK(client.wait(sent));
        EXPECT_EQ(message, actual);
        EXPECT_EQ("tcp/lo", get_transport_name(ep));
        EXPECT_EQ(1, log.count_lines());
    });
}

TEST_P(RdmaHosts, WorkerOpensOneTcpPortAndOnlyIfTcpIsAllowed)
{
    run_isolated([&] {
        Rank without_tcp({{"TLS", GetParam()}});
        EXPECT_TRUE(get_listening_ports().empty());
        {
            Rank with_tcp({{"TLS", "ib,tcp"}});
            EXPECT_EQ(1, get_listening_ports().size());
        }
        EXPECT_TRUE(get_listening_ports().empty());
    });
}
