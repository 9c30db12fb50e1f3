// Listeners, and endpoints from a socket address.
#include <failure/support.h>
#include <ucp/api/ucpx.h>

#include <poll.h>

using namespace test;

class Listener : public TransportTest
{
protected:
    Listener()
    {
        share_progress({&server_rank, &client});
    }

    void expect_transfer(const Rank &from, ucp_ep_h ep, const Rank &to, size_t length = MIB)
    {
        Bytes out = make_pattern(length), in(length);
        void *sent = from.send(ep, out);
        EXPECT_OK(to.wait(to.receive(in)));
        EXPECT_OK(from.wait(sent));
        EXPECT_TRUE(in == out);
    }

    void wait_for_error(const ErrorRecorder &error_recorder)
    {
        spin_until([&] { return error_recorder.call_count > 0; }, client.progress);
    }

    LogCapture log;
    ErrorRecorder recorder, server_recorder;
    Rank server_rank{settings, UCP_FEATURE_WAKEUP}, client{settings, UCP_FEATURE_WAKEUP};
    Server server{server_rank};
};

TEST_ON_FAILURE_DETECTING_TRANSPORTS(Listener);

static void *receive_stream(ucp_ep_h ep, Bytes &buffer)
{
    ucp_request_param_t wait_all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                    .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    size_t length;
    return ucp_stream_recv_nbx(ep, buffer.data(), buffer.size(), &length, &wait_all);
}

TEST_P(Listener, TransfersMessagesInBothDirections)
{
    ucp_ep_h client_ep = connect_to_listener(client, server.address), server_ep = server.accept();

    expect_transfer(client, client_ep, server_rank);
    expect_transfer(server_rank, server_ep, client);
    EXPECT_EQ(0, get_transport_name(client_ep).find(GetParam() + "/"));
    EXPECT_EQ(get_transport_name(client_ep), get_transport_name(server_ep));
    EXPECT_EQ("", log.get_text());
}

TEST_P(Listener, OperationsAndAFlushWaitForTheAccept)
{
    Bytes out = make_pattern(100), in(100);
    ucp_ep_h client_ep = connect_to_listener(client, server.address);
    void *flushed = ucp_ep_flush_nbx(client_ep, &NO_ATTRS);
    void *sent = ucp_stream_send_nbx(client_ep, out.data(), out.size(), &NO_ATTRS);

    EXPECT_FALSE(client.wait_until(5, [&] { return is_completed(sent) || is_completed(flushed); }));
    EXPECT_OK(server_rank.wait(receive_stream(server.accept(), in)));
    EXPECT_OK(client.wait(sent));
    EXPECT_OK(client.wait(flushed));
    EXPECT_EQ(out, in);
}

TEST_P(Listener, EachEndpointHasItsOwnStream)
{
    ucp_ep_h client_ep[] = {connect_to_listener(client, server.address), nullptr},
             server_ep[] = {server.accept(), nullptr};
    client_ep[1] = connect_to_listener(client, server.address);
    server_ep[1] = server.accept();

    for (uint8_t i : {1, 0})
        EXPECT_OK(client.wait(ucp_stream_send_nbx(client_ep[i], &i, 1, &NO_ATTRS)));
    for (uint8_t i : {0, 1}) {
        Bytes in(1);
        EXPECT_OK(server_rank.wait(receive_stream(server_ep[i], in)));
        EXPECT_EQ(i, in[0]);
    }
    EXPECT_OK(client.close(client_ep[0]));
    expect_transfer(server_rank, server_ep[1], client);
}

