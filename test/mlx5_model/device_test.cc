// Tests of the model: data transfer, error completions, and the detection of each violation.
#include "control.h"

#include <infiniband/mlx5dv.h>

#include <gtest/gtest.h>

#include <csignal>
#include <functional>
#include <numeric>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

namespace
{

constexpr unsigned QUEUE_DEPTH = 16, BUFFER_SIZE = 4096, QKEY = 7;
constexpr unsigned REMOTE_ACCESS =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

template <typename T> T require_success(T result)
{
    if (!result)
        throw std::runtime_error(strerror(errno));
    return result;
}

template <typename Condition> void wait_until(Condition done)
{
    for (time_t deadline = time(nullptr) + 20; !done(); usleep(50))
        if (time(nullptr) > deadline)
            throw std::runtime_error("timed out");
}

std::string run_control(const char *text)
{
    return require_success(mlx5_model_control(text));
}

struct Options {
    ibv_qp_type type = IBV_QPT_RC;
    int cq_size = 4 * QUEUE_DEPTH;
    uint8_t rnr_retry = 7;
};

// One queue pair on a device of its own. Closing the device releases everything.
struct QueuePair {
    explicit QueuePair(const Options &options) : options(options)
    {
        ibv_device **devices = require_success(ibv_get_device_list(nullptr));
        context = require_success(ibv_open_device(require_success(devices[0])));
        ibv_free_device_list(devices);
        pd = require_success(ibv_alloc_pd(context));
        mr = require_success(
            ibv_reg_mr(pd, bytes, BUFFER_SIZE, IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS));
        channel = require_success(ibv_create_comp_channel(context));
        cq = require_success(ibv_create_cq(context, options.cq_size, nullptr, channel, 0));

        ibv_qp_init_attr init = {.send_cq = cq,
                                 .recv_cq = cq,
                                 .cap = {QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, 220},
                                 .qp_type = options.type};
        qp = require_success(ibv_create_qp(pd, &init));
        mlx5dv_obj objects = {.qp = {qp, &raw}};
        require_success(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP) == 0);
    }

    ~QueuePair()
    {
        ibv_destroy_qp(qp);
        ibv_destroy_cq(cq);
        ibv_destroy_comp_channel(channel);
        ibv_dereg_mr(mr);
        ibv_dealloc_pd(pd);
        ibv_close_device(context);
    }

    void connect(uint32_t peer)
    {
        ibv_qp_attr attr = {};
        attr.path_mtu = IBV_MTU_1024;
        attr.qkey = QKEY;
        attr.dest_qp_num = peer;
        attr.qp_access_flags = REMOTE_ACCESS;
        attr.ah_attr = make_local_path();
        attr.max_rd_atomic = attr.max_dest_rd_atomic = attr.min_rnr_timer = attr.port_num = 1;
        attr.timeout = 10;
        attr.rnr_retry = options.rnr_retry;

        auto modify_state = [&](ibv_qp_state state, int rc, int ud) {
            attr.qp_state = state;
            errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | (options.type == IBV_QPT_RC ? rc : ud));
            require_success(errno == 0);
        };
        modify_state(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                     IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
        modify_state(IBV_QPS_RTR,
                     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                     0);
        modify_state(IBV_QPS_RTS,
                     IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                         IBV_QP_MAX_QP_RD_ATOMIC,
                     IBV_QP_SQ_PSN);
    }

    static ibv_ah_attr make_local_path()
    {
        ibv_ah_attr path = {};
        path.dlid = path.port_num = 1;
        return path;
    }

    void post(ibv_send_wr request, uint32_t length)
    {
        ibv_sge sge = {.addr = uintptr_t(bytes), .length = length, .lkey = mr->lkey};
        ibv_send_wr *bad_request;
        request.sg_list = &sge;
        request.num_sge = 1;
        require_success(ibv_post_send(qp, &request, &bad_request) == 0);
    }

    void receive(uint32_t length = BUFFER_SIZE)
    {
        ibv_sge sge = {.addr = uintptr_t(bytes), .length = length, .lkey = mr->lkey};
        ibv_recv_wr request = {.wr_id = 0, .sg_list = &sge, .num_sge = 1}, *bad_request;
        require_success(ibv_post_recv(qp, &request, &bad_request) == 0);
    }

