/* The public functions that receive and probe tagged messages. In this file `options` is nullptr
 * for the functions of ucp.h. */
#include <ucp/tag/tag_recv.h>
#include <ucs/debug/log.h>

static UCS_F_ALWAYS_INLINE ucp_match_params_t get_match_params(ucp_tag_t tag, ucp_tag_t mask,
                                                               const ucpx_recv_params_t *options)
{
    ucp_match_params_t match = {.tag = tag, .mask = mask};

    if (options) {
        match.ep = UCS_FIELD_OR(options, UCPX_RECV_PARAM_FIELD_SOURCE, source, nullptr);
        match.source_id =
            match.ep ? match.ep->peer->id
                     : UCS_FIELD_OR(options, UCPX_RECV_PARAM_FIELD_SOURCE_UID, source_uid, 0);
    }
    return match;
}

static inline ucpx_origin_t *get_origin(const ucpx_recv_params_t *options)
{
    return options ? UCS_FIELD_OR(options, UCPX_RECV_PARAM_FIELD_ORIGIN, origin, nullptr) : nullptr;
}

static inline bool is_multi_recv(const ucpx_recv_params_t *options)
{
    return options && UCS_FIELD_OR(options, UCPX_RECV_PARAM_FIELD_MESSAGE_CB, message_cb, nullptr);
}

static ucp_ep_t *find_oldest_ep(const ucp_peer_t *peer)
{
    ucs_list_for_each(ucp_ep_t, ep, &peer->eps, link) {
        if (ep->is_user_visible && !ep->is_closing)
            return ep;
    }
    return nullptr;
}

void ucp_tag_fill_origin(const ucp_worker_t *worker, ucp_sender_t sender, ucpx_origin_t *origin)
{
    if (origin->field_mask & UCPX_ORIGIN_FIELD_EP) {
        const ucp_peer_t *peer = ucp_peer_find(worker, sender.worker_id);
        origin->ep = peer ? find_oldest_ep(peer) : nullptr;
    }
    if (origin->field_mask & UCPX_ORIGIN_FIELD_WORKER_UID)
        origin->worker_uid = sender.worker_id;
    if (origin->field_mask & UCPX_ORIGIN_FIELD_IMMEDIATE) {
        origin->immediate =
            sender.immediate ? ucs_word_read(sender.immediate, UCP_IMMEDIATE_SIZE) : 0;
        origin->has_immediate = sender.immediate != nullptr;
    }
}

inline bool ucp_tag_claim_unexpected(ucp_worker_t *worker, ucp_unexpected_entry_t *entry)
{
    if (entry->is_rdesc && !ucp_rdesc_claim(ucp_unexpected_entry_get_rdesc(entry))) {
        ucp_tag_drop_cancelled(worker, entry);
        return false;
    }
    ucp_unexpected_mark_matched(&ucp_worker_get_matcher(worker)->unexpected, entry);
    return true;
}

UCS_F_ALWAYS_INLINE ucp_unexpected_entry_t *
ucp_tag_find_unexpected(ucp_worker_t *worker, const ucp_match_params_t *match, bool claim)
{
    ucp_matcher_t *matcher = ucp_worker_get_matcher(worker);
    ucp_unexpected_entry_t *entry;
    uint32_t source = 0;

    if (!matcher->unexpected.unmatched_count ||
        (match->source_id && !(source = ucp_sources_find(&matcher->sources, match->source_id))))
        return nullptr;
    while ((entry = ucp_unexpected_find(&matcher->unexpected, match->tag, match->mask, source))) {
        if (entry->is_rdesc && ucp_rdesc_is_cancelled(ucp_unexpected_entry_get_rdesc(entry)))
            ucp_tag_drop_cancelled(worker, entry);
        else if (!claim || ucp_tag_claim_unexpected(worker, entry))
            break;
    }
    return entry;
}

UCS_F_ALWAYS_INLINE void ucp_tag_recv_unexpected(ucp_request_t *request,
                                                 ucp_unexpected_entry_t *entry)
{
    ucp_worker_t *worker = request->worker;
    size_t length = ucp_unexpected_entry_get_length(entry);

    ucp_tag_set_match(request, entry->tag, length);
    if (entry->is_rdesc)
        ucp_rdesc_receive(ucp_unexpected_entry_get_rdesc(entry), request);
    else
        ucp_request_complete(request, ucp_recv_unpack(request, entry->payload, length));
    ucp_tag_free_entry(worker, entry);
}

/* Whether `entry` is not nullptr and all of its data has arrived. */
static bool is_entry_complete(const ucp_unexpected_entry_t *entry)
{
    return entry &&
           (!entry->is_rdesc || ucp_unexpected_entry_get_rdesc(entry)->state == UCP_RDESC_COMPLETE);
}

