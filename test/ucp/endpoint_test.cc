// Lifetime of workers and endpoints: connect, flush, close and disconnect.
#include <ucp/support.h>

#include <set>
#include <sys/socket.h>

using namespace test;

namespace
{

const ucp_request_param_t FORCE = make_flags_param(UCP_EP_CLOSE_FLAG_FORCE);

class Endpoint : public UcpTest
{
protected:
    ucp_ep_h connect_with_error_handler(const std::function<void(ucp_ep_h)> &action = nullptr)
    {
        ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                  .err_mode = UCP_ERR_HANDLING_MODE_PEER};
        params.err_handler = {[](void *arg, ucp_ep_h ep, ucs_status_t status) {
                                  auto *self = static_cast<Endpoint *>(arg);
                                  EXPECT_TRUE(UCS_STATUS_IS_ERR(status));
                                  self->error_count++;
                                  if (self->on_error)
                                      self->on_error(ep);
                              },
                              this};
        on_error = action;
        return a->connect(b->get_address(), params);
    }

    // Receives 1 byte from the stream of `ep`.
    ucs_status_t receive_byte(ucp_ep_h ep, char *byte)
    {
        size_t length;
        return wait(ucp_stream_recv_nbx(ep, byte, 1, &length, &NO_ATTRS));
    }

    void expect_stream_works(ucp_ep_h sender, ucp_ep_h receiver, char expected)
    {
        char byte = 0;
        EXPECT_OK(wait(ucp_stream_send_nbx(sender, &expected, 1, &NO_ATTRS)));
        EXPECT_OK(receive_byte(receiver, &byte));
        EXPECT_EQ(expected, byte);
    }

    int error_count = 0;
    std::function<void(ucp_ep_h)> on_error;
};

// Needs a peer whose worker can be destroyed separately.
using Disconnect = Endpoint;

} // namespace

TEST_ON_ALL_TRANSPORTS(Endpoint);
TEST_BETWEEN_WORKERS(Disconnect);

TEST_P(Endpoint, AcceptsAnAddressThatIsUnalignedPaddedAndFreedImmediately)
{
    Bytes address = b->get_address();
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};

    EXPECT_LE(address.size(), 4096);
    address.insert(address.begin(), 0);
    address.resize(address.size() + 9, 0xff);
    params.address = reinterpret_cast<const ucp_address_t *>(&address[1]);
    ASSERT_OK(ucp_ep_create(a->worker, &params, &a_to_b));
    address.assign(address.size(), 0);
    expect_transfers_work();
}

TEST_P(Endpoint, RejectsAnAddressWithAnyByteCorrupted)
{
    Bytes address = b->get_address();
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = reinterpret_cast<const ucp_address_t *>(address.data())};
    ucp_ep_h ep;

    for (uint8_t &byte : address) {
        byte ^= 4;
        EXPECT_NE(UCS_OK, ucp_ep_create(a->worker, &params, &ep)) << &byte - address.data();
        byte ^= 4;
    }
    EXPECT_EQ(address.size(), log.count_lines("worker address"));
    log.take_text();
}

TEST_P(Endpoint, WorkerConnectsToItself)
{
    b = a;
    a_to_b = a->connect(a->get_address());
    expect_transfers_work();

    char byte = 0;
    size_t length;
    ucp_ep_h loopback_ep = a->connect(a->get_address());
    ASSERT_OK(wait(ucp_stream_send_nbx(loopback_ep, "x", 1, &NO_ATTRS)));
    ASSERT_OK(wait(ucp_stream_recv_nbx(loopback_ep, &byte, 1, &length, &NO_ATTRS)));
    EXPECT_EQ('x', byte);
}

TEST_P(Endpoint, QueryReportsNameTransportAndUserData)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_NAME | UCP_EP_PARAM_FIELD_USER_DATA,
                              .user_data = this,
                              .name = "a name\nthat is much longer than the name buffer"};
    ucp_transport_entry_t entries[4];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_TRANSPORTS |
                                        UCP_EP_ATTR_FIELD_USER_DATA,
                          .transports = {entries, 4, sizeof(entries[0])}};

    ucp_ep_h ep = a->connect(b->get_address(), params);
    sync_nodes();
    ASSERT_OK(ucp_ep_query(ep, &attr));
    EXPECT_STREQ("a name?that is much longer than", attr.name);
    EXPECT_EQ(this, attr.user_data);
    ASSERT_EQ(1, attr.transports.num_entries);
    EXPECT_EQ(GetParam(), entries[0].transport_name);

    ucp_ep_print_info(ep, stderr);
    EXPECT_GT(log.count_lines(GetParam() + "/" + entries[0].device_name + ": eager"), 0);
    log.take_text();
}

