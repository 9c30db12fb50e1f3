/* A worker address: a uct_packed_header_t, a uct_identity_t, and a part for each transport. A part
 * is the transport's wire id (1 byte), a length (2 bytes), and the transport's address. */
#pragma once

#include <ucp/core/types.h>
#include <uct/mem/packed_header.h>
#include <uct/transports.h>

constexpr size_t UCP_ADDRESS_HEADER_SIZE = sizeof(uct_packed_header_t) + sizeof(uct_identity_t);
constexpr size_t UCP_PART_HEADER_SIZE = 3;
constexpr size_t UCP_MAX_ADDRESS =
    UCP_ADDRESS_HEADER_SIZE + UCT_MAX_TRANSPORTS * (UCP_PART_HEADER_SIZE + UCT_MAX_ADDRESS);

static inline size_t ucp_address_get_part_length(const uint8_t *part)
{
    return part[1] | (size_t)part[2] << 8;
}

static inline const uint8_t *ucp_address_get_next_part(const uint8_t *part)
{
    return part + UCP_PART_HEADER_SIZE + ucp_address_get_part_length(part);
}

/* Writes a part at `dest`, and returns the end of the part. */
static inline uint8_t *ucp_address_write_part(uint8_t *dest, uint8_t wire_id, const void *bytes,
                                              size_t length)
{
    *dest++ = wire_id;
    *dest++ = (uint8_t)length;
    *dest++ = (uint8_t)(length >> 8);
    return (uint8_t *)mempcpy(dest, bytes, length);
}

/* A validated address. `parts` and `end` point into the packed address. */
typedef struct {
    uct_identity_t identity;
    const uint8_t *parts, *end;
} ucp_address_view_t;

/* The caller frees *address_p. */
[[nodiscard]] ucs_status_t ucp_address_pack(const ucp_worker_t *worker, bool network_only,
                                            ucp_address_t **address_p, size_t *length_p);

[[nodiscard]] ucs_status_t ucp_address_unpack(const ucp_address_t *address,
                                              ucp_address_view_t *view);

/* Returns the part of `view` for `tl`, or nullptr. */
const uint8_t *ucp_address_find_part(const ucp_address_view_t *view, const uct_tl_t *tl);
