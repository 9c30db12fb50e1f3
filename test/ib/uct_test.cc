// UCT behavior and settings that are specific to the RC transports.
#include <ib/ep_qp.h>
#include <ib/model.h>
#include <uct/fixture.h>

#include <infiniband/verbs.h>
#include <sys/resource.h>

using namespace test;

namespace
{

class RcUct : public UctPair
{
protected:
    // Recreates the interfaces with the current environment, and waits for the connection.
    void reopen()
    {
        SetUp();
        send(0);
        progress_until([&] { return !b->messages.empty(); });
        b->messages.clear();
    }

    ucs_status_t
    complete_without_target(const std::function<ucs_status_t(uct_completion_t *)> &operation)
    {
        Completion completion;
        ucs_status_t status = operation(&completion);
        if (status == UCS_INPROGRESS)
            spin_until([&] { return completion.call_count > 0; }, a->get_progress_fn());
        return status == UCS_INPROGRESS ? completion.status : status;
    }

    ibv_ah_attr query_path()
    {
        ibv_qp_attr attr = {};
        ibv_qp_init_attr init;

        reopen();
        EXPECT_EQ(0, ibv_query_qp(get_ep_qp(ep), &attr, IBV_QP_AV, &init));
        return attr.ah_attr;
    }

    LogCapture log;
};

uint64_t compute_atomic_result(unsigned op, uint64_t old, uint64_t operand)
{
    const uint64_t results[] = {old + operand, old & operand, old | operand, old ^ operand,
                                operand};
    return results[op];
}

} // namespace

TEST_ON_ALL_TRANSPORTS(RcUct);

TEST_P(RcUct, RmaNeedsNoTargetProgressWithOrWithoutAMemh)
{
    const size_t length = 300001;
    ScopedFault small_port("max_message=65536", "max_message=1073741824");
    reopen();
    Memory local(*a, 2 * length), remote(*b, length);
    Key key(*a, remote.pack_remote_info());

    for (bool with_handle : {true, false}) {
        uct_iov_t source = local.make_iov(0, length), target = local.make_iov(length, length);
        if (!with_handle)
            source.memh = target.memh = UCT_MEM_HANDLE_NULL;
        local.write(0, make_pattern(length, with_handle));
        ASSERT_OK(complete_without_target([&](auto *completion) {
            return uct_ep_put_zcopy(ep, &source, 1, key.address, key.rkey, completion);
        }));
        ASSERT_OK(complete_without_target(
            [&](auto *completion) { return uct_ep_flush(ep, 0, completion); }));
        EXPECT_TRUE(remote.read(0, length) == make_pattern(length, with_handle));
        ASSERT_OK(complete_without_target([&](auto *completion) {
            return uct_ep_get_zcopy(ep, &target, 1, key.address, key.rkey, completion);
        }));
        EXPECT_TRUE(local.read(length, length) == make_pattern(length, with_handle));
    }
}

TEST_P(RcUct, SupportsOnlyStandardAtomicsByDefault)
{
    reopen();
    Memory remote(*b, 8);
    Key key(*a, remote.pack_remote_info());
    uint64_t old = 1;

    EXPECT_TRUE(a->attr.cap.flags & UCT_IFACE_FLAG_ATOMIC_DEVICE);
    EXPECT_FALSE(a->attr.cap.flags & UCT_IFACE_FLAG_ATOMIC_CPU);
    EXPECT_EQ(0, a->attr.cap.atomic32.fop_flags);
    EXPECT_EQ(UCS_BIT(UCT_ATOMIC_OP_ADD) | UCS_BIT(UCT_ATOMIC_OP_CSWAP),
              a->attr.cap.atomic64.fop_flags);
    EXPECT_EQ(UCS_ERR_UNSUPPORTED,
              uct_ep_atomic64_post(ep, UCT_ATOMIC_OP_XOR, 1, key.address, key.rkey));
    EXPECT_EQ(1, log.count_lines("uct_iface_query"));

    ASSERT_OK(uct_ep_atomic64_post(ep, UCT_ATOMIC_OP_ADD, 0x100000002, key.address, key.rkey));
    ASSERT_OK(complete_without_target([&](auto *completion) {
        return uct_ep_atomic_cswap64(ep, 0x100000002, 7, key.address, key.rkey, &old, completion);
    }));
    EXPECT_EQ(0x100000002, old);
    EXPECT_EQ((Bytes{7, 0, 0, 0, 0, 0, 0, 0}), remote.read(0, 8));
}

