// Put, get, atomics, flush and fence, on registered and on allocated memory.
#include <ucp/support.h>

using namespace test;

namespace
{

// A region of `b`, and its rkey at `a`.
struct Target {
    Target(const Node &node, ucp_ep_h ep, bool allocated, size_t length, unsigned prot)
        : storage(allocated ? 0 : length), size(length),
          mapping(node, length, allocated ? nullptr : storage.data(), prot),
          key(unpack_key(ep, mapping.pack_key()))
    {
    }

    Bytes get_bytes(size_t offset, size_t length) const
    {
        return {mapping.data + offset, mapping.data + offset + length};
    }

    void fill(const Bytes &content) const
    {
        std::copy(content.begin(), content.end(), mapping.data);
    }

    uint64_t &get_word(size_t index) const
    {
        return reinterpret_cast<uint64_t *>(mapping.data)[index];
    }

    Bytes storage;
    size_t size;
    Mapping mapping;
    Key key;
};

class Rma : public UcpTest
{
protected:
    Target make_target(bool allocated, size_t length, unsigned prot = ~0U)
    {
        return {*b, a_to_b, allocated, length, prot};
    }

    void put(Op &op, const Buffer &buffer, const Target &to, size_t offset = 0)
    {
        op = ucp_put_nbx(a_to_b, buffer.pointer, buffer.count, to.mapping.get_address(offset),
                         to.key.get(), op.make_send_param(&buffer));
    }

    void get(Op &op, const Buffer &buffer, const Target &from, size_t offset = 0)
    {
        op = ucp_get_nbx(a_to_b, buffer.pointer, buffer.count, from.mapping.get_address(offset),
                         from.key.get(), op.make_send_param(&buffer));
    }

