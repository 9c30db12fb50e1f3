/* Executes a send queue's WQEs in order, each to completion, as both requester and responder. */
#include "model.h"

#include <err.h>
#include <stdlib.h>

/* Retries to a dead peer end sooner than on an HCA, to keep tests short. */
constexpr uint64_t DEAD_PEER_TIMEOUT = 20 * MSEC;

/* The result of a WQE is one of these values, or an error syndrome. */
constexpr int DONE = 0;
constexpr int NO_RESPONSE = -1;
constexpr int RECEIVER_NOT_READY = -2;

constexpr int GRH_SIZE = sizeof(struct ibv_grh);
constexpr int RETRY_FOREVER = 7;

/* Returns the buffer for the current message, preceded by space for a GRH. */
static uint8_t *get_message_buffer(size_t length)
{
    static uint8_t *buffer;
    static size_t size;

    if (!buffer || length > size) {
        free(buffer);
        size = MAX(length, 2 * size);
        buffer = allocate_zeroed(GRH_SIZE + size);
    }
    return buffer + GRH_SIZE;
}

static bool gather_payload(qp_t *qp, const wqe_t *wqe, uint8_t *dest)
{
    for (const wqe_data_t *data = wqe->data; data < wqe->data + wqe->count; data++) {
        span_t span = {};

        if (data->bytes)
            memcpy(dest, data->bytes, data->length);
        else if (!memory_resolve(&qp->super, data->lkey, data->address, data->length, 0, &span) ||
                 !span_read(&span, dest))
            return false;
        dest += data->length;
    }
    return true;
}

static bool is_signalled(const wqe_t *wqe)
{
    return wqe->flags & MLX5_WQE_CTRL_CQ_UPDATE;
}

static bool has_response(const wqe_t *wqe)
{
    return wqe->opcode == MLX5_OPCODE_RDMA_READ || wqe->atomic.size;
}

static bool is_response_scattered(const qp_t *qp, const wqe_t *wqe)
{
    return has_response(wqe) && qp->scatters_responses && is_signalled(wqe) &&
           cq_can_scatter(qp->send_cq, wqe->length);
}

static int store_response(qp_t *qp, const wqe_t *wqe, const uint8_t *response)
{
    span_t span = {};

    for (const wqe_data_t *data = wqe->data; data < wqe->data + wqe->count; data++) {
        if (!memory_resolve(&qp->super, data->lkey, data->address, data->length,
                            IBV_ACCESS_LOCAL_WRITE, &span))
            return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    }
    return is_response_scattered(qp, wqe) || span_write(&span, response)
               ? DONE
               : MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
}

/* Consumes one of the peer's receives. A write with immediate data stores nothing in it. */
static int deliver_message(qp_t *peer, const qp_t *sender, const wqe_t *wqe, const uint8_t *message,
                           size_t length)
{
    bool scattered = message && peer->scatters_receives && cq_can_scatter(peer->recv_cq, length);
    span_t span = {};
    uint16_t slot;
    uint8_t syndrome = receive_consume(peer, message ? length : 0, &slot, &span);

    if (!syndrome && !scattered && !span_write(&span, message))
        syndrome = MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    if (!syndrome) {
        complete_receive(peer, slot, sender, wqe, length, scattered ? message : nullptr);
        return DONE;
    }
    complete_receive_error(peer, slot, syndrome);
    qp_fail(peer);
    return syndrome == MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR ? MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR
                                                          : MLX5_CQE_SYNDROME_REMOTE_OP_ERR;
}

/* An empty read or write checks no key. */
static bool resolve_remote_range(qp_t *peer, const wqe_t *wqe, unsigned access, span_t *span)
{
    if (peer->revoked_access & access) /* deliberate, so no violation */
        return false;
    if (!(peer->attr.qp_access_flags & access) ||
        (has_response(wqe) && peer->attr.max_dest_rd_atomic == 0)) {
        report_violation(&peer->super, "qp_access_flags or max_dest_rd_atomic forbid opcode %#x",
                         wqe->opcode);
        return false;
    }
    return wqe->length == 0 ||
           memory_resolve(&peer->super, wqe->rkey, wqe->remote_address, wqe->length, access, span);
}

