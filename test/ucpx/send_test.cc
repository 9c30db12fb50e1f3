// Inject, delivery completion, ordering, compact addresses and raw keys.
#include <ucp/api/ucpx.h>
#include <ucp/support.h>

using namespace test;

namespace
{

const ucpx_send_params_t DELIVERED = {.field_mask = UCPX_SEND_PARAM_FIELD_FLAGS,
                                      .flags = UCPX_SEND_FLAG_DELIVERED};
const ucpx_send_params_t NO_QUEUE = {.field_mask = UCPX_SEND_PARAM_FIELD_FLAGS,
                                     .flags = UCPX_SEND_FLAG_NO_QUEUE};

size_t get_max_inject()
{
    ucpx_lib_attr_t attr = {.field_mask = UCPX_LIB_ATTR_FIELD_MAX_INJECT};
    require_ok(ucpx_lib_query(&attr), "ucpx_lib_query");
    return attr.max_inject;
}

Key expand_raw_key(ucp_ep_h ep, uint64_t raw_key)
{
    ucp_rkey_h rkey;
    require_ok(ucpx_ep_rkey_expand(ep, raw_key, &rkey), "ucpx_ep_rkey_expand");
    return {rkey, ucp_rkey_destroy};
}

ucp_request_param_t make_atomic_param(uint64_t *reply)
{
    ucp_request_param_t param = make_datatype_param(ucp_dt_make_contig(sizeof(*reply)));
    param.op_attr_mask |= reply ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0;
    param.reply_buffer = reply;
    return param;
}

using DeliveryBetweenWorkers = UcpTest;

} // namespace

UCP_TEST_SUITE(Inject);
UCP_TEST_SUITE(Delivery);
TEST_BETWEEN_WORKERS(DeliveryBetweenWorkers);
UCP_TEST_SUITE(Order);
UCP_TEST_SUITE(Compact);

TEST_P(Inject, FreesTheBufferAndNeedsNoMatch)
{
    open_nodes(make_rndv_options("1"));
    for (size_t queued : {0, 1}) {
        for (size_t length : {size_t{0}, size_t{8}, size_t{1025}, get_max_inject()}) {
            TRACE(queued, length);
            Bytes data = make_pattern(length);
            ucpx_send_params_t send_options = {
                .field_mask = UCPX_SEND_PARAM_FIELD_IMMEDIATE, .flags = 0, .immediate = length + 1};
            ucpx_origin_t origin = {.field_mask = UCPX_ORIGIN_FIELD_IMMEDIATE};
            ucpx_recv_params_t options = {
                .field_mask = UCPX_RECV_PARAM_FIELD_ORIGIN, .source_uid = 0, .origin = &origin};

            if (queued)
                fill_send_queue();
            ASSERT_OK(ucpx_tag_inject(a_to_b, data.data(), length, 1, &send_options));
            data.assign(length, 0);
            send_options.immediate = 0;
            ASSERT_OK(wait(ucp_ep_flush_nbx(a_to_b, &NO_ATTRS)));
            progress_until(
                [&] { return ucpx_tag_probe_nb(b->worker, 1, FULL_MASK, 0, &options, nullptr); });
            EXPECT_EQ(length + 1, origin.immediate);
            EXPECT_TRUE(receive_message(1) == make_pattern(length));
        }
    }
}

