// Streams.
#include <ucp/support.h>

using namespace test;

namespace
{

constexpr uint32_t WAITALL = UCP_STREAM_RECV_FLAG_WAITALL;

class Stream : public UcpTest
{
protected:
    void send_stream(const Bytes &bytes, ucp_ep_h ep = nullptr)
    {
        require_ok(
            wait(ucp_stream_send_nbx(ep ? ep : a_to_b, bytes.data(), bytes.size(), &NO_ATTRS)),
            "ucp_stream_send_nbx");
    }

    void receive_stream(Op &op, const Buffer &buffer, uint32_t flags = 0, ucp_ep_h ep = nullptr)
    {
        op = ucp_stream_recv_nbx(ep ? ep : b_to_a, buffer.pointer, buffer.count, &op.info.length,
                                 op.make_length_param(&buffer, flags));
    }

    Bytes receive_all(size_t length, ucp_ep_h ep = nullptr)
    {
        Buffer buffer(make_blank(length));
        Op op;
        receive_stream(op, buffer, WAITALL, ep);
        require_ok(wait(op), "ucp_stream_recv_nbx");
        return buffer.get_bytes();
    }
};

void set_element_size(Buffer &buffer, size_t size)
{
    buffer.datatype = ucp_dt_make_contig(size);
    buffer.count /= size;
}

} // namespace

TEST_ON_ALL_TRANSPORTS(Stream);

TEST_P(Stream, SupportsEveryPairingOfDatatypes)
{
    for (size_t length : FEW_SIZES) {
        for (size_t round = 0; round < 18; round++) {
            TRACE(length, round);
            Buffer sent(make_pattern(length, round), DATATYPES[round % 3]);
            Buffer received(make_blank(length), DATATYPES[round / 3 % 3]);
            Op sending, receiving;

            sending = ucp_stream_send_nbx(a_to_b, sent.pointer, sent.count,
                                          sending.make_send_param(&sent));
            if (round >= 9) {
                ASSERT_OK(wait(sending)); // completes without a receive
                sync_nodes();
            }
            receive_stream(receiving, received, WAITALL);
            ASSERT_OK(wait(receiving));
            ASSERT_OK(wait(sending));
            EXPECT_TRUE(received.has_content(sent.get_bytes()) && receiving.info.length == length);
        }
    }
}

TEST_P(Stream, HasNoBoundaries)
{
    Bytes expected = make_pattern(LONG_SIZE), actual;
    std::deque<Op> sends;

    for (size_t offset = 0, fragment = 0; offset < LONG_SIZE; offset += fragment) {
        fragment = std::min(SIZES[sends.size() % 13], LONG_SIZE - offset);
        Op &op = sends.emplace_back();
        op = ucp_stream_send_nbx(a_to_b, &expected[offset], fragment, op.make_send_param());
    }
    for (size_t i = 0; actual.size() < LONG_SIZE; i++) {
        Buffer buffer(make_blank(std::min(1 + SIZES[i * 5 % 13], LONG_SIZE - actual.size())));
        Op op;
        receive_stream(op, buffer, i % 2 ? WAITALL : 0);
        ASSERT_OK(wait(op));
        ASSERT_TRUE(i % 2 ? op.info.length == buffer.count : op.info.length > 0);
        Bytes fragment = buffer.get_bytes();
        actual.insert(actual.end(), fragment.data(), fragment.data() + op.info.length);
    }
    EXPECT_TRUE(actual == expected);
    for (const Op &op : sends)
        EXPECT_OK(wait(op));
}

TEST_P(Stream, ReceiveTakesWholeElementsOnly)
{
    Buffer buffer(make_blank(16));
    Op op;
    set_element_size(buffer, 4);

    receive_stream(op, buffer);
    send_stream({1, 2, 3});
    sync_nodes();
    EXPECT_FALSE(op.is_done());
    send_stream({4, 5});
    ASSERT_OK(wait(op));
    EXPECT_TRUE(op.info.length == 4 && buffer.has_content({1, 2, 3, 4}));
    EXPECT_TRUE(receive_all(1) == Bytes{5});
}

TEST_P(Stream, ReceivesAreFilledInTheOrderOfTheirCalls)
{
    Buffer first(make_blank(2)), second(make_blank(3)), third(make_blank(9));
    Op ops[3];

    receive_stream(ops[0], first, WAITALL);
    receive_stream(ops[1], second, WAITALL);
    receive_stream(ops[2], third);
    send_stream({1});
    send_stream({2, 3, 4, 5, 6});
    for (const Op &op : ops)
        ASSERT_OK(wait(op));
    EXPECT_TRUE(first.has_content({1, 2}) && second.has_content({3, 4, 5}) &&
                third.has_content({6}));
}

TEST_P(Stream, CancelledReceiveLeavesTheBytesToTheNext)
{
    Buffer words(make_blank(8)), bytes(make_blank(8));
    Op cancelled, next;
    set_element_size(words, 4);

    receive_stream(cancelled, words);
    receive_stream(next, bytes);
    send_stream({1, 2, 3});
    sync_nodes();
    cancelled.cancel(*b);
    EXPECT_EQ(UCS_ERR_CANCELED, cancelled.status);
    ASSERT_OK(wait(next));
    EXPECT_TRUE(words.has_content({}) && bytes.has_content({1, 2, 3}));
}

