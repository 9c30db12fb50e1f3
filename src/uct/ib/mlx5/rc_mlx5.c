/* Posting and polling directly in the queues of an mlx5 NIC. libmlx5 only creates them. */
#include <ucs/arch/copy.h>
#include <uct/api/mlx5_wqe.h>
#include <uct/ib/ib_transports.h>
#include <uct/ib/rc/rc_private.h>

constexpr unsigned MAX_SEND_WR = 64; /* of four blocks each; most WQEs take only one */
constexpr unsigned MAX_BLOCKS = 512;
constexpr size_t ONE_BLOCK_PAYLOAD =
    UCT_MLX5_BLOCK - UCT_MLX5_SEGMENT - UCT_MLX5_INLINE_HEADER - RC_IMM_SIZE;
constexpr uint32_t MASK_24_BITS = 0xffffff; /* of a QPN or a consumer index */
constexpr size_t CQ_DBREC_CONSUMER_INDEX = 0;
constexpr size_t CQ_DBREC_ARM = 1;

typedef struct {
    struct mlx5dv_cq queue;
    uint32_t consumer_index;
} mlx5_cq_t;

typedef struct {
    struct mlx5_wqe_srq_next_seg next;
    struct mlx5_wqe_data_seg data;
} srq_wqe_t;

typedef struct {
    rc_iface_t super;
    mlx5_cq_t tx_cq, rx_cq;
    struct mlx5dv_srq srq;
    uint16_t srq_counter;
    uintptr_t bf_offset; /* alternates between the halves of the shared BlueFlame register */
} mlx5_iface_t;

typedef struct {
    rc_conn_t super;
    uct_mlx5_wqe_t empty_wqe; /* at the start of the send queue */
    uint32_t qpn;
    volatile uint32_t *dbrec;
    char *doorbell;
    uint32_t bf_size; /* of half the BlueFlame register; 0 if that is unusable */
} mlx5_conn_t;

typedef uint64_t chunk_t __attribute__((vector_size(16), may_alias));

/* Orders our memory accesses before a later store that the NIC reads. */
static inline void fence_before_nic_read(void)
{
#ifdef __aarch64__
    __asm__ volatile("dmb osh" ::: "memory");
#else
    ucs_release_fence();
#endif
}

/* Orders the load of a CQE's ownership bit, which the NIC writes last, before the other loads. */
static inline void fence_after_nic_write(void)
{
#ifdef __aarch64__
    __asm__ volatile("dmb oshld" ::: "memory");
#else
    ucs_acquire_fence();
#endif
}

/* Orders stores to memory and to the write-combining register, and flushes the latter. */
static inline void flush_stores(void)
{
#ifdef __x86_64__
    __asm__ volatile("sfence" ::: "memory");
#elifdef __aarch64__
    __asm__ volatile("dsb st" ::: "memory");
#else
    ucs_full_fence();
#endif
}

static mlx5_iface_t *get_mlx5_iface(rc_iface_t *iface)
{
    return ucs_container_of(iface, mlx5_iface_t, super);
}

static mlx5_conn_t *get_mlx5_conn(rc_conn_t *conn)
{
    return ucs_container_of(conn, mlx5_conn_t, super);
}

static inline uct_mlx5_wqe_t begin_wqe(const mlx5_conn_t *conn)
{
    return (uct_mlx5_wqe_t){.ring = conn->empty_wqe.ring,
                            .mask = conn->empty_wqe.mask,
                            .index = conn->super.head,
                            .length = UCT_MLX5_SEGMENT};
}

