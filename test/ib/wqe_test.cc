// Compares Ferrule's WQEs with those that libmlx5 writes.
#include <ib/ep_qp.h>
#include <ib/model.h>
#include <uct/api/mlx5_wqe.h>
#include <uct/fixture.h>

#include <infiniband/mlx5dv.h>

using namespace test;

namespace
{

// Reads the WQEs of a send queue in order.
class SendQueueReader
{
public:
    explicit SendQueueReader(ibv_qp *qp)
    {
        mlx5dv_obj object = {.qp = {qp, &queue}};
        require_ok(mlx5dv_init_obj(&object, MLX5DV_OBJ_QP) ? UCS_ERR_IO_ERROR : UCS_OK, "mlx5dv");
        index = get_producer_index();
    }

    uint16_t get_producer_index() const
    {
        return be32toh(queue.dbrec[MLX5_SND_DBR]);
    }

    // Returns the WQE at index `start` of `ring`, which has this queue's size, without the padding
    // of inline data.
    Bytes read(const void *ring, uint16_t start) const
    {
        size_t size = size_t{queue.sq.wqe_cnt} * MLX5_SEND_WQE_BB, first = start * MLX5_SEND_WQE_BB;
        const auto *bytes = static_cast<const uint8_t *>(ring);
        Bytes wqe(16 * (bytes[(first + 7) % size] & 0x3f));

        for (size_t i = 0; i < wqe.size(); i++)
            wqe[i] = bytes[(first + i) % size];
        size_t data = wqe[3] == MLX5_OPCODE_SEND || wqe[3] == MLX5_OPCODE_SEND_IMM ? 16 : 32;
        if (wqe[3] < MLX5_OPCODE_RDMA_READ && data < wqe.size() && (wqe[data] & 0x80))
            wqe.resize(data + 4 + (wqe[data + 2] << 8 | wqe[data + 3]));
        return wqe;
    }

    Bytes read_next()
    {
        Bytes wqe = read(queue.sq.buf, index);
        index += (wqe.size() + MLX5_SEND_WQE_BB - 1) / MLX5_SEND_WQE_BB;
        return wqe;
    }

