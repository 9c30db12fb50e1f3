// Memory, keys, puts, gets and atomics.
#include <uct/fixture.h>

#include <sys/mman.h>

using namespace test;

namespace
{

constexpr size_t MEMORY_SIZE = 600000;

// Memory of a target in another process, which progresses except after PAUSE. On `self` the target
// is the initiator. The parameter is a transport name, with the suffix "_allocated" for memory that
// the domain allocates.
class UctMemory : public UctPair
{
protected:
    enum Command : uint8_t {
        READ,
        RELEASE,
        PAUSE,
        QUIT
    };

    static Bytes run_command(Memory &memory, Command command)
    {
        if (command == RELEASE)
            memory.release();
        return command == READ ? memory.read(0, MEMORY_SIZE) : Bytes();
    }

    void SetUp() override
    {
        size_t suffix = GetParam().find("_allocated");
        transport = GetParam().substr(0, suffix);
        allocated = suffix != std::string::npos;
        is_mapped = transport == "self" || (transport == "sm" && allocated);
        a = std::make_shared<Iface>(transport);
        local = std::make_unique<Memory>(*a, MEMORY_SIZE);
    }

    void start_target(unsigned access = UCT_MD_MEM_ACCESS_ALL)
    {
        if (transport == "self") {
            self_memory = std::make_unique<Memory>(*a, MEMORY_SIZE, allocated, access);
            ep = a->connect(a->get_address());
            key = std::make_unique<Key>(*a, self_memory->pack_remote_info());
        } else {
            target = std::make_unique<Process>(
                [&](ControlSocket &parent) { serve_commands(parent, access); });
            ep = a->connect(target->receive());
            key = std::make_unique<Key>(*a, target->receive());
        }
        remote_address = key->address;
        rkey = key->rkey;
    }

    void serve_commands(ControlSocket &parent, unsigned access)
    {
        Iface iface(transport);
        Memory memory(iface, MEMORY_SIZE, allocated, access);

        parent.send(iface.get_address());
        parent.send(memory.pack_remote_info());
        for (Command command = READ; command != QUIT;) {
            command =
                parent.receive_value<Command>(command == PAUSE ? nullptr : iface.get_progress_fn());
            parent.send(run_command(memory, command));
        }
    }

    Bytes send_command(Command command)
    {
        if (self_memory)
            return run_command(*self_memory, command);
        target->send_value(command);
        return target->receive(a->get_progress_fn());
    }

    void TearDown() override
    {
        if (target) {
            send_command(QUIT);
            EXPECT_EQ(0, target->join(a->get_progress_fn()));
        }
    }

    ucs_status_t put(size_t offset, size_t length)
    {
        uct_iov_t iov = local->make_iov(0, length);
        return run_to_completion([&](uct_completion_t *comp) {
            return uct_ep_put_zcopy(ep, &iov, 1, remote_address + offset, rkey, comp);
        });
    }

    ucs_status_t get(size_t offset, size_t length)
    {
        uct_iov_t iov = local->make_iov(0, length);
        return run_to_completion([&](uct_completion_t *comp) {
            return uct_ep_get_zcopy(ep, &iov, 1, remote_address + offset, rkey, comp);
        });
    }

    ucs_status_t post_atomic(uct_atomic_op_t op, size_t width, uint64_t value, size_t offset = 0)
    {
        return run_to_completion([&](uct_completion_t *) {
            return width == 4 ? uct_ep_atomic32_post(ep, op, value, remote_address + offset, rkey)
                              : uct_ep_atomic64_post(ep, op, value, remote_address + offset, rkey);
        });
    }

    uint64_t fetch_atomic(uct_atomic_op_t op, size_t width, uint64_t value, uint64_t compare = 0)
    {
        uint32_t result32 = 0;
        uint64_t result64 = 0;

        EXPECT_OK(run_to_completion([&](uct_completion_t *comp) {
            if (op == UCT_ATOMIC_OP_CSWAP)
                return width == 4 ? uct_ep_atomic_cswap32(ep, compare, value, remote_address, rkey,
                                                          &result32, comp)
                                  : uct_ep_atomic_cswap64(ep, compare, value, remote_address, rkey,
                                                          &result64, comp);
            return width == 4
                       ? uct_ep_atomic32_fetch(ep, op, value, &result32, remote_address, rkey, comp)
                       : uct_ep_atomic64_fetch(ep, op, value, &result64, remote_address, rkey,
                                               comp);
        }));
        return result32 | result64;
    }

