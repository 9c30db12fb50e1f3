/* The queue of posted receives. Most messages match the oldest receive, so a receive is indexed
 * only after a message has skipped it. */
#pragma once

#include <ucp/core/request.h>
#include <ucs/debug/assert.h>

constexpr unsigned UCP_MAX_MASKS = 8; /* MPI uses four */

typedef struct {
    ucs_list_t unindexed; /* oldest first */
    size_t indexed_count;
    ucs_list_t indexed;    /* oldest first; all are older than those in `unindexed` */
    size_t unhashed_count; /* receives that are in `indexed` but not in `buckets` */
    uint64_t sequence;
    ucs_list_t *buckets; /* by tag and mask; each bucket is in posting order */
    unsigned bucket_bits, mask_count;
    unsigned directed_bitmap; /* bit i: the receives of masks[i] are also hashed by source */
    ucp_tag_t masks[UCP_MAX_MASKS];
} ucp_expected_t;

extern const ucp_proto_t ucp_expected_proto; /* of a posted receive; defined in tag.c */

static inline bool ucp_expected_is_posted(const ucp_request_t *request)
{
    return request->proto == &ucp_expected_proto;
}

void ucp_expected_init(ucp_expected_t *expected);
void ucp_expected_cleanup(ucp_expected_t *expected);

static inline bool ucp_expected_is_empty(const ucp_expected_t *expected)
{
    return ucs_list_is_empty(&expected->unindexed) && !expected->indexed_count;
}

static inline bool ucp_expected_matches_tag(const ucp_request_t *request, ucp_tag_t tag)
{
    return ((request->op.tag.tag ^ tag) & request->op.tag.mask) == 0;
}

/* Returns the id of the source worker that `request` accepts, or 0 for any source. */
static inline uint64_t ucp_expected_get_source(const ucp_request_t *request)
{
    return ucs_unlikely(request->flags & UCP_REQUEST_DIRECTED) ? request->posted.source : 0;
}

static inline bool ucp_expected_matches(const ucp_request_t *request, ucp_tag_t tag,
                                        uint64_t source)
{
    return ucp_expected_matches_tag(request, tag) &&
           (!ucp_expected_get_source(request) || ucp_expected_get_source(request) == source);
}

static inline void ucp_expected_add(ucp_expected_t *expected, ucp_request_t *request, ucp_tag_t tag,
                                    ucp_tag_t mask)
{
    request->proto = &ucp_expected_proto;
    request->op.tag.tag = tag;
    request->op.tag.mask = mask;
    ucs_list_append(&expected->unindexed, &request->link);
}

/* Returns the oldest receive if no receive is indexed, or else nullptr. */
static inline ucp_request_t *ucp_expected_get_first(const ucp_expected_t *expected)
{
    return expected->indexed_count || ucs_list_is_empty(&expected->unindexed)
               ? nullptr
               : ucp_request_get_first(&expected->unindexed);
}

/* Returns the oldest receive that matches `tag` and `source`, or nullptr. Does not remove it. */
ucp_request_t *ucp_expected_find(ucp_expected_t *expected, ucp_tag_t tag, uint64_t source);

void ucp_expected_remove_indexed(ucp_expected_t *expected, ucp_request_t *request);

static inline void ucp_expected_remove(ucp_expected_t *expected, ucp_request_t *request)
{
    ucs_assert(ucp_expected_is_posted(request));
    ucs_list_remove(&request->link);
    if (ucs_unlikely(request->flags & UCP_REQUEST_INDEXED))
        ucp_expected_remove_indexed(expected, request);
    request->proto = nullptr;
    request->flags &= ~(UCP_REQUEST_INDEXED | UCP_REQUEST_HASHED);
}