    mlx5dv_qp queue = {};
    uint16_t index;
};

// A queue pair that is connected to itself, on which libmlx5 posts.
class Wqe : public testing::Test
{
protected:
    void SetUp() override
    {
        REQUIRE_MODEL();
        ibv_device **devices = ibv_get_device_list(nullptr);
        context = ibv_open_device(devices[0]);
        ibv_free_device_list(devices);
        pd = ibv_alloc_pd(context);
        cq = ibv_create_cq(context, 64, nullptr, nullptr, 0);
        mr = ibv_reg_mr(pd, memory.data(), memory.size(), IBV_ACCESS_LOCAL_WRITE | REMOTE);
        ibv_qp_init_attr init = {
            .send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 220}, .qp_type = IBV_QPT_RC};
        ASSERT_TRUE(qp = ibv_create_qp(pd, &init));

        ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
        attr.port_num = attr.ah_attr.port_num = attr.ah_attr.dlid = 1;
        attr.max_rd_atomic = attr.max_dest_rd_atomic = 1;
        attr.qp_access_flags = REMOTE;
        attr.path_mtu = IBV_MTU_4096;
        attr.dest_qp_num = qp->qp_num;
        for (int mask : {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                         IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                             IBV_QP_MAX_QP_RD_ATOMIC}) {
            ASSERT_EQ(0, ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask));
            attr.qp_state = ibv_qp_state(attr.qp_state + 1);
        }
        ring = std::make_unique<SendQueueReader>(qp);
    }

    void TearDown() override
    {
        if (!qp)
            return;
        ibv_destroy_qp(qp);
        ibv_dereg_mr(mr);
        ibv_destroy_cq(cq);
        ibv_dealloc_pd(pd);
        ibv_close_device(context);
    }

    // Posts a WQE for the first `length` bytes of `memory` through libmlx5, builds the same WQE
    // with mlx5_wqe.h, and compares them.
    void compare_wqes(ibv_wr_opcode opcode, uint32_t mlx5_opcode, uint32_t length, unsigned flags)
    {
        const uint64_t local = uintptr_t(memory.data()), remote = local + 2048;
        const uint64_t operand = 0x0102030405060708, compare = 0x1112131415161718;
        const uint32_t immediate =
            (mlx5_opcode & 1) && mlx5_opcode < UCT_MLX5_OP_READ ? 0x21222324 : 0;
        bool is_send = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
        bool is_add = mlx5_opcode == UCT_MLX5_OP_FADD,
             atomic = is_add || mlx5_opcode == UCT_MLX5_OP_CSWAP;
        ibv_sge send_sge = {.addr = local, .length = length, .lkey = mr->lkey},
                receive_sge = {.addr = remote, .length = 2048, .lkey = mr->lkey};
        ibv_recv_wr receive = {.wr_id = 0, .sg_list = &receive_sge, .num_sge = 1}, *bad_receive;
        ibv_send_wr wr = {.wr_id = 0,
                          .sg_list = &send_sge,
                          .num_sge = 1,
                          .opcode = opcode,
                          .send_flags = flags | IBV_SEND_SIGNALED},
                    *bad_send;

        wr.imm_data = htobe32(immediate);
        if (atomic)
            wr.wr.atomic = {remote, is_add ? operand : compare, is_add ? 0 : operand, mr->rkey};
        else
            wr.wr.rdma = {remote, mr->rkey};

        Bytes ferrule_ring(size_t{ring->queue.sq.wqe_cnt} * UCT_MLX5_BLOCK, 0xee);
        uct_mlx5_wqe_t wqe =
            uct_mlx5_wqe_begin(ferrule_ring.data(), ring->queue.sq.wqe_cnt, ring->index);
        if (!is_send)
            uct_mlx5_wqe_remote(&wqe, remote, mr->rkey);
        if (atomic)
            uct_mlx5_wqe_atomic(&wqe, operand, is_add ? 0 : compare);
        if (flags & IBV_SEND_INLINE)
            uct_mlx5_wqe_inline(&wqe, memory.data(), length);
        else
            uct_mlx5_wqe_data(&wqe, local, length, mr->lkey);
        uint64_t doorbell = uct_mlx5_wqe_finish(
            &wqe, mlx5_opcode, qp->qp_num,
            UCT_MLX5_SIGNALLED | ((flags & IBV_SEND_FENCE) ? UCT_MLX5_FENCED : 0) |
                ((flags & IBV_SEND_SOLICITED) ? UCT_MLX5_SOLICITED : 0),
            immediate);

        int completions = 1 + (is_send || immediate);
        ASSERT_EQ(0, completions == 2 ? ibv_post_recv(qp, &receive, &bad_receive) : 0);
        ASSERT_EQ(0, ibv_post_send(qp, &wr, &bad_send));
        Bytes expected = ring->read_next();
        ASSERT_EQ(expected, ring->read(ferrule_ring.data(), wqe.index))
            << opcode << " of " << length;
        EXPECT_EQ(0, memcmp(expected.data(), &doorbell, sizeof(doorbell)));
        EXPECT_EQ(ring->get_producer_index(), wqe.index + uct_mlx5_blocks(wqe.length));
        wrap_count +=
            wqe.index * UCT_MLX5_BLOCK % ferrule_ring.size() + wqe.length > ferrule_ring.size();

        ibv_wc completion = {};
        spin_until([&] { return completions == 0 || completion.status != IBV_WC_SUCCESS; },
                   [&] {
                       sched_yield();
                       completions -= ibv_poll_cq(cq, 1, &completion);
                   });
        ASSERT_EQ(IBV_WC_SUCCESS, completion.status);
    }

    static constexpr int REMOTE =
        IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    Bytes memory = make_pattern(4096);
    ibv_context *context;
    ibv_pd *pd;
    ibv_cq *cq;
    ibv_mr *mr;
    ibv_qp *qp = nullptr;
    std::unique_ptr<SendQueueReader> ring;
    int wrap_count = 0;
};

} // namespace

TEST_F(Wqe, InlineWqesEqualLibmlx5AtEveryLengthAndAcrossTheWrap)
{
    for (uint32_t length = 0; length <= 220 && !HasFailure(); length++) {
        compare_wqes(IBV_WR_SEND_WITH_IMM, UCT_MLX5_OP_SEND_IMM, length, IBV_SEND_INLINE);
        compare_wqes(IBV_WR_RDMA_WRITE, UCT_MLX5_OP_WRITE, length, IBV_SEND_INLINE);
    }
    EXPECT_GT(wrap_count, 5);
}

TEST_F(Wqe, EveryOpcodeAndFlagEqualsLibmlx5)
{
    for (unsigned flags : {0, int{IBV_SEND_FENCE}, int{IBV_SEND_SOLICITED}}) {
        for (uint32_t length : {0, 1, 2000}) {
            compare_wqes(IBV_WR_SEND, UCT_MLX5_OP_SEND, length, flags);
            compare_wqes(IBV_WR_SEND_WITH_IMM, UCT_MLX5_OP_SEND_IMM, length, flags);
            compare_wqes(IBV_WR_RDMA_WRITE, UCT_MLX5_OP_WRITE, length, flags);
            compare_wqes(IBV_WR_RDMA_WRITE_WITH_IMM, UCT_MLX5_OP_WRITE_IMM, length, flags);
            compare_wqes(IBV_WR_RDMA_READ, UCT_MLX5_OP_READ, length, flags);
        }
        compare_wqes(IBV_WR_ATOMIC_FETCH_AND_ADD, UCT_MLX5_OP_FADD, 8, flags);
        compare_wqes(IBV_WR_ATOMIC_CMP_AND_SWP, UCT_MLX5_OP_CSWAP, 8, flags);
    }
}

