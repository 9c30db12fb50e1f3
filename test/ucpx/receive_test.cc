// Sources, immediate data and multi-receive.
#include <ucp/api/ucpx.h>
#include <ucp/support.h>

#include <algorithm>
#include <random>

using namespace test;

namespace
{

constexpr uint64_t ALL_ORIGIN =
    UCPX_ORIGIN_FIELD_EP | UCPX_ORIGIN_FIELD_WORKER_UID | UCPX_ORIGIN_FIELD_IMMEDIATE;

uint64_t get_worker_uid(const Node &node)
{
    Bytes address = node.get_address();
    ucp_worker_address_attr_t attr = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};
    require_ok(ucp_worker_address_query(reinterpret_cast<ucp_address_t *>(address.data()), &attr),
               "ucp_worker_address_query");
    return attr.worker_uid;
}

// A receive of one uint64_t, with its source information.
struct WordReceive {
    void post(const Node &node, ucp_tag_t tag, ucp_ep_h source, uint64_t uid = 0,
              ucp_tag_t mask = FULL_MASK)
    {
        ucpx_recv_params_t options = {.field_mask = UCPX_RECV_PARAM_FIELD_SOURCE |
                                                    UCPX_RECV_PARAM_FIELD_SOURCE_UID |
                                                    UCPX_RECV_PARAM_FIELD_ORIGIN,
                                      .source = source,
                                      .source_uid = uid,
                                      .origin = &origin};
        op = ucpx_tag_recv_nbx(node.worker, &value, sizeof(value), tag, mask, &options,
                               op.make_tag_param());
    }

    Op op;
    uint64_t value = 0;
    ucpx_origin_t origin = {.field_mask = ALL_ORIGIN};
};

// A multi-receive, and the messages that its callback reported.
struct MultiRecv {
    struct Message {
        ucs_status_t status;
        size_t offset, length;
        ucpx_origin_t origin;
    };

    explicit MultiRecv(size_t size) : memory(size) {}

    void post(const Node &node, size_t min_free = 1, ucp_ep_h source = nullptr)
    {
        ucpx_recv_params_t options = {.field_mask = UCPX_RECV_PARAM_FIELD_MESSAGE_CB |
                                                    UCPX_RECV_PARAM_FIELD_MIN_FREE |
                                                    UCPX_RECV_PARAM_FIELD_SOURCE,
                                      .source = source,
                                      .source_uid = 0,
                                      .message_cb = on_message,
                                      .min_free = min_free};
        ucp_request_param_t *param = op.make_tag_param();
        get_instances()[param->user_data] = this;
        op = ucpx_tag_recv_nbx(node.worker, memory.data(), memory.size(), 0, 0, &options, param);
    }

    Bytes get_content(const Message &message) const
    {
        const uint8_t *start = memory.data() + message.offset;
        return {start, start + message.length};
    }

    static std::map<void *, MultiRecv *> &get_instances()
    {
        static std::map<void *, MultiRecv *> by_user_data;
        return by_user_data;
    }

    static void on_message(void *data, ucs_status_t status, const ucp_tag_recv_info_t *info,
                           const ucpx_origin_t *origin, void *user_data)
    {
        MultiRecv &multi_recv = *get_instances().at(user_data);
        EXPECT_FALSE(multi_recv.op.is_done())
            << "the request completed before the last message callback";
        multi_recv.messages.push_back(
            {status, static_cast<size_t>(static_cast<uint8_t *>(data) - multi_recv.memory.data()),
             info->length, *origin});
        if (multi_recv.after_message)
            multi_recv.after_message();
    }

    Op op;
    Bytes memory;
    std::vector<Message> messages;
    std::function<void()> after_message;
};

// `c` is a second sender.
class Sources : public UcpTest
{
protected:
    void SetUp() override
    {
        UcpTest::SetUp();
        c = std::make_unique<Node>(Options{make_settings(GetParam())});
        c_to_b = c->connect(b->get_address());
    }