TEST_P(Endpoint, EstimatesMoreTimeForMoreBytes)
{
    double previous_time = 0;

    sync_nodes();
    for (size_t length : FEW_SIZES) {
        ucp_ep_evaluate_perf_param_t param = {.field_mask = UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE,
                                              .message_size = length};
        ucp_ep_evaluate_perf_attr_t attr = {.field_mask = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME};
        ASSERT_OK(ucp_ep_evaluate_perf(a_to_b, &param, &attr));
        EXPECT_GT(attr.estimated_time, previous_time);
        previous_time = attr.estimated_time;
    }
}

TEST_P(Endpoint, FlushWaitsForLocalCompletionButNotForAMatch)
{
    Buffer sent(make_pattern(9));
    Op eager, sync;

    fill_send_queue();
    send(eager, sent, 1);
    send_sync(sync, sent, 2);
    ASSERT_OK(wait(ucp_ep_flush_nbx(a_to_b, &NO_ATTRS)));
    EXPECT_OK(eager.status);
    ASSERT_OK(wait(ucp_worker_flush_nbx(a->worker, &NO_ATTRS)));
    EXPECT_FALSE(sync.is_done());
    receive_message(2);
    EXPECT_OK(wait(sync));
}

TEST_P(Endpoint, FlushingCloseWaitsForItsRequests)
{
    Buffer sent(make_pattern(LONG_SIZE));
    Op sending, closing;

    send_sync(sending, sent, 1);
    closing = ucp_ep_close_nbx(a_to_b, closing.make_send_param());
    a_to_b = a->connect(b->get_address());
    sync_nodes();
    EXPECT_FALSE(closing.is_done());
    EXPECT_TRUE(receive_message(1) == sent.get_bytes());
    ASSERT_OK(wait(closing));
    EXPECT_OK(sending.status);
}

TEST_P(Endpoint, IdleEndpointClosesWithoutPeerProgress)
{
    for (bool is_used : {false, true}) {
        open_nodes();
        if (is_used)
            expect_transfers_work();
        EXPECT_OK(wait_request(ucp_ep_close_nbx(a_to_b, &NO_ATTRS),
                               [&] { ucp_worker_progress(a->worker); }));
    }
}

TEST_P(Endpoint, ForcedCloseCancelsEveryStageOfASend)
{
    for (const char *threshold : {"1k", "inf"}) {
        open_nodes(make_rndv_options(threshold));
        for (size_t round = 0; round < 16; round++) {
            TRACE(round);
            Buffer sent(make_pattern(2 * LONG_SIZE), BUFFER_KINDS[round % 4], a.get());
            Buffer received(make_blank(2 * LONG_SIZE), BUFFER_KINDS[round % 4], b.get());
            Buffer queued_buffer(make_pattern(9), BUFFER_KINDS[round % 4], a.get());
            Op sending, queued, receiving;

            receive(receiving, received, 1);
            send(sending, sent, 1);
            send_sync(queued, queued_buffer, 2);
            for (size_t i = 0; i < round / 4; i++)
                ucp_worker_progress(i % 2 ? a->worker : b->worker);
            ASSERT_OK(wait_request(ucp_ep_close_nbx(a_to_b, &FORCE), [] {}));
            EXPECT_TRUE(sending.is_done() && queued.status == UCS_ERR_CANCELED);
            sent.overwrite();

            a_to_b = a->connect(b->get_address());
            sync_nodes();
            receiving.cancel(*b);
            ucs_status_t status = wait(receiving);
            EXPECT_TRUE(status == UCS_OK ? received.has_content(make_pattern(2 * LONG_SIZE))
                                         : status == UCS_ERR_CANCELED);
            EXPECT_FALSE(has_unexpected(2));
        }
    }
}

