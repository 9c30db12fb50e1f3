// Active messages.
#include <ucp/support.h>

#include <format>

using namespace test;

namespace
{

Bytes copy_bytes(const void *data, size_t length)
{
    return {static_cast<const uint8_t *>(data), static_cast<const uint8_t *>(data) + length};
}

class Am : public UcpTest
{
protected:
    void send_am(Op &op, unsigned id, Bytes header, const Buffer &data, uint32_t flags = 0)
    {
        op = ucp_am_send_nbx(a_to_b, id, header.data(), header.size(), data.pointer, data.count,
                             op.make_send_param(&data, flags | UCP_AM_SEND_FLAG_COPY_HEADER));
        std::fill(header.begin(), header.end(), 0);
    }

    void receive_data(Op &op, void *descriptor, const Buffer &buffer)
    {
        op = ucp_am_recv_data_nbx(b->worker, descriptor, buffer.pointer, buffer.count,
                                  op.make_length_param(&buffer));
    }

    // Appends the data descriptor of each message with id 1 to `retained`.
    void retain_messages(uint64_t attribute, uint32_t flags = 0)
    {
        set_handler(
            *b, 1,
            [this, attribute](auto &, void *data, size_t, auto &param) {
                EXPECT_EQ(attribute, param.recv_attr);
                retained.push_back(data);
                return UCS_INPROGRESS;
            },
            flags);
    }

    void *pop_retained()
    {
        progress_until([&] { return !retained.empty(); });
        void *first = retained.front();
        retained.pop_front();
        return first;
    }

    std::deque<void *> retained;
};

} // namespace

TEST_ON_ALL_TRANSPORTS(Am);

TEST_P(Am, EagerMessageDeliversHeaderAndData)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    ASSERT_OK(ucp_worker_query(a->worker, &attr));
    Bytes header, data;
    bool arrived;
    set_handler(*b, 65535,
                [&](const Bytes &received_header, void *bytes, size_t length, auto &param) {
                    EXPECT_FALSE(param.recv_attr &
                                 (UCP_AM_RECV_ATTR_FLAG_RNDV | UCP_AM_RECV_ATTR_FIELD_REPLY_EP));
                    header = received_header;
                    data = copy_bytes(bytes, length);
                    arrived = true;
                    return UCS_OK;
                });

    for (size_t length : SIZES) {
        for (size_t header_length : {size_t{0}, size_t{7}, attr.max_am_header}) {
            for (BufferKind kind : DATATYPES) {
                TRACE(length, header_length, kind);
                Buffer sent(make_pattern(length), kind);
                Op op;
                arrived = false;
                send_am(op, 65535, make_pattern(header_length, 2), sent, UCP_AM_SEND_FLAG_EAGER);
                progress_until([&] { return arrived; });
                ASSERT_OK(wait(op));
                EXPECT_TRUE(header == make_pattern(header_length, 2) && data == sent.get_bytes());
            }
        }
    }
}

TEST_P(Am, RendezvousIsReceivedInTheHandlerOrLaterIntoAnyDatatype)
{
    for (size_t length : FEW_SIZES) {
        for (size_t round = 0; round < 32; round++) {
            TRACE(length, round);
            Buffer sent(make_pattern(length), BUFFER_KINDS[round % 4], a.get());
            Buffer received(make_blank(length + 1), BUFFER_KINDS[round / 4 % 4], b.get());
            Op sending, receiving;
            bool is_deferred = round & 16;

            set_handler(*b, 1, [&](const Bytes &header, void *data, size_t size, auto &param) {
                EXPECT_TRUE(param.recv_attr == UCP_AM_RECV_ATTR_FLAG_RNDV && size == length &&
                            header == make_pattern(33));
                if (is_deferred)
                    retained.push_back(data);
                else
                    receive_data(receiving, data, received);
                return is_deferred ? UCS_INPROGRESS : UCS_OK;
            });
            send_am(sending, 1, make_pattern(33), sent, UCP_AM_SEND_FLAG_RNDV);
            if (is_deferred) {
                sync_nodes();
                EXPECT_FALSE(sending.is_done());
                receive_data(receiving, pop_retained(), received);
            }
            ASSERT_OK(wait(receiving));
            ASSERT_OK(wait(sending));
            EXPECT_TRUE(received.has_content(sent.get_bytes()) && receiving.info.length == length);
        }
    }
}

TEST_P(Am, DeclinedRendezvousCompletesItsSendWithTheHandlerStatus)
{
    Buffer sent(make_pattern(LONG_SIZE), GENERIC);
    Op op;

    for (ucs_status_t handler_status : {UCS_OK, UCS_ERR_REJECTED}) {
        set_handler(*b, 1, [=](auto &, void *, size_t, auto &) { return handler_status; });
        send_am(op, 1, {}, sent, UCP_AM_SEND_FLAG_RNDV);
        EXPECT_EQ(handler_status, wait(op));
    }
    retain_messages(UCP_AM_RECV_ATTR_FLAG_RNDV);
    send_am(op, 1, {}, sent, UCP_AM_SEND_FLAG_RNDV);
    ucp_am_data_release(b->worker, pop_retained());
    EXPECT_OK(wait(op));
}

