// Tagged messages: matching, protocols, probes and cancels.
#include <ucp/support.h>

using namespace test;

UCP_TEST_SUITE(Tag);

TEST_P(Tag, TransfersEverySizeExpectedAndUnexpected)
{
    for (size_t length : SIZES) {
        for (bool is_expected : {true, false}) {
            TRACE(length, is_expected);
            Buffer sent(make_pattern(length)), received(make_blank(length + 5));
            Op sending, receiving;
            sending.on_complete = [&] { sent.overwrite(); };

            send(sending, sent, 7);
            if (!is_expected)
                sync_nodes();
            receive(receiving, received, 7);
            ASSERT_OK(wait(receiving));
            ASSERT_OK(wait(sending));
            EXPECT_TRUE(received.has_content(make_pattern(length)));
            EXPECT_EQ(length, receiving.info.length);
        }
    }
}

TEST_P(Tag, AcceptsNullForAnEmptyBuffer)
{
    void *sending = ucp_tag_send_nbx(a_to_b, nullptr, 0, 1, &NO_ATTRS);
    EXPECT_OK(wait(ucp_tag_recv_nbx(b->worker, nullptr, 0, 1, FULL_MASK, &NO_ATTRS)));
    EXPECT_OK(wait(sending));
}

TEST_P(Tag, MatchesOnEachOfTheSixtyFourBits)
{
    for (unsigned bit = 0; bit < 64; bit++)
        post_send({uint8_t(bit)}, UCS_BIT(bit));
    for (unsigned bit = 64; bit-- > 0;) {
        Buffer received(make_blank(1));
        Op op;
        receive(op, received, FULL_MASK, UCS_BIT(bit));
        ASSERT_OK(wait(op));
        EXPECT_EQ(UCS_BIT(bit), op.info.sender_tag);
        EXPECT_TRUE(received.has_content({uint8_t(bit)}));
    }
}

TEST_P(Tag, MatchesTheOldestReceiveWithAnyMask)
{
    constexpr ucp_tag_t TAG = 0x1234567890abcdef;
    constexpr size_t COUNT = 200;

    // Few masks are hashed, and many are not.
    for (size_t masks : {3, 40}) {
        std::vector<Op> ops(COUNT), unmatched_receives(COUNT);
        for (size_t i = 0; i < COUNT; i++) {
            unmatched_receives[i] = ucp_tag_recv_nbx(b->worker, nullptr, 0, i, FULL_MASK,
                                                     unmatched_receives[i].make_tag_param());
            ops[i] = ucp_tag_recv_nbx(b->worker, nullptr, 0, TAG, FULL_MASK << i % masks,
                                      ops[i].make_tag_param());
        }
        for (size_t i = 0; i < COUNT; i++) {
            post_send({}, TAG);
            ASSERT_OK(wait(ops[i]));
        }
        for (size_t i = COUNT; i-- > 0;) {
            post_send({}, i);
            ASSERT_OK(wait(unmatched_receives[i]));
        }
    }
}

TEST_P(Tag, KeepsTheOrderOfSendsAcrossProtocolsAndEndpoints)
{
    ucp_ep_h endpoints[] = {a_to_b, a->connect(b->get_address())};

    for (bool is_expected : {true, false}) {
        std::deque<Buffer> sent, received;
        std::deque<Op> sends, receives;
        for (size_t i = 0; i < 30; i++) {
            a_to_b = endpoints[i / 2 % 2];
            sent.emplace_back(make_pattern(FEW_SIZES[i * 3 % 5], i));
            if (i % 4 == 3)
                send_sync(sends.emplace_back(), sent.back(), i);
            else
                send(sends.emplace_back(), sent.back(), i);
        }
        if (!is_expected)
            sync_nodes();
        for (const Buffer &buffer : sent)
            receive(receives.emplace_back(), received.emplace_back(make_blank(buffer.count)), 0, 0);
        for (size_t i = 0; i < sent.size(); i++) {
            ASSERT_OK(wait(receives[i]));
            ASSERT_OK(wait(sends[i]));
            EXPECT_EQ(i, receives[i].info.sender_tag);
            EXPECT_TRUE(received[i].has_content(sent[i].get_bytes()));
        }
    }
}

