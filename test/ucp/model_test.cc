// Random sends, receives, probes and cancels, checked against a model of the expected and
// unexpected queues. FERRULE_TEST_SEEDS=FIRST-LAST selects other seeds.
#include <ucp/support.h>

#include <algorithm>
#include <list>
#include <random>

using namespace test;

namespace
{

struct Message {
    ucp_tag_t tag;
    bool sync;
    Bytes content;
    Buffer buffer;
    Op op;
    ucs_status_t expected = UCS_OK;
};

struct Receive {
    ucp_tag_t tag, mask;
    Buffer buffer;
    Op op;
    const Message *match = nullptr;
};

bool tags_match(ucp_tag_t sender_tag, ucp_tag_t receive_tag, ucp_tag_t mask)
{
    return ((sender_tag ^ receive_tag) & mask) == 0;
}

// With one sender, matching does not depend on arrival times. Probes and cancels do, so they call
// sync_nodes first.
class Matching : public UcpTest
{
protected:
    void run_seed(unsigned seed)
    {
        const char *const thresholds[] = {"auto", "1", "2k", "inf"};

        random.seed(seed);
        open_nodes(make_rndv_options(thresholds[seed % 4]));
        tag_bits = 1 + get_random(10);
        mask_count = seed % 3 ? 3 : 20;
        for (int phase = 0; phase < 8; phase++) {
            size_t send_percent = 10 + 37 * get_random(3); // so that either list grows deep
            for (int i = 0; i < 400 && !HasFailure(); i++)
                run_random_step(send_percent);
        }
        drain_queues();
        verify_results();
    }

    void TearDown() override
    {
        receives.clear();
        messages.clear();
        UcpTest::TearDown();
    }

private:
    size_t get_random(size_t limit)
    {
        return random() % limit;
    }

    // Few values, with bits at both ends of the word.
    ucp_tag_t get_random_tag()
    {
        ucp_tag_t value = get_random(UCS_BIT(tag_bits));
        return value >> 1 | value << 63;
    }

    ucp_tag_t get_random_mask()
    {
        ucp_tag_t ignored = get_random(mask_count);
        return get_random(50) ? ~(ignored >> 1 | ignored << 63) : 0;
    }

    size_t get_random_length()
    {
        return get_random(100) ? get_random(get_random(4) ? 40 : 2500) : get_random(150000);
    }

    BufferKind get_random_kind(size_t length)
    {
        return BUFFER_KINDS[get_random(length > 2000 ? 4 : 3)];
    }

    void run_random_step(size_t send_percent)
    {
        size_t choice = get_random(108);

        if (choice < send_percent)
            start_send();
        else if (choice < 94)
            start_receive(get_random_tag(), get_random_mask());
        else if (choice < 98)
            run_probe(choice % 2);
        else if (choice < 99)
            cancel_receive();
        else if (choice < 100)
            cancel_send();
        else if (choice < 102)
            receive_removed();
        else
            ucp_worker_progress(choice % 2 ? a->worker : b->worker);
    }

    void start_send()
    {
        Bytes content = make_pattern(get_random_length(), get_random(256));
        auto *message = new Message{get_random_tag(),
                                    get_random(5) == 0,
                                    content,
                                    {content, get_random_kind(content.size()), a.get()}};
        messages.emplace_back(message);
        message->op.on_complete = [message] { message->buffer.overwrite(); };
        if (message->sync)
            send_sync(message->op, message->buffer, message->tag);
        else
            send(message->op, message->buffer, message->tag);

        auto found = std::ranges::find_if(expected_queue, [&](const Receive *entry) {
            return tags_match(message->tag, entry->tag, entry->mask);
        });
        if (found == expected_queue.end()) {
            unexpected.push_back(message);
        } else {
            (*found)->match = message;
            expected_queue.erase(found);
        }
    }

    Message *find_unexpected(ucp_tag_t tag, ucp_tag_t mask)
    {
        auto found = std::ranges::find_if(
            unexpected, [&](const Message *entry) { return tags_match(entry->tag, tag, mask); });
        return found == unexpected.end() ? nullptr : *found;
    }

    // If `match` is known, the buffer is usually long enough for it.
    Receive &create_receive(ucp_tag_t tag, ucp_tag_t mask, const Message *match)
    {
        size_t length = get_random_length() +
                        (match && get_random(8) ? match->content.size() : get_random(3000));
        auto *entry = new Receive{
            tag, mask, {make_blank(length), get_random_kind(length), b.get()}, {}, match};
        return *receives.emplace_back(entry);
    }