TEST_P(Endpoint, CloseFlushesPutsAndAtomics)
{
    uint64_t words[2] = {}, one = 1;
    Mapping mapping(*b, sizeof(words), words);
    ucp_request_param_t atomic_param = make_datatype_param(ucp_dt_make_contig(8));
    const std::function<ucs_status_ptr_t(ucp_ep_h)> close_calls[] = {
        [](ucp_ep_h ep) { return ucp_ep_close_nbx(ep, &NO_ATTRS); },
        [](ucp_ep_h ep) { return ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH); },
        ucp_disconnect_nb};

    sync_nodes();
    for (uint64_t round = 1; round <= 6; round++) {
        TRACE(round);
        ucp_ep_h ep = a->connect(b->get_address());
        Key key = unpack_key(ep, mapping.pack_key());
        ASSERT_OK(wait(round % 2
                           ? ucp_put_nbx(ep, &round, 8, mapping.get_address(), key.get(), &NO_ATTRS)
                           : ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1,
                                               mapping.get_address(8), key.get(), &atomic_param)));
        key = nullptr;
        ASSERT_OK(wait(close_calls[round % 3](ep)));
        EXPECT_EQ(round % 2 ? round : round / 2, words[1 - round % 2]);
    }
}

TEST_P(Disconnect, CloseReportsAnAtomicThatTheTargetRejected)
{
    uint64_t counter = 0, one = 1;
    Mapping mapping(*b, sizeof(counter), &counter);
    Key key = unpack_key(a_to_b, mapping.pack_key());
    ucp_request_param_t atomic_param = make_datatype_param(ucp_dt_make_contig(8));

    fill_send_queue(); // the atomic is still queued when its key becomes invalid
    ASSERT_OK(wait(ucp_atomic_op_nbx(a_to_b, UCP_ATOMIC_OP_ADD, &one, 1, mapping.get_address(),
                                     key.get(), &atomic_param)));
    mapping.unmap();
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, wait(ucp_ep_close_nbx(a_to_b, &NO_ATTRS)));
    EXPECT_EQ(0, counter);
    log.take_text();
}