TEST_P(Am, ReceiveIntoAShortBufferIsTruncated)
{
    Buffer sent(make_pattern(LONG_SIZE)), received(make_blank(LONG_SIZE - 1));
    Op sending, receiving;

    retain_messages(UCP_AM_RECV_ATTR_FLAG_RNDV);
    send_am(sending, 1, {}, sent, UCP_AM_SEND_FLAG_RNDV);
    receive_data(receiving, pop_retained(), received);
    EXPECT_EQ(UCS_ERR_MESSAGE_TRUNCATED, wait(receiving));
    EXPECT_OK(wait(sending));
    EXPECT_TRUE(received.has_content({}));
}

TEST_P(Am, PersistentDataOutlivesLaterTraffic)
{
    retain_messages(UCP_AM_RECV_ATTR_FLAG_DATA, UCP_AM_FLAG_PERSISTENT_DATA);
    for (size_t length : SIZES) {
        Buffer sent(make_pattern(length));
        Op op;
        send_am(op, 1, {1, 2, 3}, sent, UCP_AM_SEND_FLAG_EAGER);
        ASSERT_OK(wait(op));
    }
    fill_send_queue();
    sync_nodes();
    for (size_t length : SIZES) {
        void *data = pop_retained();
        EXPECT_TRUE(copy_bytes(data, length) == make_pattern(length)) << length;
        if (length % 2) {
            ucp_am_data_release(b->worker, data);
            continue;
        }
        Buffer received(make_blank(length), IOV);
        Op op;
        receive_data(op, data, received);
        ASSERT_OK(wait(op));
        EXPECT_TRUE(received.has_content(make_pattern(length)) && op.info.length == length);
    }
}

TEST_P(Am, HandlersRunInTheOrderOfSendsWithTheirOwnHeaders)
{
    std::vector<Bytes> headers;
    std::deque<Buffer> sent;
    std::deque<Op> ops;

    for (unsigned id : {0, 1}) {
        set_handler(*b, id, [&](const Bytes &header, void *, size_t, auto &) {
            headers.push_back(header);
            return UCS_OK;
        });
    }
    fill_send_queue();
    for (size_t i = 0; i < 30; i++) {
        uint32_t flags[] = {0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV};
        send_am(ops.emplace_back(), i % 2, make_pattern(i, i),
                sent.emplace_back(make_pattern(FEW_SIZES[i % 5])), flags[i % 3]);
    }
    sync_nodes();
    ASSERT_EQ(ops.size(), headers.size());
    for (size_t i = 0; i < ops.size(); i++) {
        EXPECT_OK(wait(ops[i]));
        EXPECT_TRUE(headers[i] == make_pattern(i, i)) << i;
    }
}

TEST_P(Am, ReplyEndpointIsPairedWithTheSendingEndpoint)
{
    Buffer sent(make_pattern(9));
    ucp_ep_h reply_ep = nullptr;
    set_handler(*b, 1, [&](auto &, void *, size_t, auto &param) {
        EXPECT_TRUE(param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
        reply_ep = param.reply_ep;
        return UCS_OK;
    });

    for (uint32_t protocol : {UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV}) {
        Op op;
        reply_ep = nullptr;
        send_am(op, 1, {}, sent, UCP_AM_SEND_FLAG_REPLY | protocol);
        progress_until([&] { return reply_ep && op.is_done(); });
        EXPECT_EQ(b_to_a, reply_ep);
    }
}

TEST_P(Am, HandlerRepliesToAWorkerThatItNeverConnectedTo)
{
    Bytes request = make_pattern(9), reply = make_pattern(LONG_SIZE), received(LONG_SIZE);
    ucp_request_param_t param = make_flags_param(UCP_AM_SEND_FLAG_REPLY);
    Op replying;
    set_handler(*b, 1, [&](auto &, void *, size_t, auto &recv_param) {
        replying = ucp_tag_send_nbx(recv_param.reply_ep, reply.data(), LONG_SIZE, 1,
                                    replying.make_send_param());
        return UCS_OK;
    });

    ucp_ep_h one_way = a->connect(b->get_address());
    ASSERT_OK(wait(ucp_am_send_nbx(one_way, 1, nullptr, 0, request.data(), 9, &param)));
    ASSERT_OK(
        wait(ucp_tag_recv_nbx(a->worker, received.data(), LONG_SIZE, 1, FULL_MASK, &NO_ATTRS)));
    ASSERT_OK(wait(replying));
    EXPECT_TRUE(received == reply);
}

TEST_P(Am, MessageWithNoHandlerIsDroppedWithAWarning)
{
    ucp_am_handler_param_t removal = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = 1};
    retain_messages(0);
    ASSERT_OK(ucp_worker_set_am_recv_handler(b->worker, &removal));

    for (size_t length : {9, 600001}) {
        for (uint32_t protocol : {UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV}) {
            Buffer sent(make_pattern(length));
            Op op;
            send_am(op, 1, {}, sent, protocol);
            sync_nodes();
            expect_logged_status(protocol == UCP_AM_SEND_FLAG_RNDV ? UCS_ERR_NO_ELEM : UCS_OK,
                                 wait(op), "id 1 has no handler");
        }
    }
}

