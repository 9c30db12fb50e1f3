/* RMA reads and writes, and the remote CQ data of writes and atomics. */
#include "fer_op.h"

constexpr unsigned CQ_DATA_AM_ID = 0;

/* The active message that follows a write or atomic with FI_REMOTE_CQ_DATA. The target validates
 * `range` as it validated the access, so that a rejected access produces no entry. */
typedef struct {
    struct fi_rma_iov range;
    uint64_t data, family;
} cq_data_msg_t;

static ucs_status_t handle_cq_data_msg(void *arg, const void *header, size_t header_length, void *,
                                       size_t, const ucp_am_recv_param_t *)
{
    fer_ep_t *ep = arg;
    cq_data_msg_t cq_data_msg;

    if (header_length != sizeof(cq_data_msg))
        return UCS_OK;
    memcpy(&cq_data_msg, header, sizeof(cq_data_msg));
    fer_lock_domain(ep->domain);
    bool allowed = !cq_data_msg.range.len || fer_mr_allows_write(ep->domain, &cq_data_msg.range);
    fer_unlock_domain(ep->domain);

    uint64_t flags =
        (cq_data_msg.family & (FI_RMA | FI_ATOMIC)) | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
    fer_op_t *op = allowed ? fer_op_create_unsolicited(ep, flags, FI_COMPLETION, nullptr) : nullptr;
    if (op) {
        op->entry.len = cq_data_msg.range.len;
        op->entry.data = cq_data_msg.data;
        op->is_counted = false;
        fer_op_complete_recv_part(op, UCS_OK);
    }
    return UCS_OK;
}

ucs_status_t fer_rma_set_am_handler(fer_ep_t *ep)
{
    return ucp_worker_set_am_recv_handler(
        ep->worker, &(ucp_am_handler_param_t){.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                            UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                            UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                              .id = CQ_DATA_AM_ID,
                                              .cb = handle_cq_data_msg,
                                              .arg = ep});
}

void fer_rma_send_cq_data(fer_op_t *op, ucp_ep_h peer, const struct fi_rma_iov *range,
                          uint64_t data)
{
    cq_data_msg_t cq_data_msg = {.range = *range, .data = data, .family = op->entry.flags};
    ucp_request_param_t param;

    fer_op_init_param(op, &param);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    param.flags = UCP_AM_SEND_FLAG_EAGER;
    fer_op_handle_post_result(op, ucp_am_send_nbx(peer, CQ_DATA_AM_ID, &cq_data_msg,
                                                  sizeof(cq_data_msg), nullptr, 0, &param));
}

static bool has_unreported_write(fer_ep_t *ep, ucp_ep_h peer)
{
    bool found = false;

    fer_lock_domain(ep->domain);
    ucs_list_for_each(fer_op_t, op, &ep->pending, link)
        found |= op->kind == FER_WRITE && !op->is_reported && op->peer == peer;
    fer_unlock_domain(ep->domain);
    return found;
}

static void complete_marker(void *request, ucs_status_t, void *ep)
{
    ucp_request_free(request);
    ((fer_ep_t *)ep)->marker_count--;
}

/* UCP delivers an active message after earlier puts. handle_cq_data_msg ignores the empty marker.
 */
void fer_rma_send_marker(fer_ep_t *ep, ucp_ep_h peer)
{
    ucp_request_param_t param = {.op_attr_mask =
                                     UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                 .cb.send = complete_marker,
                                 .user_data = ep};

    if (!peer || !has_unreported_write(ep, peer))
        return;
    ep->marker_count++;
    if (!UCS_PTR_IS_PTR(ucp_am_send_nbx(peer, CQ_DATA_AM_ID, nullptr, 0, nullptr, 0, &param)))
        ep->marker_count--;
}

static bool is_rma_queue_full(fer_ep_t *ep)
{
    fer_lock_domain(ep->domain);
    bool full = ep->rma_op_count >= FER_QUEUE_SIZE;
    fer_unlock_domain(ep->domain);
    return full;
}

int fer_rma_op_create(fer_ep_t *ep, fer_kind_t kind, uint64_t family, uint64_t flags,
                      const struct fi_msg_rma *msg, size_t inject_length, ucp_ep_h *peer_p,
                      fer_op_t **op_p)
{
    ucp_rkey_h rkey;
    int error = fer_ep_get_peer(ep, msg->addr, peer_p);

    if (error)
        return error;
    if (is_rma_queue_full(ep)) {
        ucp_worker_progress(ep->worker);
        return -FI_EAGAIN;
    }
    if ((error = fer_convert_status(ucpx_ep_rkey_expand(*peer_p, msg->rma_iov->key, &rkey))))
        return error;
    if (!(*op_p = fer_op_create(ep, kind, family | (kind == FER_READ ? FI_READ : FI_WRITE), flags,
                                msg->context, inject_length))) {
        ucp_rkey_destroy(rkey);
        return -FI_ENOMEM;
    }
    (*op_p)->rkey = rkey;
    (*op_p)->peer = *peer_p;
    (*op_p)->part_count += (flags & FI_REMOTE_CQ_DATA) != 0;
    return 0;
}