TEST_P(Disconnect, CloseReportsOperationsThatTheTargetNeverExecuted)
{
    for (size_t round = 0; round < 3; round++) {
        TRACE(round);
        open_nodes();
        uint64_t counter = 0, one = 1;
        Mapping mapping(*b, sizeof(counter), &counter);
        a_to_b = connect_with_error_handler();
        Key key = unpack_key(a_to_b, mapping.pack_key());
        ucp_request_param_t atomic_param = make_datatype_param(ucp_dt_make_contig(8));
        Buffer sent(make_pattern(9));
        Op operation;
        bool is_closed_first = round > 0;

        sync_nodes();
        if (round == 2)
            send_sync(operation, sent, 1);
        else
            operation = ucp_atomic_op_nbx(a_to_b, UCP_ATOMIC_OP_ADD, &one, 1, mapping.get_address(),
                                          key.get(), &atomic_param);
        void *closing = is_closed_first ? ucp_ep_close_nbx(a_to_b, &NO_ATTRS) : nullptr;
        mapping.unmap();
        error_count = 0;
        b = nullptr;
        if (!is_closed_first) {
            progress_until([&] { return error_count > 0; });
            ucp_request_param_t with_request = make_attr_param(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
            closing = ucp_ep_close_nbx(a_to_b, &with_request);
            EXPECT_TRUE(UCS_PTR_IS_PTR(closing));
        }
        EXPECT_TRUE(UCS_STATUS_IS_ERR(wait(closing)));
    }
}

TEST_P(Disconnect, ForcedCloseOfTheLastEndpointCancelsMatchedReceives)
{
    // A generic send buffer cannot be read without the sender's progress.
    for (const char *threshold : {"1k", "inf"}) {
        for (BufferKind kind : BUFFER_KINDS) {
            TRACE(kind);
            open_nodes(make_rndv_options(threshold));
            ucp_ep_h second_ep = b->connect(a->get_address());
            Buffer sent(make_pattern(40 * LONG_SIZE), GENERIC),
                received(make_blank(40 * LONG_SIZE), kind, b.get());
            Op sending, receiving;
            auto progress_receiver = [&] { ucp_worker_progress(b->worker); };

            sync_nodes();
            send(sending, sent, 1);
            progress_until([&] { return has_unexpected(1); });
            receive(receiving, received, 1);
            ASSERT_OK(wait_request(ucp_ep_close_nbx(second_ep, &FORCE), progress_receiver));
            progress_node(*b);
            EXPECT_FALSE(receiving.is_done());
            ASSERT_OK(wait_request(ucp_ep_close_nbx(b_to_a, &FORCE), progress_receiver));
            progress_node(*b);
            ASSERT_EQ(UCS_ERR_CANCELED, receiving.status);

            received.overwrite();
            Bytes expected = received.get_bytes();
            wait(sending);
            progress_node(*b);
            EXPECT_TRUE(received.get_bytes() == expected);
        }
    }
}

TEST_P(Disconnect, ForcedCloseKeepsUnmatchedMessagesThatAreStillArriving)
{
    for (bool is_active_message : {false, true}) {
        TRACE(is_active_message);
        open_nodes(make_rndv_options("inf"));
        Buffer sent(make_pattern(40 * LONG_SIZE), GENERIC), received(make_blank(40 * LONG_SIZE));
        Op sending, receiving;
        Bytes delivered;

        set_handler(*b, 1, [&](auto &, void *data, size_t length, auto &) {
            delivered.assign(static_cast<uint8_t *>(data), static_cast<uint8_t *>(data) + length);
            return UCS_OK;
        });
        sync_nodes();
        if (is_active_message)
            sending = ucp_am_send_nbx(a_to_b, 1, nullptr, 0, sent.pointer, sent.count,
                                      sending.make_send_param(&sent));
        else
            send(sending, sent, 1);
        progress_node(*b);
        ASSERT_FALSE(sending.is_done());
        ASSERT_OK(wait(ucp_ep_close_nbx(b_to_a, &FORCE)));
        ASSERT_OK(wait(sending));

        if (is_active_message) {
            progress_until([&] { return !delivered.empty(); });
        } else {
            receive(receiving, received, 1);
            ASSERT_OK(wait(receiving));
            delivered = received.get_bytes();
        }
        EXPECT_TRUE(delivered == sent.get_bytes());
    }
}

TEST_P(Disconnect, CloseResetsThePairedStreamAfterItsData)
{
    for (const ucp_request_param_t &close_param : {NO_ATTRS, FORCE}) {
        // The paired endpoint is created before the close, or afterwards.
        for (size_t round = 0; round < 4; round++) {
            TRACE(close_param.flags, round);
            bool has_data = round % 2;
            char byte = 0;
            ucp_ep_h sender = a->connect(b->get_address());
            ucp_ep_h receiver = round < 2 ? b->connect(a->get_address()) : nullptr;

            if (has_data) {
                ASSERT_OK(wait(ucp_stream_send_nbx(sender, "x", 1, &NO_ATTRS)));
            }
            ASSERT_OK(wait(ucp_ep_close_nbx(sender, &close_param)));
            if (!receiver) {
                sync_nodes();
                receiver = b->connect(a->get_address());
            }
            if (has_data) {
                EXPECT_OK(receive_byte(receiver, &byte));
                EXPECT_EQ('x', byte);
            }
            EXPECT_EQ(UCS_ERR_CONNECTION_RESET, receive_byte(receiver, &byte));
        }
    }

    // Closing a later endpoint leaves an earlier one open.
    ucp_ep_h sender = a->connect(b->get_address());
    ASSERT_OK(wait(ucp_ep_close_nbx(a->connect(b->get_address()), &NO_ATTRS)));
    sync_nodes();
    ucp_ep_h receiver = b->connect(a->get_address());
    sync_nodes();
    expect_stream_works(sender, receiver, 'y');
    expect_stream_works(a_to_b, b_to_a, 'z');
}

TEST_P(Disconnect, ReplyEndpointsOfClosedEndpointsTakeBoundedMemory)
{
    constexpr size_t ROUND_COUNT = 1000;
    ucp_request_param_t with_reply = make_flags_param(UCP_AM_SEND_FLAG_REPLY);
    std::vector<ucp_ep_h> handles;

    set_handler(*b, 1, [&](auto &, void *, size_t, auto &received) {
        handles.push_back(received.reply_ep);
        return UCS_OK;
    });
    for (size_t round = 0; round < ROUND_COUNT; round++) {
        ucp_ep_h ep = a->connect(b->get_address());
        ASSERT_OK(wait(ucp_am_send_nbx(ep, 1, nullptr, 0, nullptr, 0, &with_reply)));
        progress_until([&] { return handles.size() > round; });
        ASSERT_OK(wait(ucp_ep_close_nbx(ep, &FORCE)));
    }
    EXPECT_LT(std::set(handles.begin(), handles.end()).size(), ROUND_COUNT / 10);

    // Each handle still reaches the client, and can be closed once.
    char byte = 0;
    ASSERT_OK(wait(ucp_tag_send_nbx(handles[0], "x", 1, 1, &NO_ATTRS)));
    ASSERT_OK(wait(ucp_tag_recv_nbx(a->worker, &byte, 1, 1, FULL_MASK, &NO_ATTRS)));
    EXPECT_EQ('x', byte);
    for (ucp_ep_h handle : handles)
        ASSERT_OK(wait(ucp_ep_close_nbx(handle, &FORCE)));
    expect_transfers_work();
}

TEST_P(Disconnect, UserDataOverridesTheErrorHandlerArgument)
{
    static std::map<ucp_ep_h, void *> arguments;
    int handler_argument, user_data;
    std::map<ucp_ep_h, void *> expected;

    arguments.clear();
    for (bool has_user_data : {false, true}) {
        ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER};
        params.err_handler = {[](void *arg, ucp_ep_h ep, ucs_status_t) { arguments[ep] = arg; },
                              &handler_argument};
        params.user_data = &user_data;
        params.field_mask |= has_user_data ? UCP_EP_PARAM_FIELD_USER_DATA : 0;
        ucp_ep_h ep = a->connect(b->get_address(), params);
        expected[ep] = has_user_data ? &user_data : &handler_argument;

        ucp_stream_poll_ep_t ready;
        ASSERT_OK(wait(ucp_stream_send_nbx(b->connect(a->get_address()), "x", 1, &NO_ATTRS)));
        progress_until([&] { return ucp_stream_worker_poll(a->worker, &ready, 1, 0) == 1; });
        EXPECT_EQ(expected[ep], ready.user_data);
    }
    b = nullptr;
    progress_until([&] { return arguments.size() == 2; });
    EXPECT_EQ(expected, arguments);
}