TEST_P(Listener, EachConnectionIsASourceAtBothEnds)
{
    ucp_ep_h client_ep[] = {connect_to_listener(client, server.address), nullptr},
             server_ep[] = {server.accept(), nullptr};
    client_ep[1] = connect_to_listener(client, server.address);
    server_ep[1] = server.accept();

    auto expect_sources = [](const Rank &from, ucp_ep_h *out, const Rank &to, ucp_ep_h *in) {
        for (uint8_t i : {1, 0}) {
            ucpx_send_params_t delivered = {.field_mask = UCPX_SEND_PARAM_FIELD_FLAGS,
                                            .flags = UCPX_SEND_FLAG_DELIVERED};
            EXPECT_OK(from.wait(ucpx_tag_send_nbx(out[i], &i, 1, 0, &delivered, &NO_ATTRS)));
        }
        for (uint8_t i : {0, 1}) {
            uint8_t byte = 9;
            ucpx_origin_t origin = {.field_mask = UCPX_ORIGIN_FIELD_EP};
            ucpx_recv_params_t options = {.field_mask = UCPX_RECV_PARAM_FIELD_SOURCE |
                                                        UCPX_RECV_PARAM_FIELD_ORIGIN,
                                          .source = in[i],
                                          .source_uid = 0,
                                          .origin = &origin};
            EXPECT_OK(to.wait(ucpx_tag_recv_nbx(to.worker, &byte, 1, 0, 0, &options, &NO_ATTRS)));
            EXPECT_EQ(i, byte);
            EXPECT_EQ(in[i], origin.ep);
        }
    };
    expect_sources(client, client_ep, server_rank, server_ep);
    expect_sources(server_rank, server_ep, client, client_ep);
}

TEST_P(Listener, ReplyEndpointIsTheAcceptedOne)
{
    ucp_ep_h client_ep = connect_to_listener(client, server.address), server_ep = server.accept(),
             reported = nullptr;
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                      .arg = &reported};
    handler.cb = [](void *arg, const void *, size_t, void *, size_t,
                    const ucp_am_recv_param_t *param) {
        *static_cast<ucp_ep_h *>(arg) = param->reply_ep;
        return UCS_OK;
    };
    ASSERT_OK(ucp_worker_set_am_recv_handler(server_rank.worker, &handler));

    ucp_request_param_t reply = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags = UCP_AM_SEND_FLAG_REPLY};
    EXPECT_OK(client.wait(ucp_am_send_nbx(client_ep, 0, nullptr, 0, nullptr, 0, &reply)));
    spin_until([&] { return reported != nullptr; }, server_rank.progress);
    EXPECT_EQ(server_ep, reported);
}

TEST_P(Listener, RejectFailsTheClient)
{
    Bytes data(8);
    ucp_ep_h client_ep = connect_to_listener(client, server.address, recorder.make_params());
    void *sent = client.send(client_ep, data);

    EXPECT_OK(ucp_listener_reject(server.listener, server.pop_request()));
    EXPECT_EQ(UCS_ERR_REJECTED, client.wait(sent));
    EXPECT_EQ(1, recorder.call_count);
    EXPECT_EQ(UCS_ERR_REJECTED, recorder.status);
    EXPECT_OK(client.close(client_ep));
    EXPECT_EQ("", log.get_text());
}

TEST_P(Listener, DestroyRejectsOpenRequestsAndKeepsEndpoints)
{
    auto short_lived = std::make_unique<Server>(server_rank);
    ucp_ep_h client_ep = connect_to_listener(client, short_lived->address);
    short_lived->accept();
    connect_to_listener(client, short_lived->address, recorder.make_params());
    short_lived->pop_request();

    short_lived = nullptr;
    wait_for_error(recorder);
    EXPECT_EQ(UCS_ERR_REJECTED, recorder.status);
    expect_transfer(client, client_ep, server_rank);
}

TEST_P(Listener, ClientFailsIfNothingListens)
{
    Address closed_address = Server(server_rank).address;

    EXPECT_EQ(UCS_ERR_NOT_CONNECTED, client.wait(ucp_ep_flush_nbx(
                                         connect_to_listener(client, closed_address), &NO_ATTRS)));
    EXPECT_EQ(1, log.count_lines());
    EXPECT_EQ(1, log.count_lines("127.0.0.1:" + std::to_string(closed_address.get_port()) +
                                 ": nothing listens"));
}