TEST_P(RcUct, MaskedAtomicsAgreeWithCpuArithmetic)
{
    ScopedEnv masked("UCX_RC_MLX5_MASKED_ATOMICS", "y");
    reopen();
    if (GetParam() != "rc_mlx5") {
        EXPECT_EQ(0, a->attr.cap.atomic32.fop_flags);
        return;
    }

    Memory remote(*b, 16);
    Key key(*a, remote.pack_remote_info());
    auto *word64 = reinterpret_cast<uint64_t *>(remote.data);
    auto *words32 = reinterpret_cast<uint32_t *>(remote.data + 8);
    const uint64_t start = 0xf0e1d2c3b4a59687, operand = 0x9abcdef0cafe3377;

    for (unsigned op = 0; op < UCT_ATOMIC_OP_LAST; op++) {
        bool is_cswap = op == UCT_ATOMIC_OP_CSWAP;
        uint64_t old64 = 0,
                 expected = is_cswap ? operand : compute_atomic_result(op, start, operand);
        uint32_t old32 = 0;
        *word64 = start;
        words32[0] = words32[1] = uint32_t(start);

        ASSERT_OK(complete_without_target([&](auto *completion) {
            return is_cswap ? uct_ep_atomic_cswap64(ep, start, operand, key.address, key.rkey,
                                                    &old64, completion)
                            : uct_ep_atomic64_fetch(ep, uct_atomic_op_t(op), operand, &old64,
                                                    key.address, key.rkey, completion);
        }));
        ASSERT_OK(complete_without_target([&](auto *completion) {
            return is_cswap ? uct_ep_atomic_cswap32(ep, uint32_t(start), uint32_t(operand),
                                                    key.address + 8, key.rkey, &old32, completion)
                            : uct_ep_atomic32_fetch(ep, uct_atomic_op_t(op), uint32_t(operand),
                                                    &old32, key.address + 8, key.rkey, completion);
        }));
        EXPECT_TRUE(old64 == start && old32 == uint32_t(start)) << op;
        EXPECT_TRUE(*word64 == expected && words32[0] == uint32_t(expected)) << op;
        EXPECT_EQ(uint32_t(start), words32[1]);
    }
}

TEST_P(RcUct, MoreSendersThanReceiveBuffersLoseNothing)
{
    const uint64_t sender_count = 8, message_count = 100;
    ScopedEnv short_queue("UCX_IB_RX_QUEUE_LEN", "16");
    reopen();
    std::vector<uct_ep_h> eps;
    std::vector<uint64_t> sent(sender_count), received(sender_count);
    Bytes payload(1000);

    for (uint64_t i = 0; i < sender_count; i++)
        eps.push_back(a->connect(b->get_address()));
    progress_until([&] {
        for (uint64_t i = 0; i < sender_count; i++) {
            payload[0] = i;
            while (sent[i] < message_count &&
                   uct_ep_am_short(eps[i], AM_ID, sent[i], payload.data(),
                                   sent[i] % 3 ? 1 : payload.size()) == UCS_OK)
                sent[i]++;
        }
        return b->messages.size() == sender_count * message_count;
    });
    for (const Bytes &message : b->messages)
        ASSERT_EQ(received[message[8]]++, message[0]);
}

TEST_P(RcUct, CloseLogsNothingIfThePeerHasNoBuffersForTheDisconnects)
{
    const size_t connection_count = 20;
    ScopedEnv short_queue("UCX_IB_RX_QUEUE_LEN", "16");
    reopen();

    for (size_t i = 0; i < connection_count; i++) {
        ep = a->connect(b->get_address());
        send(i);
    }
    progress_until([&] { return b->messages.size() == connection_count; });
    a = nullptr;
    EXPECT_EQ("", log.take_text());
}

TEST_P(RcUct, FullSendQueueReturnsNoResourceAndRecovers)
{
    REQUIRE_MODEL();
    reopen();
    uint64_t count;
    {
        ScopedFault stalled("pause=1", "pause=0");
        count = fill_send_queue();
    }
    EXPECT_GT(count, 10);
    expect_numbered_messages(count);
}

TEST_P(RcUct, ConnectsDespiteLostCmMessages)
{
    REQUIRE_MODEL();
    ScopedFault lossy("drop_next=2 drop_percent=30", "drop_next=0 drop_percent=0");
    for (int i = 0; i < 3; i++)
        reopen();
    EXPECT_EQ("", log.take_text());
}

TEST_P(RcUct, ConnectTimesOutOnlyIfConfigured)
{
    ScopedEnv short_timeout("UCX_RC_CONNECT_TIMEOUT", "30ms");
    Iface initiator(GetParam());

    initiator.connect(b->get_address());
    spin_until([&] { return !initiator.errors.empty(); },
               [&] {
                   initiator.progress();
                   a->progress();
               });
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, initiator.errors[0]);
    EXPECT_TRUE(a->errors.empty());
    send(1);
}

