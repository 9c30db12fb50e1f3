/* The frames of UCT's public calls. Requests come from the endpoint that connected. The target
 * replies to GET, FLUSH and fetching ATOMIC frames in their order, so a reply needs no id. */
#pragma once

#include <uct/api/uct_def.h>
#include <uct/tl/conn.h>

enum : unsigned {
    UCT_FRAME_AM_SPLIT = 0,             /* plus the id. `imm` is the message's first 8 bytes. */
    UCT_FRAME_AM_WHOLE = UCT_AM_ID_MAX, /* plus the id. The payload is the message. */
    /* The next five have the layouts of uct/rma/frames.h. */
    UCT_FRAME_PUT = 2 * UCT_AM_ID_MAX,
    UCT_FRAME_GET, /* the reply is CHUNK frames, and a RESULT on failure */
    UCT_FRAME_ATOMIC,
    UCT_FRAME_FLUSH,
    UCT_FRAME_RESULT,
    UCT_FRAME_CHUNK, /* the next bytes of a get */
    UCT_FRAME_PROBE, /* ignored */
    UCT_FRAME_LAST   /* ends a loopback connection, after its earlier frames were delivered */
};

constexpr size_t UCT_MAX_SPLIT = 512; /* the payload of an AM_SPLIT, which the receiver copies */
constexpr size_t UCT_MAX_COPY = 8UL * UCS_KIB + 64; /* a message, or a short or bcopy put or get */
constexpr size_t UCT_MAX_OUTSTANDING = 1024; /* requests of one connection that await a reply */

static_assert(UCT_MAX_COPY + sizeof(uint64_t) <= UCT_MIN_FRAME, "each fits one frame");
