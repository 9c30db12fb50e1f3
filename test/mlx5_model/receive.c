/* Receive queues: a queue pair's own ring, or a shared queue's linked list. */
#include "model.h"

static object_t *get_rq_object(qp_t *qp)
{
    return qp->srq ? &qp->srq->super : &qp->super;
}

static rq_t *get_rq(qp_t *qp)
{
    return qp->srq ? &qp->srq->queue : &qp->rq;
}

static unsigned count_posted(qp_t *qp)
{
    rq_t *queue = get_rq(qp);
    uint32_t posted;

    if (queue->size == 0 || queue->is_corrupt ||
        !memory_read_counter(qp->super.client, queue->dbrec, &posted))
        return 0;

    /* A list's last entry is never posted. */
    uint16_t count = posted - queue->consumed;
    uint32_t capacity = queue->size - (qp->srq ? 1 : 0);
    if (count <= capacity)
        return count;
    report_violation(get_rq_object(qp), "receive queue overrun: %u posted, capacity %u", count,
                     capacity);
    queue->is_corrupt = true;
    return 0;
}

bool receive_is_posted(qp_t *qp)
{
    return count_posted(qp) > 0;
}

static bool advance_srq_head(qp_t *qp, const struct mlx5_wqe_srq_next_seg *header)
{
    srq_t *srq = qp->srq;
    uint16_t next = be16toh(header->next_wqe_index);

    if (next >= srq->queue.size || next == srq->queue.head) {
        report_violation(&srq->super, "malformed WQE: entry %u of %u names entry %u as the next",
                         srq->queue.head, srq->queue.size, next);
        return false;
    }
    srq->queue.head = next;
    if (srq->limit && count_posted(qp) < srq->limit) {
        srq->limit = 0;
        event_post_async(&srq->super, IBV_EVENT_SRQ_LIMIT_REACHED);
    }
    return true;
}

/* Consumes the next receive WQE and resolves its first `length` bytes into `span`. Returns 0 or
 * a syndrome. */
uint8_t receive_consume(qp_t *qp, size_t length, uint16_t *slot, span_t *span)
{
    rq_t *queue = get_rq(qp);
    struct mlx5_wqe_data_seg segments[MAX_SEGMENTS];

    *slot = qp->srq ? queue->head : queue->consumed;
    queue->consumed++;
    if (!memory_read(qp->super.client,
                     queue->buffer + (uint64_t)(*slot % queue->size) * queue->stride, segments,
                     queue->stride) ||
        (qp->srq && !advance_srq_head(qp, (const void *)segments)))
        return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;

    for (unsigned i = qp->srq ? 1 : 0; i < queue->stride / SEGMENT_SIZE && span->length < length;
         i++) {
        uint32_t lkey = be32toh(segments[i].lkey);
        size_t segment_length = be32toh(segments[i].byte_count) ?: 1UL << 31;

        if (lkey == MLX5_INVALID_LKEY)
            break;
        if (!memory_resolve(get_rq_object(qp), lkey, be64toh(segments[i].addr),
                            MIN(segment_length, length - span->length), IBV_ACCESS_LOCAL_WRITE,
                            span))
            return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    }
    if (span->length == length)
        return 0;
    report_violation(&qp->super, "a receive buffer of %zu bytes got %zu", span->length, length);
    return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
}

void receive_flush(qp_t *qp)
{
    for (unsigned remaining = qp->srq ? 0 : count_posted(qp); remaining > 0; remaining--)
        complete_receive_error(qp, qp->rq.consumed++, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
}