static uint64_t compute_atomic_result(const wqe_t *wqe, uint64_t old)
{
    uint64_t value = wqe->atomic.value;
    uint64_t mask = wqe->atomic.mask;

    if (wqe->opcode == MLX5_OPCODE_ATOMIC_FA || wqe->opcode == MLX5_OPCODE_ATOMIC_MASKED_FA)
        return ((old & ~mask) + (value & ~mask)) ^ ((old ^ value) & mask);
    if ((old ^ wqe->atomic.compare) & wqe->atomic.compare_mask)
        return old;
    return (old & ~mask) | (value & mask);
}

/* As on an HCA, the operation is atomic with respect to other WQEs but not to a CPU. */
static bool apply_atomic(const wqe_t *wqe, const span_t *target, uint8_t *response)
{
    uint64_t old = 0;

    if (!span_read(target, &old))
        return false;

    uint64_t result = compute_atomic_result(wqe, old);
    uint64_t response_value = wqe->atomic.size == 4 ? htobe32(old) : old;
    memcpy(response, &response_value, wqe->atomic.size);
    return result == old || span_write(target, &result);
}

static bool access_memory(qp_t *peer, const wqe_t *wqe, uint8_t *data)
{
    span_t target = {};

    if (wqe->atomic.size)
        return resolve_remote_range(peer, wqe, IBV_ACCESS_REMOTE_ATOMIC, &target) &&
               apply_atomic(wqe, &target, data);
    if (wqe->opcode == MLX5_OPCODE_RDMA_READ)
        return resolve_remote_range(peer, wqe, IBV_ACCESS_REMOTE_READ, &target) &&
               span_read(&target, data);
    return resolve_remote_range(peer, wqe, IBV_ACCESS_REMOTE_WRITE, &target) &&
           span_write(&target, data);
}

static bool is_dead(const qp_t *peer)
{
    return !peer || peer->super.client->is_disconnected || peer->attr.qp_state == IBV_QPS_ERR;
}

static bool can_receive(const qp_t *peer, enum ibv_qp_type type, const path_t *path)
{
    return port_is_reachable(path) && !is_dead(peer) && peer->type == type &&
           peer->attr.qp_state >= IBV_QPS_RTR;
}

/* Each QP must name the other as its destination, with the same RoCE version. */
static bool is_connected(const qp_t *qp, const qp_t *peer)
{
    return can_receive(peer, IBV_QPT_RC, &qp->attr.dest) && port_is_reachable(&peer->attr.dest) &&
           (!model.roce || peer->attr.dest.sgid_index == qp->attr.dest.sgid_index) &&
           peer->attr.dest_qp_num == qp->super.id && peer->attr.rq_psn == qp->attr.sq_psn;
}

static int execute_rc_request(qp_t *qp, qp_t *peer, const wqe_t *wqe)
{
    bool is_send = wqe->opcode == MLX5_OPCODE_SEND || wqe->opcode == MLX5_OPCODE_SEND_IMM;
    bool consumes_receive = is_send || wqe->opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
    uint8_t *data = get_message_buffer(wqe->length);

    if (!is_connected(qp, peer))
        return NO_RESPONSE;
    if (consumes_receive && !receive_is_posted(peer))
        return RECEIVER_NOT_READY;
    if (!has_response(wqe) && !gather_payload(qp, wqe, data))
        return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    if (!is_send && !access_memory(peer, wqe, data)) {
        event_post_async(&peer->super, IBV_EVENT_QP_ACCESS_ERR);
        qp_fail(peer);
        return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
    }
    if (has_response(wqe))
        return store_response(qp, wqe, data);
    return consumes_receive ? deliver_message(peer, qp, wqe, is_send ? data : nullptr, wqe->length)
                            : DONE;
}

/* The codes run 10, 20, 30, 40, 60, 80, 120 us and so on; 0 comes after 31. */
static uint64_t get_rnr_delay(unsigned code)
{
    if (code == 1)
        return 10000;
    return (code % 2 ? UINT64_C(15000) : UINT64_C(10000)) << (code ?: 32) / 2;
}

static uint64_t get_retry_timeout(const qp_t *qp, const qp_t *peer, int stall_reason)
{
    if (stall_reason == RECEIVER_NOT_READY)
        return qp->attr.rnr_retry == RETRY_FOREVER
                   ? UINT64_MAX
                   : qp->attr.rnr_retry * get_rnr_delay(peer->attr.min_rnr_timer);
    if (qp->attr.timeout == 0)
        return UINT64_MAX;

    uint64_t timeout = (UINT64_C(4096) << qp->attr.timeout) * (qp->attr.retry_cnt + 1);
    return is_dead(peer) ? MIN(timeout, DEAD_PEER_TIMEOUT) : timeout;
}

