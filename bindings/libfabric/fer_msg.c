/* Sends, and the entry points of fi_msg and fi_tagged. Both map to UCP tagged messages. */
#include "fer_op.h"

static inline ucpx_send_params_t make_send_params(uint64_t flags, uint64_t ucpx_flags,
                                                  uint64_t data)
{
    return (ucpx_send_params_t){
        .field_mask = UCPX_SEND_PARAM_FIELD_FLAGS |
                      ((flags & FI_REMOTE_CQ_DATA) ? UCPX_SEND_PARAM_FIELD_IMMEDIATE : 0),
        .flags = ucpx_flags,
        .immediate = data};
}

static ssize_t send_message(fer_ep_t *ep, const struct fi_msg_tagged *msg, uint64_t family,
                            uint64_t flags)
{
    fer_buffers_t buffers = {.iov = msg->msg_iov, .desc = msg->desc, .count = msg->iov_count};
    ucpx_send_params_t options = make_send_params(
        flags,
        (flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE)) ? UCPX_SEND_FLAG_DELIVERED : 0,
        msg->data);
    ucp_request_param_t param;
    ucp_ep_h peer;
    void *buffer;
    size_t inject_length;

    int error = fer_check_transmit(ep, buffers, flags, &inject_length);
    if (error || (error = fer_ep_get_peer(ep, msg->addr, &peer)))
        return error;
    fer_op_t *op =
        fer_op_create(ep, FER_SEND, family | FI_SEND, flags, msg->context, inject_length);
    if (!op)
        return -FI_ENOMEM;

    fer_op_init_param(op, &param);
    size_t count = fer_op_prepare_buffers(op, buffers, flags, &buffer, &param);
    if (!fer_op_abort_on_error(op))
        fer_op_handle_post_result(op, ucpx_tag_send_nbx(peer, buffer, count,
                                                        fer_make_tag(family, msg->tag), &options,
                                                        &param));
    return 0;
}

/* An inject is never queued: it has no completion, so the user may make no further progress call.
 */
static UCS_F_ALWAYS_INLINE ssize_t inject_message(struct fid_ep *fid, const void *buffer,
                                                  size_t length, fi_addr_t address, ucp_tag_t tag,
                                                  uint64_t flags, uint64_t data)
{
    fer_ep_t *ep = fer_fid_to_ep(fid);
    ucpx_send_params_t options = make_send_params(flags, UCPX_SEND_FLAG_NO_QUEUE, data);
    ucp_ep_h peer;

    int error = fer_ep_get_peer(ep, address, &peer);
    if (error)
        return error;
    ucs_status_t status = ucpx_tag_inject(peer, buffer, length, tag, &options);
    if (ucs_unlikely(status != UCS_OK)) {
        ucp_worker_progress(ep->worker);
        return fer_convert_status(status);
    }
    if (ucs_unlikely(ep->counters[FER_SEND])) {
        fer_lock_domain(ep->domain);
        fer_counter_increment(ep->counters[FER_SEND], false);
        fer_unlock_domain(ep->domain);
    }
    return 0;
}

static ssize_t tagged_recvmsg(struct fid_ep *fid, const struct fi_msg_tagged *msg, uint64_t flags)
{
    return fer_receive(fer_fid_to_ep(fid), msg, FI_TAGGED, flags);
}

static ssize_t tagged_recvv(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count,
                            fi_addr_t source, uint64_t tag, uint64_t ignore, void *context)
{
    return tagged_recvmsg(fid,
                          &(struct fi_msg_tagged){.msg_iov = iov,
                                                  .desc = desc,
                                                  .iov_count = count,
                                                  .addr = source,
                                                  .tag = tag,
                                                  .ignore = ignore,
                                                  .context = context},
                          fer_fid_to_ep(fid)->rx.op_flags & ~FI_MULTI_RECV);
}

static ssize_t tagged_sendmsg(struct fid_ep *fid, const struct fi_msg_tagged *msg, uint64_t flags)
{
    return send_message(fer_fid_to_ep(fid), msg, FI_TAGGED, flags);
}

static ssize_t tagged_sendv(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count,
                            fi_addr_t target, uint64_t tag, void *context)
{
    return tagged_sendmsg(fid,
                          &(struct fi_msg_tagged){.msg_iov = iov,
                                                  .desc = desc,
                                                  .iov_count = count,
                                                  .addr = target,
                                                  .tag = tag,
                                                  .ignore = 0,
                                                  .context = context},
                          fer_fid_to_ep(fid)->tx.op_flags);
}

static ssize_t tagged_send(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                           fi_addr_t target, uint64_t tag, void *context)
{
    return tagged_sendv(fid, &(struct iovec){.iov_base = (void *)buffer, .iov_len = length}, &desc,
                        1, target, tag, context);
}