    std::string transport;
    bool allocated = false, is_mapped = false;
    std::unique_ptr<Process> target;
    std::unique_ptr<Memory> self_memory, local;
    std::unique_ptr<Key> key;
    uint64_t remote_address = 0;
    uct_rkey_t rkey = UCT_INVALID_RKEY;
};

std::vector<std::string> get_test_parameters()
{
    std::vector<std::string> names;
    for (const std::string &name : get_transports())
        names.insert(names.end(), {name, name + "_allocated"});
    return names;
}

INSTANTIATE_TEST_SUITE_P(, UctMemory, testing::ValuesIn(get_test_parameters()),
                         [](const auto &instance) { return instance.param; });

TEST_P(UctMemory, ShortAndBcopyTransferEverySize)
{
    start_target();
    Bytes expected(MEMORY_SIZE);
    size_t offset = 1;

    for (size_t size : {1UL, 7UL, 16UL, 17UL, 200UL, 5000UL, a->attr.cap.put.max_bcopy}) {
        Bytes bytes = make_pattern(size, size), actual;
        size_t last = MEMORY_SIZE - offset - size + 1;
        if (size <= a->attr.cap.put.max_short) {
            EXPECT_EQ(0, retry_until_posted([&] {
                          return uct_ep_put_short(ep, bytes.data(), size, remote_address + offset,
                                                  rkey);
                      }));
            std::copy(bytes.begin(), bytes.end(), &expected[offset]);
        }
        EXPECT_EQ(ssize_t(size), retry_until_posted([&] {
                      return uct_ep_put_bcopy(ep, pack_bytes, &bytes, remote_address + last, rkey);
                  }));
        std::copy(bytes.begin(), bytes.end(), &expected[last]);
        ASSERT_OK(flush());

        EXPECT_OK(run_to_completion([&](uct_completion_t *comp) {
            return uct_ep_get_bcopy(ep, unpack_bytes, &actual, size, remote_address + last, rkey,
                                    comp);
        }));
        EXPECT_TRUE(bytes == actual) << size;
        if (is_mapped) {
            EXPECT_OK(uct_ep_get_short(ep, local->data, size, remote_address + offset, rkey));
            EXPECT_TRUE(bytes == local->read(0, size)) << size;
        }
        offset += size;
    }
    EXPECT_TRUE(expected == send_command(READ));
}

TEST_P(UctMemory, ZcopyTransfersVectors)
{
    start_target();
    for (size_t size : {2UL, 9000UL, 70001UL, MEMORY_SIZE}) {
        Bytes bytes = make_pattern(size, size);
        size_t half = size / 2;
        uct_iov_t swapped[] = {local->make_iov(half, size - half), local->make_iov(0, half)};

        local->write(0, bytes);
        EXPECT_OK(run_to_completion([&](uct_completion_t *comp) {
            return uct_ep_put_zcopy(ep, swapped, 2, remote_address, rkey, comp);
        }));
        local->write(0, Bytes(size));
        ASSERT_OK(flush());
        EXPECT_EQ(0, memcmp(&bytes[half], send_command(READ).data(), size - half)) << size;
        EXPECT_OK(run_to_completion([&](uct_completion_t *comp) {
            return uct_ep_get_zcopy(ep, swapped, 2, remote_address, rkey, comp);
        }));
        EXPECT_TRUE(bytes == local->read(0, size)) << size;
    }
}

TEST_P(UctMemory, ZeroLengthsSucceedWithNoKey)
{
    start_target();
    Bytes empty;
    rkey = UCT_INVALID_RKEY;
    remote_address = 0;

    EXPECT_EQ(0, retry_until_posted(
                     [&] { return uct_ep_put_short(ep, nullptr, 0, remote_address, rkey); }));
    EXPECT_EQ(0, retry_until_posted([&] {
                  return uct_ep_put_bcopy(ep, pack_bytes, &empty, remote_address, rkey);
              }));
    EXPECT_OK(uct_ep_get_short(ep, nullptr, 0, remote_address, rkey));
    EXPECT_OK(uct_ep_get_bcopy(ep, nullptr, nullptr, 0, remote_address, rkey, nullptr));
    EXPECT_OK(put(0, 0));
    EXPECT_OK(get(0, 0));
}

TEST_P(UctMemory, AtomicsOfBothWidthsAgreeWithArithmetic)
{
    start_target();
    for (size_t width : {4, 8}) {
        const auto &[can_post, can_fetch] =
            width == 4 ? a->attr.cap.atomic32 : a->attr.cap.atomic64;
        uint64_t mask = UCS_MASK(8 * width), word = 0, operand = 1;

        memcpy(&word, send_command(READ).data(), width);
        for (int round = 0; round < 24; round++) {
            auto op = static_cast<uct_atomic_op_t>(round % UCT_ATOMIC_OP_LAST);
            operand = (operand * 0x9e3779b97f4a7c15 + 1) & mask;
            bool use_alternative = round / UCT_ATOMIC_OP_LAST % 2;
            const uint64_t results[] = {word + operand, word & operand,
                                        word | operand, word ^ operand,
                                        operand,        use_alternative ? word : operand};

            if (use_alternative && (can_post & UCS_BIT(op)))
                EXPECT_OK(post_atomic(op, width, operand));
            else if (can_fetch & UCS_BIT(op))
                EXPECT_EQ(word, fetch_atomic(op, width, operand, word ^ use_alternative))
                    << "round " << round;
            else
                continue;
            word = results[op] & mask;
        }
        ASSERT_OK(flush());
        Bytes expected(MEMORY_SIZE);
        memcpy(expected.data(), &word, width);
        EXPECT_TRUE(expected == send_command(READ)) << width;
    }
}

TEST_P(UctMemory, ManyOperationsShareOneFlush)
{
    start_target();
    std::vector<uint64_t> results(3000);

    for (uint64_t &result : results)
        ASSERT_GE(retry_until_posted([&] {
                      return uct_ep_atomic64_fetch(ep, UCT_ATOMIC_OP_ADD, 1, &result,
                                                   remote_address, rkey, nullptr);
                  }),
                  0);
    EXPECT_OK(post_atomic(UCT_ATOMIC_OP_ADD, 8, 5, 8));
    EXPECT_OK(run_to_completion(
        [&](uct_completion_t *comp) { return uct_iface_flush(a->iface, 0, comp); }));
    for (size_t i = 0; i < results.size(); i++)
        ASSERT_EQ(i, results[i]);

    EXPECT_OK(post_atomic(UCT_ATOMIC_OP_ADD, 8, 5, 8));
    progress_until([&] { return uct_iface_flush(a->iface, 0, nullptr) == UCS_OK; });
    send_command(PAUSE);
    EXPECT_EQ(10, send_command(READ)[8]);
}

TEST_P(UctMemory, FenceOrdersAPutAfterAGet)
{
    start_target();
    local->write(0, make_pattern(MEMORY_SIZE));
    ASSERT_OK(put(0, MEMORY_SIZE));
    ASSERT_OK(uct_iface_fence(a->iface, 0));

    Memory actual(*a, MEMORY_SIZE);
    uct_iov_t iov = actual.make_iov(0, MEMORY_SIZE);
    ASSERT_GE(retry_until_posted(
                  [&] { return uct_ep_get_zcopy(ep, &iov, 1, remote_address, rkey, nullptr); }),
              0);
    ASSERT_OK(uct_ep_fence(ep, 0));
    EXPECT_EQ(0, retry_until_posted([&] {
                  return uct_ep_put_short(ep, "late", 4, remote_address + MEMORY_SIZE - 4, rkey);
              }));
    ASSERT_OK(flush());
    EXPECT_TRUE(make_pattern(MEMORY_SIZE) == actual.read(0, MEMORY_SIZE));
    EXPECT_EQ('e', send_command(READ).back());
}

TEST_P(UctMemory, MappedMemoryNeedsNoTargetProgress)
{
    start_target();
    void *pointer = nullptr;
    ASSERT_EQ(is_mapped ? UCS_OK : UCS_ERR_UNREACHABLE,
              uct_rkey_ptr(a->component, &key->bundle, remote_address + 8, &pointer));
    if (!is_mapped)
        return;

    send_command(PAUSE);
    *static_cast<char *>(pointer) = 3;
    EXPECT_OK(uct_ep_put_short(ep, "\1", 1, remote_address, rkey));
    EXPECT_EQ(1U, fetch_atomic(UCT_ATOMIC_OP_ADD, 8, 1));
    EXPECT_OK(uct_ep_flush(ep, 0, nullptr));
    EXPECT_EQ(UCS_ERR_INVALID_ADDR,
              uct_rkey_ptr(a->component, &key->bundle, remote_address - 1, &pointer));
    Bytes bytes = send_command(READ);
    EXPECT_EQ(2, bytes[0]);
    EXPECT_EQ(3, bytes[8]);
}

TEST_P(UctMemory, AccessOutsideRangeOrAccessFlagsChangesNothing)
{
    start_target(UCT_MD_MEM_ACCESS_REMOTE_PUT | UCT_MD_MEM_ACCESS_LOCAL_WRITE);
    LogCapture log;
    Bytes bytes = make_pattern(100);
    size_t end =
        allocated ? (MEMORY_SIZE + getpagesize() - 1) / getpagesize() * getpagesize() : MEMORY_SIZE;

    local->write(0, bytes);
    EXPECT_EQ(UCS_ERR_OUT_OF_RANGE, put(end - 99, 100));
    EXPECT_EQ(UCS_ERR_OUT_OF_RANGE, uct_ep_put_short(ep, "ab", 2, remote_address - 1, rkey));
    EXPECT_EQ(UCS_ERR_OUT_OF_RANGE, retry_until_posted([&] {
                  return uct_ep_put_bcopy(ep, pack_bytes, &bytes, remote_address + end - 99, rkey);
              }));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, get(0, 1));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, post_atomic(UCT_ATOMIC_OP_ADD, 8, 1));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM,
              uct_ep_put_short(ep, "ab", 2, remote_address, UCT_INVALID_RKEY));
    EXPECT_EQ(6U, log.count_lines());
    EXPECT_OK(flush());
    EXPECT_TRUE(Bytes(MEMORY_SIZE) == send_command(READ));
}

