// Messages that have no receive: buffered sends, memory use, and backpressure.
#include <ucp/support.h>

#include <fstream>

using namespace test;

namespace
{

constexpr size_t MAX_BUFFERED_SEND = 576 << 10;

class Unexpected : public UcpTest
{
protected:
    static constexpr size_t MESSAGE_LENGTH = 20000;
    // 60 MB, which is more than the limit and the capacity of any connection.
    static constexpr size_t MESSAGE_COUNT = 3000;

    size_t get_unexpected_bytes()
    {
        char text[1024] = {};
        FILE *stream = fmemopen(text, sizeof(text), "w");
        ucp_worker_print_info(b->worker, stream);
        fclose(stream);
        return std::stoul(strstr(text, "unexpected:") + strlen("unexpected:"));
    }

    void open_with_limit()
    {
        open_nodes({{{"MAX_UNEXPECTED", "100k"}}});
    }

    // Consumes the one warning that a worker logs when it passes the limit.
    void expect_limit_warning()
    {
        EXPECT_EQ(1, log.count_lines("UCX_MAX_UNEXPECTED"));
        EXPECT_EQ(1, log.count_lines());
        log.take_text();
    }

    // A put, an atomic, a flush and active messages from `a` complete while `b` posts no receive.
    void expect_other_operations_complete()
    {
        uint64_t words[2] = {}, value = 42;
        Mapping target(*b, sizeof(words), words);
        Key key = unpack_key(a_to_b, target.pack_key());
        ucp_request_param_t atomic = make_datatype_param(ucp_dt_make_contig(sizeof(value)));

        ASSERT_OK(wait(ucp_put_nbx(a_to_b, &value, sizeof(value), target.get_address(), key.get(),
                                   &NO_ATTRS)));
        ASSERT_OK(wait(ucp_atomic_op_nbx(a_to_b, UCP_ATOMIC_OP_ADD, &value, 1,
                                         target.get_address(8), key.get(), &atomic)));
        ASSERT_OK(wait(ucp_ep_flush_nbx(a_to_b, &NO_ATTRS)));
        EXPECT_TRUE(words[0] == value && words[1] == value);
        sync_nodes();
    }

    void send_all_messages(std::vector<Op> &sends)
    {
        for (size_t i = 0; i < sends.size(); i++)
            sends[i] =
                ucp_tag_send_nbx(a_to_b, &source[i], MESSAGE_LENGTH, i, sends[i].make_send_param());
    }

    void receive_all_messages(std::vector<Op> &sends)
    {
        for (size_t i = 0; i < sends.size(); i++) {
            ASSERT_TRUE(receive_message(0, 0) == Bytes(&source[i], &source[i + MESSAGE_LENGTH]))
                << i;
            ASSERT_OK(wait(sends[i]));
        }
    }

    const Bytes source = make_pattern(MESSAGE_LENGTH + MESSAGE_COUNT);
};

size_t count_arena_mappings()
{
    std::ifstream maps("/proc/self/maps");
    size_t count = 0;
    for (std::string line; std::getline(maps, line);)
        count += line.contains("ferrule-arena");
    return count;
}

} // namespace

TEST_ON_ALL_TRANSPORTS(Unexpected);

TEST_P(Unexpected, SendUpToBufferingLimitCompletesWithoutReceive)
{
    for (size_t length : {size_t{65537}, size_t{262143}, MAX_BUFFERED_SEND}) {
        for (BufferKind kind : BUFFER_KINDS) {
            TRACE(length, kind);
            for (unsigned seed : {1, 2}) {
                Buffer sent(make_pattern(length, seed), kind, a.get());
                Op sending;
                send(sending, sent, 1);
                ASSERT_OK(wait(sending));
            }
            EXPECT_TRUE(receive_message(1) == make_pattern(length, 1));
            EXPECT_TRUE(receive_message(1) == make_pattern(length, 2));
        }
    }
}

TEST_P(Unexpected, SendCompletesAfterProbeRemovedItsMessage)
{
    Buffer sent(make_pattern(MAX_BUFFERED_SEND)), received(make_blank(MAX_BUFFERED_SEND));
    ucp_tag_message_h message;
    Op sending;

    send(sending, sent, 1);
    progress_until(
        [&] { return (message = ucp_tag_probe_nb(b->worker, 1, FULL_MASK, 1, nullptr)); });
    ASSERT_OK(wait(sending));
    ASSERT_OK(wait(
        ucp_tag_msg_recv_nbx(b->worker, received.pointer, received.count, message, &NO_ATTRS)));
    EXPECT_TRUE(received.has_content(sent.get_bytes()));
}