    void TearDown() override
    {
        c = nullptr;
        UcpTest::TearDown();
    }

    // Returns when the message has been delivered to `b`.
    void deliver_message(const Node &sender, ucp_ep_h ep, ucp_tag_t tag, uint64_t value)
    {
        ucpx_send_params_t options = {.field_mask = UCPX_SEND_PARAM_FIELD_FLAGS,
                                      .flags = UCPX_SEND_FLAG_DELIVERED};
        ASSERT_OK(wait_request(
            ucpx_tag_send_nbx(ep, &value, sizeof(value), tag, &options, &NO_ATTRS), [&] {
                ucp_worker_progress(sender.worker);
                ucp_worker_progress(b->worker);
            }));
    }

    std::unique_ptr<Node> c;
    ucp_ep_h c_to_b = nullptr;
};

} // namespace

TEST_BETWEEN_WORKERS(Sources);
UCP_TEST_SUITE(Origin);
UCP_TEST_SUITE(MultiReceive);

TEST_P(Origin, ReportsSourceAndImmediateDataOnEveryProtocol)
{
    for (size_t length : SIZES) {
        for (size_t is_unexpected : {0, 1}) {
            for (size_t with_data : {0, 1}) {
                TRACE(length, is_unexpected, with_data);
                BufferKind kind = BUFFER_KINDS[length % 4];
                Buffer source(make_pattern(length), kind, a.get()),
                    target(make_blank(length), kind, b.get());
                ucpx_send_params_t send_options = {
                    .field_mask = with_data ? uint64_t{UCPX_SEND_PARAM_FIELD_IMMEDIATE} : 0,
                    .flags = 0,
                    .immediate = ~length};
                ucpx_origin_t origin = {.field_mask = ALL_ORIGIN};
                ucpx_recv_params_t options = {
                    .field_mask = UCPX_RECV_PARAM_FIELD_ORIGIN, .source_uid = 0, .origin = &origin};
                Op sent, received;

                sent = ucpx_tag_send_nbx(a_to_b, source.pointer, source.count, 7, &send_options,
                                         sent.make_send_param(&source));
                send_options.immediate = 0;
                if (is_unexpected)
                    sync_nodes();
                received = ucpx_tag_recv_nbx(b->worker, target.pointer, target.count, 7, FULL_MASK,
                                             &options, received.make_tag_param(&target));
                ASSERT_OK(wait(received));
                ASSERT_OK(wait(sent));
                EXPECT_TRUE(target.has_content(make_pattern(length)));
                EXPECT_EQ(length, received.info.length);
                EXPECT_EQ(a == b ? a_to_b : b_to_a, origin.ep);
                EXPECT_EQ(get_worker_uid(*a), origin.worker_uid);
                EXPECT_EQ(with_data, origin.has_immediate);
                EXPECT_EQ(with_data ? ~length : 0, origin.immediate);
            }
        }
    }
}

TEST_P(Origin, ProbesReportItAndStandardReceivesIgnoreIt)
{
    for (size_t length : FEW_SIZES) {
        TRACE(length);
        Bytes data = make_pattern(length);
        ucpx_send_params_t send_options = {
            .field_mask = UCPX_SEND_PARAM_FIELD_IMMEDIATE, .flags = 0, .immediate = 42};
        ucpx_origin_t origin = {.field_mask = UCPX_ORIGIN_FIELD_IMMEDIATE, .worker_uid = 5};
        ucpx_recv_params_t options = {.field_mask = UCPX_RECV_PARAM_FIELD_SOURCE |
                                                    UCPX_RECV_PARAM_FIELD_ORIGIN,
                                      .source = b_to_a,
                                      .source_uid = 0,
                                      .origin = &origin};
        ucp_tag_recv_info_t info;
        Op sent;

        sent = ucpx_tag_send_nbx(a_to_b, data.data(), length, 7, &send_options,
                                 sent.make_send_param());
        progress_until(
            [&] { return ucpx_tag_probe_nb(b->worker, 7, FULL_MASK, 0, &options, &info); });
        EXPECT_EQ(length, info.length);
        EXPECT_EQ(42, origin.immediate);
        EXPECT_EQ(5, origin.worker_uid) << "a field outside the mask was written";
        EXPECT_TRUE(receive_message(7) == data);
        ASSERT_OK(wait(sent));
    }
}

