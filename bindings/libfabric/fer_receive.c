/* Tagged and untagged receives: single and multi-receive, peek, claim and cancel. */
#include "fer_op.h"

constexpr uint64_t SOURCE_INFO_FIELDS = UCPX_ORIGIN_FIELD_WORKER_UID | UCPX_ORIGIN_FIELD_IMMEDIATE;

/* The state that FI_CLAIM stores in the user's fi_context. */
typedef struct {
    ucp_tag_message_h message;
    uint64_t worker_uid, immediate;
    int has_immediate;
} claim_t;

static_assert(sizeof(claim_t) <= sizeof(struct fi_context),
              "claim_t must fit in struct fi_context");

static inline void fill_recv_entry(fer_op_t *op, ucs_status_t status,
                                   const ucp_tag_recv_info_t *info)
{
    if (ucs_likely(status == UCS_OK))
        op->entry.len = info->length;
    else if (status == UCS_ERR_MESSAGE_TRUNCATED) /* UCP stores no byte of a truncated message */
        op->overflow = info->length;
    else
        return;
    op->entry.tag = info->sender_tag & ~FER_UNTAGGED;
    if (op->source_info.has_immediate) {
        op->entry.data = op->source_info.immediate;
        op->entry.flags |= FI_REMOTE_CQ_DATA;
    }
}

static void complete_receive(void *, ucs_status_t status, const ucp_tag_recv_info_t *info, void *op)
{
    fill_recv_entry(op, status, info);
    fer_op_complete_recv_part(op, status);
}

static void complete_discard(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                             void *op)
{
    complete_receive(request, status == UCS_ERR_MESSAGE_TRUNCATED ? UCS_OK : status, info, op);
}

static void handle_multi_recv_message(void *data, ucs_status_t status,
                                      const ucp_tag_recv_info_t *info, const ucpx_origin_t *origin,
                                      void *arg)
{
    const fer_op_t *multi_recv = arg;
    fer_op_t *op = fer_op_create_unsolicited(multi_recv->ep, multi_recv->entry.flags,
                                             multi_recv->is_reported ? FI_COMPLETION : 0,
                                             multi_recv->entry.op_context);
    if (!op)
        return;
    op->source_info = *origin;
    op->entry.buf = data;
    complete_receive(nullptr, status, info, op);
}

static void complete_multi_recv(void *, ucs_status_t status, const ucp_tag_recv_info_t *, void *arg)
{
    fer_op_t *op = arg;

    op->entry.flags = FI_MULTI_RECV | (status == UCS_OK ? 0 : op->entry.flags);
    op->is_reported = true;
    op->is_counted = status != UCS_OK;
    fer_op_complete_recv_part(op, status);
}

/* Restricts a receive to `address`. Connects to that peer, so that its failure completes the
 * receive, unless `will_wait` is false or a matching message has arrived: the sender may then have
 * disconnected already. */
static int set_receive_source(fer_ep_t *ep, fi_addr_t address, ucp_tag_t tag, ucp_tag_t mask,
                              bool will_wait, ucpx_recv_params_t *options)
{
    options->field_mask |= UCPX_RECV_PARAM_FIELD_SOURCE | UCPX_RECV_PARAM_FIELD_SOURCE_UID;
    if ((options->source = fer_ep_find_peer(ep, address)))
        return 0;

    fer_lock_domain(ep->domain);
    options->source_uid = fer_av_get_uid(ep->av, address);
    fer_unlock_domain(ep->domain);
    return options->source_uid &&
                   (!will_wait || ucpx_tag_probe_nb(ep->worker, tag, mask, false, options, nullptr))
               ? 0
               : fer_ep_connect(ep, address, &options->source);
}

static void receive_claimed(fer_op_t *op, ucp_tag_message_h message, void *buffer, size_t count,
                            bool discard, ucp_request_param_t *param)
{
    if (discard)
        param->cb.recv = complete_discard;
    op->is_counted = !discard;
    ucs_status_ptr_t result =
        ucp_tag_msg_recv_nbx(op->ep->worker, buffer, discard ? 0 : count, message, param);
    if (!UCS_PTR_IS_PTR(result))
        param->cb.recv(nullptr, UCS_PTR_STATUS(result), param->recv_info.tag_info, op);
}