// `b` drops the connection, because a message exceeds its memory, and reconnects before the next
// progress call of `a`.
TEST_P(Disconnect, ReconnectFailsTheOldEndpointsAndTheNewOnesWork)
{
    ucp_generic_dt_ops_t ops = {
        .start_pack = [](void *, const void *, size_t) -> void * { return nullptr; },
        .start_unpack = [](void *, void *, size_t) -> void * { return nullptr; },
        .packed_size = [](void *) { return size_t{1} << 47; },
        .pack = [](void *, size_t, void *target,
                   size_t length) { return memset(target, 0, length), length; },
        .unpack = [](void *, size_t, const void *, size_t) { return UCS_OK; },
        .finish = [](void *) {}};
    ucp_request_param_t oversized = make_flags_param(UCP_AM_SEND_FLAG_EAGER);
    oversized.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    ASSERT_OK(ucp_dt_create_generic(&ops, nullptr, &oversized.datatype));

    enum Initiator : size_t {
        A,
        B,
        BOTH
    };
    for (Initiator initiator : {A, B, BOTH}) {
        TRACE(initiator);
        a = std::make_shared<Node>(Options{make_settings(GetParam())});
        b = std::make_shared<Node>(Options{make_settings(GetParam())});
        error_count = 0;
        a_to_b = initiator != B ? connect_with_error_handler() : nullptr;
        b_to_a = initiator != A ? b->connect(a->get_address()) : nullptr;
        if (initiator == A) {
            sync_nodes();
            b_to_a = b->connect(a->get_address());
        } else if (initiator == B) {
            ASSERT_OK(wait(ucp_tag_send_nbx(b_to_a, nullptr, 0, 1, &NO_ATTRS)));
            ASSERT_OK(wait(ucp_tag_recv_nbx(a->worker, nullptr, 0, 1, FULL_MASK, &NO_ATTRS)));
            a_to_b = connect_with_error_handler();
        }
        expect_stream_works(b_to_a, a_to_b, 'o');
        sync_nodes();

        char byte = 0;
        size_t length;
        void *sending = ucp_am_send_nbx(a_to_b, 1, nullptr, 0, &byte, 1, &oversized);
        EXPECT_NE(UCS_OK, wait_request(ucp_stream_recv_nbx(b_to_a, &byte, 1, &length, &NO_ATTRS),
                                       [&] { ucp_worker_progress(b->worker); }));
        ucp_ep_h new_ep = b->connect(a->get_address());
        void *streaming = ucp_stream_send_nbx(new_ep, "n", 1, &NO_ATTRS);
        progress_node(*b);

        EXPECT_NE(UCS_OK, receive_byte(a_to_b, &byte));
        EXPECT_NE(UCS_OK, wait(sending));
        EXPECT_EQ(1, error_count);
        EXPECT_OK(wait(streaming));
        a_to_b = connect_with_error_handler();
        ASSERT_OK(receive_byte(a_to_b, &byte));
        EXPECT_EQ('n', byte);
        for (int i = 0; i < 15; i++) { // longer than the grace period of the old connection
            progress_node(*a);
            progress_node(*b);
        }
        expect_stream_works(a_to_b, new_ep, 'r');
        EXPECT_EQ(1, error_count);
    }
    ucp_dt_destroy(oversized.datatype);
    log.take_text();
}