/* Copying the WQE to the BlueFlame register saves the NIC a DMA read. */
static UCS_F_ALWAYS_INLINE void ring_doorbell(mlx5_conn_t *conn, const uct_mlx5_wqe_t *wqe,
                                              uint64_t control, uint32_t block_count,
                                              bool use_blueflame)
{
    mlx5_iface_t *iface = get_mlx5_iface(rc_conn_get_iface(&conn->super));
    char *doorbell = conn->doorbell + iface->bf_offset;

    fence_before_nic_read();
    *conn->dbrec = htobe32((uint16_t)(wqe->index + block_count));
    flush_stores(); /* the NIC may read the doorbell record after the doorbell */
    if (use_blueflame) {
        volatile chunk_t *dest = (chunk_t *)doorbell;
        for (uint32_t block = 0; block < block_count; block++, dest += 4) {
            const chunk_t *source = (chunk_t *)uct_mlx5_wqe_at(wqe, block * UCT_MLX5_BLOCK);
            dest[0] = source[0];
            dest[1] = source[1];
            dest[2] = source[2];
            dest[3] = source[3];
        }
    } else {
        *(volatile uint64_t *)doorbell = control;
    }
    flush_stores();
    iface->bf_offset ^= conn->bf_size;
}

static UCS_F_ALWAYS_INLINE void add_frame(uct_mlx5_wqe_t *wqe, uint64_t imm, const void *payload,
                                          uint32_t length)
{
    uct_mlx5_wqe_open_inline(wqe, RC_IMM_SIZE + length);
    uct_mlx5_wqe_append(wqe, &imm, RC_IMM_SIZE);
    uct_mlx5_wqe_append(wqe, payload, length);
}

/* For a frame of one block, with reserved resources. */
static UCS_F_ALWAYS_INLINE ucs_status_t send_block(mlx5_conn_t *conn, unsigned type, uint64_t imm,
                                                   const void *payload, size_t length)
{
    uct_mlx5_wqe_t wqe = begin_wqe(conn);

    /* In a ring that consists of this one block, each offset is a compile-time constant. */
    wqe = uct_mlx5_wqe_begin(uct_mlx5_wqe_at(&wqe, 0), 1, conn->super.head++);
    add_frame(&wqe, imm, payload, length);
    ring_doorbell(conn, &wqe, uct_mlx5_wqe_finish(&wqe, UCT_MLX5_OP_SEND_IMM, conn->qpn, 0, type),
                  1, true);
    return UCS_OK;
}

static UCS_F_NOINLINE ucs_status_t send_any_length(uct_conn_t *super, unsigned type, uint64_t imm,
                                                   const void *payload, size_t length)
{
    rc_conn_t *conn = rc_get_conn(super);

    return length <= ONE_BLOCK_PAYLOAD && conn->head != conn->reserved_end
               ? send_block(get_mlx5_conn(conn), type, imm, payload, length)
               : rc_send(super, type, imm, payload, length);
}

/* The shortest frames have a copy of the code with no loop in it, which needs no stack frame. */
static ucs_status_t mlx5_send(uct_conn_t *super, unsigned type, uint64_t imm, const void *payload,
                              size_t length)
{
    rc_conn_t *conn = rc_get_conn(super);

    if (ucs_unlikely(length > UCS_COPY_TINY || conn->head == conn->reserved_end))
        return send_any_length(super, type, imm, payload, length);
    return send_block(get_mlx5_conn(conn), type, imm, payload, length);
}

/* Returns the opcode. All but 64-bit add and compare-and-swap are made of the masked forms. */
static uint32_t add_atomic(uct_mlx5_wqe_t *wqe, const rc_wr_t *wr)
{
    ucs_atomic_op_t op = wr->atomic;
    uint64_t operand = wr->operand, all_bits = UINT64_MAX;
    unsigned width = wr->length;
    bool is_64_bit = width == sizeof(uint64_t), is_cswap = op == UCS_ATOMIC_CSWAP;

    if (is_64_bit && (op == UCS_ATOMIC_ADD || is_cswap)) {
        uct_mlx5_wqe_atomic(wqe, operand, is_cswap ? wr->compare : 0);
        return is_cswap ? UCT_MLX5_OP_CSWAP : UCT_MLX5_OP_FADD;
    }
    if (op == UCS_ATOMIC_ADD || op == UCS_ATOMIC_XOR) {
        uct_mlx5_wqe_masked_fadd(wqe, width, operand, op == UCS_ATOMIC_XOR ? all_bits : 0);
        return is_64_bit ? UCT_MLX5_OP_MASKED_FADD64 : UCT_MLX5_OP_MASKED_FADD32;
    }
    uint64_t swap_mask = op == UCS_ATOMIC_AND ? ~operand : op == UCS_ATOMIC_OR ? operand : all_bits;
    uct_mlx5_wqe_masked_cswap(wqe, width, operand, is_cswap ? wr->compare : 0, swap_mask,
                              is_cswap ? all_bits : 0);
    return is_64_bit ? UCT_MLX5_OP_MASKED_CSWAP64 : UCT_MLX5_OP_MASKED_CSWAP32;
}

