/* Multi-receives: one posted buffer for many messages. */
#include <ucp/tag/tag_recv.h>
#include <ucs/debug/log.h>

/* A multi-receive stays posted, and gives each message a child request on a slice of the buffer. */
typedef struct ucp_multi {
    ucp_request_t *request;
    ucp_request_t *next_child; /* preallocated, so that ucp_multi_match cannot fail */
    ucpx_message_callback_t callback;
    void *user_data;
    size_t min_free;
    ucs_memory_type_t memory_type;
    size_t refcount; /* for each child, for being posted, and for ucp_multi_start */
} multi_t;

static_assert(sizeof(multi_t) <= sizeof(ucp_request_t), "allocated from the request pool");

static void release_next_child(multi_t *multi)
{
    if (multi->next_child)
        ucp_request_abort_unstarted(multi->next_child, &(ucp_request_param_t){}, UCS_ERR_CANCELED);
    multi->next_child = nullptr;
}

void ucp_multi_release(multi_t *multi)
{
    ucp_request_t *request = multi->request;

    if (--multi->refcount > 0)
        return;
    release_next_child(multi);
    ucs_pool_put(&request->worker->requests, multi);
    request->info.length = request->dt_iter.offset;
    ucp_request_complete(request, request->final_status);
}

bool ucp_multi_can_accept(ucp_request_t *request, size_t length)
{
    multi_t *multi = request->posted.multi;
    const ucp_dt_iter_t *iter = &request->dt_iter;
    bool fits = length <= ucp_dt_iter_get_remaining(iter);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                 .memory_type = multi->memory_type};
    ucs_status_t status = UCS_OK;

    release_next_child(multi);
    if (fits || iter->offset == 0)
        status =
            ucp_request_new_typed(request->worker, &param, UCP_UNPACK, iter->buffer + iter->offset,
                                  fits ? length : 0, &multi->next_child);
    if (multi->next_child)
        return true;
    ucp_tag_complete_posted(request, status);
    return false;
}

static void complete_child(ucp_request_t *child, ucs_status_t status)
{
    multi_t *multi = child->user_data;
    ucpx_origin_t origin = {.field_mask = UCPX_ORIGIN_FIELD_EP | UCPX_ORIGIN_FIELD_WORKER_UID |
                                          UCPX_ORIGIN_FIELD_IMMEDIATE};

    if (!child->worker->is_destroying) {
        const void *immediate =
            child->op.multi.has_immediate ? &child->op.multi.immediate : nullptr;
        ucp_tag_fill_origin(
            child->worker,
            (ucp_sender_t){.worker_id = child->op.multi.source_uid, .immediate = immediate},
            &origin);
        multi->callback(multi->request->dt_iter.buffer + child->op.multi.offset, status,
                        &child->info, &origin, multi->user_data);
    }
    ucp_multi_release(multi);
}

ucp_request_t *ucp_multi_match(ucp_request_t *request, ucp_sender_t sender)
{
    multi_t *multi = request->posted.multi;
    ucp_request_t *child = multi->next_child;
    ucp_dt_iter_t *iter = &request->dt_iter;

    ucp_request_set_internal_callback(child, complete_child, multi);
    child->op.multi = (typeof(child->op.multi)){
        .source_uid = sender.worker_id,
        .immediate = sender.immediate ? ucs_word_read(sender.immediate, UCP_IMMEDIATE_SIZE) : 0,
        .offset = iter->offset,
        .has_immediate = sender.immediate != nullptr};

    iter->offset += child->dt_iter.length;
    multi->next_child = nullptr;
    multi->refcount++;
    if (ucp_dt_iter_get_remaining(iter) < multi->min_free)
        ucp_tag_complete_posted(request, UCS_OK);
    return child;
}

/* Matches all unexpected messages before any callback runs, because a receive that a callback posts
 * must not overtake this one. */
static void post_and_match(multi_t *multi, const ucp_match_params_t *match)
{
    ucp_request_t *request = multi->request;
    ucp_worker_t *worker = request->worker;
    ucp_unexpected_entry_t *entry;
    ucs_list_t children;

    ucs_list_init(&children);
    request->flags |= UCP_REQUEST_MULTI;
    request->posted.multi = multi;
    ucp_tag_post_directed(request, match);
    while (ucp_expected_is_posted(request) &&
           (entry = ucp_tag_find_unexpected(worker, match, false)) &&
           ucp_multi_can_accept(request, ucp_unexpected_entry_get_length(entry))) {
        if (!ucp_tag_claim_unexpected(worker, entry))
            continue;
        ucp_request_t *child = ucp_multi_match(request, ucp_tag_get_sender(worker, entry));
        child->matched_entry = entry;
        ucs_list_append(&children, &child->link);
    }
    if (ucp_expected_is_posted(request) && ucp_tag_get_source_status(match->ep) != UCS_OK)
        ucp_tag_complete_posted(request, ucp_tag_get_source_status(match->ep));
    ucs_list_for_each(ucp_request_t, child, &children, link)
        ucp_tag_recv_unexpected(child, child->matched_entry);
    ucp_multi_release(multi);
}

ucs_status_t ucp_multi_start(ucp_request_t *request, void *buffer, const ucp_match_params_t *match,
                             const ucpx_recv_params_t *options, const ucp_request_param_t *param)
{
    if (!ucp_dt_is_contig(ucp_dt_from_param(param)))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucpx_tag_recv_nbx: `message_cb` requires a contiguous `datatype`");

    multi_t *multi = ucs_pool_get(&request->worker->requests);
    if (!multi)
        return UCS_ERR_NO_MEMORY;
    *multi = (multi_t){
        .request = request,
        .callback = options->message_cb,
        .user_data =
            (param->op_attr_mask & UCP_OP_ATTR_FIELD_USER_DATA) ? param->user_data : nullptr,
        .min_free = ucs_max(1, UCS_FIELD_OR(options, UCPX_RECV_PARAM_FIELD_MIN_FREE, min_free, 1)),
        .memory_type = ucp_dt_iter_get_memory_type(&request->dt_iter),
        .refcount = 2};
    /* From here on, request->dt_iter only tracks the used part of the buffer. */
    ucp_dt_iter_finish(&request->dt_iter);
    ucp_dt_iter_init_contig(&request->dt_iter, buffer, request->dt_iter.length);
    post_and_match(multi, match);
    return UCS_OK;
}