TEST_P(UctMemory, MalformedAtomicsAndKeysAreRejected)
{
    start_target();
    LogCapture log;
    uct_rkey_bundle_t bundle;

    EXPECT_EQ(UCS_ERR_INVALID_PARAM, post_atomic(UCT_ATOMIC_OP_ADD, 8, 1, 4));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, post_atomic(UCT_ATOMIC_OP_SWAP, 8, 1));
    for (size_t i = 0; i < a->md_attr.rkey_packed_size; i++) {
        Bytes corrupted = local->pack_remote_info();
        corrupted[i] ^= 4;
        EXPECT_NE(UCS_OK, uct_rkey_unpack(a->component, corrupted.data(), &bundle)) << "byte " << i;
    }
    EXPECT_EQ(2 + a->md_attr.rkey_packed_size, log.count_lines());
}

TEST_P(UctMemory, StaleRkeyAccessesNothing)
{
    start_target();
    LogCapture log;

    send_command(RELEASE);
    local->write(0, make_pattern(8));
    ucs_status_t status = put(0, 8);
    EXPECT_NE(UCS_OK, status == UCS_OK ? flush() : status);
    EXPECT_NE(UCS_OK, get(0, 8));
    if (!allocated) {
        EXPECT_TRUE(Bytes(MEMORY_SIZE) == send_command(READ));
    }
}