TEST_P(Tag, FindsAnyMessageInADeepBacklog)
{
    constexpr uint32_t COUNT = 20000, STEP = 7919;

    for (uint32_t i = 0; i < COUNT; i++)
        post_send({uint8_t(i)}, i);
    sync_nodes();
    for (uint32_t i = 1; i <= COUNT; i++) {
        uint32_t tag = i * STEP % COUNT;
        uint8_t byte = 0;
        ASSERT_OK(wait(ucp_tag_recv_nbx(b->worker, &byte, 1, tag, FULL_MASK >> i % 3, &NO_ATTRS)));
        ASSERT_EQ(uint8_t(tag), byte);
    }
    EXPECT_EQ(nullptr, ucp_tag_probe_nb(b->worker, 0, 0, 0, nullptr));
}

TEST_P(Tag, BothSidesSendLongMessagesAtOnce)
{
    Buffer from_a(make_pattern(4 * LONG_SIZE, 1)), from_b(make_pattern(4 * LONG_SIZE, 2));
    Buffer at_a(make_blank(4 * LONG_SIZE)), at_b(make_blank(4 * LONG_SIZE));

    void *requests[] = {
        ucp_tag_send_nbx(a_to_b, from_a.pointer, from_a.count, 1, &NO_ATTRS),
        ucp_tag_send_nbx(b_to_a, from_b.pointer, from_b.count, 2, &NO_ATTRS),
        ucp_tag_recv_nbx(b->worker, at_b.pointer, at_b.count, 1, FULL_MASK, &NO_ATTRS),
        ucp_tag_recv_nbx(a->worker, at_a.pointer, at_a.count, 2, FULL_MASK, &NO_ATTRS)};
    for (void *request : requests)
        ASSERT_OK(wait(request));
    EXPECT_TRUE(at_b.has_content(from_a.get_bytes()) && at_a.has_content(from_b.get_bytes()));
}

TEST_P(Tag, ThousandsOfRendezvousMessagesWaitAtOnce)
{
    constexpr size_t COUNT = 3000;
    Bytes sent = make_pattern(COUNT + 100);
    std::vector<Op> sends(COUNT);

    open_nodes(make_rndv_options("1"));
    for (size_t i = 0; i < COUNT; i++)
        sends[i] = ucp_tag_send_nbx(a_to_b, &sent[i], 100, i, sends[i].make_send_param());
    for (size_t i = 0; i < COUNT; i += 3)
        sends[i].cancel(*a);
    sync_nodes();

    Bytes received(COUNT * 100);
    std::vector<Op> receives(COUNT);
    for (size_t i = COUNT; i-- > 0;)
        receives[i] = ucp_tag_recv_nbx(b->worker, &received[i * 100], 100, i, FULL_MASK,
                                       receives[i].make_tag_param());
    for (size_t i = 0; i < COUNT; i++) {
        ASSERT_EQ(i % 3 ? UCS_OK : UCS_ERR_CANCELED, wait(sends[i])) << i;
        receives[i].cancel(*b);
        ASSERT_EQ(sends[i].status, wait(receives[i])) << i;
        ASSERT_TRUE(i % 3 == 0 || !memcmp(&sent[i], &received[i * 100], 100)) << i;
    }
}

TEST_P(Tag, SynchronousSendWaitsForItsMatch)
{
    for (size_t length : SIZES) {
        TRACE(length);
        Buffer sent(make_pattern(length));
        Op op;
        send_sync(op, sent, 1);
        sync_nodes();
        EXPECT_TRUE(has_unexpected(1));
        sync_nodes();
        EXPECT_FALSE(op.is_done());
        EXPECT_TRUE(receive_message(1) == make_pattern(length));
        ASSERT_OK(wait(op));
    }
}

TEST_P(Tag, ThresholdDecidesWhichSendsWaitForAReceive)
{
    const std::pair<const char *, size_t> cases[] = {
        {"0", 0}, {"100", 100}, {"200k", 200 << 10}, {"intra:9,inter:9", 9}, {"inf", SIZE_MAX}};

    for (auto [text, first] : cases) {
        open_nodes(make_rndv_options(text));
        for (size_t length :
             {size_t{0}, std::min(first - 1, LONG_SIZE), std::min(first, LONG_SIZE)}) {
            TRACE(first, length);
            Buffer sent(make_pattern(length));
            Op op;
            send(op, sent, 1);
            sync_nodes();
            if (length < first)
                ASSERT_OK(wait(op));
            else
                EXPECT_FALSE(op.is_done());
            EXPECT_TRUE(receive_message(1) == make_pattern(length));
            ASSERT_OK(wait(op));
        }
    }
}

