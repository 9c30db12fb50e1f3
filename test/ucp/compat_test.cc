// The legacy calls of ucp_compat.h, as MPICH and Open MPI use them.
#include <ucp/support.h>

#include <thread>

using namespace test;

namespace
{

constexpr ucp_datatype_t BYTES = ucp_dt_make_contig(1);

// Legacy callbacks have no user argument.
struct {
    int send_count, receive_count;
    ucp_tag_recv_info_t info;
} callback_state;

void on_send(void *, ucs_status_t status)
{
    EXPECT_OK(status);
    callback_state.send_count++;
}

void on_receive(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    EXPECT_OK(status);
    callback_state.receive_count++;
    callback_state.info = *info;
    ucp_request_release(request);
}

class Compat : public UcpTest
{
protected:
    void SetUp() override
    {
        callback_state = {};
        open_nodes();
    }

    // Waits for `result`, and checks that the callback ran if and only if `result` is a request.
    void expect_completion(ucs_status_ptr_t result)
    {
        EXPECT_OK(wait(result));
        EXPECT_EQ(result != nullptr, callback_state.send_count);
        callback_state.send_count = 0;
    }
};

} // namespace

TEST_ON_ALL_TRANSPORTS(Compat);

TEST_P(Compat, TagReceiveAlwaysReturnsARequestWhichItsCallbackMayRelease)
{
    for (size_t length : FEW_SIZES) {
        for (size_t round = 0; round < 6; round++) {
            TRACE(length, round);
            Buffer sent(make_pattern(length), DATATYPES[round % 3]), received(make_blank(length));
            auto send_function = round % 2 ? ucp_tag_send_sync_nb : ucp_tag_send_nb;
            ucp_tag_message_h message = nullptr;

            callback_state.receive_count = 0;
            void *sending =
                send_function(a_to_b, sent.pointer, sent.count, sent.datatype, 9, on_send);
            EXPECT_EQ(0, callback_state.send_count);
            if (round >= 2)
                sync_nodes();
            if (round >= 4)
                message = ucp_tag_probe_nb(b->worker, 9, FULL_MASK, 1, &callback_state.info);
            EXPECT_TRUE(UCS_PTR_IS_PTR(message
                                           ? ucp_tag_msg_recv_nb(b->worker, received.pointer,
                                                                 length, BYTES, message, on_receive)
                                           : ucp_tag_recv_nb(b->worker, received.pointer, length,
                                                             BYTES, 0, 0, on_receive)));
            progress_until([] { return callback_state.receive_count == 1; });
            expect_completion(sending);
            EXPECT_TRUE(received.has_content(sent.get_bytes()) &&
                        callback_state.info.sender_tag == 9 &&
                        callback_state.info.length == length);
        }
    }
}

TEST_P(Compat, LegacyHandlerGetsWholeMessagesInSendOrder)
{
    std::vector<Bytes> messages;
    std::deque<Buffer> sent;
    std::vector<void *> requests;
    auto handler = [](void *arg, void *data, size_t length, ucp_ep_h reply_ep, unsigned) {
        auto *bytes = static_cast<uint8_t *>(data);
        static_cast<std::vector<Bytes> *>(arg)->emplace_back(bytes, bytes + length);
        EXPECT_NE(nullptr, reply_ep);
        return UCS_OK;
    };

    open_nodes(make_rndv_options("1"));
    ASSERT_OK(ucp_worker_set_am_handler(b->worker, 0, handler, &messages, UCP_AM_FLAG_WHOLE_MSG));
    for (size_t length : SIZES) {
        const Buffer &buffer = sent.emplace_back(make_pattern(length), IOV);
        requests.push_back(ucp_am_send_nb(a_to_b, 0, buffer.pointer, buffer.count, buffer.datatype,
                                          on_send, UCP_AM_SEND_REPLY));
    }
    progress_until([&] { return messages.size() == sent.size(); });
    for (size_t i = 0; i < sent.size(); i++) {
        EXPECT_OK(wait(requests[i]));
        EXPECT_TRUE(messages[i] == sent[i].get_bytes()) << i;
    }

    // A legacy handler has no rendezvous support, so the library receives the data first.
    ucp_request_param_t param = make_flags_param(UCP_AM_SEND_FLAG_RNDV | UCP_AM_SEND_FLAG_REPLY);
    for (size_t length : FEW_SIZES) {
        Bytes data = make_pattern(length);
        messages.clear();
        ASSERT_OK(wait(ucp_am_send_nbx(a_to_b, 0, nullptr, 0, data.data(), length, &param)));
        progress_until([&] { return !messages.empty(); });
        EXPECT_TRUE(messages[0] == data) << length;
    }
}

TEST_P(Compat, StreamReceiveReportsItsLength)
{
    char text[4];
    size_t length;

    void *request = ucp_stream_recv_nb(
        b_to_a, text, 2, ucp_dt_make_contig(2),
        [](void *, ucs_status_t, size_t bytes) { callback_state.info.length = bytes; }, &length,
        UCP_STREAM_RECV_FLAG_WAITALL);
    ASSERT_OK(wait(ucp_stream_send_nbx(a_to_b, "abc", 4, &NO_ATTRS)));
    ASSERT_OK(wait(request));
    EXPECT_TRUE(callback_state.info.length == 4 && !strcmp(text, "abc"));
}

