/* QP state transitions, and the attributes that each accepts. */
#include "model.h"

typedef struct {
    enum ibv_qp_type type;
    enum ibv_qp_state from, to;
    uint32_t required, optional;
} transition_t;

constexpr int RC_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr int RC_RTR = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr int RC_RTS =
    IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
constexpr int RC_RUNNING = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
constexpr int UD_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
constexpr int UD_RUNNING = IBV_QP_CUR_STATE | IBV_QP_QKEY;

static const transition_t transitions[] = {
    {IBV_QPT_RC, IBV_QPS_RESET, IBV_QPS_INIT, RC_INIT, 0},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_INIT, 0, RC_INIT},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR, RC_RTR, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPT_RC, IBV_QPS_RTR, IBV_QPS_RTS, RC_RTS, RC_RUNNING},
    {IBV_QPT_RC, IBV_QPS_RTS, IBV_QPS_RTS, 0, RC_RUNNING},
    {IBV_QPT_UD, IBV_QPS_RESET, IBV_QPS_INIT, UD_INIT, 0},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_INIT, 0, UD_INIT},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, UD_RUNNING},
    {IBV_QPT_UD, IBV_QPS_RTS, IBV_QPS_RTS, 0, UD_RUNNING},
};

static bool is_valid_transition(const qp_t *qp, enum ibv_qp_state to, uint32_t mask)
{
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR)
        return mask == 0 && (to == IBV_QPS_RESET || qp->attr.qp_state != IBV_QPS_RESET);
    for (const transition_t *transition = transitions;
         transition < transitions + sizeof(transitions) / sizeof(*transitions); transition++) {
        if (transition->type == qp->type && transition->from == qp->attr.qp_state &&
            transition->to == to)
            return (mask & ~transition->optional) == transition->required;
    }
    return false;
}

static struct ib_uverbs_query_qp_resp merge_attributes(struct ib_uverbs_query_qp_resp attr,
                                                       const struct ib_uverbs_modify_qp *request)
{
#define COPY_IF_SET(bit, field) \
    attr.field = request->attr_mask & (bit) ? request->field : attr.field
    COPY_IF_SET(IBV_QP_ACCESS_FLAGS, qp_access_flags);
    COPY_IF_SET(IBV_QP_PKEY_INDEX, pkey_index);
    COPY_IF_SET(IBV_QP_PORT, port_num);
    COPY_IF_SET(IBV_QP_QKEY, qkey);
    COPY_IF_SET(IBV_QP_AV, dest);
    COPY_IF_SET(IBV_QP_PATH_MTU, path_mtu);
    COPY_IF_SET(IBV_QP_TIMEOUT, timeout);
    COPY_IF_SET(IBV_QP_RETRY_CNT, retry_cnt);
    COPY_IF_SET(IBV_QP_RNR_RETRY, rnr_retry);
    COPY_IF_SET(IBV_QP_RQ_PSN, rq_psn);
    COPY_IF_SET(IBV_QP_SQ_PSN, sq_psn);
    COPY_IF_SET(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
    COPY_IF_SET(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    COPY_IF_SET(IBV_QP_MIN_RNR_TIMER, min_rnr_timer);
    COPY_IF_SET(IBV_QP_DEST_QPN, dest_qp_num);
#undef COPY_IF_SET
    attr.rq_psn &= 0xffffff;
    attr.sq_psn &= 0xffffff;
    return attr;
}

static bool is_in_range(const struct ib_uverbs_query_qp_resp *attr, uint32_t mask)
{
    if (mask & IBV_QP_AV && (attr->dest.port_num != 1 ||
                             !port_is_valid_source(attr->dest.is_global, attr->dest.sgid_index) ||
                             attr->path_mtu < IBV_MTU_256 || attr->path_mtu > IBV_MTU_4096))
        return false;
    return (!(mask & IBV_QP_PORT) || attr->port_num == 1) && attr->pkey_index == 0 &&
           attr->timeout < 32 && attr->min_rnr_timer < 32 && attr->retry_cnt < 8 &&
           attr->rnr_retry < 8 && attr->max_rd_atomic <= MAX_RD_ATOMIC &&
           attr->max_dest_rd_atomic <= MAX_RD_ATOMIC;
}

/* qp_execute flushes the send queue. */
void qp_fail(qp_t *qp)
{
    if (qp->attr.qp_state == IBV_QPS_ERR)
        return;
    qp->attr.qp_state = IBV_QPS_ERR;
    receive_flush(qp);
    if (qp->srq)
        event_post_async(&qp->super, IBV_EVENT_QP_LAST_WQE_REACHED);
}

static void reset_qp(qp_t *qp)
{
    sq_t *sq = &qp->sq;

    qp_check_doorbell(qp, true);
    *sq = (sq_t){.buffer = sq->buffer, .dbrec = sq->dbrec, .size = sq->size, .copy = sq->copy};
    qp->rq.consumed = 0;
    qp->rq.is_corrupt = false;
}

int qp_modify(qp_t *qp, const struct ib_uverbs_modify_qp *request)
{
    uint32_t mask = request->attr_mask & ~IBV_QP_STATE;
    enum ibv_qp_state to =
        request->attr_mask & IBV_QP_STATE ? request->qp_state : qp->attr.qp_state;
    struct ib_uverbs_query_qp_resp attr = merge_attributes(qp->attr, request);

    if (!is_valid_transition(qp, to, mask) || !is_in_range(&attr, mask))
        return EINVAL;
    qp->revoked_access = (qp->revoked_access | qp->attr.qp_access_flags) & ~attr.qp_access_flags;
    qp->attr = attr;
    if (to == IBV_QPS_ERR)
        qp_fail(qp);
    if (to == IBV_QPS_RESET)
        reset_qp(qp);
    qp->attr.qp_state = to;
    return 0;
}