TEST_P(Stream, RecvDataReturnsInternalBuffers)
{
    Bytes expected = make_pattern(LONG_SIZE), actual;
    std::vector<std::pair<uint8_t *, size_t>> internal_buffers;
    size_t length, total = 3;

    EXPECT_EQ(nullptr, ucp_stream_recv_data_nb(b_to_a, &length));
    send_stream(expected);
    actual = receive_all(total);
    progress_until([&] {
        if (void *data = ucp_stream_recv_data_nb(b_to_a, &length)) {
            internal_buffers.emplace_back(static_cast<uint8_t *>(data), length);
            total += length;
        }
        return total >= LONG_SIZE;
    });
    for (auto [data, size] : internal_buffers) {
        actual.insert(actual.end(), data, data + size);
        ucp_stream_data_release(b_to_a, data);
    }
    EXPECT_TRUE(actual == expected);
}

TEST_P(Stream, EachEndpointPairHasItsOwnStreamAndPollReportsIt)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_USER_DATA,
                              .user_data = this,
                              .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    ucp_stream_poll_ep_t ready[4];

    // The paired endpoint does not exist yet.
    send_stream({7, 8}, a->connect(b->get_address(), params));
    sync_nodes();
    EXPECT_EQ(0, ucp_stream_worker_poll(b->worker, ready, 4, 0));
    ucp_ep_h paired_ep = b->connect(a->get_address(), params);
    send_stream({1});
    sync_nodes();

    ASSERT_EQ(1, ucp_stream_worker_poll(b->worker, ready, 1, 0));
    ASSERT_EQ(1, ucp_stream_worker_poll(b->worker, ready + 1, 3, 0));
    EXPECT_TRUE(ready[0].ep == paired_ep && ready[0].user_data == this && ready[1].ep == b_to_a);
    EXPECT_TRUE(receive_all(1) == Bytes{1});
    EXPECT_TRUE(receive_all(2, paired_ep) == (Bytes{7, 8}));
    EXPECT_EQ(0, ucp_stream_worker_poll(b->worker, ready, 4, 0));
}

TEST_P(Stream, ClosingCancelsReceivesAndDropsLaterBytes)
{
    Buffer buffer(make_blank(9), GENERIC);
    ucp_stream_poll_ep_t ready;
    Op op;

    receive_stream(op, buffer, WAITALL);
    sync_nodes();
    ucs_status_ptr_t close_request = ucp_ep_close_nbx(b_to_a, &NO_ATTRS);
    send_stream({1, 2, 3}); // starts before the sender's worker can see the close
    ASSERT_OK(wait(close_request));
    EXPECT_EQ(UCS_ERR_CANCELED, op.status);
    sync_nodes();
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, wait(ucp_stream_send_nbx(a_to_b, "x", 1, &NO_ATTRS)));
    expect_transfers_work();
    EXPECT_EQ(0, ucp_stream_worker_poll(b->worker, &ready, 1, 0));
}

TEST_P(Stream, CallbackMayCloseItsEndpoint)
{
    for (bool cancel : {false, true}) {
        open_nodes();
        Buffer first(make_blank(1)), second(make_blank(9));
        Op closing_receive, cancelled_receive, closing;
        closing_receive.on_complete = [&] {
            closing = ucp_ep_close_nbx(b_to_a, closing.make_send_param());
        };

        receive_stream(closing_receive, first);
        receive_stream(cancelled_receive, second, WAITALL);
        if (cancel)
            closing_receive.cancel(*b);
        else
            send_stream({1, 2, 3});
        EXPECT_EQ(UCS_ERR_CANCELED, wait(cancelled_receive));
        EXPECT_OK(wait(closing));
    }
}

TEST_P(Stream, RequestCanBeTestedForItsLength)
{
    uint8_t buffer[9];
    size_t length = 0;

    void *request = ucp_stream_recv_nbx(b_to_a, buffer, sizeof(buffer), &length, &NO_ATTRS);
    EXPECT_EQ(UCS_INPROGRESS, ucp_stream_recv_request_test(request, &length));
    send_stream({1, 2});
    progress_until([&] { return ucp_stream_recv_request_test(request, &length) == UCS_OK; });
    EXPECT_EQ(2, length);
    ucp_request_free(request);
}

TEST_P(Stream, SendFailsOnceThePairedEndpointIsClosed)
{
    // Longer than any connection's capacity, so the close notification arrives during the send.
    const Bytes data(64 << 20);
    Op queued_send;

    send_stream({1});
    EXPECT_TRUE(receive_all(1) == Bytes{1});
    queued_send =
        ucp_stream_send_nbx(a_to_b, data.data(), data.size(), queued_send.make_send_param());
    ASSERT_OK(wait(ucp_ep_close_nbx(b_to_a, &NO_ATTRS)));
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, wait(queued_send));
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, wait(ucp_stream_send_nbx(a_to_b, "x", 1, &NO_ATTRS)));
}