    void start_receive(ucp_tag_t tag, ucp_tag_t mask)
    {
        Message *match = find_unexpected(tag, mask);
        Receive &entry = create_receive(tag, mask, match);

        if (match)
            unexpected.remove(match);
        else
            expected_queue.push_back(&entry);
        receive(entry.op, entry.buffer, tag, mask);
    }

    void run_probe(bool remove)
    {
        ucp_tag_t tag = get_random_tag(), mask = get_random_mask();
        Message *match = find_unexpected(tag, mask);
        ucp_tag_recv_info_t info;

        sync_nodes();
        ucp_tag_message_h found = ucp_tag_probe_nb(b->worker, tag, mask, remove, &info);
        ASSERT_EQ(match != nullptr, found != nullptr);
        ASSERT_TRUE(!match ||
                    (info.sender_tag == match->tag && info.length == match->content.size()));
        if (match && remove) {
            unexpected.remove(match);
            removed.emplace_back(found, match);
        }
    }

    void receive_removed()
    {
        if (removed.empty())
            return;
        std::swap(removed[get_random(removed.size())], removed.back());
        Receive &entry = create_receive(0, 0, removed.back().second);
        entry.op =
            ucp_tag_msg_recv_nbx(b->worker, entry.buffer.pointer, entry.buffer.count,
                                 removed.back().first, entry.op.make_tag_param(&entry.buffer));
        removed.pop_back();
    }

    template <typename T> T *pick_recent(const std::vector<std::unique_ptr<T>> &entries)
    {
        return entries.empty()
                   ? nullptr
                   : entries[entries.size() - 1 - get_random(std::min<size_t>(entries.size(), 30))]
                         .get();
    }

    void cancel_receive()
    {
        if (Receive *selected = pick_recent(receives)) {
            sync_nodes();
            selected->op.cancel(*b);
            expected_queue.remove(selected);
        }
    }

    void cancel_send()
    {
        Message *selected = pick_recent(messages);
        if (!selected)
            return;
        sync_nodes();
        selected->op.cancel(*a);
        if (std::ranges::contains(unexpected, selected) &&
            (wait(selected->op) == UCS_ERR_CANCELED || selected->sync)) {
            selected->expected = UCS_ERR_CANCELED;
            unexpected.remove(selected);
        }
    }

    void drain_queues()
    {
        sync_nodes();
        for (; !expected_queue.empty(); expected_queue.pop_back())
            expected_queue.back()->op.cancel(*b);
        while (!unexpected.empty())
            start_receive(unexpected.back()->tag, FULL_MASK);
        while (!removed.empty())
            receive_removed();
        EXPECT_EQ(nullptr, ucp_tag_probe_nb(b->worker, 0, 0, 0, nullptr));
    }

    void verify_results()
    {
        for (const auto &entry : receives) {
            const Message *match = entry->match;
            bool fits = match && match->content.size() <= entry->buffer.get_bytes().size();
            ASSERT_EQ(fits    ? UCS_OK
                      : match ? UCS_ERR_MESSAGE_TRUNCATED
                              : UCS_ERR_CANCELED,
                      wait(entry->op));
            ASSERT_TRUE(!match || (entry->op.info.sender_tag == match->tag &&
                                   entry->op.info.length == match->content.size()));
            ASSERT_TRUE(entry->buffer.has_content(fits ? match->content : Bytes()));
        }
        for (const auto &entry : messages)
            ASSERT_EQ(entry->expected, wait(entry->op));
        receives.clear();
        messages.clear();
    }

    std::mt19937_64 random;
    size_t tag_bits = 0, mask_count = 0;
    std::vector<std::unique_ptr<Message>> messages;
    std::vector<std::unique_ptr<Receive>> receives;
    std::list<Message *> unexpected;
    std::list<Receive *> expected_queue;
    std::vector<std::pair<ucp_tag_message_h, const Message *>> removed;
};

} // namespace

TEST_ON_ALL_TRANSPORTS(Matching);

TEST_P(Matching, AgreesWithTheModel)
{
    unsigned long first = 1, last = 8;

    if (char *seeds = getenv("FERRULE_TEST_SEEDS")) {
        first = strtoul(seeds, &seeds, 10);
        last = *seeds ? strtoul(seeds + 1, nullptr, 10) : first;
    }
    for (size_t seed = first; seed <= last && !HasFailure(); seed++) {
        TRACE(seed);
        run_seed(seed);
    }
}