static unsigned mlx5_post(rc_conn_t *super, const rc_wr_t *wr)
{
    static const uint32_t opcodes[] = {[RC_SEND] = UCT_MLX5_OP_SEND_IMM,
                                       [RC_WRITE] = UCT_MLX5_OP_WRITE,
                                       [RC_READ] = UCT_MLX5_OP_READ};
    mlx5_conn_t *conn = get_mlx5_conn(super);
    uct_mlx5_wqe_t wqe = begin_wqe(conn);
    uint32_t flags =
        (wr->is_signaled ? UCT_MLX5_SIGNALLED : 0) | (wr->is_fenced ? UCT_MLX5_FENCED : 0);

    if (wr->opcode != RC_SEND)
        uct_mlx5_wqe_remote(&wqe, wr->address, wr->remote_key);
    uint32_t opcode = wr->opcode == RC_ATOMIC ? add_atomic(&wqe, wr) : opcodes[wr->opcode];
    if (!wr->is_inline)
        uct_mlx5_wqe_data(&wqe, (uintptr_t)wr->data, wr->length, wr->local_key);
    else if (wr->opcode == RC_SEND)
        add_frame(&wqe, wr->imm, wr->data, wr->length);
    else
        uct_mlx5_wqe_inline(&wqe, wr->data, wr->length);

    uint32_t block_count = uct_mlx5_blocks(wqe.length);
    ring_doorbell(conn, &wqe, uct_mlx5_wqe_finish(&wqe, opcode, conn->qpn, flags, wr->wr_imm_data),
                  block_count, block_count * UCT_MLX5_BLOCK <= conn->bf_size);
    return block_count;
}

/* The CQE is valid until release_cqes. Returns the second half of a 128-byte CQE. */
static UCS_F_ALWAYS_INLINE struct mlx5_cqe64 *get_next_cqe(mlx5_cq_t *cq)
{
    const struct mlx5dv_cq *queue = &cq->queue;
    size_t end = (size_t)((cq->consumer_index & (queue->cqe_cnt - 1)) + 1) * queue->cqe_size;
    struct mlx5_cqe64 *cqe = (struct mlx5_cqe64 *)((char *)queue->buf + end) - 1;

    if (!uct_mlx5_cqe_is_new(*(volatile uint8_t *)&cqe->op_own, cq->consumer_index, queue->cqe_cnt))
        return nullptr;
    fence_after_nic_write();
    cq->consumer_index++;
    return cqe;
}

static inline void release_cqes(mlx5_cq_t *cq)
{
    fence_before_nic_read();
    ((volatile uint32_t *)cq->queue.dbrec)[CQ_DBREC_CONSUMER_INDEX] =
        htobe32(cq->consumer_index & MASK_24_BITS);
}

static enum ibv_wc_status translate_syndrome(uint8_t syndrome)
{
    static const uint8_t statuses[UINT8_MAX + 1] = {
        [MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR] = IBV_WC_LOC_LEN_ERR,
        [MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR] = IBV_WC_LOC_QP_OP_ERR,
        [MLX5_CQE_SYNDROME_LOCAL_PROT_ERR] = IBV_WC_LOC_PROT_ERR,
        [MLX5_CQE_SYNDROME_WR_FLUSH_ERR] = IBV_WC_WR_FLUSH_ERR,
        [MLX5_CQE_SYNDROME_BAD_RESP_ERR] = IBV_WC_BAD_RESP_ERR,
        [MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR] = IBV_WC_LOC_ACCESS_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR] = IBV_WC_REM_INV_REQ_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR] = IBV_WC_REM_ACCESS_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_OP_ERR] = IBV_WC_REM_OP_ERR,
        [MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR] = IBV_WC_RETRY_EXC_ERR,
        [MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR] = IBV_WC_RNR_RETRY_EXC_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR] = IBV_WC_REM_ABORT_ERR};
    return statuses[syndrome] ? statuses[syndrome] : IBV_WC_GENERAL_ERR;
}