TEST_P(Origin, ClosingTheSourceCancelsItsReceives)
{
    WordReceive directed, any;

    directed.post(*b, 1, b_to_a);
    any.post(*b, 1, nullptr);
    ASSERT_OK(wait(ucp_ep_close_nbx(b_to_a, &NO_ATTRS)));
    EXPECT_EQ(UCS_ERR_CANCELED, directed.op.status);
    EXPECT_FALSE(any.op.is_done());
    any.op.cancel(*b);
    EXPECT_EQ(UCS_ERR_CANCELED, wait(any.op));
}

TEST_P(Sources, AreNullWithoutAnEndpoint)
{
    WordReceive word;

    deliver_message(*c, c_to_b, 1, 10);
    word.post(*b, 1, nullptr);
    ASSERT_OK(wait(word.op));
    EXPECT_EQ(nullptr, word.origin.ep);
    EXPECT_EQ(get_worker_uid(*c), word.origin.worker_uid);
}

TEST_P(Sources, MustBelongToTheWorker)
{
    WordReceive word;

    word.post(*b, 1, a_to_b);
    expect_logged_status(UCS_ERR_INVALID_PARAM, word.op.status, "another worker");
}

// Posts enough receives and messages that both the expected and the unexpected queue are indexed.
TEST_P(Sources, MatchAsASimpleModelDoes)
{
    struct Entry {
        ucp_tag_t tag, mask;
        int source; // -1 for any
        uint64_t sequence;
    };
    auto is_match = [](const Entry &receive, const Entry &message) {
        return ((receive.tag ^ message.tag) & receive.mask) == 0 &&
               (receive.source < 0 || receive.source == message.source);
    };
    std::mt19937 random(1);
    std::vector<Entry> receives, messages;
    std::deque<WordReceive> words;
    std::map<uint64_t, uint64_t> expected; // by receive
    uint64_t sent = 0, c_uid = get_worker_uid(*c);

    for (int step = 0; step < 1800; step++) {
        bool sending = random() % 10 < (step / 450 % 3 ? 1U : 9U);
        ucp_tag_t tag = random() % 40;
        if (sending) {
            Entry message = {tag, 0, static_cast<int>(random() % 2), ++sent};
            deliver_message(message.source ? *c : *a, message.source ? c_to_b : a_to_b, tag, sent);
            auto match = std::ranges::find_if(
                receives, [&](auto &receive) { return is_match(receive, message); });
            if (match == receives.end()) {
                messages.push_back(message);
            } else {
                expected[match->sequence] = sent;
                receives.erase(match);
            }
            continue;
        }
        Entry receive = {tag, random() % 4 ? FULL_MASK : ~ucp_tag_t{1},
                         static_cast<int>(random() % 3) - 1, words.size()};
        words.emplace_back().post(*b, tag, receive.source == 0 ? b_to_a : nullptr,
                                  receive.source == 1 ? c_uid : 0, receive.mask);
        auto match = std::ranges::find_if(
            messages, [&](auto &message) { return is_match(receive, message); });
        if (match == messages.end()) {
            receives.push_back(receive);
        } else {
            expected[receive.sequence] = match->sequence;
            messages.erase(match);
        }
    }
    for (size_t i = 0; i < words.size(); i++) {
        if (!expected.contains(i))
            words[i].op.cancel(*b);
        ASSERT_EQ(expected.contains(i) ? UCS_OK : UCS_ERR_CANCELED, wait(words[i].op)) << i;
        ASSERT_EQ(expected[i], words[i].value) << i;
    }
}