TEST_P(Listener, CloseResetsThePairedEndpointAfterItsData)
{
    for (bool by_client : {true, false}) {
        Bytes out = make_pattern(MIB), in(MIB), extra_byte(1);
        recorder = server_recorder = {};
        ucp_ep_h local = connect_to_listener(client, server.address, recorder.make_params());
        ucp_ep_h remote = server.accept(server_recorder.make_params());
        if (!by_client)
            std::swap(local, remote);

        void *data_receive = receive_stream(remote, in),
             *pending_receive = receive_stream(remote, extra_byte);
        void *sent = ucp_stream_send_nbx(local, out.data(), out.size(), &NO_ATTRS);
        EXPECT_OK(client.close(local));
        EXPECT_OK(client.wait(sent));
        EXPECT_OK(client.wait(data_receive));
        EXPECT_TRUE(in == out);
        EXPECT_EQ(UCS_ERR_CONNECTION_RESET, client.wait(pending_receive));
        EXPECT_EQ(by_client, server_recorder.call_count);
        EXPECT_EQ(!by_client, recorder.call_count);
        EXPECT_OK(client.close(remote));
    }
    EXPECT_EQ("", log.get_text());
}

TEST_P(Listener, ForcedCloseFailsRequestsOnBothSides)
{
    Bytes data(4 * MIB);
    ucp_ep_h client_ep = connect_to_listener(client, server.address),
             server_ep = server.accept(server_recorder.make_params());
    expect_transfer(client, client_ep, server_rank, 8);
    void *local = client.send(client_ep, data), *remote = server_rank.send(server_ep, data);

    EXPECT_OK(client.close(client_ep, UCP_EP_CLOSE_FLAG_FORCE));
    EXPECT_EQ(UCS_ERR_CANCELED, client.wait(local));
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, server_rank.wait(remote));
    EXPECT_EQ(1, server_recorder.call_count);
}

TEST_P(Listener, ClientMayCloseBeforeTheAccept)
{
    ucp_ep_h client_ep = connect_to_listener(client, server.address);
    spin_until([&] { return !server.requests.empty(); }, server_rank.progress);

    EXPECT_OK(client.close(client_ep));
    server.accept(server_recorder.make_params());
    wait_for_error(server_recorder);
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, server_recorder.status);
}

TEST_P(Listener, ServerMaySendCloseAndBeDestroyedImmediately)
{
    Bytes out = make_pattern(1000), in(1000);
    auto short_lived = std::make_unique<Rank>(settings);
    auto listener_server = std::make_unique<Server>(*short_lived);
    ucp_ep_h client_ep =
                 connect_to_listener(client, listener_server->address, recorder.make_params()),
             server_ep = listener_server->accept();

    void *sent = ucp_stream_send_nbx(server_ep, out.data(), out.size(), &NO_ATTRS);
    if (has_hardware_rma(GetParam())) // RC needs the client's connect reply first
        spin_until([&] { return is_completed(sent); },
                   [&] { short_lived->progress(), client.progress(); });
    EXPECT_OK(short_lived->wait(sent));
    EXPECT_OK(short_lived->close(server_ep));
    listener_server = nullptr;
    short_lived = nullptr;
    wait_for_error(recorder);
    EXPECT_OK(client.wait(receive_stream(client_ep, in)));
    EXPECT_EQ(out, in);
}

TEST_P(Listener, ServerIsKilledWithAPendingRequest)
{
    Process peer([&](ControlSocket &parent) {
        Rank rank(settings);
        Server listener_server(rank);
        parent.send_value(listener_server.address);
        listener_server.pop_request();
        parent.send();
        parent.receive();
    });
    connect_to_listener(client, peer.receive_value<Address>(), recorder.make_params());
    peer.receive(client.progress);

    peer.send_signal();
    EXPECT_TRUE(client.wait_until(100, [&] { return recorder.call_count == 1; }));
}