static bool mlx5_poll_tx(rc_iface_t *iface, uint32_t *qpn, enum ibv_wc_status *status)
{
    struct mlx5_cqe64 *cqe = get_next_cqe(&get_mlx5_iface(iface)->tx_cq);
    if (!cqe)
        return false;

    *qpn = be32toh(cqe->sop_drop_qpn) & MASK_24_BITS;
    *status = mlx5dv_get_cqe_opcode(cqe) == MLX5_CQE_REQ
                  ? IBV_WC_SUCCESS
                  : translate_syndrome(((struct mlx5_err_cqe *)cqe)->syndrome);
    release_cqes(&get_mlx5_iface(iface)->tx_cq);
    return true;
}

static UCS_F_ALWAYS_INLINE bool mlx5_poll_rx(rc_iface_t *iface, rc_rx_wc_t *rx_wc)
{
    struct mlx5_cqe64 *cqe = get_next_cqe(&get_mlx5_iface(iface)->rx_cq);
    if (!cqe)
        return false;

    *rx_wc = (rc_rx_wc_t){.qpn = be32toh(cqe->sop_drop_qpn) & MASK_24_BITS,
                          .wr_imm_data = be32toh(cqe->imm_inval_pkey),
                          .length = be32toh(cqe->byte_cnt),
                          .buffer_index = be16toh(cqe->wqe_counter)};
    if (ucs_unlikely(mlx5dv_get_cqe_opcode(cqe) != MLX5_CQE_RESP_SEND_IMM))
        return true;
    /* The NIC scatters a short message into the CQE, and leaves the buffer unwritten. */
    if (cqe->op_own & MLX5_INLINE_SCATTER_32)
        rx_wc->data = (char *)cqe;
    else if (cqe->op_own & MLX5_INLINE_SCATTER_64)
        rx_wc->data = (char *)(cqe - 1);
    else
        rx_wc->data = rc_get_buffer(iface, rx_wc->buffer_index);
    return true;
}

static inline srq_wqe_t *get_srq_wqe(const mlx5_iface_t *iface, uint32_t buffer_index)
{
    return (srq_wqe_t *)((char *)iface->srq.buf + (size_t)buffer_index * iface->srq.stride);
}

/* The SRQ is a linked list, whose tail WQE is not yet posted. */
static UCS_F_ALWAYS_INLINE void mlx5_repost(rc_iface_t *super, uint32_t buffer_index)
{
    mlx5_iface_t *iface = get_mlx5_iface(super);

    get_srq_wqe(iface, iface->srq.tail)->next.next_wqe_index = htobe16(buffer_index);
    iface->srq.tail = buffer_index;
    release_cqes(&iface->rx_cq);
    *(volatile uint32_t *)iface->srq.dbrec = htobe32(++iface->srq_counter);
}

static unsigned mlx5_poll(ucs_poller_t *poller)
{
    return rc_poll_iface(poller, mlx5_poll_rx, mlx5_repost);
}

/* ibv_req_notify_cq would use libmlx5's consumer index, which never advances. */
static void arm_cq(const mlx5_cq_t *cq, const struct ibv_cq *handle)
{
    uint32_t command = (handle->comp_events_completed & 3) << 28 | MLX5_CQ_DB_REQ_NOT |
                       (cq->consumer_index & MASK_24_BITS);

    ((volatile uint32_t *)cq->queue.dbrec)[CQ_DBREC_ARM] = htobe32(command);
    flush_stores(); /* the NIC may read the doorbell record after the doorbell */
    *(volatile uint64_t *)((char *)cq->queue.cq_uar + MLX5_CQ_DOORBELL) =
        uct_mlx5_pair(command, cq->queue.cqn);
    flush_stores();
}