TEST_P(Disconnect, ReconnectIsNotMixedWithAConnectionThatFailedBeforeItsAccept)
{
    if (GetParam() != "sm" && GetParam() != "tcp")
        GTEST_SKIP() << "the failure is injected by shutting down a connection's socket";

    auto find_connected_sockets = [] {
        std::set<int> sockets;
        for (int fd = 0; fd < 1024; fd++) {
            sockaddr_storage address;
            socklen_t length = sizeof(address);
            if (getpeername(fd, reinterpret_cast<sockaddr *>(&address), &length) == 0)
                sockets.insert(fd);
        }
        return sockets;
    };
    auto progress_b = [&] { ucp_worker_progress(b->worker); };
    auto send_from_b = [&](ucp_ep_h ep, const char *text) {
        return wait_request(ucp_stream_send_nbx(ep, text, 1, &NO_ATTRS), progress_b);
    };
    char byte = 0;
    size_t length;

    a = std::make_shared<Node>(Options{make_settings(GetParam())});
    b = std::make_shared<Node>(Options{make_settings(GetParam())});
    std::set<int> unrelated_sockets = find_connected_sockets();
    ucp_ep_h old_ep = b->connect(a->get_address());
    ASSERT_OK(send_from_b(old_ep, "o"));
    for (int fd : find_connected_sockets()) {
        if (!unrelated_sockets.contains(fd))
            shutdown(fd, SHUT_RDWR);
    }
    ASSERT_NE(UCS_OK,
              wait_request(ucp_stream_recv_nbx(old_ep, &byte, 1, &length, &NO_ATTRS), progress_b));

    // `b` accepts this connection while the failed one is still in the listen backlog of `a`.
    a_to_b = connect_with_error_handler();
    void *sending = ucp_tag_send_nbx(a_to_b, nullptr, 0, 1, &NO_ATTRS);
    ASSERT_OK(
        wait_request(ucp_tag_recv_nbx(b->worker, nullptr, 0, 1, FULL_MASK, &NO_ATTRS), progress_b));
    b_to_a = b->connect(a->get_address());
    ASSERT_OK(send_from_b(b_to_a, "n"));
    ASSERT_OK(wait_request(ucp_ep_close_nbx(b_to_a, &FORCE), progress_b));

    std::string received;
    while (receive_byte(a_to_b, &byte) == UCS_OK)
        received += byte;
    EXPECT_TRUE(received == "o" || received == "n") << received;
    wait(sending);
    log.take_text();
}

TEST_P(Endpoint, CallbackMayCloseItsEndpoint)
{
    for (const ucp_request_param_t &close_param : {NO_ATTRS, FORCE}) {
        Buffer sent(make_pattern(9));
        Op first, second;
        void *closing = nullptr;
        first.on_complete = [&] { closing = ucp_ep_close_nbx(a_to_b, &close_param); };

        send_sync(first, sent, 1);
        send_sync(second, sent, 2);
        receive_message(1);
        ASSERT_OK(wait(first));
        if (!close_param.flags)
            receive_message(2);
        EXPECT_OK(wait(closing));
        EXPECT_EQ(close_param.flags ? UCS_ERR_CANCELED : UCS_OK, second.status);
        a_to_b = a->connect(b->get_address());
    }
}

TEST_P(Endpoint, RepeatedOpenAndCloseLeaksNoDescriptors)
{
    sync_nodes();
    size_t descriptors = count_open_fds();

    for (size_t i = 0; i < 300; i++) {
        a_to_b = a->connect(b->get_address());
        post_send({uint8_t(i)}, 1);
        ASSERT_OK(wait(ucp_ep_close_nbx(a_to_b, &NO_ATTRS)));
        ASSERT_TRUE(receive_message(1) == Bytes{uint8_t(i)});
    }
    EXPECT_LE(count_open_fds(), descriptors + 4);
}

