/* The header of the packed addresses and keys that users pass between processes. They are passed
 * back with no length and at any alignment, so the header is validated before the body is read. */
#pragma once

#include <ucs/sys/base.h>

typedef enum : uint32_t {
    UCT_MAGIC_ADDRESS = 0x64614146, /* "FAad" */
    UCT_MAGIC_KEY = 0x79654b46,     /* "FKey" */
    UCT_MAGIC_DEVICE = 0x76654446,  /* "FDev" */
    UCT_MAGIC_IFACE = 0x63664946,   /* "FIfc" */
    UCT_MAGIC_MD_KEY = 0x6b644d46   /* "FMdk" */
} uct_packed_magic_t;

typedef struct {
    uint32_t magic;
    uint32_t version;
    uint16_t length, inverted_length; /* including this header */
    uint32_t checksum;                /* of the bytes after this header */
} uct_packed_header_t;

static_assert(sizeof(uct_packed_header_t) == 16, "wire format");

/* Fills in the header at the start of the `length` bytes in `bytes`. */
void uct_packed_header_init(void *bytes, uct_packed_magic_t magic, size_t length);

/* Sets *length_p if `bytes` has `magic`, our wire version, at least `min_length` bytes and a
 * correct checksum. Otherwise logs and returns an error. */
[[nodiscard]] ucs_status_t uct_packed_header_check(const void *bytes, uct_packed_magic_t magic,
                                                   size_t min_length, size_t *length_p);