TEST_P(Inject, DistinguishesTooLongFromBusy)
{
    Bytes data(get_max_inject() + 1);
    uint32_t count = 0;

    expect_logged_status(UCS_ERR_EXCEEDS_LIMIT,
                         ucpx_tag_inject(a_to_b, data.data(), data.size(), 1, nullptr),
                         "ucpx_tag_send_nbx");
    expect_logged_status(UCS_ERR_INVALID_PARAM,
                         ucpx_tag_inject(a_to_b, data.data(), 1, 1, &DELIVERED), "delivery");
    fill_send_queue();
    EXPECT_EQ(UCS_ERR_NO_RESOURCE, ucpx_tag_inject(a_to_b, data.data(), 1, 1, &NO_QUEUE));
    while (count < 5000 && ucpx_tag_inject(a_to_b, &count, sizeof(count), 1, nullptr) == UCS_OK)
        count++;
    EXPECT_NEAR(4096, count, 1);
    for (uint32_t i = 0, value; i < count; i++) {
        ASSERT_OK(
            wait(ucp_tag_recv_nbx(b->worker, &value, sizeof(value), 1, FULL_MASK, &NO_ATTRS)));
        ASSERT_EQ(i, value);
    }
}

TEST_P(Inject, QueuedMessageIsFreedWithItsWorker)
{
    fill_send_queue();
    EXPECT_OK(ucpx_tag_inject(a_to_b, "left", 4, 1, nullptr));
}