TEST_P(Sources, DisconnectedSourceFailsReceivesAfterItsLastMessage)
{
    ucp_ep_h b_to_c = b->connect(c->get_address());
    WordReceive pending, buffered, late;

    deliver_message(*c, c_to_b, 1, 10);
    pending.post(*b, 2, b_to_c);
    c = nullptr;
    EXPECT_TRUE(UCS_STATUS_IS_ERR(wait(pending.op)));
    buffered.post(*b, 1, b_to_c);
    ASSERT_OK(wait(buffered.op));
    EXPECT_EQ(10, buffered.value);
    late.post(*b, 1, b_to_c);
    EXPECT_EQ(pending.op.status, late.op.status);
}

// The index of a source with no unexpected message is reused; the other indices must not change.
TEST_P(Sources, StayCorrectWhileManyConnectAndDisconnect)
{
    std::map<uint64_t, uint64_t> uids;

    for (uint64_t i = 1; i <= 100; i++) {
        Node transient_sender(Options{make_settings(GetParam())});
        WordReceive word;

        deliver_message(transient_sender, transient_sender.connect(b->get_address()), i, i);
        if (i % 10 == 1) {
            uids[i] = get_worker_uid(transient_sender);
            continue;
        }
        word.post(*b, i, nullptr);
        ASSERT_OK(wait(word.op));
        ASSERT_EQ(get_worker_uid(transient_sender), word.origin.worker_uid);
    }
    for (auto entry = uids.rbegin(); entry != uids.rend(); ++entry) {
        WordReceive word;
        word.post(*b, 0, nullptr, entry->second, 0);
        ASSERT_OK(wait(word.op));
        EXPECT_EQ(entry->first, word.value);
        EXPECT_EQ(entry->second, word.origin.worker_uid);
    }
}

TEST_P(Sources, FilterAMultiReceive)
{
    MultiRecv multi_recv(16);

    deliver_message(*c, c_to_b, 1, 10);
    deliver_message(*a, a_to_b, 1, 11);
    multi_recv.post(*b, 1, b_to_a);
    deliver_message(*c, c_to_b, 1, 12);
    deliver_message(*a, a_to_b, 1, 13);
    ASSERT_OK(wait(multi_recv.op));
    EXPECT_EQ((Bytes{11, 0, 0, 0, 0, 0, 0, 0, 13, 0, 0, 0, 0, 0, 0, 0}), multi_recv.memory);
}

TEST_P(MultiReceive, PacksMessagesOfEveryProtocolInOrder)
{
    size_t total = 0;
    for (size_t length : SIZES)
        total += length;

    for (size_t is_unexpected : {0, 1}) {
        TRACE(is_unexpected);
        MultiRecv multi_recv(total + 9);
        std::deque<Bytes> data;
        std::deque<Op> sends;

        if (!is_unexpected)
            multi_recv.post(*b, 10);
        for (size_t length : SIZES) {
            ucpx_send_params_t send_options = {
                .field_mask = UCPX_SEND_PARAM_FIELD_IMMEDIATE, .flags = 0, .immediate = length};
            Op &op = sends.emplace_back();
            op = ucpx_tag_send_nbx(a_to_b, data.emplace_back(make_pattern(length, length)).data(),
                                   length, 1, &send_options, op.make_send_param());
        }
        if (is_unexpected) {
            sync_nodes();
            multi_recv.post(*b, 10);
        }
        ASSERT_OK(wait(multi_recv.op));
        EXPECT_EQ(total, multi_recv.op.info.length);
        ASSERT_EQ(std::size(SIZES), multi_recv.messages.size());
        for (const MultiRecv::Message &message : multi_recv.messages) {
            size_t offset = 0;
            for (size_t i = 0; SIZES[i] < message.length; i++)
                offset += SIZES[i];
            EXPECT_OK(message.status);
            EXPECT_EQ(offset, message.offset);
            EXPECT_EQ(message.length, message.origin.immediate);
            EXPECT_TRUE(multi_recv.get_content(message) ==
                        make_pattern(message.length, message.length));
        }
        for (const Op &op : sends)
            ASSERT_OK(wait(op));
    }
}