    ibv_wc wait_completion()
    {
        ibv_wc entry;
        wait_until([&] { return ibv_poll_cq(cq, 1, &entry) == 1; });
        return entry;
    }

    // The model polls its queues between two control requests.
    bool has_no_completion()
    {
        ibv_wc entry;
        run_control("");
        run_control("");
        return ibv_poll_cq(cq, 1, &entry) == 0;
    }

    Options options;
    ibv_context *context;
    ibv_pd *pd;
    ibv_mr *mr;
    ibv_comp_channel *channel;
    ibv_cq *cq;
    ibv_qp *qp;
    mlx5dv_qp raw = {};
    union {
        uint8_t bytes[BUFFER_SIZE] = {};
        uint64_t word;
    };
};

// A WQE of up to two blocks, as 32-bit words in host order.
using Words = std::vector<uint32_t>;

class Mlx5Device : public testing::Test
{
protected:
    void SetUp() override
    {
        if (!mlx5_model_control(""))
            GTEST_SKIP() << "needs contrib/with-mlx5-model";
        open_queue_pairs({});
    }

    void TearDown() override
    {
        if (IsSkipped())
            return;
        a = nullptr;
        b = nullptr;
        EXPECT_EQ("", run_control("clear_violations"));
        EXPECT_EQ("0", run_control("count_objects"));
    }

    void open_queue_pairs(const Options &options)
    {
        a = std::make_unique<QueuePair>(options);
        b = std::make_unique<QueuePair>(options);
        a->connect(b->qp->qp_num);
        b->connect(a->qp->qp_num);
        posted = half = 0;
    }

    ibv_send_wr make_request(ibv_wr_opcode opcode, unsigned flags = IBV_SEND_SIGNALED) const
    {
        ibv_send_wr result = {};
        result.opcode = opcode;
        result.send_flags = flags;
        if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
            result.wr.atomic = {uintptr_t(b->bytes), 0, 0, b->mr->rkey};
        else
            result.wr.rdma = {uintptr_t(b->bytes), b->mr->rkey};
        return result;
    }

    ibv_wc_status execute(const ibv_send_wr &request, uint32_t length)
    {
        a->post(request, length);
        return a->wait_completion().status;
    }

    // A signalled WQE from a's buffer to b's.
    Words make_wqe(uint8_t opcode, uint32_t length, const Words &operands = {},
                   uint8_t opmod = 0) const
    {
        auto get_high_word = [](const QueuePair &side) {
            return uint32_t(uintptr_t(side.bytes) >> 32);
        };
        auto get_low_word = [](const QueuePair &side) { return uint32_t(uintptr_t(side.bytes)); };
        Words words = {uint32_t(opmod << 24 | posted << 8 | opcode),
                       a->qp->qp_num << 8 | uint32_t(3 + operands.size() / 4),
                       MLX5_WQE_CTRL_CQ_UPDATE,
                       0,
                       get_high_word(*b),
                       get_low_word(*b),
                       b->mr->rkey,
                       0};
        words.insert(words.end(), operands.begin(), operands.end());
        words.insert(words.end(), {length, a->mr->lkey, get_high_word(*a), get_low_word(*a)});
        return words;
    }

    Words make_put_wqe() const
    {
        return make_wqe(MLX5_OPCODE_RDMA_WRITE, 8);
    }

    // Writes the WQE and the doorbell record.
    void write_wqe(const Words &words)
    {
        auto *ring = static_cast<uint32_t *>(a->raw.sq.buf);
        for (size_t i = 0; i < words.size(); i++)
            ring[(posted * 16UL + i) % (a->raw.sq.wqe_cnt * 16UL)] = htobe32(words[i]);
        posted += (words.size() + 15) / 16;
        __atomic_store_n(&a->raw.dbrec[MLX5_SND_DBR], htobe32(posted), __ATOMIC_RELEASE);
    }

    // Copies `count` words to the register: two are a doorbell, more are BlueFlame.
    void ring_doorbell(const Words &words, size_t count = 2)
    {
        auto *to = static_cast<uint64_t *>(a->raw.bf.reg) + half / 8;
        for (size_t i = 0; i < count; i += 2)
            __atomic_store_n(to++, htobe64(uint64_t(words[i]) << 32 | words[i + 1]),
                             __ATOMIC_RELEASE);
        half ^= a->raw.bf.size;
    }