/* Only the target can validate a key, so every write completes on delivery. */
static ssize_t post_rma(struct fid_ep *fid, fer_kind_t kind, const struct fi_msg_rma *msg,
                        uint64_t flags)
{
    fer_ep_t *ep = fer_fid_to_ep(fid);
    fer_buffers_t buffers = {.iov = msg->msg_iov, .desc = msg->desc, .count = msg->iov_count};
    ucp_request_param_t param;
    ucp_ep_h peer;
    fer_op_t *op;
    void *buffer;
    size_t inject_length;

    int error = fer_check_transmit(ep, buffers, flags, &inject_length);
    if (error)
        return error;
    struct fi_rma_iov range = msg->rma_iov_count == 1 ? *msg->rma_iov : (struct fi_rma_iov){};
    if (msg->rma_iov_count != 1 || range.len < fer_get_total_length(buffers))
        return fer_fail(
            FI_EINVAL,
            "rma_iov_count is %zu and the remote length is %zu; expected 1 and at least %zu\n",
            msg->rma_iov_count, range.len, fer_get_total_length(buffers));
    if ((error = fer_rma_op_create(ep, kind, FI_RMA, flags, msg, inject_length, &peer, &op)))
        return error;

    fer_op_init_param(op, &param);
    size_t count = fer_op_prepare_buffers(op, buffers, flags, &buffer, &param);
    if (fer_op_abort_on_error(op))
        return 0;
    fer_op_handle_post_result(
        op, kind == FER_READ
                ? ucp_get_nbx(peer, buffer, count, range.addr, op->rkey, &param)
                : ucpx_put_delivered_nbx(peer, buffer, count, range.addr, op->rkey, &param));
    range.len = fer_get_total_length(buffers);
    if (flags & FI_REMOTE_CQ_DATA)
        fer_rma_send_cq_data(op, peer, &range, msg->data);
    return 0;
}

static ssize_t rma_readmsg(struct fid_ep *fid, const struct fi_msg_rma *msg, uint64_t flags)
{
    return post_rma(fid, FER_READ, msg, flags & ~(FI_INJECT | FI_REMOTE_CQ_DATA));
}

static ssize_t rma_writemsg(struct fid_ep *fid, const struct fi_msg_rma *msg, uint64_t flags)
{
    return post_rma(fid, FER_WRITE, msg, flags);
}

static ssize_t rma_readv(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count,
                         fi_addr_t source, uint64_t address, uint64_t key, void *context)
{
    struct fi_rma_iov range = {.addr = address, .len = SIZE_MAX, .key = key};
    return rma_readmsg(fid,
                       &(struct fi_msg_rma){.msg_iov = iov,
                                            .desc = desc,
                                            .iov_count = count,
                                            .addr = source,
                                            .rma_iov = &range,
                                            .rma_iov_count = 1,
                                            .context = context},
                       fer_fid_to_ep(fid)->tx.op_flags);
}

static ssize_t rma_read(struct fid_ep *fid, void *buffer, size_t length, void *desc,
                        fi_addr_t source, uint64_t address, uint64_t key, void *context)
{
    return rma_readv(fid, &(struct iovec){.iov_base = buffer, .iov_len = length}, &desc, 1, source,
                     address, key, context);
}

static ssize_t rma_writev(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count,
                          fi_addr_t target, uint64_t address, uint64_t key, void *context)
{
    struct fi_rma_iov range = {.addr = address, .len = SIZE_MAX, .key = key};
    return rma_writemsg(fid,
                        &(struct fi_msg_rma){.msg_iov = iov,
                                             .desc = desc,
                                             .iov_count = count,
                                             .addr = target,
                                             .rma_iov = &range,
                                             .rma_iov_count = 1,
                                             .context = context},
                        fer_fid_to_ep(fid)->tx.op_flags);
}

static ssize_t post_single_write(struct fid_ep *fid, const void *buffer, void *desc,
                                 fi_addr_t target, struct fi_rma_iov range, void *context,
                                 uint64_t data, uint64_t flags)
{
    struct iovec iov = {.iov_base = (void *)buffer, .iov_len = range.len};
    return rma_writemsg(fid,
                        &(struct fi_msg_rma){.msg_iov = &iov,
                                             .desc = &desc,
                                             .iov_count = 1,
                                             .addr = target,
                                             .rma_iov = &range,
                                             .rma_iov_count = 1,
                                             .context = context,
                                             .data = data},
                        flags);
}

static ssize_t rma_write(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                         fi_addr_t target, uint64_t address, uint64_t key, void *context)
{
    return post_single_write(fid, buffer, desc, target,
                             (struct fi_rma_iov){.addr = address, .len = length, .key = key},
                             context, 0, fer_fid_to_ep(fid)->tx.op_flags);
}

static ssize_t rma_writedata(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                             uint64_t data, fi_addr_t target, uint64_t address, uint64_t key,
                             void *context)
{
    return post_single_write(fid, buffer, desc, target,
                             (struct fi_rma_iov){.addr = address, .len = length, .key = key},
                             context, data, fer_fid_to_ep(fid)->tx.op_flags | FI_REMOTE_CQ_DATA);
}

static ssize_t rma_inject(struct fid_ep *fid, const void *buffer, size_t length, fi_addr_t target,
                          uint64_t address, uint64_t key)
{
    return post_single_write(fid, buffer, nullptr, target,
                             (struct fi_rma_iov){.addr = address, .len = length, .key = key},
                             nullptr, 0, FI_INJECT | FER_NO_COMPLETION);
}

static ssize_t rma_injectdata(struct fid_ep *fid, const void *buffer, size_t length, uint64_t data,
                              fi_addr_t target, uint64_t address, uint64_t key)
{
    return post_single_write(fid, buffer, nullptr, target,
                             (struct fi_rma_iov){.addr = address, .len = length, .key = key},
                             nullptr, data, FI_INJECT | FER_NO_COMPLETION | FI_REMOTE_CQ_DATA);
}

struct fi_ops_rma fer_rma_ops = {.size = sizeof(fer_rma_ops),
                                 .read = rma_read,
                                 .readv = rma_readv,
                                 .readmsg = rma_readmsg,
                                 .write = rma_write,
                                 .writev = rma_writev,
                                 .writemsg = rma_writemsg,
                                 .inject = rma_inject,
                                 .writedata = rma_writedata,
                                 .injectdata = rma_injectdata};
