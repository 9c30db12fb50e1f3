#include <ucp/tag/expected.h>

#include <stdlib.h>

constexpr unsigned MIN_BUCKET_BITS = 6;
constexpr size_t MAX_LINEAR_SEARCH = 2; /* receives; up to this, a scan is faster than hashing */

void ucp_expected_init(ucp_expected_t *expected)
{
    *expected = (ucp_expected_t){};
    ucs_list_init(&expected->unindexed);
    ucs_list_init(&expected->indexed);
}

void ucp_expected_cleanup(ucp_expected_t *expected)
{
    free(expected->buckets);
}

static inline ucs_list_t *get_bucket(const ucp_expected_t *expected, ucp_tag_t tag, ucp_tag_t mask,
                                     uint64_t source)
{
    return &expected->buckets[ucs_hash_slot((tag & mask) + mask + source, expected->bucket_bits)];
}

static inline void insert_in_bucket(ucp_expected_t *expected, ucp_request_t *request)
{
    ucs_list_append(get_bucket(expected, request->op.tag.tag, request->op.tag.mask,
                               ucp_expected_get_source(request)),
                    &request->posted.bucket_link);
}

/* If the allocation fails, the existing buckets stay in use. */
static UCS_F_NOINLINE void grow_buckets(ucp_expected_t *expected)
{
    unsigned bits = expected->bucket_bits ? expected->bucket_bits + 2 : MIN_BUCKET_BITS;
    ucs_list_t *buckets = malloc(UCS_BIT(bits) * sizeof(*buckets));
    if (!buckets)
        return;

    free(expected->buckets);
    expected->buckets = buckets;
    expected->bucket_bits = bits;
    for (size_t i = 0; i < UCS_BIT(bits); i++)
        ucs_list_init(&buckets[i]);
    ucs_list_for_each(ucp_request_t, request, &expected->indexed, link) {
        if (request->flags & UCP_REQUEST_HASHED)
            insert_in_bucket(expected, request);
    }
}

static inline bool add_mask(ucp_expected_t *expected, ucp_tag_t mask, unsigned directed)
{
    for (unsigned i = 0; i < expected->mask_count; i++) {
        if (expected->masks[i] == mask && (expected->directed_bitmap >> i & 1) == directed)
            return true;
    }
    if (expected->mask_count == UCP_MAX_MASKS)
        return false;
    expected->directed_bitmap |= directed << expected->mask_count;
    expected->masks[expected->mask_count++] = mask;
    return true;
}

static inline void index_request(ucp_expected_t *expected, ucp_request_t *request)
{
    if (ucs_unlikely(expected->indexed_count >= UCS_BIT(expected->bucket_bits) - 1))
        grow_buckets(expected);
    ucs_list_remove(&request->link);
    ucs_list_append(&expected->indexed, &request->link);
    expected->indexed_count++;
    request->posted.sequence = expected->sequence++;
    request->flags |= UCP_REQUEST_INDEXED;
    if (expected->buckets &&
        add_mask(expected, request->op.tag.mask, ucp_expected_get_source(request) != 0)) {
        request->flags |= UCP_REQUEST_HASHED;
        insert_in_bucket(expected, request);
    } else {
        expected->unhashed_count++;
    }
}

static inline ucp_request_t *find_indexed(const ucp_expected_t *expected, ucp_tag_t tag,
                                          uint64_t source)
{
    ucp_request_t *oldest = nullptr;

    if (expected->indexed_count <= MAX_LINEAR_SEARCH || ucs_unlikely(expected->unhashed_count)) {
        ucs_list_for_each(ucp_request_t, request, &expected->indexed, link) {
            if (ucp_expected_matches(request, tag, source))
                return request;
        }
        return nullptr;
    }
    for (unsigned i = 0; i < expected->mask_count; i++) {
        ucs_list_t *bucket = get_bucket(expected, tag, expected->masks[i],
                                        (expected->directed_bitmap >> i & 1) ? source : 0);
        ucs_list_for_each(ucp_request_t, request, bucket, posted.bucket_link) {
            if (!ucp_expected_matches(request, tag, source))
                continue;
            if (!oldest || request->posted.sequence < oldest->posted.sequence)
                oldest = request;
            break;
        }
    }
    return oldest;
}

ucp_request_t *ucp_expected_find(ucp_expected_t *expected, ucp_tag_t tag, uint64_t source)
{
    ucp_request_t *found = find_indexed(expected, tag, source);
    if (found)
        return found;

    ucs_list_for_each(ucp_request_t, request, &expected->unindexed, link) {
        if (ucp_expected_matches(request, tag, source))
            return request;
        index_request(expected, request);
    }
    return nullptr;
}

void ucp_expected_remove_indexed(ucp_expected_t *expected, ucp_request_t *request)
{
    if (request->flags & UCP_REQUEST_HASHED)
        ucs_list_remove(&request->posted.bucket_link);
    else
        expected->unhashed_count--;
    if (--expected->indexed_count == 0)
        expected->mask_count = expected->directed_bitmap = 0;
}
