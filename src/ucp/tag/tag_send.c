/* The tagged sends of ucp.h. */
#include <ucp/tag/tag.h>

static UCS_F_ALWAYS_INLINE ucs_status_ptr_t send_tag(ucp_ep_h ep, const void *buffer, size_t count,
                                                     ucp_tag_t tag,
                                                     const ucp_request_param_t *param)
{
    return ucp_send_inline(
        ep, (ucp_message_t){.type = &ucp_tag_message, .imm = tag, .buffer = buffer, .count = count},
        param);
}

static UCS_F_NOINLINE ucs_status_ptr_t send_locked(ucp_ep_h ep, const void *buffer, size_t count,
                                                   ucp_tag_t tag, const ucp_request_param_t *param)
{
    UCP_WORKER_LOCK_SCOPE(ep->worker);
    return send_tag(ep, buffer, count, tag, param);
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    if (ucs_unlikely(ep->worker->threaded))
        return send_locked(ep, buffer, count, tag, param);
    return send_tag(ep, buffer, count, tag, param);
}

ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param)
{
    ucp_message_t message = {.type = &ucp_tag_message,
                             .imm = tag,
                             .buffer = buffer,
                             .count = count,
                             .flags = UCP_REQUEST_SYNC};

    UCP_WORKER_LOCK_SCOPE(ep->worker);
    return ucp_send(ep, &message, param);
}