static void peek_message(fer_op_t *op, ucp_tag_t tag, ucp_tag_t mask, uint64_t flags,
                         const ucpx_recv_params_t *options, ucp_request_param_t *param)
{
    ucp_tag_recv_info_t *info = param->recv_info.tag_info;
    ucp_tag_message_h message = ucpx_tag_probe_nb(
        op->ep->worker, tag, mask, (flags & (FI_CLAIM | FI_DISCARD)) != 0, options, info);

    op->is_reported = true;
    op->is_counted = false;
    if (message && (flags & FI_DISCARD)) {
        receive_claimed(op, message, nullptr, 0, true, param);
        return;
    }
    if (message && (flags & FI_CLAIM))
        *(claim_t *)op->entry.op_context =
            (claim_t){.message = message,
                      .worker_uid = op->source_info.worker_uid,
                      .immediate = op->source_info.immediate,
                      .has_immediate = op->source_info.has_immediate};
    complete_receive(nullptr, message ? UCS_OK : UCS_ERR_NO_MESSAGE, info, op);
}

static UCS_F_ALWAYS_INLINE int validate_receive(const fer_ep_t *ep, const struct fi_msg_tagged *msg,
                                                uint64_t family, uint64_t flags)
{
    uint64_t supported_flags = FER_RX_FLAGS | FI_MORE;

    if (family == FI_TAGGED && (flags & (FI_PEEK | FI_CLAIM)))
        supported_flags = FI_COMPLETION | FI_MORE | FI_PEEK | FI_CLAIM | FI_DISCARD;
    if (flags & ~supported_flags)
        return fer_fail(FI_EBADFLAGS, "flags 0x%lx are not valid for this receive\n", flags);
    if (msg->iov_count > ((flags & FI_MULTI_RECV) ? 1 : FER_IOV_LIMIT))
        return fer_fail(FI_EINVAL,
                        "iov_count %zu exceeds the limit: 1 with FI_MULTI_RECV, else %zu\n",
                        msg->iov_count, FER_IOV_LIMIT);
    if ((flags & FI_CLAIM) && !msg->context)
        return fer_fail(FI_EINVAL, "FI_CLAIM needs a struct fi_context\n");
    return ep->enabled ? 0 : fer_fail(FI_EOPBADSTATE, "call fi_enable first\n");
}

static UCS_F_ALWAYS_INLINE ssize_t post_receive(fer_ep_t *ep, const struct fi_msg_tagged *msg,
                                                uint64_t family, uint64_t flags)
{
    ucp_tag_t tag = fer_make_tag(family, msg->tag);
    ucp_tag_t mask = ~msg->ignore | FER_UNTAGGED;
    bool claimed = (flags & (FI_PEEK | FI_CLAIM)) == FI_CLAIM;
    ucpx_recv_params_t options;

    options.field_mask = 0;
    int error = validate_receive(ep, msg, family, flags);
    if (!error && (ep->caps & FI_DIRECTED_RECV) && msg->addr != FI_ADDR_UNSPEC && !claimed)
        error = set_receive_source(ep, msg->addr, tag, mask, !(flags & FI_PEEK), &options);
    if (error)
        return error;
    fer_op_t *op = fer_op_create(ep, FER_RECV, family | FI_RECV, flags, msg->context, 0);
    if (!op)
        return -FI_ENOMEM;

    ucp_tag_recv_info_t info = {};
    ucp_request_param_t param;
    void *buffer;
    param.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_CALLBACK |
                         UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_RECV_INFO;
    param.request = op->tail + ep->domain->request_size;
    param.cb.recv = complete_receive;
    param.user_data = op;
    param.recv_info.tag_info = &info;
    options.field_mask |= UCPX_RECV_PARAM_FIELD_ORIGIN;
    options.origin = &op->source_info;
    op->source_info.field_mask = SOURCE_INFO_FIELDS;
    if (flags & FI_PEEK) {
        peek_message(op, tag, mask, flags, &options, &param);
        return 0;
    }

    fer_buffers_t buffers = {
        .iov = msg->msg_iov, .desc = msg->desc, .count = (flags & FI_DISCARD) ? 0 : msg->iov_count};
    size_t count = fer_op_prepare_buffers(op, buffers, 0, &buffer, &param);
    if (claimed) {
        const claim_t *claim = msg->context;
        op->source_info = (ucpx_origin_t){.field_mask = 0,
                                          .ep = nullptr,
                                          .worker_uid = claim->worker_uid,
                                          .immediate = claim->immediate,
                                          .has_immediate = claim->has_immediate};
        receive_claimed(op, claim->message, buffer, count, flags & FI_DISCARD, &param);
        return 0;
    }
    if (flags & FI_MULTI_RECV) {
        options.field_mask |= UCPX_RECV_PARAM_FIELD_MESSAGE_CB | UCPX_RECV_PARAM_FIELD_MIN_FREE;
        options.message_cb = handle_multi_recv_message;
        options.min_free = ep->min_multi_recv;
        param.cb.recv = complete_multi_recv;
    }
    op->request = param.request;
    ucs_status_ptr_t result =
        ucpx_tag_recv_nbx(ep->worker, buffer, count, tag, mask, &options, &param);
    if (!UCS_PTR_IS_PTR(result))
        param.cb.recv(nullptr, UCS_PTR_STATUS(result), &info, op);
    return 0;
}