TEST_P(Endpoint, WorkerDestroyWithOutstandingRequestsRunsNoCallback)
{
    Bytes data(LONG_SIZE);
    ucp_request_param_t param = make_attr_param(UCP_OP_ATTR_FIELD_CALLBACK);
    param.cb.send = [](void *, ucs_status_t, void *) { ADD_FAILURE() << "a callback ran"; };
    size_t length;

    a = b = nullptr;
    size_t descriptors = count_open_fds();
    open_nodes(make_rndv_options("60k"));
    for (size_t size : FEW_SIZES)
        post_send(make_pattern(size), 1);
    ucp_tag_send_sync_nbx(a_to_b, data.data(), LONG_SIZE, 2, &param);
    ucp_stream_send_nbx(a_to_b, data.data(), 9, &NO_ATTRS);
    sync_nodes();
    ucp_tag_probe_nb(b->worker, 2, FULL_MASK, 1, nullptr);
    ucp_tag_recv_nbx(a->worker, data.data(), LONG_SIZE, 3, FULL_MASK, &param);
    ucp_stream_recv_nbx(a->connect(b->get_address()), data.data(), LONG_SIZE, &length, &param);
    fill_send_queue();
    ucp_worker_flush_nbx(a->worker, &NO_ATTRS);
    ucp_ep_close_nbx(a_to_b, &param);
    a = b = nullptr;
    EXPECT_EQ(descriptors, count_open_fds());
}

TEST_P(Disconnect, FailsEveryRequestAndCallsTheErrorHandlerOnce)
{
    Bytes memory(8);
    Mapping mapping(*b, 8, memory.data());
    Buffer sent(make_pattern(LONG_SIZE), GENERIC), streamed(make_blank(9));
    Op sending, reading, getting, flushing;
    a_to_b = connect_with_error_handler();
    Key key = unpack_key(a_to_b, mapping.pack_key());

    send_sync(sending, sent, 1);
    sync_nodes();
    reading = ucp_stream_recv_nbx(a_to_b, streamed.pointer, 9, &reading.info.length,
                                  reading.make_length_param());
    ucp_request_param_t *fetch_param = getting.make_send_param();
    if (has_hardware_rma(GetParam())) { // the NIC would complete a get without the target
        fetch_param->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        fetch_param->datatype = ucp_dt_make_contig(8);
        fetch_param->reply_buffer = streamed.pointer;
        getting = ucp_atomic_op_nbx(a_to_b, UCP_ATOMIC_OP_ADD, "12345678", 1, mapping.get_address(),
                                    key.get(), fetch_param);
    } else {
        getting =
            ucp_get_nbx(a_to_b, streamed.pointer, 8, mapping.get_address(), key.get(), fetch_param);
    }
    flushing = ucp_worker_flush_nbx(a->worker, flushing.make_send_param());
    mapping.unmap();
    b = nullptr;

    for (const Op *op : {&sending, &reading, &getting, &flushing})
        EXPECT_TRUE(UCS_STATUS_IS_ERR(wait(*op)));
    progress_until([&] { return error_count > 0; });
    EXPECT_TRUE(UCS_PTR_IS_ERR(ucp_tag_send_nbx(a_to_b, "x", 1, 1, &NO_ATTRS)));
    EXPECT_TRUE(
        UCS_PTR_IS_ERR(ucp_put_nbx(a_to_b, "x", 1, mapping.get_address(), key.get(), &NO_ATTRS)));
    progress_node(*a);
    EXPECT_EQ(1, error_count);
    // An atomic is a write that no flush has confirmed; a get is not.
    EXPECT_EQ(has_hardware_rma(GetParam()) ? getting.status : UCS_OK,
              wait(ucp_ep_close_nbx(a_to_b, &NO_ATTRS)));
}

TEST_P(Disconnect, HandlerMayCloseAllTheEndpoints)
{
    std::vector<ucp_ep_h> eps = {a_to_b};

    for (int i = 0; i < 3; i++) {
        eps.push_back(connect_with_error_handler([&](ucp_ep_h) {
            for (ucp_ep_h ep : eps)
                EXPECT_EQ(nullptr, ucp_ep_close_nbx(ep, &FORCE));
        }));
    }
    sync_nodes();
    b = nullptr;
    progress_until([&] { return error_count > 0; });
    progress_node(*a);
    EXPECT_EQ(1, error_count);
}