TEST_P(Unexpected, LongerAndSynchronousSendsAreNotBuffered)
{
    Buffer longer(make_pattern(MAX_BUFFERED_SEND + 1)), sent(make_pattern(MAX_BUFFERED_SEND));
    Op longer_send, sync_send, buffered_send;

    send(longer_send, longer, 1);
    send_sync(sync_send, sent, 1);
    send(buffered_send, sent, 1);
    ASSERT_OK(wait(buffered_send));
    EXPECT_FALSE(longer_send.is_done() || sync_send.is_done());
    for (const Buffer *expected : {&longer, &sent, &sent})
        EXPECT_TRUE(receive_message(1) == expected->get_bytes());
    EXPECT_OK(wait(longer_send));
    EXPECT_OK(wait(sync_send));
}

TEST_P(Unexpected, MemoryUseIsProportionalToTheRemainingMessages)
{
    constexpr size_t ROUND_COUNT = 150, FILLER_COUNT = 64, PROBED_ROUND = 20;
    const Bytes filler = make_pattern(1024);
    auto get_length = [](size_t round) { return round % 10 ? 8 : 2000; };
    ucp_tag_message_h probed = nullptr;

    for (size_t round = 0; round < ROUND_COUNT; round++) {
        post_send(make_pattern(get_length(round), round), 1);
        if (round == PROBED_ROUND)
            post_send(make_pattern(9), 3);
        for (size_t i = 0; i < FILLER_COUNT; i++)
            post_send(filler, 2);
        sync_nodes();
        if (round == PROBED_ROUND)
            probed = ucp_tag_probe_nb(b->worker, 3, FULL_MASK, 1, nullptr);
        for (size_t i = 0; i < FILLER_COUNT; i++)
            ASSERT_TRUE(receive_message(2) == filler);
    }
    EXPECT_LT(get_unexpected_bytes(), 2 << 20);

    Bytes received(9);
    ASSERT_OK(wait(ucp_tag_msg_recv_nbx(b->worker, received.data(), 9, probed, &NO_ATTRS)));
    EXPECT_TRUE(received == make_pattern(9));
    for (size_t round = 0; round < ROUND_COUNT; round++)
        ASSERT_TRUE(receive_message(0, 0) == make_pattern(get_length(round), round)) << round;
}

TEST_P(Unexpected, ProbedMessagesPinABoundedAmountOfMemory)
{
    constexpr size_t ROUND_COUNT = 100, FILLER_COUNT = 64;
    const Bytes filler = make_pattern(1024);
    auto get_length = [](size_t round) { return round % 10 ? 8 : 2000; };
    std::vector<ucp_tag_message_h> messages;

    for (size_t round = 0; round < ROUND_COUNT; round++) {
        post_send(make_pattern(get_length(round), round), 1);
        for (size_t i = 0; i < FILLER_COUNT; i++)
            post_send(filler, 2);
        sync_nodes();
        messages.push_back(ucp_tag_probe_nb(b->worker, 1, FULL_MASK, 1, nullptr));
        for (size_t i = 0; i < FILLER_COUNT; i++)
            ASSERT_TRUE(receive_message(2) == filler);
    }
    EXPECT_LT(get_unexpected_bytes(), 2 << 20);

    for (size_t round = 0; round < ROUND_COUNT; round++) {
        Bytes received(get_length(round));
        ASSERT_OK(wait(ucp_tag_msg_recv_nbx(b->worker, received.data(), received.size(),
                                            messages[round], &NO_ATTRS)));
        ASSERT_TRUE(received == make_pattern(received.size(), round)) << round;
    }
    EXPECT_EQ(0, get_unexpected_bytes());
}

TEST_P(Unexpected, FreedSendBuffersDoNotStayMapped)
{
    constexpr size_t LENGTH = 68 << 10;
    const Bytes content = make_pattern(LENGTH);
    size_t initial_count = count_arena_mappings();

    for (size_t round = 0; round < 200; round++) {
        Buffer sent(content, ALLOCATED, a.get());
        Op sending;
        send(sending, sent, 1);
        ASSERT_TRUE(receive_message(1) == content);
        ASSERT_OK(wait(sending));
    }
    EXPECT_LT(count_arena_mappings(), initial_count + 50);
}