    ibv_wc_status execute(const Words &words)
    {
        write_wqe(words);
        ring_doorbell(words);
        return a->wait_completion().status;
    }

    static void expect_violation(const std::string &text)
    {
        std::string first;
        wait_until([&] { return !(first = run_control("clear_violations")).empty(); });
        EXPECT_PRED_FORMAT2(testing::IsSubstring, text, first);
    }

    std::unique_ptr<QueuePair> a, b;
    uint16_t posted = 0;
    unsigned half = 0;
};

TEST_F(Mlx5Device, CarriesEveryLengthInlineAndByPointer)
{
    for (uint32_t length = 0; length <= 220; length++) {
        for (unsigned flags : {0, int(IBV_SEND_INLINE)}) {
            for (ibv_wr_opcode opcode : {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM}) {
                ibv_send_wr send = make_request(opcode, flags | IBV_SEND_SIGNALED);
                send.imm_data = length + 1;
                std::iota(a->bytes, a->bytes + length, length);
                memset(b->bytes, 0, BUFFER_SIZE);
                b->receive();
                ASSERT_EQ(IBV_WC_SUCCESS, execute(send, length));

                ibv_wc entry = b->wait_completion();
                ASSERT_EQ(length, entry.byte_len);
                ASSERT_EQ(length + 1, entry.imm_data);
                ASSERT_EQ(0, memcmp(a->bytes, b->bytes, BUFFER_SIZE)) << length;
            }
        }
    }
}

TEST_F(Mlx5Device, ReadsAndStandardAtomicsReturnData)
{
    b->word = 0xffffffff;
    ibv_send_wr add = make_request(IBV_WR_ATOMIC_FETCH_AND_ADD);
    add.wr.atomic.compare_add = 2;
    ASSERT_EQ(IBV_WC_SUCCESS, execute(add, 8));
    EXPECT_EQ(0xffffffffU, a->word);

    ibv_send_wr swap = make_request(IBV_WR_ATOMIC_CMP_AND_SWP);
    swap.wr.atomic.swap = 5;
    ASSERT_EQ(IBV_WC_SUCCESS, execute(swap, 8));
    EXPECT_EQ(0x100000001U, b->word);
    swap.wr.atomic.compare_add = a->word;
    ASSERT_EQ(IBV_WC_SUCCESS, execute(swap, 8));
    ASSERT_EQ(IBV_WC_SUCCESS, execute(make_request(IBV_WR_RDMA_READ), 8));
    EXPECT_EQ(5U, a->word);
}

TEST_F(Mlx5Device, MaskedAtomicsChangeOnlyTheirFields)
{
    b->word = 0x11111111ffff00ff;
    ASSERT_EQ(IBV_WC_SUCCESS,
              execute(make_wqe(MLX5_OPCODE_ATOMIC_MASKED_FA, 4, {0x10001, 0x80, 0, 0}, 8)));
    EXPECT_EQ(htobe32(0xffff00ff), a->word);
    EXPECT_EQ(0x1111111100000000U, b->word);

    ASSERT_EQ(IBV_WC_SUCCESS,
              execute(make_wqe(MLX5_OPCODE_ATOMIC_MASKED_CS, 4, {~0U, 1, 0xf0, 2}, 8)));
    EXPECT_EQ(0x11111111000000f0U, b->word);

    ASSERT_EQ(IBV_WC_SUCCESS,
              execute(make_wqe(MLX5_OPCODE_ATOMIC_MASKED_FA, 8, {3, 0x30, ~0U, ~0U}, 9)));
    EXPECT_EQ(0x11111112000000c0U, b->word);

    ASSERT_EQ(IBV_WC_SUCCESS, execute(make_wqe(MLX5_OPCODE_ATOMIC_MASKED_CS, 8,
                                               {7, 7, 0, 0xc0, 0xff, 0, 0, ~0U}, 9)));
    EXPECT_EQ(0x11111112000000c0U, a->word);
    EXPECT_EQ(0x11111107000000c0U, b->word);
}

TEST_F(Mlx5Device, CountersWrap)
{
    for (unsigned batch = 0; batch < 66000 / a->raw.sq.wqe_cnt + 1; batch++) {
        for (unsigned i = 1; i < a->raw.sq.wqe_cnt; i++)
            write_wqe({uint32_t(posted << 8 | MLX5_OPCODE_NOP), a->qp->qp_num << 8 | 1, 0, 0});
        a->word = batch;
        ASSERT_EQ(IBV_WC_SUCCESS, execute(make_put_wqe()));
        ASSERT_EQ(batch, b->word);
    }
}