static int execute_reliable(qp_t *qp, const wqe_t *wqe)
{
    qp_t *peer = object_find(qp->attr.dest_qp_num, KIND_QP);
    sq_t *sq = &qp->sq;

    if (has_response(wqe) && qp->attr.max_rd_atomic == 0) {
        report_violation(&qp->super, "a read or an atomic was posted with max_rd_atomic 0");
        return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    }
    if (model.fail_syndrome && !sq->stall_reason && model.fail_after-- == 0) {
        int syndrome = (int)model.fail_syndrome;
        model.fail_syndrome = model.fail_after = 0;
        return syndrome;
    }

    int result = execute_rc_request(qp, peer, wqe);
    if (result != DONE && peer && peer->super.client->is_disconnected)
        result = NO_RESPONSE;
    if (result >= DONE)
        return result;

    if (sq->stall_reason != result)
        sq->stalled_since = model.now;
    sq->stall_reason = result;
    if (model.now - sq->stalled_since < get_retry_timeout(qp, peer, result))
        return result;
    return result == RECEIVER_NOT_READY ? MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR
                                        : MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
}

static bool should_drop_datagram(void)
{
    static unsigned seed = 1;

    if (model.drop_next == 0)
        return (unsigned)rand_r(&seed) % 100 < model.drop_percent;
    model.drop_next--;
    return true;
}

static int execute_datagram(qp_t *qp, const wqe_t *wqe)
{
    qp_t *peer = object_find(wqe->dest_qp_num, KIND_QP);
    uint32_t qkey = wqe->qkey >> 31 ? qp->attr.qkey : wqe->qkey;
    uint8_t *data = get_message_buffer(wqe->length);

    if (!gather_payload(qp, wqe, data))
        return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    if (can_receive(peer, IBV_QPT_UD, &wqe->path) && peer->attr.qkey == qkey &&
        !should_drop_datagram() && receive_is_posted(peer)) {
        port_write_grh(&wqe->path, wqe->length, (struct ibv_grh *)(data - GRH_SIZE));
        deliver_message(peer, qp, wqe, data - GRH_SIZE, GRH_SIZE + wqe->length);
    } else if (model.trace) {
        warnx("QP %#x WQE %u is dropped", qp->super.id, wqe->index);
    }
    return DONE;
}

static int execute_wqe(qp_t *qp, wqe_t *wqe)
{
    if (qp->attr.qp_state == IBV_QPS_ERR)
        return MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
    if (qp->attr.qp_state != IBV_QPS_RTS) {
        report_violation(&qp->super, "a send was posted before the queue pair was ready to send");
        return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    }
    if (!wqe_parse(qp, wqe))
        return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    if (wqe->opcode == MLX5_OPCODE_NOP)
        return DONE;
    return qp->type == IBV_QPT_UD ? execute_datagram(qp, wqe) : execute_reliable(qp, wqe);
}

/* Returns whether any WQE completed. */
bool qp_execute(qp_t *qp)
{
    sq_t *sq = &qp->sq;
    uint16_t start = sq->executed;
    wqe_t wqe;

    while (sq->executed != sq->fetched && !qp->super.client->is_disconnected) {
        if (model.paused && qp->attr.qp_state != IBV_QPS_ERR)
            break;
        wqe_load(qp, sq->executed, &wqe);

        int result = execute_wqe(qp, &wqe);
        if (result < DONE)
            break;
        if (model.trace)
            warnx("process %d QP %#x WQE %u: opcode %#x, flags %#x, %zu bytes, syndrome %#x",
                  qp->super.client->pid, qp->super.id, wqe.index, wqe.opcode, wqe.flags, wqe.length,
                  result);
        sq->executed += wqe.blocks;
        sq->stall_reason = 0;
        if (result != DONE) {
            complete_send_error(qp, &wqe, result);
            qp_fail(qp);
        } else if (is_signalled(&wqe)) {
            complete_send(qp, &wqe,
                          is_response_scattered(qp, &wqe) ? get_message_buffer(0) : nullptr);
        }
    }
    return sq->executed != start;
}