TEST_P(Unexpected, TaggedMessagesPastTheLimitBlockNoOtherOperation)
{
    std::vector<Op> sends(MESSAGE_COUNT);

    open_with_limit();
    send_all_messages(sends);
    expect_other_operations_complete();
    EXPECT_FALSE(sends.back().is_done());
    EXPECT_LT(get_unexpected_bytes(), MESSAGE_COUNT * MESSAGE_LENGTH / 2);
    receive_all_messages(sends);
    expect_limit_warning();
}

// The sender cannot see the pause, because it makes no progress call while it sends.
TEST_P(Unexpected, SenderWithoutProgressCallsIsStoppedAndBlocksNoOtherOperation)
{
    std::vector<Op> sends(4 * MESSAGE_COUNT);

    open_with_limit();
    sync_nodes();
    for (Op &op : sends) {
        op = ucp_tag_send_nbx(a_to_b, source.data(), MESSAGE_LENGTH, 1, op.make_send_param());
        ucp_worker_progress(b->worker);
    }
    expect_other_operations_complete();
    EXPECT_LT(get_unexpected_bytes(), sends.size() * MESSAGE_LENGTH / 2);
    Bytes received(MESSAGE_LENGTH);
    for (Op &op : sends) {
        ASSERT_OK(wait(
            ucp_tag_recv_nbx(b->worker, received.data(), MESSAGE_LENGTH, 1, FULL_MASK, &NO_ATTRS)));
        ASSERT_OK(wait(op));
    }
    expect_limit_warning();
}

TEST_P(Unexpected, StreamDataPastTheLimitBlocksNoOtherOperation)
{
    std::vector<Op> sends(MESSAGE_COUNT);
    ucp_request_param_t wait_all = make_flags_param(UCP_STREAM_RECV_FLAG_WAITALL);
    Bytes received(MESSAGE_LENGTH);
    size_t length;

    open_with_limit();
    for (size_t i = 0; i < MESSAGE_COUNT; i++)
        sends[i] =
            ucp_stream_send_nbx(a_to_b, &source[i], MESSAGE_LENGTH, sends[i].make_send_param());
    expect_other_operations_complete();
    EXPECT_FALSE(sends.back().is_done());
    EXPECT_LT(get_unexpected_bytes(), MESSAGE_COUNT * MESSAGE_LENGTH / 2);
    for (size_t i = 0; i < MESSAGE_COUNT; i++) {
        ASSERT_OK(
            wait(ucp_stream_recv_nbx(b_to_a, received.data(), MESSAGE_LENGTH, &length, &wait_all)));
        ASSERT_EQ(0, memcmp(&source[i], received.data(), MESSAGE_LENGTH)) << i;
        ASSERT_OK(wait(sends[i]));
    }
    expect_limit_warning();
}

TEST_P(Unexpected, RetainedActiveMessageDataPastTheLimitBlocksNoOperation)
{
    const Bytes content = make_pattern(200000);
    ucp_request_param_t eager = make_flags_param(UCP_AM_SEND_FLAG_EAGER);
    std::vector<Op> sends(500);
    void *retained_data = nullptr;

    open_with_limit();
    set_handler(*b, 1, [&](auto &, void *data, size_t, auto &) {
        retained_data = data;
        return UCS_INPROGRESS;
    });
    ASSERT_OK(wait(ucp_am_send_nbx(a_to_b, 1, nullptr, 0, content.data(), content.size(), &eager)));
    progress_until([&] { return retained_data; });

    send_all_messages(sends);
    expect_other_operations_complete();
    receive_all_messages(sends);
    ucp_am_data_release(b->worker, retained_data);
    expect_limit_warning();
}

TEST_P(Unexpected, PausedSendCanBeCancelled)
{
    Buffer sent(make_pattern(9));
    Op paused_send;

    open_with_limit();
    for (size_t i = 0; i < 10; i++)
        post_send(source, 1);
    sync_nodes();
    send(paused_send, sent, 2);
    post_send({42}, 2);
    sync_nodes();
    paused_send.cancel(*a);
    EXPECT_EQ(UCS_ERR_CANCELED, paused_send.status);
    for (size_t i = 0; i < 10; i++)
        EXPECT_TRUE(receive_message(1) == source);
    EXPECT_TRUE(receive_message(2) == Bytes{42});
    expect_limit_warning();
}