static void mlx5_request_notify(rc_iface_t *iface)
{
    arm_cq(&get_mlx5_iface(iface)->tx_cq, iface->send_cq);
    arm_cq(&get_mlx5_iface(iface)->rx_cq, iface->recv_cq);
}

static bool mlx5_init_queues(rc_iface_t *super)
{
    mlx5_iface_t *iface = get_mlx5_iface(super);
    struct mlx5dv_obj tx_objects = {.cq = {.in = super->send_cq, .out = &iface->tx_cq.queue}};
    struct mlx5dv_obj rx_objects = {.cq = {.in = super->recv_cq, .out = &iface->rx_cq.queue},
                                    .srq = {.in = super->srq, .out = &iface->srq}};

    if ((errno = uct_ibv.mlx5dv_init_obj(&tx_objects, MLX5DV_OBJ_CQ)) ||
        (errno = uct_ibv.mlx5dv_init_obj(&rx_objects, MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ)))
        return false;

    iface->srq.tail = 0;
    for (uint32_t buffer_index = 0; buffer_index < super->rx_depth; buffer_index++) {
        mlx5dv_set_data_seg(&get_srq_wqe(iface, buffer_index)->data, RC_IMM_SIZE + RC_MAX_FRAME,
                            super->buffers->lkey, (uintptr_t)rc_get_buffer(super, buffer_index));
        if (buffer_index > 0)
            mlx5_repost(super, buffer_index);
    }
    return true;
}

static bool mlx5_init_qp(rc_conn_t *super)
{
    mlx5_conn_t *conn = get_mlx5_conn(super);
    struct mlx5dv_qp qp = {};
    struct mlx5dv_obj object = {.qp = {.in = super->qp, .out = &qp}};

    if ((errno = uct_ibv.mlx5dv_init_obj(&object, MLX5DV_OBJ_QP)))
        return false;
    conn->empty_wqe = uct_mlx5_wqe_begin(qp.sq.buf, qp.sq.wqe_cnt, 0);
    conn->qpn = super->qp->qp_num;
    conn->dbrec = &qp.dbrec[MLX5_SND_DBR];
    conn->doorbell = qp.bf.reg;
    /* Other threads may be writing to a shared register, where only single stores are safe. */
    conn->bf_size = rc_conn_get_iface(super)->thread_domain ? qp.bf.size : 0;
    super->slot_count = ucs_min(qp.sq.wqe_cnt, MAX_BLOCKS);
    if (conn->bf_size >= UCT_MLX5_BLOCK)
        super->super.ops.send = mlx5_send;
    return true;
}

static const rc_driver_t driver = {.tl = &uct_rc_mlx5_tl,
                                   .is_mlx5 = true,
                                   .iface_size = sizeof(mlx5_iface_t),
                                   .conn_size = sizeof(mlx5_conn_t),
                                   .max_send_wr = MAX_SEND_WR,
                                   .poll = mlx5_poll,
                                   .init_queues = mlx5_init_queues,
                                   .init_qp = mlx5_init_qp,
                                   .post = mlx5_post,
                                   .poll_tx = mlx5_poll_tx,
                                   .poll_rx = mlx5_poll_rx,
                                   .repost = mlx5_repost,
                                   .request_notify = mlx5_request_notify};

static ucs_status_t mlx5_open(const uct_tl_iface_params_t *params, uct_tl_iface_t **iface_p)
{
    return rc_open(&driver, params, iface_p);
}

const uct_tl_t uct_rc_mlx5_tl = {.name = "rc_mlx5",
                                 .aliases = "rc_mlx5 rc_x rc ib",
                                 .wire_id = 5,
                                 .reach = UCT_REACH_NETWORK,
                                 .latency = 1e-6,
                                 .bandwidth = 12e9,
                                 .settings = &uct_ib_settings,
                                 .list_devices = uct_ib_list_mlx5_ports,
                                 .open = mlx5_open,
                                 .close = rc_close,
                                 .is_reachable = rc_is_reachable,
                                 .connect = rc_connect,
                                 .open_domain = uct_ib_open_mlx5_domain,
                                 .device_queue_ops = &uct_mlx5_device_queue_ops};