TEST_P(Listener, QueriesReportAddressesAndTheClientId)
{
    for (const char *ip : {"127.0.0.1", "::1"}) {
        ucp_worker_params_t with_id = {.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID,
                                       .client_id = 0x1234567890};
        ucp_worker_destroy(client.worker);
        ASSERT_OK(ucp_worker_create(client.context, &with_id, &client.worker));

        Server listener_server(server_rank, Address(ip));
        Address source(strchr(ip, ':') ? ip : "127.0.0.9");
        ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR,
                                  .flags = UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
                                  .local_sockaddr = source.get()};
        ucp_ep_h client_ep = connect_to_listener(client, listener_server.address, params);
        spin_until([&] { return !listener_server.requests.empty(); }, server_rank.progress);

        ucp_conn_request_attr_t request = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR |
                                                         UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
        ASSERT_OK(ucp_conn_request_query(listener_server.requests[0], &request));
        EXPECT_EQ(with_id.client_id, request.client_id);
        Address reported;
        reported.storage = request.client_address;
        EXPECT_EQ(source.get_ip(), reported.get_ip());

        ucp_ep_attr_t local = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR |
                                             UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR},
                      remote = local;
        ASSERT_OK(ucp_ep_query(client_ep, &local));
        ASSERT_OK(ucp_ep_query(listener_server.accept(), &remote));
        for (auto [actual, expected] : {std::pair{&local.local_sockaddr, &reported},
                                        {&remote.remote_sockaddr, &reported},
                                        {&local.remote_sockaddr, &listener_server.address},
                                        {&remote.local_sockaddr, &listener_server.address}})
            EXPECT_EQ(0, memcmp(actual, &expected->storage, sizeof(*actual)));
        expect_transfer(client, client_ep, server_rank, 8);
    }
}

TEST_P(Listener, AnotherWorkerMayAccept)
{
    Rank other(settings);
    share_progress({&server_rank, &client, &other});
    ucp_ep_h client_ep = connect_to_listener(client, server.address);

    server.accept({}, other.worker);
    expect_transfer(client, client_ep, other);
}

TEST_P(Listener, WorkerMayConnectToItsOwnListener)
{
    settings["TLS"] += ",self";
    Rank rank(settings);
    Server listener_server(rank);
    ucp_ep_h client_ep = connect_to_listener(rank, listener_server.address),
             server_ep = listener_server.accept(recorder.make_params());

    expect_transfer(rank, client_ep, rank);
    expect_transfer(rank, server_ep, rank);
    EXPECT_OK(rank.close(client_ep));
    spin_until([&] { return recorder.call_count == 1; }, rank.progress);
}

TEST_P(Listener, AcceptHandlerGetsAnEndpointAndMayDestroyTheListener)
{
    struct {
        ucp_listener_h listener;
        ucp_ep_h ep;
    } state = {};
    Address address = Server(server_rank).address;
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                  UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
                                    .sockaddr = address.get()};
    params.accept_handler = {[](ucp_ep_h ep, void *arg) {
                                 static_cast<decltype(state) *>(arg)->ep = ep;
                                 ucp_listener_destroy(
                                     static_cast<decltype(state) *>(arg)->listener);
                             },
                             &state};
    ASSERT_OK(ucp_listener_create(server_rank.worker, &params, &state.listener));

    connect_to_listener(client, address);
    spin_until([&] { return state.ep != nullptr; }, server_rank.progress);
    expect_transfer(server_rank, state.ep, client);
}

TEST_P(Listener, RestartedServerBindsItsPortImmediately)
{
    Process peer([&](ControlSocket &parent) {
        Rank rank(settings);
        Server listener_server(rank);
        parent.send_value(listener_server.address);
        rank.echo_messages(listener_server.accept(), parent);
    });
    auto address = peer.receive_value<Address>();
    client.ping(connect_to_listener(client, address, recorder.make_params()));
    EXPECT_THROW(Server(server_rank, address), std::runtime_error);
    EXPECT_EQ(1, log.count_lines("is taken"));

    peer.send_signal();
    Server restarted(server_rank, address);
    ucp_ep_h client_ep = connect_to_listener(client, address);
    restarted.accept();
    expect_transfer(client, client_ep, server_rank);
}