TEST_P(MultiReceive, LeavesAMessageThatDoesNotFitToTheNextBuffer)
{
    for (size_t is_unexpected : {0, 1}) {
        TRACE(is_unexpected);
        MultiRecv first(100), second(70);

        for (size_t length : {60, 60, 10})
            post_send(make_pattern(length), 1);
        if (is_unexpected)
            sync_nodes();
        first.post(*b);
        second.post(*b);
        ASSERT_OK(wait(second.op));
        ASSERT_OK(first.op.status);
        EXPECT_EQ(1, first.messages.size());
        EXPECT_EQ(60, first.op.info.length);
        EXPECT_EQ(2, second.messages.size());
    }
}

TEST_P(MultiReceive, TruncatesAnOversizedMessageAndContinues)
{
    MultiRecv multi_recv(10);

    multi_recv.post(*b);
    for (size_t length : {size_t{11}, LONG_SIZE, size_t{10}})
        post_send(make_pattern(length), 1);
    ASSERT_OK(wait(multi_recv.op));
    ASSERT_EQ(3, multi_recv.messages.size());
    for (const MultiRecv::Message &message : multi_recv.messages)
        EXPECT_EQ(message.length == 10 ? UCS_OK : UCS_ERR_MESSAGE_TRUNCATED, message.status);
    EXPECT_EQ(make_pattern(10), multi_recv.memory);
}

TEST_P(MultiReceive, IsNotOvertakenByAReceiveFromItsCallback)
{
    MultiRecv multi_recv(16);
    WordReceive later_receive;

    for (unsigned seed : {1, 2, 3})
        post_send(Bytes(8, seed), 1);
    sync_nodes();
    multi_recv.after_message = [&] {
        if (multi_recv.messages.size() == 1)
            later_receive.post(*b, 1, nullptr);
    };
    multi_recv.post(*b);
    ASSERT_OK(wait(multi_recv.op));
    ASSERT_OK(wait(later_receive.op));
    EXPECT_EQ(2, multi_recv.memory.back());
    EXPECT_EQ(0x0303030303030303, later_receive.value);
}

TEST_P(MultiReceive, CancelWaitsForMatchedMessages)
{
    MultiRecv multi_recv(2 * LONG_SIZE);

    post_send(make_pattern(LONG_SIZE), 1);
    sync_nodes();
    multi_recv.post(*b);
    multi_recv.op.cancel(*b);
    EXPECT_EQ(UCS_ERR_CANCELED, wait(multi_recv.op));
    ASSERT_EQ(1, multi_recv.messages.size());
    EXPECT_TRUE(multi_recv.get_content(multi_recv.messages[0]) == make_pattern(LONG_SIZE));
    EXPECT_EQ(LONG_SIZE, multi_recv.op.info.length);
    expect_transfers_work();
}

TEST_P(MultiReceive, NeedsContiguousMemory)
{
    Buffer buffer(make_blank(100), IOV);
    ucpx_recv_params_t options = {.field_mask = UCPX_RECV_PARAM_FIELD_MESSAGE_CB};
    ucp_request_param_t param = make_datatype_param(buffer.datatype);

    options.message_cb = MultiRecv::on_message;
    expect_logged_status(
        UCS_ERR_INVALID_PARAM,
        ucpx_tag_recv_nbx(b->worker, buffer.pointer, buffer.count, 0, 0, &options, &param),
        "contiguous");
}