static ssize_t tagged_senddata(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                               uint64_t data, fi_addr_t target, uint64_t tag, void *context)
{
    struct iovec iov = {.iov_base = (void *)buffer, .iov_len = length};
    return tagged_sendmsg(fid,
                          &(struct fi_msg_tagged){.msg_iov = &iov,
                                                  .desc = &desc,
                                                  .iov_count = 1,
                                                  .addr = target,
                                                  .tag = tag,
                                                  .ignore = 0,
                                                  .context = context,
                                                  .data = data},
                          fer_fid_to_ep(fid)->tx.op_flags | FI_REMOTE_CQ_DATA);
}

static ssize_t tagged_inject(struct fid_ep *fid, const void *buffer, size_t length,
                             fi_addr_t target, uint64_t tag)
{
    return inject_message(fid, buffer, length, target, fer_make_tag(FI_TAGGED, tag), 0, 0);
}

static ssize_t tagged_injectdata(struct fid_ep *fid, const void *buffer, size_t length,
                                 uint64_t data, fi_addr_t target, uint64_t tag)
{
    return inject_message(fid, buffer, length, target, fer_make_tag(FI_TAGGED, tag),
                          FI_REMOTE_CQ_DATA, data);
}

struct fi_ops_tagged fer_tagged_ops = {.size = sizeof(fer_tagged_ops),
                                       .recv = fer_receive_tagged,
                                       .recvv = tagged_recvv,
                                       .recvmsg = tagged_recvmsg,
                                       .send = tagged_send,
                                       .sendv = tagged_sendv,
                                       .sendmsg = tagged_sendmsg,
                                       .inject = tagged_inject,
                                       .senddata = tagged_senddata,
                                       .injectdata = tagged_injectdata};

static inline struct fi_msg_tagged convert_to_tagged_msg(const struct fi_msg *msg)
{
    return (struct fi_msg_tagged){.msg_iov = msg->msg_iov,
                                  .desc = msg->desc,
                                  .iov_count = msg->iov_count,
                                  .addr = msg->addr,
                                  .tag = 0,
                                  .ignore = 0,
                                  .context = msg->context,
                                  .data = msg->data};
}

static ssize_t msg_recvmsg(struct fid_ep *fid, const struct fi_msg *msg, uint64_t flags)
{
    struct fi_msg_tagged tagged_msg = convert_to_tagged_msg(msg);
    return fer_receive(fer_fid_to_ep(fid), &tagged_msg, FI_MSG, flags);
}

static ssize_t msg_recvv(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count,
                         fi_addr_t source, void *context)
{
    return msg_recvmsg(
        fid,
        &(struct fi_msg){
            .msg_iov = iov, .desc = desc, .iov_count = count, .addr = source, .context = context},
        fer_fid_to_ep(fid)->rx.op_flags);
}

static ssize_t msg_sendmsg(struct fid_ep *fid, const struct fi_msg *msg, uint64_t flags)
{
    struct fi_msg_tagged tagged_msg = convert_to_tagged_msg(msg);
    return send_message(fer_fid_to_ep(fid), &tagged_msg, FI_MSG, flags);
}

static ssize_t msg_sendv(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count,
                         fi_addr_t target, void *context)
{
    return msg_sendmsg(
        fid,
        &(struct fi_msg){
            .msg_iov = iov, .desc = desc, .iov_count = count, .addr = target, .context = context},
        fer_fid_to_ep(fid)->tx.op_flags);
}

static ssize_t msg_send(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                        fi_addr_t target, void *context)
{
    return msg_sendv(fid, &(struct iovec){.iov_base = (void *)buffer, .iov_len = length}, &desc, 1,
                     target, context);
}

static ssize_t msg_senddata(struct fid_ep *fid, const void *buffer, size_t length, void *desc,
                            uint64_t data, fi_addr_t target, void *context)
{
    struct iovec iov = {.iov_base = (void *)buffer, .iov_len = length};
    return msg_sendmsg(fid,
                       &(struct fi_msg){.msg_iov = &iov,
                                        .desc = &desc,
                                        .iov_count = 1,
                                        .addr = target,
                                        .context = context,
                                        .data = data},
                       fer_fid_to_ep(fid)->tx.op_flags | FI_REMOTE_CQ_DATA);
}

static ssize_t msg_inject(struct fid_ep *fid, const void *buffer, size_t length, fi_addr_t target)
{
    return inject_message(fid, buffer, length, target, fer_make_tag(FI_MSG, 0), 0, 0);
}

static ssize_t msg_injectdata(struct fid_ep *fid, const void *buffer, size_t length, uint64_t data,
                              fi_addr_t target)
{
    return inject_message(fid, buffer, length, target, fer_make_tag(FI_MSG, 0), FI_REMOTE_CQ_DATA,
                          data);
}

struct fi_ops_msg fer_msg_ops = {.size = sizeof(fer_msg_ops),
                                 .recv = fer_receive_untagged,
                                 .recvv = msg_recvv,
                                 .recvmsg = msg_recvmsg,
                                 .send = msg_send,
                                 .sendv = msg_sendv,
                                 .sendmsg = msg_sendmsg,
                                 .inject = msg_inject,
                                 .senddata = msg_senddata,
                                 .injectdata = msg_injectdata};