TEST_P(RcUct, EveryErrorCompletionFailsTheOperationsAndTheEndpoint)
{
    REQUIRE_MODEL();
    for (auto [command, expected] : {std::pair{"fail=0x04", UCS_ERR_IO_ERROR},
                                     {"fail=0x13", UCS_ERR_INVALID_ADDR},
                                     {"fail=0x15", UCS_ERR_ENDPOINT_TIMEOUT}}) {
        reopen();
        Memory local(*a, 1000), remote(*b, 1000);
        Key key(*a, remote.pack_remote_info());
        uct_iov_t iov = local.make_iov(0, 1000);
        Completion completion[3];

        ASSERT_OK(run_to_completion([&](auto *comp) {
            return uct_ep_get_zcopy(ep, &iov, 1, key.address, key.rkey, comp);
        }));
        mlx5_model_control("pause=1");
        for (Completion &comp : completion)
            EXPECT_EQ(UCS_INPROGRESS, uct_ep_get_zcopy(ep, &iov, 1, key.address, key.rkey, &comp));
        mlx5_model_control(command);
        mlx5_model_control("pause=0");
        spin_until([&] { return !a->errors.empty(); }, a->get_progress_fn());
        EXPECT_EQ(std::vector<ucs_status_t>{expected}, a->errors);
        for (const Completion &comp : completion)
            EXPECT_TRUE(comp.call_count == 1 && comp.status == expected);
    }
}

TEST_P(RcUct, LeaksNoVerbsObjects)
{
    REQUIRE_MODEL();
    reopen();
    int connected = count_model_objects();

    for (int i = 0; i < 20; i++) {
        uct_ep_h other = a->connect(b->get_address());
        if (i % 2)
            retry_until_posted([&] { return uct_ep_am_short(other, AM_ID, 0, nullptr, 0); });
        uct_ep_destroy(other);
    }
    progress_until([&] { return b->messages.size() == 10 && count_model_objects() == connected; });
    a = b = nullptr;
    EXPECT_EQ(0, count_model_objects());
}

TEST_P(RcUct, ReleasesADestroyedInitiatorAndAcceptsADelayedOne)
{
    REQUIRE_MODEL();
    reopen();
    Iface(GetParam()).connect(b->get_address());
    ep = a->connect(b->get_address());
    int connecting_count = count_model_objects();

    spin_until([&] { return count_model_objects() >= connecting_count + 2; }, b->get_progress_fn());
    spin_until([&] { return count_model_objects() <= connecting_count; },
               [&] {
                   b->progress();
                   usleep(1000);
               });
    send(0);
    progress_until([&] { return !b->messages.empty(); });
    EXPECT_TRUE(a->errors.empty());
    EXPECT_EQ("", log.take_text());
}

TEST_P(RcUct, RegistrationAboveTheMemlockLimitLogsTheLimit)
{
    REQUIRE_MODEL();
    ScopedFault limited("memlock=1", "memlock=0");
    Process child([&](ControlSocket &) {
        rlimit limit = {.rlim_cur = 1 << 20, .rlim_max = 1 << 20};
        ASSERT_EQ(0, setrlimit(RLIMIT_MEMLOCK, &limit));
        Iface iface(GetParam());
        Bytes bytes(2 << 20);
        uct_mem_h handle;
        EXPECT_EQ(UCS_ERR_NO_MEMORY, uct_md_mem_reg(iface.md, bytes.data(), bytes.size(),
                                                    UCT_MD_MEM_ACCESS_ALL, &handle));
    });
    EXPECT_EQ(0, child.join());
    EXPECT_EQ(1, log.count_lines("`ulimit -l`, which is 1024 KiB"));
}

TEST_P(RcUct, SettingsAreAppliedToTheQueuePair)
{
    REQUIRE_MODEL();
    bool roce = query_path().is_global;
    if (roce) { // the last of the four entries is version 2 with IPv4
        EXPECT_EQ(3, query_path().grh.sgid_index);
        EXPECT_EQ(106, query_path().grh.traffic_class);
    }

    ScopedEnv level("UCX_IB_SL", "5"), traffic("UCX_IB_TRAFFIC_CLASS", "96"),
        gid("UCX_IB_GID_INDEX", roce ? "1" : "0");
    ibv_ah_attr configured = query_path();
    EXPECT_EQ(5, configured.sl);
    if (roce) {
        EXPECT_EQ(1, configured.grh.sgid_index);
        EXPECT_EQ(96, configured.grh.traffic_class);
    }
}