TEST_F(Mlx5Device, EmptyAccessChecksNoKey)
{
    for (ibv_wr_opcode opcode : {IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE}) {
        ibv_send_wr empty = make_request(opcode);
        empty.wr.rdma = {};
        EXPECT_EQ(IBV_WC_SUCCESS, execute(empty, 0));
    }
}

TEST_F(Mlx5Device, SendWaitsForAReceiveOrExceedsRnrRetries)
{
    a->post(make_request(IBV_WR_SEND), 8);
    EXPECT_TRUE(a->has_no_completion());
    b->receive();
    EXPECT_EQ(IBV_WC_SUCCESS, a->wait_completion().status);

    open_queue_pairs({IBV_QPT_RC, QUEUE_DEPTH, 3});
    EXPECT_EQ(IBV_WC_RNR_RETRY_EXC_ERR, execute(make_request(IBV_WR_SEND), 8));
}

TEST_F(Mlx5Device, KilledPeerExceedsRetries)
{
    int pipe_fds[2];
    uint32_t number;
    a = std::make_unique<QueuePair>(Options{});
    require_success(pipe(pipe_fds) == 0);

    pid_t child = fork();
    if (child == 0) {
        QueuePair peer({});
        peer.connect(a->qp->qp_num);
        peer.receive();
        require_success(::write(pipe_fds[1], &peer.qp->qp_num, sizeof(number)) > 0);
        pause();
    }
    close(pipe_fds[1]);
    require_success(read(pipe_fds[0], &number, sizeof(number)) > 0);
    close(pipe_fds[0]);
    a->connect(number);
    EXPECT_EQ(IBV_WC_SUCCESS, execute(make_request(IBV_WR_SEND), 100));

    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    EXPECT_EQ(IBV_WC_RETRY_EXC_ERR, execute(make_request(IBV_WR_SEND), 100));
}

TEST_F(Mlx5Device, InjectedErrorFlushesTheRest)
{
    run_control("pause=1 fail=0x13 fail_after=1");
    a->receive();
    for (unsigned flags : {int(IBV_SEND_SIGNALED), 0, 0})
        a->post(make_request(IBV_WR_RDMA_WRITE, flags), 8);
    EXPECT_TRUE(a->has_no_completion());
    run_control("pause=0");
    for (auto status :
         {IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR})
        EXPECT_EQ(status, a->wait_completion().status);
}

TEST_F(Mlx5Device, PortDownExceedsRetries)
{
    ibv_async_event event;
    run_control("port_down=1");
    ASSERT_EQ(0, ibv_get_async_event(a->context, &event));
    EXPECT_EQ(IBV_EVENT_PORT_ERR, event.event_type);
    EXPECT_EQ(IBV_WC_RETRY_EXC_ERR, execute(make_put_wqe()));
    run_control("port_down=0");
}

TEST_F(Mlx5Device, DatagramsAreDroppedByInjectionOrWrongQkey)
{
    open_queue_pairs({IBV_QPT_UD});
    ibv_ah_attr path = QueuePair::make_local_path();
    ibv_send_wr send = make_request(IBV_WR_SEND);
    send.wr.ud = {require_success(ibv_create_ah(a->pd, &path)), b->qp->qp_num, 0};
    b->receive();
    run_control("drop_next=1");
    for (uint32_t qkey : {QKEY, QKEY + 1, QKEY}) {
        send.wr.ud.remote_qkey = qkey;
        a->word++;
        EXPECT_EQ(IBV_WC_SUCCESS, execute(send, 8));
    }

    ibv_wc entry = b->wait_completion();
    EXPECT_EQ(a->qp->qp_num, entry.src_qp);
    EXPECT_EQ(sizeof(ibv_grh) + 8, entry.byte_len);
    EXPECT_EQ(3, b->bytes[sizeof(ibv_grh)]);
    ibv_destroy_ah(send.wr.ud.ah);
}