ssize_t fer_receive(fer_ep_t *ep, const struct fi_msg_tagged *msg, uint64_t family, uint64_t flags)
{
    return post_receive(ep, msg, family, flags);
}

/* fi_recv and fi_trecv inline post_receive, so that the tests of iov_count and flags compile away.
 */
ssize_t fer_receive_untagged(struct fid_ep *fid, void *buffer, size_t length, void *desc,
                             fi_addr_t source, void *context)
{
    fer_ep_t *ep = fer_fid_to_ep(fid);
    uint64_t flags = ep->rx.op_flags;

    if (ucs_unlikely(flags & ~FI_COMPLETION))
        return fi_recvv(fid, &(struct iovec){.iov_base = buffer, .iov_len = length},
                        (void *[]){desc}, 1, source, context);
    return post_receive(
        ep,
        &(struct fi_msg_tagged){.msg_iov = &(struct iovec){.iov_base = buffer, .iov_len = length},
                                .desc = &desc,
                                .iov_count = 1,
                                .addr = source,
                                .tag = 0,
                                .ignore = 0,
                                .context = context},
        FI_MSG, flags & FI_COMPLETION);
}

ssize_t fer_receive_tagged(struct fid_ep *fid, void *buffer, size_t length, void *desc,
                           fi_addr_t source, uint64_t tag, uint64_t ignore, void *context)
{
    fer_ep_t *ep = fer_fid_to_ep(fid);
    struct iovec iov = {.iov_base = buffer, .iov_len = length};

    return post_receive(ep,
                        &(struct fi_msg_tagged){.msg_iov = &iov,
                                                .desc = &desc,
                                                .iov_count = 1,
                                                .addr = source,
                                                .tag = tag,
                                                .ignore = ignore,
                                                .context = context},
                        FI_TAGGED, ep->rx.op_flags & FI_COMPLETION);
}

ssize_t fer_cancel_receive(fid_t fid, void *context)
{
    fer_ep_t *ep = ucs_container_of(fid, fer_ep_t, fid.fid);
    fer_op_t *op = nullptr;

    fer_lock_domain(ep->domain);
    ucs_list_for_each(fer_op_t, pending_op, &ep->pending, link) {
        if (pending_op->entry.op_context == context && pending_op->request) {
            op = pending_op;
            op->part_count++; /* keeps `op` alive if another thread completes it */
            break;
        }
    }
    fer_unlock_domain(ep->domain);
    if (op) {
        ucp_request_cancel(ep->worker, op->request);
        fer_op_complete_recv_part(op, UCS_OK);
    }
    return 0;
}