TEST_P(Disconnect, CallbackMayForceACloseWhileRequestsAreFailing)
{
    Buffer sent(make_pattern(9));
    Op first, second, closing;
    first.on_complete = [&] {
        closing = ucp_ep_close_nbx(a_to_b, closing.make_send_param(nullptr, FORCE.flags));
    };

    send_sync(first, sent, 1);
    send_sync(second, sent, 2);
    sync_nodes();
    b = nullptr;
    EXPECT_OK(wait(closing));
    EXPECT_TRUE(UCS_STATUS_IS_ERR(first.status) && UCS_STATUS_IS_ERR(second.status));
}

TEST_P(Disconnect, DataSentBeforeAFlushingCloseArrives)
{
    open_nodes(make_rndv_options("inf"));
    uint64_t counter = 0, one = 1;
    Mapping mapping(*b, sizeof(counter), &counter);
    Key key = unpack_key(a_to_b, mapping.pack_key());
    ucp_request_param_t atomic_param = make_datatype_param(ucp_dt_make_contig(8));
    ucp_request_param_t forced = make_attr_param(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    size_t injected = 0, length;

    for (size_t size : FEW_SIZES)
        post_send(make_pattern(size), 1);
    ASSERT_OK(wait(ucp_stream_send_nbx(a_to_b, "stream", 7, &NO_ATTRS)));
    // These have no requests, but a flushing close covers them too.
    for (int i = 0; i < 20; i++) {
        injected += !ucp_tag_send_nbx(a_to_b, nullptr, 0, 2, &forced);
        ucp_atomic_op_nbx(a_to_b, UCP_ATOMIC_OP_ADD, &one, 1, mapping.get_address(), key.get(),
                          &atomic_param);
    }
    ASSERT_OK(wait(ucp_ep_close_nbx(a_to_b, &NO_ATTRS)));
    a = nullptr;

    progress_until([&] { return counter == 20; });
    for (size_t size : FEW_SIZES)
        EXPECT_TRUE(receive_message(1) == make_pattern(size)) << size;
    for (; injected > 0; injected--)
        receive_message(2);
    char text[7];
    ASSERT_OK(wait(ucp_stream_recv_nbx(b_to_a, text, sizeof(text), &length, &NO_ATTRS)));
    EXPECT_STREQ("stream", text);
    EXPECT_TRUE(UCS_STATUS_IS_ERR(wait(ucp_stream_recv_nbx(b_to_a, text, 1, &length, &NO_ATTRS))));
}

TEST_P(Disconnect, RendezvousFromADestroyedSenderFailsItsReceive)
{
    Buffer received(make_blank(LONG_SIZE));
    Op op;

    open_nodes(make_rndv_options("1k"));
    post_send(make_pattern(LONG_SIZE), 1);
    sync_nodes();
    a = nullptr;
    receive(op, received, 1);
    EXPECT_TRUE(UCS_STATUS_IS_ERR(wait(op)));
}

TEST_P(Disconnect, EndpointToADestroyedWorkerFails)
{
    Bytes address = Node({make_settings(GetParam())}).get_address();
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = reinterpret_cast<const ucp_address_t *>(address.data())};
    ucp_ep_h ep;

    ucs_status_t status = ucp_ep_create(a->worker, &params, &ep);
    if (status == UCS_OK)
        status = wait(ucp_tag_send_sync_nbx(ep, nullptr, 0, 1, &NO_ATTRS));
    EXPECT_TRUE(UCS_STATUS_IS_ERR(status));
    progress_until([&] { return log.count_lines(":" + std::to_string(getpid())) > 0; });
    expect_transfers_work();
    log.take_text();
}

TEST_P(Disconnect, DataFromADestroyedSenderArrivesWithoutALocalEndpoint)
{
    auto sender = std::make_shared<Node>(Options{make_settings(GetParam())});
    Bytes address = sender->get_address();
    ucp_ep_h ep = sender->connect(b->get_address());
    auto step = [&] {
        ucp_worker_progress(sender->worker);
        ucp_worker_progress(b->worker);
    };

    ASSERT_OK(wait_request(ucp_stream_send_nbx(ep, "stream", 7, &NO_ATTRS), step));
    ASSERT_OK(wait_request(ucp_tag_send_nbx(ep, "t", 1, 1, &NO_ATTRS), step));
    ASSERT_OK(wait_request(ucp_ep_close_nbx(ep, &NO_ATTRS), step));
    sender = nullptr;
    EXPECT_TRUE(receive_message(1) == Bytes{'t'});
    progress_node(*b);

    char text[7];
    size_t length;
    ASSERT_OK(wait(ucp_stream_recv_nbx(b->connect(address), text, 7, &length, &NO_ATTRS)));
    EXPECT_STREQ("stream", text);
}