// The last event stays unread, which must not make ibv_destroy_cq wait.
TEST_F(Mlx5Device, ArmRaisesOneEventOfTheRequestedKind)
{
    pollfd channel = {.fd = b->channel->fd, .events = POLLIN};
    auto raises_event = [&](unsigned flags) {
        b->receive();
        execute(make_request(IBV_WR_SEND, flags | IBV_SEND_SIGNALED), 8);
        b->wait_completion();
        return b->has_no_completion() && poll(&channel, 1, 0) == 1;
    };
    ibv_cq *cq;
    void *unused;

    ibv_req_notify_cq(b->cq, 1);
    EXPECT_FALSE(raises_event(0));
    ASSERT_TRUE(raises_event(IBV_SEND_SOLICITED));
    ibv_get_cq_event(b->channel, &cq, &unused);
    ibv_ack_cq_events(cq, 1);
    EXPECT_FALSE(raises_event(IBV_SEND_SOLICITED));
    ibv_req_notify_cq(b->cq, 0);
    EXPECT_TRUE(raises_event(0));
}

TEST_F(Mlx5Device, RegistrationFailsAsInTheKernel)
{
    void *pages = mmap(nullptr, 4UL * BUFFER_SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT_FALSE(ibv_reg_mr(a->pd, pages, BUFFER_SIZE, unsigned{IBV_ACCESS_LOCAL_WRITE}));
    EXPECT_EQ(EFAULT, errno);

    rlimit before;
    getrlimit(RLIMIT_MEMLOCK, &before);
    rlimit lowered = {.rlim_cur = 4UL * BUFFER_SIZE, .rlim_max = before.rlim_max};
    setrlimit(RLIMIT_MEMLOCK, &lowered);
    run_control("memlock=1");
    EXPECT_FALSE(ibv_reg_mr(a->pd, pages, 4UL * BUFFER_SIZE, 0));
    EXPECT_EQ(ENOMEM, errno);
    run_control("memlock=0");
    setrlimit(RLIMIT_MEMLOCK, &before);
    munmap(pages, 4UL * BUFFER_SIZE);
}

TEST_F(Mlx5Device, DeregisteredRkeyIsAnErrorButNoViolation)
{
    ibv_mr *old =
        require_success(ibv_reg_mr(b->pd, b->bytes, BUFFER_SIZE, unsigned{IBV_ACCESS_REMOTE_READ}));
    ibv_send_wr read = make_request(IBV_WR_RDMA_READ);
    read.wr.rdma.rkey = old->rkey;
    ibv_dereg_mr(old);
    EXPECT_EQ(IBV_WC_REM_ACCESS_ERR, execute(read, 8));
}

TEST_F(Mlx5Device, RejectsMalformedWqes)
{
    const struct {
        unsigned word;
        uint32_t xor_mask;
        const char *message;
    } faults[] = {
        {0, 0x70, "opcode is unknown"},
        {0, 1 << 24, "modifier"},
        {0, 0x19, "one response buffer"},
        {1, 2, "missing remote address"},
        {1, 4, "past the doorbell record"},
        {2, 1 << 8, "reserved bits"},
        {7, 1, "reserved word"},
        {8, 8, "means 2 GiB"},
        {8, MLX5_INLINE_SEG | 16, "past the WQE size"},
        {8, 1 << 30, "longer than the port allows"},
    };
    for (const auto &fault : faults) {
        open_queue_pairs({});
        Words words = make_put_wqe();
        words[fault.word] ^= fault.xor_mask;
        EXPECT_EQ(IBV_WC_LOC_QP_OP_ERR, execute(words));
        expect_violation(fault.message);
    }
}

TEST_F(Mlx5Device, RejectsAStaleWqeBeforeTheDoorbellWqe)
{
    Words stale = make_put_wqe();
    ASSERT_EQ(IBV_WC_SUCCESS, execute(stale));
    write_wqe(stale);
    EXPECT_EQ(IBV_WC_LOC_QP_OP_ERR, execute(make_put_wqe()));
    expect_violation("wqe_index differs from the ring position");
}

TEST_F(Mlx5Device, RejectsBadKeys)
{
    const struct {
        unsigned word;
        std::function<uint32_t()> value;
        ibv_wc_status status;
        const char *message;
    } faults[] = {
        {9, [&] { return htobe32(a->mr->lkey); }, IBV_WC_LOC_PROT_ERR, "never issued"},
        {9, [&] { return b->mr->lkey; }, IBV_WC_LOC_PROT_ERR, "another protection"},
        {8, [&] { return BUFFER_SIZE + 1; }, IBV_WC_LOC_PROT_ERR, "does not cover"},
        {6, [&] { return b->mr->lkey; }, IBV_WC_REM_ACCESS_ERR, "never issued"},
        {5, [&] { return make_put_wqe()[5] + BUFFER_SIZE - 7; }, IBV_WC_REM_ACCESS_ERR,
         "does not cover"},
    };
    for (const auto &fault : faults) {
        open_queue_pairs({});
        Words words = make_put_wqe();
        words[fault.word] = fault.value();
        EXPECT_EQ(fault.status, execute(words));
        expect_violation(fault.message);
    }
}

TEST_F(Mlx5Device, RejectsAKeyWithoutTheAccessFlag)
{
    ibv_mr *readable =
        require_success(ibv_reg_mr(b->pd, b->bytes, BUFFER_SIZE, unsigned{IBV_ACCESS_REMOTE_READ}));
    Words words = make_put_wqe();
    words[6] = readable->rkey;
    EXPECT_EQ(IBV_WC_REM_ACCESS_ERR, execute(words));
    expect_violation("lacks the access flag");
    ibv_dereg_mr(readable);
}

TEST_F(Mlx5Device, RejectsAShortReceive)
{
    b->receive(99);
    EXPECT_EQ(IBV_WC_REM_INV_REQ_ERR, execute(make_request(IBV_WR_SEND), 100));
    EXPECT_EQ(IBV_WC_LOC_LEN_ERR, b->wait_completion().status);
    expect_violation("a receive buffer of 99 bytes got 100");
}

TEST_F(Mlx5Device, DetectsAMissingDoorbellAfterTimeout)
{
    write_wqe(make_put_wqe());
    expect_violation("missing doorbell");
}

TEST_F(Mlx5Device, DetectsAMissingDoorbellAtDestroy)
{
    write_wqe(make_put_wqe());
    a = nullptr;
    expect_violation("missing doorbell");
}

TEST_F(Mlx5Device, DetectsADoorbellBeforeItsRecord)
{
    ring_doorbell(make_put_wqe());
    expect_violation("bad doorbell");
}

TEST_F(Mlx5Device, DetectsATruncatedBlueFlameCopy)
{
    for (size_t count : {12, 12, 4, 12}) {
        EXPECT_EQ("", run_control("clear_violations"));
        Words words = make_wqe(MLX5_OPCODE_RDMA_WRITE, posted + 1);
        words[2] |= posted == 2 ? MLX5_WQE_CTRL_FENCE : 0;
        write_wqe(words);
        ring_doorbell(words, count);
        ASSERT_EQ(IBV_WC_SUCCESS, a->wait_completion().status);
    }
    expect_violation("BlueFlame");
}

TEST_F(Mlx5Device, DetectsASendQueueOverrun)
{
    for (unsigned i = 0; i <= a->raw.sq.wqe_cnt; i++) {
        Words unsignalled = make_put_wqe();
        unsignalled[2] = 0;
        write_wqe(unsignalled);
        ring_doorbell(unsignalled);
    }
    expect_violation("send queue overrun");
}

TEST_F(Mlx5Device, DetectsAReceiveQueueOverrun)
{
    b->raw.dbrec[MLX5_RCV_DBR] = htobe32(b->raw.rq.wqe_cnt + 1);
    a->post(make_request(IBV_WR_SEND), 8);
    expect_violation("receive queue overrun");
}

TEST_F(Mlx5Device, DetectsACompletionQueueOverrun)
{
    open_queue_pairs({IBV_QPT_RC, 3});
    for (int i = 0; i < 5; i++)
        a->post(make_request(IBV_WR_RDMA_WRITE), 8);
    expect_violation("completion queue overrun");
}

// The inner run has its own model. Its test exits with status 0 and does not clear the violation.
TEST_F(Mlx5Device, ViolationFailsTheRun)
{
    if (getenv("INNER_RUN")) {
        ring_doorbell(make_put_wqe());
        a = nullptr;
        _exit(0);
    }
    int status = system("INNER_RUN=1 \"$FERRULE_SOURCE/test/mlx5_model/device_test.sh\" "
                        "--gtest_filter=*.ViolationFailsTheRun >/dev/null");
    EXPECT_EQ(70, WEXITSTATUS(status));
}

} // namespace