TEST_P(Listener, BlockedWorkersWakeForEveryHandshakeStep)
{
    auto wait_and_progress = [&] {
        pollfd events[2] = {{0, POLLIN}, {0, POLLIN}};
        ASSERT_OK(ucp_worker_get_efd(server_rank.worker, &events[0].fd));
        ASSERT_OK(ucp_worker_get_efd(client.worker, &events[1].fd));
        if (ucp_worker_arm(server_rank.worker) == UCS_OK &&
            ucp_worker_arm(client.worker) == UCS_OK) {
            ASSERT_GT(poll(events, 2, 20000), 0);
        }
        ucp_worker_progress(server_rank.worker);
        ucp_worker_progress(client.worker);
    };
    server_rank.progress = client.progress = wait_and_progress;

    ucp_ep_h client_ep = connect_to_listener(client, server.address);
    server.accept(server_recorder.make_params());
    expect_transfer(client, client_ep, server_rank, 8 * MIB);
    EXPECT_OK(client.close(client_ep));
    wait_for_error(server_recorder);
}

TEST_P(Listener, RepeatedConnectionsLeakNoDescriptors)
{
    size_t descriptors = count_open_fds();

    for (int i = 1; i <= 100; i++) {
        ucp_ep_h client_ep = connect_to_listener(client, server.address),
                 server_ep = server.accept(server_recorder.make_params());
        expect_transfer(client, client_ep, server_rank, 8);
        EXPECT_OK(client.close(client_ep));
        spin_until([&] { return server_recorder.call_count == i; }, server_rank.progress);
        EXPECT_OK(server_rank.close(server_ep));
    }
    EXPECT_TRUE(server_rank.wait_until(100, [&] { return count_open_fds() == descriptors; }));
}

TEST_P(Listener, NoTransportInCommonFailsBothEnds)
{
    Rank incompatible(make_settings(GetParam() == "sm" ? "tcp" : "sm"));
    share_progress({&server_rank, &incompatible});
    ucp_ep_h client_ep = connect_to_listener(incompatible, server.address);

    EXPECT_THROW(server.accept(), std::runtime_error);
    EXPECT_EQ(UCS_ERR_UNREACHABLE, incompatible.wait(ucp_ep_flush_nbx(client_ep, &NO_ATTRS)));
    EXPECT_EQ(2, log.count_lines("UCX_TLS"));
}

TEST(ListenerDefaults, LocalClientUsesSharedMemory)
{
    Rank server_rank({{"NET_DEVICES", "lo"}}), client({{"NET_DEVICES", "lo"}});
    share_progress({&server_rank, &client});
    Server server(server_rank);
    ucp_ep_h client_ep = connect_to_listener(client, server.address), server_ep = server.accept();

    EXPECT_OK(client.wait(ucp_ep_flush_nbx(client_ep, &NO_ATTRS)));
    EXPECT_EQ("sm/memory", get_transport_name(client_ep));
    EXPECT_EQ("sm/memory", get_transport_name(server_ep));
}

TEST(ListenerDefaults, OnlyAListenerOpensAPortWithoutTcp)
{
    Rank rank({{"TLS", "sm,self"}});

    EXPECT_TRUE(get_listening_ports().empty());
    Server server(rank);
    EXPECT_EQ(std::vector{server.address.get_port()}, get_listening_ports());
}

TEST(ListenerDefaults, InvalidParametersAreLogged)
{
    LogCapture log;
    Rank rank({{"TLS", "sm"}});
    Address address("127.0.0.1");
    ucp_listener_h listener;
    ucp_ep_h ep;

    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR,
                                    .sockaddr = address.get()};
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, ucp_listener_create(rank.worker, &params, &listener));
    EXPECT_EQ(1, log.count_lines("conn_handler"));

    ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR};
    for (ucs_sock_addr_t invalid : {ucs_sock_addr_t{address.get().addr, 4}, {nullptr, 16}}) {
        ep_params.sockaddr = invalid;
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, ucp_ep_create(rank.worker, &ep_params, &ep));
    }
    EXPECT_EQ(2, log.count_lines("not an IPv4 or IPv6 address"));
}