TEST_P(UctMemory, EndpointDestroyCancelsOutstandingOperations)
{
    start_target();
    EXPECT_EQ(0U, fetch_atomic(UCT_ATOMIC_OP_ADD, 8, 1));
    send_command(PAUSE);

    Completion comp;
    uint64_t result = 0;
    ssize_t status = retry_until_posted([&] {
        return uct_ep_atomic64_fetch(ep, UCT_ATOMIC_OP_ADD, 1, &result, remote_address, rkey,
                                     &comp);
    });
    ASSERT_EQ(is_mapped ? UCS_OK : UCS_INPROGRESS, status);
    uct_ep_destroy(ep);
    EXPECT_EQ(!is_mapped, comp.call_count);
    EXPECT_EQ(is_mapped ? UCS_OK : UCS_ERR_CANCELED, comp.status);
    send_command(READ);
    send_command(READ);
    EXPECT_EQ(is_mapped, result);
}

TEST_P(UctMemory, CallbackOfACancelledOperationMayFlush)
{
    struct Flusher : uct_completion_t {
        uct_ep_h ep;
        ucs_status_t flushed;
    };

    start_target();
    EXPECT_EQ(0U, fetch_atomic(UCT_ATOMIC_OP_ADD, 8, 1));
    Flusher first = {{[](uct_completion_t *comp) {
                          auto *self = static_cast<Flusher *>(comp);
                          self->flushed = uct_ep_flush(self->ep, 0, self);
                      },
                      1, UCS_OK},
                     ep,
                     UCS_OK};
    uint64_t result;
    for (uct_completion_t *comp : std::initializer_list<uct_completion_t *>{&first, nullptr})
        ASSERT_GE(
            uct_ep_atomic64_fetch(ep, UCT_ATOMIC_OP_ADD, 1, &result, remote_address, rkey, comp),
            0);
    EXPECT_OK(uct_ep_flush(ep, UCT_FLUSH_FLAG_CANCEL, nullptr));
    EXPECT_EQ(is_mapped ? UCS_OK : UCS_ERR_CANCELED, first.flushed);
}