TEST_P(Tag, ReceiveMayBePostedWhileItsMessageIsArriving)
{
    open_nodes(make_rndv_options("inf"));
    for (BufferKind kind : DATATYPES) {
        Buffer sent(make_pattern(4 * LONG_SIZE)), received(make_blank(4 * LONG_SIZE), kind);
        Op sending, receiving;
        send(sending, sent, 1);
        progress_until([&] { return has_unexpected(1); });
        receive(receiving, received, 1);
        ASSERT_OK(wait(receiving));
        ASSERT_OK(wait(sending));
        EXPECT_TRUE(received.has_content(sent.get_bytes()));
    }
}

TEST_P(Tag, TruncatedReceiveWritesNothingAndReportsTheSentLength)
{
    for (size_t length : {1, 17, 3000, 50001, 600001}) {
        for (size_t round = 0; round < 16; round++) {
            TRACE(length, round);
            BufferKind kind = BUFFER_KINDS[round % 4];
            Buffer sent(make_pattern(length), kind, a.get()),
                received(make_blank(length - 1), kind, b.get());
            Op sending, receiving;

            if (round & 4)
                send_sync(sending, sent, 0x51);
            else
                send(sending, sent, 0x51);
            if (round & 8)
                sync_nodes();
            receive(receiving, received, 0x50, 0xf0);
            ASSERT_EQ(UCS_ERR_MESSAGE_TRUNCATED, wait(receiving));
            ASSERT_OK(wait(sending));
            EXPECT_TRUE(receiving.info.length == length && receiving.info.sender_tag == 0x51);
            EXPECT_TRUE(received.has_content({}));
        }
    }
    expect_transfers_work();
}

TEST_P(Tag, ProbeReportsTheOldestMessageWithoutRemovingIt)
{
    ucp_tag_recv_info_t info;

    post_send(make_pattern(LONG_SIZE), 0x21);
    post_send(make_pattern(5), 0x22);
    EXPECT_EQ(nullptr, ucp_tag_probe_nb(b->worker, 0, 0, 0, &info)) << "a probe made progress";
    sync_nodes();
    for (int repetition = 0; repetition < 2; repetition++) {
        ASSERT_NE(nullptr, ucp_tag_probe_nb(b->worker, 0x20, 0xf0, 0, &info));
        EXPECT_TRUE(info.sender_tag == 0x21 && info.length == LONG_SIZE);
    }
    EXPECT_EQ(nullptr, ucp_tag_probe_nb(b->worker, 0x23, FULL_MASK, 1, &info));
    EXPECT_TRUE(receive_message(0, 0) == make_pattern(LONG_SIZE));
    EXPECT_TRUE(receive_message(0, 0) == make_pattern(5));
}

TEST_P(Tag, RemovedMessageMatchesOnlyItsOwnReceive)
{
    for (size_t length : FEW_SIZES) {
        for (BufferKind kind : DATATYPES) {
            TRACE(length, kind);
            Buffer received(make_blank(length), kind);
            Op op;
            post_send(make_pattern(length, 1), 1);
            post_send(make_pattern(3, 2), 1);
            sync_nodes();

            ucp_tag_message_h message = ucp_tag_probe_nb(b->worker, 1, FULL_MASK, 1, &op.info);
            ASSERT_NE(nullptr, message);
            EXPECT_TRUE(receive_message(1) == make_pattern(3, 2));
            expect_transfers_work();
            op = ucp_tag_msg_recv_nbx(b->worker, received.pointer, received.count, message,
                                      op.make_tag_param(&received));
            ASSERT_OK(wait(op));
            EXPECT_TRUE(received.has_content(make_pattern(length, 1)) && op.info.length == length);
        }
    }
}

TEST_P(Tag, CancellingAnUnmatchedReceiveCompletesItImmediately)
{
    for (BufferKind kind : DATATYPES) {
        Buffer first(make_blank(9), kind), second(make_blank(9), kind);
        Op cancelled, remaining;
        receive(cancelled, first, 1);
        receive(remaining, second, 1);
        expect_transfers_work(); // matches neither receive

        cancelled.cancel(*b);
        EXPECT_EQ(UCS_ERR_CANCELED, cancelled.status);
        post_send(make_pattern(9), 1);
        ASSERT_OK(wait(remaining));
        EXPECT_TRUE(first.has_content({}) && second.has_content(make_pattern(9)));
    }
}

TEST_P(Tag, CancellingAMatchedReceiveChangesNothing)
{
    Buffer received(make_blank(LONG_SIZE));
    Op op;

    post_send(make_pattern(LONG_SIZE), 1);
    progress_until([&] { return has_unexpected(1); });
    receive(op, received, 1);
    op.cancel(*b);
    ASSERT_OK(wait(op));
    EXPECT_TRUE(received.has_content(make_pattern(LONG_SIZE)));
}