static UCS_F_ALWAYS_INLINE void post_recv(ucp_request_t *request, const ucp_match_params_t *match,
                                          const ucpx_recv_params_t *options)
{
    if (options) {
        request->posted.origin = get_origin(options);
        ucp_tag_post_directed(request, match);
    } else {
        ucp_expected_add(&ucp_worker_get_matcher(request->worker)->expected, request, match->tag,
                         match->mask);
    }
}

static UCS_F_ALWAYS_INLINE ucs_status_ptr_t match_or_post(ucp_request_t *request, ucp_tag_t tag,
                                                          ucp_tag_t mask,
                                                          const ucpx_recv_params_t *options,
                                                          const ucp_request_param_t *param)
{
    ucp_worker_t *worker = request->worker;
    ucp_match_params_t match = get_match_params(tag, mask, options);
    ucp_unexpected_entry_t *entry = ucp_tag_find_unexpected(worker, &match, true);

    request->proto = nullptr;
    if (entry) {
        if (get_origin(options))
            ucp_tag_fill_origin(worker, ucp_tag_get_sender(worker, entry), options->origin);
        ucp_tag_recv_unexpected(request, entry);
    } else {
        post_recv(request, &match, options);
        if (ucp_tag_get_source_status(match.ep) != UCS_OK)
            ucp_tag_complete_posted(request, ucp_tag_get_source_status(match.ep));
    }
    return ucp_request_return(request, param, UCP_REQUEST_CB_TAG);
}

static UCS_F_NOINLINE ucs_status_ptr_t match_or_post_undirected(ucp_request_t *request,
                                                                ucp_tag_t tag, ucp_tag_t mask,
                                                                const ucp_request_param_t *param)
{
    return match_or_post(request, tag, mask, nullptr, param);
}

static UCS_F_NOINLINE ucs_status_ptr_t recv_slow(ucp_worker_h worker, void *buffer, size_t count,
                                                 ucp_tag_t tag, ucp_tag_t mask,
                                                 const ucp_request_param_t *param,
                                                 const ucpx_recv_params_t *options)
{
    ucp_match_params_t match = get_match_params(tag, mask, options);
    ucp_request_t *request;

    if (ucs_unlikely(match.ep && match.ep->worker != worker)) {
        ucs_error("ucpx_tag_recv_nbx: `source` is an endpoint of another worker");
        return ucp_request_reject(param, UCS_ERR_INVALID_PARAM);
    }
    if (ucs_unlikely(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        (is_multi_recv(options) ||
         !is_entry_complete(ucp_tag_find_unexpected(worker, &match, false))))
        return ucp_request_reject(param, UCS_ERR_NO_RESOURCE);
    ucs_status_t status = ucp_request_new_typed(worker, param, UCP_UNPACK, buffer, count, &request);
    if (status != UCS_OK)
        return ucp_request_reject(param, status);

    if (!is_multi_recv(options))
        return match_or_post(request, tag, mask, options, param);
    if ((status = ucp_multi_start(request, buffer, &match, options, param)) != UCS_OK)
        return ucp_request_abort_unstarted(request, param, status);
    return ucp_request_return(request, param, UCP_REQUEST_CB_TAG);
}

/* Has no stack argument, so that ucp_tag_recv_nbx reaches it by a tail call, with no frame. */
static UCS_F_NOINLINE ucs_status_ptr_t recv_undirected_slow(ucp_worker_h worker, void *buffer,
                                                            size_t count, ucp_tag_t tag,
                                                            ucp_tag_t mask,
                                                            const ucp_request_param_t *param)
{
    return recv_slow(worker, buffer, count, tag, mask, param, nullptr);
}

/* `attrs` is param->op_attr_mask. Callers pass constants for `attrs` and `options` if they can. */
static UCS_F_ALWAYS_INLINE ucs_status_ptr_t recv_inline(ucp_worker_h worker, void *buffer,
                                                        size_t count, ucp_tag_t tag, ucp_tag_t mask,
                                                        const ucp_request_param_t *param,
                                                        uint32_t attrs,
                                                        const ucpx_recv_params_t *options)
{
    constexpr uint32_t SLOW_PATH_ATTRS = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    ucp_match_params_t match = get_match_params(tag, mask, options);
    bool is_external = attrs & UCP_OP_ATTR_FIELD_REQUEST;
    size_t length = count;

    if (ucs_unlikely(!ucp_dt_is_contig_host(param, attrs, SLOW_PATH_ATTRS, &length) ||
                     worker->is_instrumented || (!is_external && !worker->requests.free_list) ||
                     is_multi_recv(options) || (match.ep && match.ep->worker != worker)))
        return options ? recv_slow(worker, buffer, count, tag, mask, param, options)
                       : recv_undirected_slow(worker, buffer, count, tag, mask, param);

    ucp_request_t *request = is_external ? ucp_request_from_handle(param->request)
                                         : ucs_pool_pop_free(&worker->requests);
    ucp_request_init(request, worker, is_external ? UCP_REQUEST_EXTERNAL : 0);
    ucp_dt_iter_init_contig(&request->dt_iter, buffer, length);
    if (ucs_unlikely(ucp_worker_get_matcher(worker)->unexpected.unmatched_count ||
                     ucp_tag_get_source_status(match.ep) != UCS_OK))
        return options ? match_or_post(request, tag, mask, options, param)
                       : match_or_post_undirected(request, tag, mask, param);
    post_recv(request, &match, options);
    ucp_request_set_callback(request, param, attrs, UCP_REQUEST_CB_TAG);
    return request + 1;
}

static UCS_F_NOINLINE ucs_status_ptr_t recv_locked(ucp_worker_h worker, void *buffer, size_t count,
                                                   ucp_tag_t tag, ucp_tag_t mask,
                                                   const ucp_request_param_t *param)
{
    UCP_WORKER_LOCK_SCOPE(worker);
    return recv_inline(worker, buffer, count, tag, mask, param, param->op_attr_mask, nullptr);
}

static UCS_F_NOINLINE ucs_status_ptr_t recv_with_attrs(ucp_worker_h worker, void *buffer,
                                                       size_t count, ucp_tag_t tag, ucp_tag_t mask,
                                                       const ucp_request_param_t *param)
{
    if (ucs_unlikely(worker->threaded))
        return recv_locked(worker, buffer, count, tag, mask, param);
    return recv_inline(worker, buffer, count, tag, mask, param, param->op_attr_mask, nullptr);
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t tag_mask, const ucp_request_param_t *param)
{
    if (param->op_attr_mask | worker->threaded)
        return recv_with_attrs(worker, buffer, count, tag, tag_mask, param);
    return recv_inline(worker, buffer, count, tag, tag_mask, param, 0, nullptr);
}

ucs_status_ptr_t ucpx_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                   ucp_tag_t tag_mask, const ucpx_recv_params_t *options,
                                   const ucp_request_param_t *param)
{
    if (!options || !options->field_mask)
        return ucp_tag_recv_nbx(worker, buffer, count, tag, tag_mask, param);

    UCP_WORKER_LOCK_SCOPE(worker);
    return recv_inline(worker, buffer, count, tag, tag_mask, param, param->op_attr_mask, options);
}