TEST_P(Delivery, NeedsNoMatchAndLeavesAllTheDataWithThePeer)
{
    for (size_t length : SIZES) {
        for (BufferKind kind : BUFFER_KINDS) {
            TRACE(length, kind);
            Buffer source(make_pattern(length), kind, a.get());
            Bytes target(length);
            ucp_request_param_t forced = make_attr_param(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
            Op sent;

            sent = ucpx_tag_send_nbx(a_to_b, source.pointer, source.count, 1, &DELIVERED,
                                     sent.make_send_param(&source));
            ASSERT_OK(wait(sent));
            source.overwrite();
            progress_node(*b);
            ASSERT_EQ(nullptr,
                      ucp_tag_recv_nbx(b->worker, target.data(), length, 1, FULL_MASK, &forced));
            EXPECT_TRUE(target == make_pattern(length));
        }
    }
}

TEST_P(DeliveryBetweenWorkers, WaitsForThePeerButNotForProgressAfterItsReceive)
{
    sync_nodes();
    for (size_t length : FEW_SIZES) {
        for (size_t capacity : {length, length / 2}) {
            TRACE(length, capacity);
            Buffer source(make_pattern(length)), target(make_blank(capacity));
            Op sent, received;

            receive(received, target, 1);
            sent = ucpx_tag_send_nbx(a_to_b, source.pointer, length, 1, &DELIVERED,
                                     sent.make_send_param());
            progress_node(*a);
            sent.cancel(*a);
            EXPECT_FALSE(sent.is_done());
            EXPECT_EQ(capacity < length ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK, wait(received));
            spin_until([&] { return sent.is_done(); }, [&] { ucp_worker_progress(a->worker); });
            EXPECT_OK(sent.status);
            EXPECT_TRUE(capacity < length || target.has_content(make_pattern(length)));
        }
    }
}

TEST_P(DeliveryBetweenWorkers, FailsIfThePeerDisconnectsFirst)
{
    Op sent;

    sync_nodes();
    sent = ucpx_tag_send_nbx(a_to_b, "lost", 4, 1, &DELIVERED, sent.make_send_param());
    b = nullptr;
    EXPECT_TRUE(UCS_STATUS_IS_ERR(wait(sent)));
}

TEST_P(Delivery, OfAPutMeansThatItIsInMemory)
{
    Bytes registered(LONG_SIZE);

    for (void *memory : {static_cast<void *>(registered.data()), static_cast<void *>(nullptr)}) {
        Mapping mapping(*b, LONG_SIZE, memory);
        Key key = unpack_key(a_to_b, mapping.pack_key());
        for (size_t length : FEW_SIZES) {
            for (BufferKind kind : DATATYPES) {
                TRACE(memory != nullptr, length, kind);
                Buffer source(make_pattern(length, kind), kind);
                Op put;

                put = ucpx_put_delivered_nbx(a_to_b, source.pointer, source.count,
                                             mapping.get_address(), key.get(),
                                             put.make_send_param(&source));
                ASSERT_OK(wait(put));
                EXPECT_TRUE(Bytes(mapping.data, mapping.data + length) ==
                            make_pattern(length, kind));
            }
        }
    }
}

TEST_P(Order, AllKindsOfSendAreMatchedAsTheyWerePosted)
{
    constexpr size_t COUNT = 100;
    auto get_length = [](size_t i) { return FEW_SIZES[i / 4 % (i % 4 == 3 ? 3 : 5)]; };
    std::deque<Bytes> data;
    std::deque<Op> sends;

    for (size_t i = 0; i < COUNT; i++) {
        const Bytes &bytes = data.emplace_back(make_pattern(get_length(i), i));
        ucpx_send_params_t send_options = {
            .field_mask = UCPX_SEND_PARAM_FIELD_IMMEDIATE, .flags = 0, .immediate = i};
        Op &op = sends.emplace_back();
        if (i % 4 == 0)
            op = ucp_tag_send_nbx(a_to_b, bytes.data(), bytes.size(), i, op.make_send_param());
        else if (i % 4 < 3)
            op = ucpx_tag_send_nbx(a_to_b, bytes.data(), bytes.size(), i,
                                   i % 4 == 1 ? &send_options : &DELIVERED, op.make_send_param());
        else
            op = UCS_STATUS_PTR(ucpx_tag_inject(a_to_b, bytes.data(), bytes.size(), i, nullptr));
    }
    for (size_t i = 0; i < COUNT; i++) {
        Buffer target(make_blank(get_length(i)));
        Op received;

        receive(received, target, 0, 0);
        ASSERT_OK(wait(received));
        ASSERT_EQ(i, received.info.sender_tag);
        ASSERT_TRUE(target.has_content(data[i]));
        ASSERT_OK(wait(sends[i]));
    }
}

// An atomic with a raw key runs on the target's CPU; one with a full rkey to allocated memory may
// run locally.
TEST_P(Order, AtomicsToOnePeerNeedNoFenceWhateverTheirPaths)
{
    Mapping mapping(*b, sizeof(uint64_t));
    Key keys[] = {unpack_key(a_to_b, mapping.pack_key()),
                  expand_raw_key(a_to_b, ucpx_memh_brief_key(mapping.handle))};
    std::vector<uint64_t> replies(600), expected(replies.size());
    std::vector<ucs_status_ptr_t> requests;
    uint64_t word = 0;

    fill_send_queue();
    for (uint64_t i = 0; i < replies.size(); i++) {
        bool is_swap = i % 3 == 0, is_fetch = is_swap || i % 5 < 2;
        ucp_request_param_t param = make_atomic_param(is_fetch ? &replies[i] : nullptr);
        requests.push_back(
            ucp_atomic_op_nbx(a_to_b, is_swap ? UCP_ATOMIC_OP_SWAP : UCP_ATOMIC_OP_ADD, &i, 1,
                              mapping.get_address(), keys[i % 7 % 2].get(), &param));
        expected[i] = is_fetch ? word : 0;
        word = is_swap ? i : word + i;
    }
    for (ucs_status_ptr_t request : requests)
        ASSERT_OK(wait(request));
    ASSERT_OK(wait(ucp_ep_flush_nbx(a_to_b, &NO_ATTRS)));
    EXPECT_EQ(expected, replies);
    EXPECT_EQ(word, *reinterpret_cast<uint64_t *>(mapping.data));
}

TEST_P(Compact, RawKeysAccessMemoryByVirtualAddress)
{
    Bytes memory(LONG_SIZE + 3), fetched(LONG_SIZE);
    Mapping mapping(*b, memory.size(), memory.data());
    Key key = expand_raw_key(a_to_b, ucpx_memh_brief_key(mapping.handle));

    for (size_t length : FEW_SIZES) {
        TRACE(length);
        Bytes data = make_pattern(length, length);
        ASSERT_OK(wait(ucpx_put_delivered_nbx(a_to_b, data.data(), length, mapping.get_address(3),
                                              key.get(), &NO_ATTRS)));
        EXPECT_TRUE(std::equal(data.begin(), data.end(), memory.begin() + 3));
        ASSERT_OK(wait(ucp_get_nbx(a_to_b, fetched.data(), length, mapping.get_address(3),
                                   key.get(), &NO_ATTRS)));
        EXPECT_TRUE(std::equal(data.begin(), data.end(), fetched.begin()));
    }
}

TEST_P(Compact, RawKeysAreCheckedByTheTarget)
{
    uint64_t memory[4] = {}, word = 1;
    Mapping writable(*b, 8, &memory[1]), readable(*b, 8, &memory[2], UCP_MEM_MAP_PROT_REMOTE_READ);
    uint64_t valid_key = ucpx_memh_brief_key(writable.handle);
    ucp_request_param_t fetch = make_atomic_param(&word);
    auto put = [&](uint64_t key, uint64_t address) {
        return wait(ucpx_put_delivered_nbx(a_to_b, &word, 8, address,
                                           expand_raw_key(a_to_b, key).get(), &NO_ATTRS));
    };

    EXPECT_EQ(UCS_ERR_INVALID_ADDR, put(valid_key, writable.get_address(1)));
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, put(valid_key, writable.get_address() - 1));
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, put(valid_key, 0));
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, put(valid_key ^ 1UL << 40, writable.get_address()));
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, put(0, writable.get_address()));
    EXPECT_EQ(UCS_ERR_INVALID_ADDR,
              put(ucpx_memh_brief_key(readable.handle), readable.get_address()));
    Key key = expand_raw_key(a_to_b, valid_key);
    EXPECT_EQ(UCS_ERR_INVALID_ADDR,
              wait(ucp_get_nbx(a_to_b, &word, 8, readable.get_address(), key.get(), &NO_ATTRS)));
    EXPECT_EQ(UCS_ERR_INVALID_ADDR,
              wait(ucp_atomic_op_nbx(a_to_b, UCP_ATOMIC_OP_ADD, &word, 1, readable.get_address(),
                                     key.get(), &fetch)));
    EXPECT_OK(put(valid_key, writable.get_address()))
        << "the status of an earlier put was reported";
    EXPECT_EQ((std::vector<uint64_t>{0, 1, 0, 0}), std::vector<uint64_t>(memory, memory + 4));
}