TEST(UctAllocation, EachMethodReturnsZeroedMemoryOrFallsBack)
{
    Iface sm("sm");
    uct_mem_alloc_params_t params = {.field_mask = UCT_MEM_ALLOC_PARAM_FIELD_MDS};
    uct_allocated_memory_t mem;

    params.mds = {&sm.md, 1};
    for (int method = 0; method < UCT_ALLOC_METHOD_LAST; method++) {
        const uct_alloc_method_t methods[] = {uct_alloc_method_t(method), UCT_ALLOC_METHOD_MMAP};
        ASSERT_OK(uct_mem_alloc(5000, methods, 2, &params, &mem));
        EXPECT_TRUE(mem.method == method || method == UCT_ALLOC_METHOD_HUGE);
        EXPECT_EQ(method == UCT_ALLOC_METHOD_MD, mem.memh != nullptr);
        ASSERT_GE(mem.length, 5000U);
        EXPECT_EQ(0, memcmp(Bytes(mem.length).data(), mem.address, mem.length));
        EXPECT_OK(uct_mem_free(&mem));
    }

    const uct_alloc_method_t method = UCT_ALLOC_METHOD_MD;
    params.field_mask |= UCT_MEM_ALLOC_PARAM_FIELD_FLAGS | UCT_MEM_ALLOC_PARAM_FIELD_ADDRESS;
    params.flags = UCT_MD_MEM_FLAG_FIXED;
    params.address = mmap(nullptr, 5000, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ASSERT_OK(uct_mem_alloc(5000, &method, 1, &params, &mem));
    EXPECT_EQ(params.address, mem.address);
    EXPECT_OK(uct_mem_free(&mem));

    LogCapture log;
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, uct_iface_mem_alloc(sm.iface, 0, 0, "test", &mem));
    EXPECT_EQ(UCS_ERR_NO_MEMORY, uct_iface_mem_alloc(sm.iface, SIZE_MAX, 0, "test", &mem));
    EXPECT_EQ(2U, log.count_lines());
}

} // namespace