static UCS_F_ALWAYS_INLINE ucp_tag_message_h probe_tag(ucp_worker_h worker, ucp_tag_t tag,
                                                       ucp_tag_t mask, bool remove,
                                                       const ucpx_recv_params_t *options,
                                                       ucp_tag_recv_info_t *info)
{
    UCP_WORKER_LOCK_SCOPE(worker);
    ucp_match_params_t match = get_match_params(tag, mask, options);
    ucp_unexpected_entry_t *entry = ucp_tag_find_unexpected(worker, &match, remove);
    if (entry && get_origin(options))
        ucp_tag_fill_origin(worker, ucp_tag_get_sender(worker, entry), options->origin);
    if (entry && info)
        *info = (ucp_tag_recv_info_t){.sender_tag = entry->tag,
                                      .length = ucp_unexpected_entry_get_length(entry)};
    if (entry && remove)
        entry = ucp_unexpected_detach(&ucp_worker_get_matcher(worker)->unexpected, entry);
    return entry;
}

ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask,
                                   int remove, ucp_tag_recv_info_t *info)
{
    return probe_tag(worker, tag, tag_mask, remove, nullptr, info);
}

ucp_tag_message_h ucpx_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask,
                                    int remove, const ucpx_recv_params_t *options,
                                    ucp_tag_recv_info_t *info)
{
    return probe_tag(worker, tag, tag_mask, remove, options, info);
}

ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param)
{
    UCP_WORKER_LOCK_SCOPE(worker);
    ucp_request_t *request;

    if (!message || message->state != UCP_UNEXPECTED_MATCHED) {
        ucs_error("ucp_tag_msg_recv_nbx: `message` is not from a probe with `remove`, or was "
                  "already received");
        return ucp_request_reject(param, UCS_ERR_INVALID_PARAM);
    }
    if ((param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && !is_entry_complete(message))
        return ucp_request_reject(param, UCS_ERR_NO_RESOURCE);
    ucs_status_t status = ucp_request_new_typed(worker, param, UCP_UNPACK, buffer, count, &request);
    if (status != UCS_OK)
        return ucp_request_reject(param, status);

    ucp_tag_recv_unexpected(request, message);
    return ucp_request_return(request, param, UCP_REQUEST_CB_TAG);
}

ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info)
{
    ucs_status_t status = ucs_load_acquire(&ucp_request_from_handle(request)->status);

    if (status != UCS_INPROGRESS && info)
        *info = ucp_request_from_handle(request)->info;
    return status;
}