TEST_P(Compact, AddressesConnectAndAreChecked)
{
    Bytes full = b->get_address(), compact(UCPX_BRIEF_ADDRESS_MIN);
    Bytes expanded(compact.size() + UCPX_BRIEF_ADDRESS_GROWTH);
    const auto *address = reinterpret_cast<const ucp_address_t *>(full.data());
    auto *target = reinterpret_cast<ucp_address_t *>(expanded.data());

    expect_logged_status(UCS_ERR_INVALID_PARAM, ucpx_address_shorten(address, compact.data(), 63),
                         "63");
    ASSERT_OK(ucpx_address_shorten(address, compact.data(), compact.size()));
    for (uint8_t &byte : compact) {
        byte ^= 1;
        expect_logged_status(UCS_ERR_INVALID_ADDR,
                             ucpx_address_expand(compact.data(), compact.size(), target),
                             "unchanged");
        byte ^= 1;
    }
    ASSERT_OK(ucpx_address_expand(compact.data(), compact.size(), target));

    Node c(Options{make_settings(GetParam())});
    const Node &sender = a == b ? *a : c;
    ucs_status_ptr_t sent =
        ucpx_tag_send_nbx(sender.connect(expanded), "a", 1, 1, &DELIVERED, &NO_ATTRS);
    ASSERT_OK(wait_request(sent, [&] {
        progress();
        ucp_worker_progress(sender.worker);
    }));
    EXPECT_EQ(Bytes{'a'}, receive_message(1));
}