TEST_P(Tag, CancelledSendIsNeverReceived)
{
    enum {
        QUEUED,
        IN_FLIGHT,
        ARRIVED
    };

    open_nodes(make_rndv_options("1k"));
    for (size_t length : {9, 3000, 100001}) {
        for (size_t round = 0; round < 12; round++) {
            TRACE(length, round);
            Buffer sent(make_pattern(length), BUFFER_KINDS[round % 4], a.get());
            Op op;
            if (round / 4 == QUEUED)
                fill_send_queue();
            send_sync(op, sent, 1);
            if (round / 4 == ARRIVED)
                sync_nodes();
            op.cancel(*a);
            op.cancel(*a);
            ASSERT_EQ(UCS_ERR_CANCELED, wait(op));
            post_send({42}, 1);
            EXPECT_TRUE(receive_message(1) == Bytes{42});
        }
    }
}

TEST_P(Tag, CancelRacingWithTheMatchGivesOneStatusOnBothSides)
{
    for (size_t steps = 0; steps < 5; steps++) {
        for (size_t round = 0; round < 8; round++) {
            TRACE(steps, round);
            size_t length = round & 4 ? 200001 : 9;
            Buffer sent(make_pattern(length), BUFFER_KINDS[round % 4], a.get());
            Buffer received(make_blank(length), BUFFER_KINDS[round % 4], b.get());
            Op sending, receiving;

            receive(receiving, received, 1);
            send_sync(sending, sent, 1);
            for (size_t i = 0; i < steps; i++)
                ucp_worker_progress(i % 2 ? a->worker : b->worker);
            sending.cancel(*a);
            wait(sending);
            sent.overwrite();
            sync_nodes();
            receiving.cancel(*b);
            ASSERT_EQ(sending.status, wait(receiving));
            EXPECT_TRUE(
                received.has_content(sending.status == UCS_OK ? make_pattern(length) : Bytes()));
        }
    }
}

TEST_P(Tag, SendThatAProbeRemovedCannotBeCancelled)
{
    Buffer sent(make_pattern(LONG_SIZE)), received(make_blank(LONG_SIZE));
    Op op;

    send_sync(op, sent, 1);
    sync_nodes();
    ucp_tag_message_h message = ucp_tag_probe_nb(b->worker, 1, FULL_MASK, 1, &op.info);
    op.cancel(*a);
    sync_nodes();
    EXPECT_OK(
        wait(ucp_tag_msg_recv_nbx(b->worker, received.pointer, LONG_SIZE, message, &NO_ATTRS)));
    EXPECT_OK(wait(op));
    EXPECT_TRUE(received.has_content(sent.get_bytes()));
}

TEST_P(Tag, CompletedSendArrivesWithoutSenderProgress)
{
    open_nodes(make_rndv_options("inf"));
    for (size_t length : {9, 3000, 50001}) {
        Buffer sent(make_pattern(length)), received(make_blank(length));
        Op sending, receiving;
        send(sending, sent, 1);
        ASSERT_OK(wait(sending));
        receive(receiving, received, 1);
        spin_until([&] { return receiving.is_done(); }, [&] { ucp_worker_progress(b->worker); });
        EXPECT_TRUE(received.has_content(sent.get_bytes()));
    }
}

TEST_P(Tag, CompletedReceiveCompletesItsSendWithoutReceiverProgress)
{
    for (size_t length : FEW_SIZES) {
        Buffer sent(make_pattern(length));
        Op op;
        send_sync(op, sent, 1);
        receive_message(1);
        spin_until([&] { return op.is_done(); }, [&] { ucp_worker_progress(a->worker); });
        EXPECT_OK(op.status);
    }
}

TEST_P(Tag, SendersArePausedAboveMaxUnexpectedAndLoseNothing)
{
    constexpr size_t COUNT = 2000, LENGTH = 20000;

    open_nodes({{{"MAX_UNEXPECTED", "100k"}, {"RNDV_THRESH", "inf"}}});
    for (size_t i = 0; i < COUNT; i++)
        post_send(make_pattern(LENGTH, i), i);
    progress_until([&] { return log.count_lines("UCX_MAX_UNEXPECTED") > 0; });
    progress_node(*b);
    EXPECT_FALSE(has_unexpected(COUNT - 1));
    for (size_t i = 0; i < COUNT; i++)
        ASSERT_TRUE(receive_message(0, 0) == make_pattern(LENGTH, i)) << i;
    EXPECT_EQ(1, log.count_lines());
    log.take_text();
}