    // `operand` is out of scope when this function returns, so the library must copy it.
    void post_atomic(Op &op, ucp_atomic_op_t code, uint64_t operand, uint64_t *reply,
                     const Target &to, size_t offset = 0, size_t width = 8)
    {
        ucp_request_param_t *param = op.make_send_param();
        param->op_attr_mask |=
            UCP_OP_ATTR_FIELD_DATATYPE | (reply ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
        param->datatype = ucp_dt_make_contig(width);
        param->reply_buffer = reply;
        op = ucp_atomic_op_nbx(a_to_b, code, &operand, 1, to.mapping.get_address(offset),
                               to.key.get(), param);
    }

    ucs_status_t flush()
    {
        return wait(ucp_ep_flush_nbx(a_to_b, &NO_ATTRS));
    }

    // Returns the error of `op`, or else the status of a following flush.
    ucs_status_t wait_and_flush(const Op &op)
    {
        ucs_status_t status = wait(op), flushed = flush();
        return status != UCS_OK ? status : flushed;
    }

    // Call before a round in which a remote access error may fail the connection.
    void reopen_if_rma_error_is_fatal()
    {
        if (!has_hardware_rma(GetParam()))
            return;
        open_nodes();
        sync_nodes();
        log.take_text();
    }
};

uint64_t compute_atomic_result(ucp_atomic_op_t code, uint64_t old, uint64_t operand, uint64_t reply)
{
    const uint64_t results[] = {old + operand, operand,       old == operand ? reply : old,
                                old & operand, old | operand, old ^ operand};
    return results[code];
}

} // namespace

TEST_ON_ALL_TRANSPORTS(Rma);

TEST_P(Rma, PutAndGetSupportEverySizeAndDatatype)
{
    for (bool allocated : {false, true}) {
        for (size_t length : SIZES) {
            for (BufferKind kind : DATATYPES) {
                TRACE(allocated, length, kind);
                Target memory = make_target(allocated, length + 6);
                Buffer sent(make_pattern(length), kind), received(make_blank(length), kind);
                Op op;

                put(op, sent, memory, 3);
                ASSERT_OK(wait(op));
                sent.overwrite();
                ASSERT_OK(flush());
                EXPECT_TRUE(memory.get_bytes(3, length) == make_pattern(length));
                EXPECT_TRUE(memory.get_bytes(0, 3) == Bytes(3) &&
                            memory.get_bytes(3 + length, 3) == Bytes(3));
                get(op, received, memory, 3);
                ASSERT_OK(wait(op));
                EXPECT_TRUE(received.has_content(make_pattern(length)));
            }
        }
    }
}

TEST_P(Rma, EachAtomicWorksAtBothWidths)
{
    for (bool allocated : {false, true}) {
        Target memory = make_target(allocated, 24);
        for (size_t round = 0; round < size_t{8} * UCP_ATOMIC_OP_LAST; round++) {
            TRACE(allocated, round);
            auto code = ucp_atomic_op_t(round / 8);
            size_t width = round & 1 ? 8 : 4;
            bool fetch = (round & 2) || code == UCP_ATOMIC_OP_CSWAP;
            uint64_t mask = UCS_MASK(8 * width), old = 0xfedcba98f6543210,
                     operand = round & 4 ? old : 0x1122334455667788,
                     initial_reply = 0xabcdef0123456789, reply = initial_reply;
            Op op;

            memory.get_word(0) = memory.get_word(1) = memory.get_word(2) = old;
            post_atomic(op, code, operand, fetch ? &reply : nullptr, memory, 8, width);
            ASSERT_OK(wait(op));
            EXPECT_EQ(fetch ? (old & mask) | (initial_reply & ~mask) : initial_reply, reply);
            ASSERT_OK(flush());
            EXPECT_EQ(
                (compute_atomic_result(code, old & mask, operand & mask, initial_reply) & mask) |
                    (old & ~mask),
                memory.get_word(1));
            EXPECT_TRUE(memory.get_word(0) == old && memory.get_word(2) == old);
        }
    }
}

TEST_P(Rma, AtomicsTakeEffectInOrder)
{
    constexpr size_t COUNT = 3000;

    for (bool allocated : {false, true}) {
        Target memory = make_target(allocated, 8);
        std::vector<uint64_t> replies(COUNT);
        std::vector<Op> ops(COUNT);
        for (size_t i = 0; i < COUNT; i++)
            post_atomic(ops[i], UCP_ATOMIC_OP_ADD, 1, i % 3 ? &replies[i] : nullptr, memory);
        ASSERT_OK(flush());
        for (size_t i = 0; i < COUNT; i++)
            ASSERT_TRUE(ops[i].status == UCS_OK && replies[i] == (i % 3 ? i : 0)) << i;
        EXPECT_EQ(COUNT, memory.get_word(0));
    }
}

TEST_P(Rma, AtomicsKeepTheirOrderAcrossKindsOfMemory)
{
    Target registered = make_target(false, 8), allocated = make_target(true, 8);
    Op first, second;

    post_atomic(first, UCP_ATOMIC_OP_ADD, 1, nullptr, registered);
    post_atomic(second, UCP_ATOMIC_OP_ADD, 1, nullptr, allocated);
    progress_until([&] { return allocated.get_word(0) == 1; });
    EXPECT_EQ(1, registered.get_word(0));
}

TEST_P(Rma, PostedAtomicNeedsNoWaitAndNoFree)
{
    Target memory = make_target(false, 8);
    ucp_request_param_t param = make_datatype_param(ucp_dt_make_contig(8));

    fill_send_queue();
    for (uint64_t i = 1; i <= 100; i++) {
        ASSERT_EQ(nullptr,
                  ucp_atomic_op_nbx(a_to_b, UCP_ATOMIC_OP_ADD, &i, 1, memory.mapping.get_address(),
                                    memory.key.get(), &param));
    }
    ASSERT_OK(wait(ucp_worker_flush_nbx(a->worker, &NO_ATTRS)));
    EXPECT_EQ(5050, memory.get_word(0));
}

TEST_P(Rma, FlushCompletesPutsAndGetsWhoseRequestsWereFreed)
{
    for (size_t round = 0; round < 4; round++) {
        TRACE(round);
        Target written = make_target(round & 1, LONG_SIZE),
               read = make_target(round & 1, LONG_SIZE);
        Buffer sent(make_pattern(LONG_SIZE, 1)), received(make_blank(LONG_SIZE), IOV);
        read.fill(make_pattern(LONG_SIZE, 2));
        {
            Op putting, getting;
            put(putting, sent, written);
            get(getting, received, read);
        }
        written.key = read.key = nullptr;
        ASSERT_OK(round & 2 ? flush() : wait(ucp_worker_flush_nbx(a->worker, &NO_ATTRS)));
        EXPECT_TRUE(written.get_bytes(0, LONG_SIZE) == sent.get_bytes() &&
                    received.has_content(make_pattern(LONG_SIZE, 2)));
    }
}

TEST_P(Rma, SeveralFlushesMayWaitAtOnce)
{
    Target memory = make_target(false, 80);
    std::deque<Op> ops;

    for (size_t i = 0; i < 10; i++) {
        post_atomic(ops.emplace_back(), UCP_ATOMIC_OP_ADD, 1, nullptr, memory, 8 * i);
        Op &op = ops.emplace_back();
        op.on_complete = [&memory, i] { EXPECT_EQ(1, memory.get_word(i)); };
        op = i % 2 ? ucp_ep_flush_nbx(a_to_b, op.make_send_param())
                   : ucp_worker_flush_nbx(a->worker, op.make_send_param());
    }
    for (const Op &op : ops)
        ASSERT_OK(wait(op));
}

TEST_P(Rma, WorkerFlushCoversEveryPeer)
{
    std::deque<Node> peers;
    std::deque<Target> targets;
    Bytes sent = make_pattern(50001);

    for (int i = 0; i < 3; i++) {
        const Node &peer = a == b ? *b : peers.emplace_back(Options{make_settings(GetParam())});
        ucp_ep_h ep = a->connect(peer.get_address());
        const Target &to = targets.emplace_back(peer, ep, false, sent.size(), ~0U);
        ASSERT_FALSE(UCS_STATUS_IS_ERR(
            ucp_put_nbi(ep, sent.data(), sent.size(), to.mapping.get_address(), to.key.get())));
    }
    size_t iteration = 0;
    ASSERT_OK(wait_request(ucp_worker_flush_nbx(a->worker, &NO_ATTRS), [&] {
        progress();
        if (!peers.empty())
            ucp_worker_progress(peers[iteration++ / 20 % peers.size()].worker);
    }));
    for (const Target &target : targets)
        EXPECT_TRUE(target.get_bytes(0, sent.size()) == sent);
}

// As Open MPI builds MPI_Rput and MPI_Rget.
TEST_P(Rma, AtomicAfterAFenceCompletesAfterTheEarlierTransfer)
{
    for (size_t round = 0; round < 16; round++) {
        TRACE(round);
        size_t length = round & 8 ? 4 * LONG_SIZE : 9;
        Target data = make_target(round & 1, length), flag = make_target(round & 2, 8);
        Buffer local(make_pattern(length, 1));
        Op transfer, marker;
        uint64_t reply;

        data.fill(make_pattern(length, 2));
        if (round & 4)
            put(transfer, local, data);
        else
            get(transfer, local, data);
        ASSERT_OK(ucp_worker_fence(a->worker));
        post_atomic(marker, UCP_ATOMIC_OP_ADD, 0, &reply, flag);
        ASSERT_OK(wait(marker));
        EXPECT_TRUE(local.has_content(data.get_bytes(0, length)));
        ASSERT_OK(wait(transfer));
    }
}

TEST_P(Rma, FenceOrdersPutsAndGetsOfTheSameBytes)
{
    for (size_t round = 0; round < 4; round++) {
        TRACE(round);
        // Two keys to one memory, of which only the allocated one can be used directly.
        Target allocated = make_target(true, LONG_SIZE), alias = make_target(false, 1);
        Mapping duplicate(*b, LONG_SIZE, allocated.mapping.data);
        alias.mapping.data = duplicate.data;
        alias.key = unpack_key(a_to_b, duplicate.pack_key());
        const Target &writes = round & 1 ? allocated : alias,
                     &reads = round & 2 ? allocated : alias;
        std::deque<Buffer> buffers;
        std::deque<Op> ops;

        for (unsigned i = 0; i < 3; i++) {
            put(ops.emplace_back(), buffers.emplace_back(make_pattern(LONG_SIZE, i)), writes);
            ASSERT_OK(ucp_worker_fence(a->worker));
            get(ops.emplace_back(), buffers.emplace_back(make_blank(LONG_SIZE)), reads);
            ASSERT_OK(ucp_worker_fence(a->worker));
        }
        progress_node(*a);
        ASSERT_OK(flush());
        for (unsigned i = 0; i < 3; i++)
            EXPECT_TRUE(buffers[2 * i + 1].has_content(make_pattern(LONG_SIZE, i))) << i;
    }
}

TEST_P(Rma, AccessOutsideTheRkeyRangeIsRejectedAndWritesNothing)
{
    for (bool allocated : {false, true}) {
        Target memory = make_target(allocated, 64);
        Buffer buffer(make_pattern(8));
        Op op;
        for (size_t offset : {size_t{64}, size_t{57}, size_t(-1), size_t(-8), size_t{1} << 63}) {
            TRACE(allocated, offset);
            put(op, buffer, memory, offset);
            expect_logged_status(UCS_ERR_OUT_OF_RANGE, op.status, "outside the key");
            get(op, buffer, memory, offset);
            expect_logged_status(UCS_ERR_OUT_OF_RANGE, op.status, "outside the key");
            post_atomic(op, UCP_ATOMIC_OP_ADD, 1, nullptr, memory, offset % 8 ? 64 : offset);
            expect_logged_status(UCS_ERR_OUT_OF_RANGE, op.status, "outside the key");
        }
        expect_logged_status(UCS_ERR_OUT_OF_RANGE,
                             ucp_put_nbx(a_to_b, buffer.pointer, SIZE_MAX,
                                         memory.mapping.get_address(8), memory.key.get(),
                                         &NO_ATTRS),
                             "outside the key");
        ASSERT_OK(flush());
        EXPECT_TRUE(memory.get_bytes(0, 64) == Bytes(64) && buffer.has_content(make_pattern(8)));
    }
}

TEST_P(Rma, AccessNeedsItsAccessFlags)
{
    for (bool allocated : {false, true}) {
        Target readable = make_target(allocated, 8, UCP_MEM_MAP_PROT_REMOTE_READ);
        Target writable = make_target(allocated, 8, UCP_MEM_MAP_PROT_REMOTE_WRITE);
        Buffer buffer(make_pattern(8));
        uint64_t reply;
        Op op;

        put(op, buffer, readable);
        expect_logged_status(UCS_ERR_INVALID_PARAM, op.status, "PROT_REMOTE_WRITE");
        post_atomic(op, UCP_ATOMIC_OP_ADD, 1, nullptr, readable);
        expect_logged_status(UCS_ERR_INVALID_PARAM, op.status, "PROT_REMOTE_WRITE");
        get(op, buffer, writable);
        expect_logged_status(UCS_ERR_INVALID_PARAM, op.status, "PROT_REMOTE_READ");
        post_atomic(op, UCP_ATOMIC_OP_ADD, 1, &reply, writable);
        expect_logged_status(UCS_ERR_INVALID_PARAM, op.status, "PROT_REMOTE_READ");

        post_atomic(op, UCP_ATOMIC_OP_ADD, 5, nullptr, writable);
        ASSERT_OK(wait_and_flush(op));
        get(op, buffer, readable);
        ASSERT_OK(wait_and_flush(op));
        EXPECT_TRUE(writable.get_word(0) == 5 && buffer.has_content(Bytes(8)));
    }
}

TEST_P(Rma, MalformedAtomicIsRejected)
{
    Target memory = make_target(true, 64);
    Op op;

    post_atomic(op, UCP_ATOMIC_OP_ADD, 1, nullptr, memory, 4, 8);
    expect_logged_status(UCS_ERR_INVALID_PARAM, op.status, "not aligned");
    post_atomic(op, UCP_ATOMIC_OP_ADD, 1, nullptr, memory, 0, 2);
    expect_logged_status(UCS_ERR_INVALID_PARAM, op.status, "4 or 8 bytes");
    post_atomic(op, UCP_ATOMIC_OP_LAST, 1, nullptr, memory);
    expect_logged_status(UCS_ERR_INVALID_PARAM, op.status, "UCP_ATOMIC_OP_");
    post_atomic(op, UCP_ATOMIC_OP_CSWAP, 1, nullptr, memory);
    expect_logged_status(UCS_ERR_INVALID_PARAM, op.status, "reply buffer");
    memory.key = nullptr;
    post_atomic(op, UCP_ATOMIC_OP_ADD, 1, nullptr, memory);
    expect_logged_status(UCS_ERR_INVALID_PARAM, op.status, "no key");
}

TEST_P(Rma, StaleRkeyFailsAndDoesNotAccessAReplacementRegion)
{
    for (size_t round = 0; round < 12; round++) {
        TRACE(round);
        reopen_if_rma_error_is_fatal();
        bool allocated = round & 1, is_fatal = has_hardware_rma(GetParam()) && round / 4 < 2;
        Target stale = make_target(allocated, LONG_SIZE);
        stale.mapping.unmap();
        Mapping replacement(*b, LONG_SIZE, allocated ? nullptr : stale.storage.data());
        memset(replacement.data, 1, LONG_SIZE);
        Buffer buffer(make_blank(round / 2 % 2 ? LONG_SIZE : 9));
        uint64_t reply;
        Op op;

        if (round / 4 == 0)
            put(op, buffer, stale);
        else if (round / 4 == 1)
            get(op, buffer, stale);
        else
            post_atomic(op, UCP_ATOMIC_OP_ADD, 1, round & 2 ? &reply : nullptr, stale);
        progress_node(*a);
        EXPECT_EQ(UCS_ERR_INVALID_ADDR, wait_and_flush(op));
        EXPECT_EQ(is_fatal ? UCS_ERR_INVALID_ADDR : UCS_OK, flush()) << "an error is reported once";
        EXPECT_TRUE(Bytes(replacement.data, replacement.data + LONG_SIZE) == Bytes(LONG_SIZE, 1));
        EXPECT_EQ(is_fatal ? 1 : log.count_lines(),
                  log.count_lines(is_fatal ? "refused an access" : "was unmapped"));
        log.take_text();
    }
}

TEST_P(Rma, MemoryIsNotAccessedAfterAnUnmapDuringTheTransfer)
{
    for (size_t round = 0; round < 8; round++) {
        TRACE(round);
        reopen_if_rma_error_is_fatal();
        Target memory = make_target(false, 4 * LONG_SIZE);
        Buffer buffer(make_pattern(4 * LONG_SIZE), GENERIC);
        Op op;

        if (round & 1)
            put(op, buffer, memory);
        else
            get(op, buffer, memory);
        for (size_t i = 0; i < round / 2; i++)
            progress();
        memory.mapping.unmap();
        bool was_complete = memory.storage == buffer.get_bytes() || op.is_done();
        memory.fill(Bytes(memory.size, 7));

        ucs_status_t status = wait_and_flush(op);
        EXPECT_TRUE(status == UCS_ERR_INVALID_ADDR || status == UCS_OK) << status;
        EXPECT_TRUE(memory.storage == Bytes(memory.size, 7));
        EXPECT_TRUE(status != UCS_OK || was_complete || buffer.has_content(Bytes(memory.size)));
    }
    reopen_if_rma_error_is_fatal();
}

TEST_P(Rma, ForcedCloseCancelsOnlyTheOperationsOfItsEndpoint)
{
    ucp_request_param_t force = make_flags_param(UCP_EP_CLOSE_FLAG_FORCE);
    Target memory = make_target(false, 4 * LONG_SIZE), counter = make_target(false, 8);

    for (size_t steps = 0; steps < 4; steps++) {
        TRACE(steps);
        ucp_ep_h closed_ep = a->connect(b->get_address());
        Buffer sent(make_pattern(4 * LONG_SIZE)), received(make_blank(4 * LONG_SIZE), GENERIC);
        uint64_t replies[2];
        Op ops[4], other_op;

        std::swap(closed_ep, a_to_b);
        post_atomic(ops[0], UCP_ATOMIC_OP_ADD, 0, &replies[0], memory);
        get(ops[1], received, memory);
        put(ops[2], sent, memory);
        ops[3] = ucp_ep_flush_nbx(a_to_b, ops[3].make_send_param());
        std::swap(closed_ep, a_to_b);
        post_atomic(other_op, UCP_ATOMIC_OP_ADD, 1, &replies[1], counter);
        for (size_t i = 0; i < steps; i++)
            progress();

        ASSERT_OK(wait(ucp_ep_close_nbx(closed_ep, &force)));
        for (const Op &op : ops)
            EXPECT_TRUE(op.status == UCS_OK || op.status == UCS_ERR_CANCELED) << op.status;
        EXPECT_OK(wait_and_flush(other_op));
        EXPECT_EQ(steps, replies[1]);
    }
}

TEST_P(Rma, RkeyIsShortAndUnpacksAtAnyAlignmentUnlessCorrupted)
{
    for (bool allocated : {false, true}) {
        Target memory = make_target(allocated, 64);
        Bytes packed = memory.mapping.pack_key();
        ucp_rkey_h key;
        EXPECT_LE(packed.size(), 1024);

        for (size_t i = 0; i < packed.size(); i++) {
            Bytes corrupted = packed;
            corrupted[i] ^= 0x10;
            EXPECT_NE(UCS_OK, ucp_ep_rkey_unpack(a_to_b, corrupted.data(), &key)) << i;
        }
        EXPECT_EQ(packed.size(), log.count_lines("remote key"));
        log.take_text();
        expect_logged_status(UCS_ERR_INVALID_PARAM,
                             ucp_ep_rkey_unpack(a_to_b, b->get_address().data(), &key),
                             "not a Ferrule remote key");
        packed.insert(packed.begin(), 0);
        ASSERT_OK(ucp_ep_rkey_unpack(a_to_b, &packed[1], &key));
        ucp_rkey_destroy(key);
    }
}

TEST_P(Rma, KeysHaveATotalOrder)
{
    Target first = make_target(true, 8), second = make_target(false, 8);
    Key duplicate = unpack_key(a_to_b, first.mapping.pack_key());
    auto compare = [&](const Key &left, const Key &right) {
        ucp_rkey_compare_params_t params = {};
        int result;
        require_ok(ucp_rkey_compare(a->worker, left.get(), right.get(), &params, &result),
                   "compare");
        return (result > 0) - (result < 0);
    };

    EXPECT_EQ(0, compare(first.key, duplicate));
    EXPECT_EQ(-1, compare(first.key, second.key) * compare(second.key, duplicate));
}

TEST_P(Rma, RkeyPtrMapsTheMemoryOrIsUnreachable)
{
    sync_nodes();
    for (bool allocated : {false, true}) {
        Target memory = make_target(allocated, 64);
        void *pointer;
        ucs_status_t status =
            ucp_rkey_ptr(memory.key.get(), memory.mapping.get_address(8), &pointer);
        if (status == UCS_ERR_UNREACHABLE && !(allocated && GetParam() == "sm"))
            continue;
        ASSERT_OK(status);
        *static_cast<uint64_t *>(pointer) = 77;
        EXPECT_EQ(77, memory.get_word(1));
        EXPECT_EQ(UCS_ERR_INVALID_ADDR,
                  ucp_rkey_ptr(memory.key.get(), memory.mapping.get_address(65), &pointer));
    }
}

TEST_P(Rma, EmptyMappingHasAnRkeyAndAcceptsEmptyAccesses)
{
    char byte;

    for (void *address : {static_cast<void *>(&byte), static_cast<void *>(nullptr)}) {
        Mapping empty(*b, 0, address);
        Key key = unpack_key(a_to_b, empty.pack_key());
        EXPECT_OK(wait(ucp_put_nbx(a_to_b, nullptr, 0, empty.get_address(), key.get(), &NO_ATTRS)));
        EXPECT_OK(wait(ucp_get_nbx(a_to_b, nullptr, 0, empty.get_address(), key.get(), &NO_ATTRS)));
    }
    EXPECT_OK(flush());
}

TEST_P(Rma, StackStaticAndOverlappingMemoryCanBeMapped)
{
    static char in_bss[9];
    char on_stack[9] = {};

    for (char *memory : {in_bss, on_stack}) {
        Mapping whole(*b, 9, memory), part(*b, 3, memory + 1);
        Key key = unpack_key(a_to_b, part.pack_key());
        whole.unmap();
        ASSERT_OK(wait(ucp_put_nbx(a_to_b, "ab", 3, part.get_address(), key.get(), &NO_ATTRS)));
        ASSERT_OK(flush());
        EXPECT_STREQ("ab", memory + 1);
    }
}

TEST_P(Rma, PollingALocalWordWithAtomicsProgressesRemoteAtomics)
{
    open_nodes({{{"TLS", GetParam() + ",self"}}});
    Target memory = make_target(false, 8);
    ucp_ep_h to_self = b->connect(b->get_address());
    Key own_key = unpack_key(to_self, memory.mapping.pack_key());
    uint64_t zero = 0, fetched = 0;
    ucp_request_param_t fetch = {.op_attr_mask =
                                     UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                 .datatype = ucp_dt_make_contig(8),
                                 .reply_buffer = &fetched};

    Op release;
    post_atomic(release, UCP_ATOMIC_OP_ADD, 1, nullptr, memory);
    spin_until(
        [&] { return fetched == 1; },
        [&] {
            EXPECT_OK(wait(ucp_atomic_op_nbx(to_self, UCP_ATOMIC_OP_ADD, &zero, 1,
                                             memory.mapping.get_address(), own_key.get(), &fetch)));
        });
    EXPECT_OK(wait_and_flush(release));
}

// Open MPI's MPI_Get_accumulate is a get and then a put, with nothing between them.
TEST_P(Rma, GetDoesNotSeeALaterPut)
{
    for (size_t length : {size_t{4}, LONG_SIZE}) {
        TRACE(length);
        Target memory = make_target(false, length);
        Buffer before(make_blank(length)), after(make_pattern(length, 2));
        Op read, write;

        memory.fill(make_pattern(length, 1));
        get(read, before, memory);
        put(write, after, memory);
        ucp_worker_progress(b->worker);
        progress_node(*a);
        ASSERT_OK(wait_and_flush(write));
        EXPECT_TRUE(before.has_content(make_pattern(length, 1)));
        EXPECT_TRUE(after.has_content(memory.get_bytes(0, length)));
    }
}

// Open MPI gets a strided array one word at a time. Here the target lags, so many gets use CMA.
TEST_P(Rma, BacklogOfGetsCompletesWithAlternatingProgress)
{
    const size_t count = 2000;
    Target memory = make_target(false, 4 * count);
    Bytes actual(4 * count);

    memory.fill(make_pattern(4 * count));
    for (size_t target_offset = 0; target_offset < 4 * count; target_offset += 4) {
        ASSERT_GE(ucp_get_nbi(a_to_b, &actual[target_offset], 4,
                              memory.mapping.get_address(target_offset), memory.key.get()),
                  UCS_OK);
        if (target_offset % 4096 == 0)
            progress_node(*a);
    }
    ASSERT_OK(flush());
    EXPECT_TRUE(actual == make_pattern(4 * count));
}
