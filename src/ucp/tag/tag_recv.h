/* What the receive functions share with each other and with the delivery of messages. */
#pragma once

#include <ucp/api/ucpx.h>
#include <ucp/tag/tag.h>

/* The match criteria of a receive or a probe. */
typedef struct {
    ucp_tag_t tag, mask;
    ucp_ep_t *ep;       /* the source endpoint, or nullptr */
    uint64_t source_id; /* the source worker, or 0 for any */
} ucp_match_params_t;

typedef struct {
    uint64_t worker_id;
    const void *immediate; /* UCP_IMMEDIATE_SIZE bytes at any alignment, or nullptr */
} ucp_sender_t;

/* Returns the oldest unexpected message that matches, or nullptr. With `claim`, that entry is
 * marked as matched, and its sender can no longer cancel. */
ucp_unexpected_entry_t *ucp_tag_find_unexpected(ucp_worker_t *worker,
                                                const ucp_match_params_t *match, bool claim);

/* Marks `entry` as matched. If its sender has already cancelled, frees it and returns false. */
bool ucp_tag_claim_unexpected(ucp_worker_t *worker, ucp_unexpected_entry_t *entry);

/* Receives the matched `entry` into `request`, and frees `entry`. */
void ucp_tag_recv_unexpected(ucp_request_t *request, ucp_unexpected_entry_t *entry);

static inline ucp_sender_t ucp_tag_get_sender(const ucp_worker_t *worker,
                                              const ucp_unexpected_entry_t *entry)
{
    const char *end = entry->payload + entry->length;
    return (ucp_sender_t){.worker_id =
                              ucp_worker_get_matcher(worker)->sources.worker_ids[entry->source],
                          .immediate = entry->has_immediate ? end - UCP_IMMEDIATE_SIZE : nullptr};
}

/* Fills in the fields that origin->field_mask selects. */
void ucp_tag_fill_origin(const ucp_worker_t *worker, ucp_sender_t sender, ucpx_origin_t *origin);

/* Posts a receive of ucpx.h, which has UCP_REQUEST_DIRECTED until ucp_tag_unpost. */
static inline void ucp_tag_post_directed(ucp_request_t *request, const ucp_match_params_t *match)
{
    request->flags |= UCP_REQUEST_DIRECTED;
    request->posted.source = match->source_id;
    if (match->ep)
        ucs_list_append(&match->ep->directed, &request->posted.ep_link);
    else
        ucs_list_init(&request->posted.ep_link);
    ucp_expected_add(&ucp_worker_get_matcher(request->worker)->expected, request, match->tag,
                     match->mask);
}

static inline void ucp_tag_unpost(ucp_request_t *request)
{
    if (ucs_unlikely(request->flags & UCP_REQUEST_DIRECTED)) {
        ucs_list_remove(&request->posted.ep_link);
        request->flags &= ~UCP_REQUEST_DIRECTED;
    }
    ucp_expected_remove(&ucp_worker_get_matcher(request->worker)->expected, request);
}

/* Completes the posted `request` without a message. */
void ucp_tag_complete_posted(ucp_request_t *request, ucs_status_t status);

/* Returns why no message can arrive from `ep`, or UCS_OK. `ep` may be nullptr. */
static inline ucs_status_t ucp_tag_get_source_status(const ucp_ep_t *ep)
{
    return !ep ? UCS_OK : ep->is_closing ? UCS_ERR_CANCELED : ep->status;
}

/* Makes the new `request` a multi-receive, matches unexpected messages, and posts it. */
[[nodiscard]] ucs_status_t ucp_multi_start(ucp_request_t *request, void *buffer,
                                           const ucp_match_params_t *match,
                                           const ucpx_recv_params_t *options,
                                           const ucp_request_param_t *param);

/* Whether the posted multi-receive `request` accepts a message of `length` bytes. If not, it has
 * been unposted, and its callback may have run. */
bool ucp_multi_can_accept(ucp_request_t *request, size_t length);

/* Returns the request for the message that ucp_multi_can_accept has just accepted. */
ucp_request_t *ucp_multi_match(ucp_request_t *request, ucp_sender_t sender);

/* Releases a reference. The last release completes the multi-receive. */
void ucp_multi_release(struct ucp_multi *multi);