// The model has no DC QP on which libmlx5 could post, so this test compares with the structs of
// mlx5dv.h.
TEST(WqeLayout, DcAtomicTakesTwoBlocksAndHasTheFieldsOfAnAddressVector)
{
    alignas(UCT_MLX5_BLOCK) uint8_t ring[2 * UCT_MLX5_BLOCK] = {};
    mlx5_wqe_av address = {};
    mlx5_wqe_data_seg data;

    uct_mlx5_wqe_t wqe = uct_mlx5_wqe_begin(ring, 2, 1);
    uct_mlx5_wqe_dc(&wqe, 0x0102030405060708, 0x111213, 0x2122, 5);
    uct_mlx5_wqe_remote(&wqe, 64, 1);
    uct_mlx5_wqe_atomic(&wqe, 1, 0);
    uct_mlx5_wqe_data(&wqe, 0x3132333435, 8, 0x41424344);

    address.key.dc_key = htobe64(0x0102030405060708);
    address.dqp_dct = htobe32(0x111213);
    address.stat_rate_sl = 5;
    address.rlid = htobe16(0x2122);
    mlx5dv_set_data_seg(&data, 8, 0x41424344, 0x3132333435);
    EXPECT_EQ(0, memcmp(ring + UCT_MLX5_BLOCK + UCT_MLX5_SEGMENT, &address, UCT_MLX5_SEGMENT));
    EXPECT_EQ(0, memcmp(ring, &data, sizeof(data)));
    EXPECT_EQ(2, uct_mlx5_blocks(wqe.length));
}

// rc_verbs posts through libmlx5. Only the QP number and the addresses and keys of internal buffers
// may differ.
TEST(WqeOfTransport, RcMlx5WritesWhatLibmlx5WritesForRcVerbs)
{
    REQUIRE_MODEL();
    Iface ifaces[] = {Iface("rc_verbs"), Iface("rc_mlx5")};
    Memory memory(ifaces[0], 1 << 16);
    Key key(ifaces[0], memory.pack_remote_info());
    Bytes data = make_pattern(1000);
    uct_iov_t iov = memory.make_iov(30000, 20000);
    std::vector<Bytes> written[2];
    uint64_t old;

    for (int i = 0; i < 2; i++) {
        uct_ep_h ep = ifaces[i].connect(ifaces[i].get_address());
        spin_until([&] { return uct_ep_am_short(ep, AM_ID, 0, nullptr, 0) == UCS_OK; },
                   ifaces[i].get_progress_fn());
        SendQueueReader ring(get_ep_qp(ep));
        for (unsigned length : {0, 1, 8, 36, 37, 212, 213}) {
            ASSERT_OK(uct_ep_am_short(ep, AM_ID, 0x0102030405060708, data.data(), length));
            ASSERT_OK(uct_ep_put_short(ep, data.data(), length + 8, key.address, key.rkey));
        }
        ASSERT_EQ(UCS_INPROGRESS, uct_ep_put_zcopy(ep, &iov, 1, key.address, key.rkey, nullptr));
        ASSERT_EQ(UCS_INPROGRESS, uct_ep_get_zcopy(ep, &iov, 1, key.address, key.rkey, nullptr));
        ASSERT_OK(uct_ep_fence(ep, 0));
        ASSERT_OK(uct_ep_atomic64_post(ep, UCT_ATOMIC_OP_ADD, 3, key.address, key.rkey));
        ASSERT_EQ(UCS_INPROGRESS,
                  uct_ep_atomic_cswap64(ep, 4, 5, key.address, key.rkey, &old, nullptr));
        ASSERT_EQ(UCS_INPROGRESS, uct_ep_flush(ep, 0, nullptr));

        while (ring.index != ring.get_producer_index()) {
            Bytes wqe = ring.read_next();
            uint8_t *last = &wqe[wqe.size() - 16];
            if (wqe.size() > 32 - 16 * (wqe[3] == MLX5_OPCODE_SEND_IMM) && wqe.size() % 16 == 0 &&
                !last[0] && !last[1] && last[2] < 4)
                std::fill(last + 4, last + 16, 0);
            EXPECT_EQ(get_ep_qp(ep)->qp_num, uint32_t(wqe[4] << 16 | wqe[5] << 8 | wqe[6]));
            wqe[4] = wqe[5] = wqe[6] = 0;
            written[i].push_back(wqe);
        }
        spin_until([&] { return uct_ep_flush(ep, 0, nullptr) == UCS_OK; },
                   ifaces[i].get_progress_fn());
    }
    EXPECT_EQ(19, written[0].size());
    EXPECT_EQ(written[0], written[1]);
}