TEST_P(Am, HandlerMaySetHandlers)
{
    Buffer sent(make_pattern(9));
    std::deque<Op> sends;
    std::vector<std::string> calls;
    auto make_handler = [&](const char *name) {
        return [&, name](const Bytes &header, void *data, size_t length, auto &) {
            calls.push_back(std::format("{} {}", name, header.at(0)));
            EXPECT_EQ(sent.get_bytes(), copy_bytes(data, length));
            return UCS_OK;
        };
    };

    // Id 60000 makes the handler table grow while this handler runs.
    set_handler(*b, 1, [&](const Bytes &header, void *data, size_t length, auto &param) {
        set_handler(*b, 60000, make_handler("added"));
        set_handler(*b, 1, make_handler("replacement"));
        return make_handler("original")(header, data, length, param);
    });
    for (unsigned id : {1, 60000, 1}) {
        Bytes header = {uint8_t(sends.size())};
        send_am(sends.emplace_back(), id, header, sent, UCP_AM_SEND_FLAG_EAGER);
    }
    for (const Op &op : sends)
        EXPECT_OK(wait(op));
    sync_nodes();
    EXPECT_EQ((std::vector<std::string>{"original 0", "added 1", "replacement 2"}), calls);
}

TEST_P(Am, DataHasTheRequestedAlignment)
{
    constexpr size_t ALIGNMENT = 256;
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT,
                                  .am_alignment = ALIGNMENT};
    ucp_worker_destroy(b->worker);
    ASSERT_OK(ucp_worker_create(b->context, &params, &b->worker));
    a_to_b = a->connect(b->get_address());

    size_t count = 0;
    set_handler(*b, 1, [&](auto &, void *data, size_t length, auto &) {
        EXPECT_EQ(0, reinterpret_cast<uintptr_t>(data) % ALIGNMENT);
        EXPECT_TRUE(copy_bytes(data, length) == make_pattern(length));
        count++;
        return UCS_OK;
    });
    for (size_t length : SIZES) {
        Buffer sent(make_pattern(length));
        Op op;
        send_am(op, 1, {1}, sent, UCP_AM_SEND_FLAG_EAGER);
        ASSERT_OK(wait(op));
    }
    progress_until([&] { return count == std::size(SIZES); });
}

TEST_P(Am, HandlerSeesEarlierPuts)
{
    for (bool allocated : {false, true}) {
        Bytes memory(LONG_SIZE), sent = make_pattern(LONG_SIZE);
        Mapping target(*b, LONG_SIZE, allocated ? nullptr : memory.data());
        Key key = unpack_key(a_to_b, target.pack_key());
        bool arrived = false;
        set_handler(*b, 1, [&](auto &, void *, size_t, auto &) {
            EXPECT_TRUE(copy_bytes(target.data, LONG_SIZE) == sent);
            arrived = true;
            return UCS_OK;
        });

        void *put =
            ucp_put_nbx(a_to_b, sent.data(), LONG_SIZE, target.get_address(), key.get(), &NO_ATTRS);
        ASSERT_OK(wait(ucp_am_send_nbx(a_to_b, 1, nullptr, 0, nullptr, 0, &NO_ATTRS)));
        ASSERT_OK(wait(put));
        progress_until([&] { return arrived; });
    }
}

using AmSharedMemory = Am;
TEST_ON_SHARED_MEMORY(AmSharedMemory);

TEST_P(AmSharedMemory, MessageOfOneFrameSupportsForcedImmediateCompletion)
{
    const Bytes data = make_pattern(65536);
    const ucp_request_param_t forced = make_attr_param(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);

    retain_messages(UCP_AM_RECV_ATTR_FLAG_DATA, UCP_AM_FLAG_PERSISTENT_DATA);
    sync_nodes();
    ASSERT_EQ(nullptr, ucp_am_send_nbx(a_to_b, 1, nullptr, 0, data.data(), data.size(), &forced));
    void *actual = pop_retained();
    EXPECT_EQ(data, copy_bytes(actual, data.size()));
    ucp_am_data_release(b->worker, actual);
}

TEST_P(Am, RendezvousThresholdOnAHostIsTheSameOnEveryCpu)
{
    constexpr size_t MAX_EAGER_LENGTH = 48 << 10;

    if (GetParam() != "sm" && GetParam() != "self")
        GTEST_SKIP() << "a network transport has its own threshold";
    for (size_t length : {MAX_EAGER_LENGTH, MAX_EAGER_LENGTH + 1}) {
        Buffer sent(make_pattern(length));
        uint64_t attributes = UINT64_MAX;
        Op op;

        set_handler(*b, 1, [&](auto &, void *, size_t, auto &param) {
            attributes = param.recv_attr;
            return UCS_OK;
        });
        send_am(op, 1, {}, sent);
        ASSERT_OK(wait(op));
        sync_nodes();
        EXPECT_EQ(length > MAX_EAGER_LENGTH ? UCP_AM_RECV_ATTR_FLAG_RNDV : 0, attributes) << length;
    }
}