TEST_P(Compat, NonBlockingRemoteAccess)
{
    for (bool allocated : {false, true}) {
        Bytes memory(LONG_SIZE + 8), sent = make_pattern(LONG_SIZE), received(LONG_SIZE);
        Mapping mapping(*b, LONG_SIZE + 8, allocated ? nullptr : memory.data());
        uint64_t word = mapping.get_address(), data = mapping.get_address(8), old = 3;
        void *packed;
        size_t size;
        ucp_rkey_h key;

        ASSERT_OK(ucp_rkey_pack(b->context, mapping.handle, &packed, &size));
        ASSERT_OK(ucp_ep_rkey_unpack(a_to_b, packed, &key));
        ucp_rkey_buffer_release(packed);

        expect_completion(ucp_put_nb(a_to_b, sent.data(), LONG_SIZE, data, key, on_send));
        expect_completion(ucp_ep_flush_nb(a_to_b, 0, on_send));
        EXPECT_GE(ucp_get_nbi(a_to_b, received.data(), LONG_SIZE, data, key), UCS_OK);
        expect_completion(ucp_worker_flush_nb(a->worker, 0, on_send));
        EXPECT_TRUE(received == sent);

        EXPECT_OK(ucp_atomic_post(a_to_b, UCP_ATOMIC_POST_OP_ADD, 0xf0, 8, word, key));
        EXPECT_OK(ucp_atomic_post(a_to_b, UCP_ATOMIC_POST_OP_AND, 0x3c, 4, word, key));
        EXPECT_OK(ucp_atomic_post(a_to_b, UCP_ATOMIC_POST_OP_OR, 0x11, 8, word, key));
        EXPECT_OK(ucp_atomic_post(a_to_b, UCP_ATOMIC_POST_OP_XOR, 0x03, 4, word, key));
        expect_completion(ucp_atomic_fetch_nb(a_to_b, UCP_ATOMIC_FETCH_OP_CSWAP, 0x32, &old, 8,
                                              word, key, on_send));
        EXPECT_EQ(0x32, old);
        expect_completion(ucp_get_nb(a_to_b, &old, 8, word, key, on_send));
        EXPECT_EQ(3, old);
        ucp_rkey_destroy(key);
    }
}

TEST_P(Compat, BlockingCallsProgressTheWorker)
{
    Bytes memory(2 * LONG_SIZE), sent = make_pattern(LONG_SIZE);
    Mapping mapping(*b, memory.size(), memory.data());
    Key key = unpack_key(a_to_b, mapping.pack_key());
    fill_send_queue();
    {
        std::jthread progress_thread([this](const std::stop_token &stop) {
            while (a != b && !stop.stop_requested())
                ucp_worker_progress(b->worker);
        });
        EXPECT_OK(ucp_put(a_to_b, sent.data(), LONG_SIZE, mapping.get_address(), key.get()));
        EXPECT_OK(ucp_ep_flush(a_to_b));
        EXPECT_GE(
            ucp_put_nbi(a_to_b, sent.data(), LONG_SIZE, mapping.get_address(LONG_SIZE), key.get()),
            UCS_OK);
        EXPECT_OK(ucp_worker_flush(a->worker));
        ucp_ep_destroy(a_to_b);
    }
    EXPECT_TRUE(!memcmp(memory.data(), sent.data(), LONG_SIZE) &&
                !memcmp(&memory[LONG_SIZE], sent.data(), LONG_SIZE));
}

TEST_P(Compat, BlockingCallInsideACallbackFailsInsteadOfHanging)
{
    ucs_status_t status = UCS_INPROGRESS;
    Buffer sent(make_pattern(9));
    Op op;
    op.on_complete = [&] {
        fill_send_queue();
        status = ucp_ep_flush(a_to_b);
    };

    send_sync(op, sent, 1);
    receive_message(1);
    ASSERT_OK(wait(op));
    expect_logged_status(UCS_ERR_BUSY, status, "inside a callback");
}

TEST_P(Compat, EachCloseMode)
{
    Buffer sent(make_pattern(9));
    Op op;

    send_sync(op, sent, 1);
    EXPECT_OK(wait(ucp_ep_close_nb(a_to_b, UCP_EP_CLOSE_MODE_FORCE)));
    EXPECT_EQ(UCS_ERR_CANCELED, op.status);
    for (bool uses_disconnect : {false, true}) {
        a_to_b = a->connect(b->get_address());
        send_sync(op, sent, 2);
        void *closing = uses_disconnect ? ucp_disconnect_nb(a_to_b)
                                        : ucp_ep_close_nb(a_to_b, UCP_EP_CLOSE_MODE_FLUSH);
        receive_message(2);
        EXPECT_OK(wait(closing));
        EXPECT_OK(op.status);
    }
}
