/* Completion queue entries, and the events that they raise. */
#include "model.h"

constexpr int INDEX_MASK = 0xffffff;
constexpr int CQE_SOLICITED = 1 << 1;
constexpr int CQE_HAS_GRH = 1 << 28;

/* A 128-byte entry. A 64-byte one is its second half. */
typedef struct {
    uint8_t first_half[64];
    union {
        struct mlx5_cqe64 cqe;
        struct mlx5_err_cqe error;
    };
} entry_t;

/* cq->arm holds a two-bit sequence number, which the client increments for each event that it
 * reads, and a consumer index. Any CQE past that index raises the event, even one written before
 * the arm. */
static void raise_event_if_armed(cq_t *cq)
{
    if (!cq->channel || cq->arm >> 28 != (cq->events & 3))
        return;

    uint32_t new_count = (cq->produced - cq->arm) & INDEX_MASK;
    uint32_t unsolicited_count =
        cq->arm & MLX5_CQ_DB_REQ_NOT_SOL ? cq->produced - cq->solicited : 0;
    if (new_count > unsolicited_count)
        event_post_completion(cq);
}

void cq_read_arm(cq_t *cq)
{
    if (cq->channel && memory_read_counter(cq->super.client, cq->dbrec + 4, &cq->arm))
        raise_event_if_armed(cq);
}

static bool is_full(const cq_t *cq)
{
    return ((cq->produced - cq->consumed) & INDEX_MASK) >= cq->size;
}

static bool check_cq_space(cq_t *cq)
{
    if (cq->ignores_overrun || cq->overrun)
        return !cq->overrun;
    if (is_full(cq) && !memory_read_counter(cq->super.client, cq->dbrec, &cq->consumed))
        return false;
    if (is_full(cq)) {
        report_violation(&cq->super,
                         "completion queue overrun: %u entries, consumer index %u of %u", cq->size,
                         cq->consumed, cq->produced & INDEX_MASK);
        event_post_async(&cq->super, IBV_EVENT_CQ_ERR);
        cq->overrun = true;
    }
    return !cq->overrun;
}

static void push_cqe(cq_t *cq, const qp_t *qp, entry_t *entry, uint8_t opcode, uint16_t counter)
{
    if (!check_cq_space(cq))
        return;

    entry->cqe.srqn_uidx = htobe32(qp->user_index);
    entry->cqe.sop_drop_qpn |= htobe32(qp->super.id);
    entry->cqe.wqe_counter = htobe16(counter);
    entry->cqe.op_own |= opcode << 4 | !!(cq->produced & cq->size);
    memory_publish(cq->super.client,
                   cq->buffer + (uint64_t)(cq->produced % cq->size) * cq->entry_size,
                   (uint8_t *)(entry + 1) - cq->entry_size, cq->entry_size);
    cq->produced++;
    if (entry->cqe.op_own & CQE_SOLICITED || opcode >= MLX5_CQE_REQ_ERR)
        cq->solicited = cq->produced;
    raise_event_if_armed(cq);
}

/* Whether `length` bytes can be scattered to the CQE instead of the posted buffer. */
bool cq_can_scatter(const cq_t *cq, size_t length)
{
    return length > 0 && length <= cq->entry_size / 2;
}

static void set_payload(entry_t *entry, size_t length, const void *scattered)
{
    entry->cqe.byte_cnt = htobe32(length);
    if (!scattered)
        return;
    memcpy(length <= 32 ? (void *)&entry->cqe : entry->first_half, scattered, length);
    entry->cqe.op_own |= length <= 32 ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
}

static void push_send_cqe(qp_t *qp, const wqe_t *wqe, entry_t *entry, uint8_t opcode)
{
    qp->sq.retired = wqe->index + wqe->blocks;
    entry->cqe.sop_drop_qpn = htobe32((uint32_t)wqe->opcode << 24);
    push_cqe(qp->send_cq, qp, entry, opcode, wqe->index);
}

void complete_send(qp_t *qp, const wqe_t *wqe, const void *scattered)
{
    entry_t entry = {};

    set_payload(&entry, wqe->length, scattered);
    push_send_cqe(qp, wqe, &entry, MLX5_CQE_REQ);
}

void complete_send_error(qp_t *qp, const wqe_t *wqe, uint8_t syndrome)
{
    push_send_cqe(qp, wqe, &(entry_t){.error.syndrome = syndrome}, MLX5_CQE_REQ_ERR);
}

void complete_receive(qp_t *qp, uint16_t slot, const qp_t *sender, const wqe_t *wqe, size_t length,
                      const void *scattered)
{
    uint8_t opcode = wqe->opcode == MLX5_OPCODE_SEND       ? MLX5_CQE_RESP_SEND
                     : wqe->opcode == MLX5_OPCODE_SEND_IMM ? MLX5_CQE_RESP_SEND_IMM
                                                           : MLX5_CQE_RESP_WR_IMM;
    entry_t entry = {};

    entry.cqe.slid = htobe16(port_get_lid());
    entry.cqe.flags_rqpn =
        htobe32((wqe->path.is_global ? CQE_HAS_GRH : 0) | wqe->path.sl << 24 | sender->super.id);
    entry.cqe.imm_inval_pkey = opcode == MLX5_CQE_RESP_SEND ? 0 : wqe->immediate;
    entry.cqe.op_own = wqe->flags & MLX5_WQE_CTRL_SOLICITED ? CQE_SOLICITED : 0;
    set_payload(&entry, length, scattered);
    push_cqe(qp->recv_cq, qp, &entry, opcode, slot);
}

void complete_receive_error(qp_t *qp, uint16_t slot, uint8_t syndrome)
{
    push_cqe(qp->recv_cq, qp, &(entry_t){.error.syndrome = syndrome}, MLX5_CQE_RESP_ERR, slot);
}
