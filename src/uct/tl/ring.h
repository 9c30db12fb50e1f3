/* A single-writer, single-reader frame queue, whose ends may be in different processes.
 *
 * Each frame takes a 32-byte slot, which holds a payload of up to 16 bytes inline. Longer payloads
 * are consecutive in a data area, so the reader can prefetch one before its slot arrives. Neither
 * side reads the other's position on the fast path: the sequence in a slot header marks a new
 * frame, and the reader returns space in batches, by publishing its position as `credit`. */
#pragma once

#include <ucs/arch/atomic.h>
#include <ucs/arch/copy.h>
#include <ucs/debug/assert.h>
#include <uct/tl/conn.h>

constexpr uint32_t UCT_RING_SLOTS = 512;
constexpr size_t UCT_RING_INLINE = UCS_COPY_TINY;
constexpr uint32_t UCT_RING_DATA = 4 * UCS_MIB;
constexpr uint32_t UCT_RING_SHORT_WRAP_SIZE = 256 * UCS_KIB; /* the part that most frames use */
constexpr size_t UCT_RING_MAX_FRAME = 64 * UCS_KIB + 256;
constexpr size_t UCT_RING_BOUNCE_SIZE = 68 * UCS_KIB; /* one frame, in whole pages */
/* The reader prefetches payloads up to this length before they arrive. Prefetching more would
 * take cache lines from the writer while it fills them. */
constexpr size_t UCT_RING_PREFETCH_READ_MAX = 384;
/* The writer prefetches longer payloads up to this length. More would delay its polling. */
constexpr size_t UCT_RING_PREFETCH_WRITE_MAX = 3 * UCS_KIB;
/* Follows such a payload, to keep the reader's hardware prefetcher out of the next one. */
constexpr size_t UCT_RING_GAP = UCS_KIB;
constexpr uint32_t UCT_RING_LOOKAHEAD = 16;      /* slots that the reader prefetches ahead */
constexpr uint32_t UCT_RING_PREFETCH_SLOTS = 32; /* kept empty, for the writer to prefetch */
constexpr uint32_t UCT_RING_SLOT_BATCH = UCT_RING_SLOTS / 4;
constexpr uint32_t UCT_RING_DATA_BATCH = UCT_RING_SHORT_WRAP_SIZE / 8;
constexpr uct_conn_sizes_t UCT_RING_SIZES = {.max_frame = UCT_RING_MAX_FRAME,
                                             .fragment = 32 * UCS_KIB,
                                             .max_data = 32 * UCS_KIB,
                                             .eager_size = 64 * UCS_KIB,
                                             .eager_size_in_place = 48 * UCS_KIB};

/* A slot header, from bit 0: sequence (32), type (8), wrapped (1), align_offset / 8 (3) and length
 * (20). UCT_SLOT_WRAPPED puts the payload at the start of the data area. */
constexpr int UCT_SLOT_TYPE_SHIFT = 32;
constexpr int UCT_SLOT_ALIGN_SHIFT = 41;
constexpr int UCT_SLOT_LENGTH_SHIFT = 44;
constexpr uint64_t UCT_SLOT_WRAPPED = UCS_BIT(40);

typedef struct {
    uint64_t slot_header, imm;
    char payload[UCT_RING_INLINE];
} uct_slot_t;

/* All zeros is an empty ring, whatever the two positions are. */
typedef struct {
    uct_slot_t slots[UCT_RING_SLOTS];
    char data[UCT_RING_DATA];
    char bounce_buffer[UCT_RING_BOUNCE_SIZE]; /* the writer's; released with the ring's pages */
} uct_ring_t;

/* Frames and data bytes so far, both modulo 2^32. */
typedef union {
    struct {
        uint32_t frames, bytes;
    };
    uint64_t raw;
} uct_ring_position_t;

typedef struct {
    uct_ring_t *ring;
    uct_ring_position_t position;
    uct_ring_position_t last_credit; /* the credit as last read */
    char *reserved;                  /* the last result of uct_ring_reserve */
    uint32_t prefetch_length;        /* bytes for uct_ring_prefetch_write */
    uint32_t start;                  /* offset of a reservation in the data area */
    const uint64_t *credit;
} uct_ring_writer_t;

struct uct_ring_reader {
    uct_ring_t *ring;
    uct_ring_position_t position;
    uct_ring_position_t last_credit; /* the credit as last written */
    uint64_t *credit;
    size_t prefetch_length; /* bytes of the data area that the last frame took */
};

/* Odd, so that a zeroed slot never looks new. */
static inline uint32_t uct_ring_get_sequence(uint32_t frames)
{
    return 2 * frames + 1;
}

static inline uint32_t uct_ring_wrap_offset(uint32_t bytes)
{
    return (uint32_t)ucs_align_up(bytes, UCT_RING_DATA);
}

static inline bool uct_ring_should_prefetch_write(size_t length)
{
    return length > UCT_RING_PREFETCH_READ_MAX && length <= UCT_RING_PREFETCH_WRITE_MAX;
}

/* Returns the offset of the payload that follows one of `length` bytes at `start`. */
static inline uint32_t uct_ring_get_next_offset(uint32_t start, size_t length)
{
    size_t gap = uct_ring_should_prefetch_write(length) ? UCT_RING_GAP : 0;
    return (uint32_t)ucs_align_up(start + length + gap, UCS_CACHE_LINE);
}

static inline bool uct_ring_has_slot(const uct_ring_writer_t *writer)
{
    return writer->position.frames - writer->last_credit.frames <
           UCT_RING_SLOTS - UCT_RING_PREFETCH_SLOTS;
}

static inline uct_slot_t *uct_ring_get_slot(uct_ring_t *ring, uint32_t frames)
{
    return &ring->slots[frames % UCT_RING_SLOTS];
}

static inline bool uct_ring_is_inline(uint64_t slot_header)
{
    return slot_header >> UCT_SLOT_LENGTH_SHIFT <= UCT_RING_INLINE;
}

static inline uint64_t uct_ring_make_slot_header(uint32_t frames, uint64_t type, uint64_t length)
{
    return uct_ring_get_sequence(frames) | type << UCT_SLOT_TYPE_SHIFT |
           length << UCT_SLOT_LENGTH_SHIFT;
}

/* Requires uct_ring_has_slot, and a `length` of at most UCT_RING_INLINE. */
static inline void uct_ring_put_inline(uct_ring_writer_t *writer, unsigned type, uint64_t imm,
                                       const void *payload, size_t length)
{
    uint32_t frames = writer->position.frames++;
    uct_slot_t *slot = uct_ring_get_slot(writer->ring, frames);

    slot->imm = imm;
    ucs_copy_tiny(slot->payload, payload, length);
    /* Pairs with uct_ring_peek. */
    ucs_store_release(&slot->slot_header, uct_ring_make_slot_header(frames, type, length));
    ucs_prefetch_to_write(
        (char *)uct_ring_get_slot(writer->ring, frames + UCT_RING_PREFETCH_SLOTS));
}

/* Rereads the credit, and returns whether it has increased. */
static inline bool uct_ring_refresh_credit(uct_ring_writer_t *writer)
{
    uint64_t old_credit = writer->last_credit.raw;
    /* Pairs with uct_ring_return_credit. */
    writer->last_credit.raw = ucs_load_acquire(writer->credit);
    return writer->last_credit.raw != old_credit;
}

static inline void *uct_ring_try_reserve(uct_ring_writer_t *writer, size_t length, size_t wrap_size)
{
    if (ucs_unlikely(!uct_ring_has_slot(writer)))
        return nullptr;
    if (length <= UCT_RING_INLINE)
        return writer->reserved = uct_ring_get_slot(writer->ring, writer->position.frames)->payload;

    uint32_t start = writer->position.bytes;
    if (ucs_unlikely(start % UCT_RING_DATA + length > wrap_size))
        start = uct_ring_wrap_offset(start);
    if (start - writer->last_credit.bytes + length > UCT_RING_DATA)
        return nullptr;
    writer->start = start;
    return writer->reserved = writer->ring->data + start % UCT_RING_DATA;
}

/* The reservation lies within the first wrap_size bytes of the data area. */
static inline void *uct_ring_reserve(uct_ring_writer_t *writer, size_t length, size_t wrap_size)
{
    void *dest = uct_ring_try_reserve(writer, length, wrap_size);
    return ucs_likely(dest) || !uct_ring_refresh_credit(writer)
               ? dest
               : uct_ring_try_reserve(writer, length, wrap_size);
}

/* A long copy is a third faster if source and destination have the same cache line offset. Returns
 * the offset in the reservation that achieves this. */
static inline size_t uct_ring_get_align_offset(const void *source, size_t length)
{
    return length > UCS_COPY_LONG ? ucs_align_down((uintptr_t)source % UCS_CACHE_LINE, 8) : 0;
}

static inline void uct_ring_commit(uct_ring_writer_t *writer, unsigned type, uint64_t imm,
                                   size_t length, size_t align_offset)
{
    ucs_assert(uct_ring_has_slot(writer) && length <= UCT_RING_MAX_FRAME);
    uint32_t frames = writer->position.frames++;
    uct_slot_t *slot = uct_ring_get_slot(writer->ring, frames);
    uint64_t slot_header = uct_ring_make_slot_header(frames, type, length);

    if (length > UCT_RING_INLINE) {
        slot_header |= writer->start != writer->position.bytes ? UCT_SLOT_WRAPPED : 0;
        slot_header |= align_offset / 8 << UCT_SLOT_ALIGN_SHIFT;
        writer->position.bytes = uct_ring_get_next_offset(writer->start + align_offset, length);
        writer->prefetch_length =
            uct_ring_should_prefetch_write(length) ? align_offset + length : 0;
    } else if (ucs_unlikely(writer->reserved != slot->payload)) { /* far less than was reserved */
        ucs_copy_tiny(slot->payload, writer->reserved, length);
    }
    slot->imm = imm;
    ucs_store_release(&slot->slot_header, slot_header); /* pairs with uct_ring_peek */
}

/* Called when idle: acquires the cache lines that a frame like the last one would fill. */
static inline void uct_ring_prefetch_write(uct_ring_writer_t *writer)
{
    for (uint32_t i = 0; i < writer->prefetch_length; i += UCS_CACHE_LINE)
        ucs_prefetch_to_write(writer->ring->data + (writer->position.bytes + i) % UCT_RING_DATA);
    writer->prefetch_length = 0;
}

/* After receiving a short frame: acquires the cache lines for a reply of the same `length`. Between
 * cores with no shared cache, a fast reply is written before the polling peer reacquires them. */
static inline void uct_ring_prefetch_reply(uct_ring_writer_t *writer, size_t length)
{
    if (length > UCT_RING_PREFETCH_READ_MAX)
        return;
    ucs_prefetch_to_write((char *)uct_ring_get_slot(writer->ring, writer->position.frames));
    if (length > UCT_RING_INLINE) {
        writer->prefetch_length = length;
        uct_ring_prefetch_write(writer);
    }
}

/* Returns the next frame's slot header, or 0. The load pairs with the writer's store. */
static inline uint64_t uct_ring_peek(const uct_ring_reader_t *reader)
{
    uint64_t slot_header =
        ucs_load_acquire(&uct_ring_get_slot(reader->ring, reader->position.frames)->slot_header);
    if ((uint32_t)slot_header != uct_ring_get_sequence(reader->position.frames))
        return 0;
    if (!slot_header) /* spares the caller a second test */
        __builtin_unreachable();
    return slot_header;
}

/* Reads consecutive frames whose payloads are inline, with the position in registers. */
typedef struct {
    uct_ring_t *ring;
    uint32_t frames;
    const uint64_t *imm; /* of the frame that uct_ring_batch_peek found */
    const void *payload;
} uct_ring_batch_t;

static inline uct_ring_batch_t uct_ring_batch_begin(const uct_ring_reader_t *reader)
{
    return (uct_ring_batch_t){.ring = reader->ring, .frames = reader->position.frames};
}

/* Returns the length of the next frame if it has arrived, has `type` and is inline; otherwise a
 * value above UCT_RING_INLINE. The load pairs with the writer's store of the slot header. */
static inline size_t uct_ring_batch_peek(uct_ring_batch_t *batch, unsigned type)
{
    const uct_slot_t *slot = uct_ring_get_slot(batch->ring, batch->frames);
    uint64_t rest =
        ucs_load_acquire(&slot->slot_header) ^ uct_ring_make_slot_header(batch->frames, type, 0);

    __builtin_prefetch(slot + UCT_RING_LOOKAHEAD);
    batch->imm = &slot->imm;
    batch->payload = slot->payload;
    return rest >> UCT_SLOT_LENGTH_SHIFT | rest << (64 - UCT_SLOT_LENGTH_SHIFT);
}

/* Consumes a frame. Returns false if `batch` must end, so that the reader can return credit. */
static inline bool uct_ring_batch_advance(uct_ring_batch_t *batch)
{
    return ++batch->frames % UCT_RING_SLOT_BATCH != 0;
}

static inline void uct_ring_batch_end(const uct_ring_batch_t *batch, uct_ring_reader_t *reader)
{
    reader->position.frames = batch->frames;
}

/* Called while the ring is empty: prefetches the cache lines that a frame like the last one would
 * fill, so that they transfer in parallel with its slot. */
static inline void uct_ring_prefetch_read(const uct_ring_reader_t *reader)
{
    ucs_prefetch_range(reader->ring->data + reader->position.bytes % UCT_RING_DATA,
                       reader->prefetch_length);
}

static inline bool uct_ring_credit_is_due(const uct_ring_reader_t *reader)
{
    return (reader->position.frames ^ reader->last_credit.frames) >= UCT_RING_SLOT_BATCH ||
           reader->position.bytes - reader->last_credit.bytes >= UCT_RING_DATA_BATCH;
}

static inline void uct_ring_return_credit(uct_ring_reader_t *reader)
{
    reader->last_credit.frames = reader->position.frames;
    reader->last_credit.bytes = reader->position.bytes;
    /* Pairs with uct_ring_refresh_credit. */
    ucs_store_release(reader->credit, reader->last_credit.raw);
}

/* Passes the frame with slot_header to on_frame, and advances `reader` if it is consumed. */
static UCS_F_ALWAYS_INLINE uct_rx_status_t uct_ring_deliver(uct_ring_reader_t *reader,
                                                            uint64_t slot_header, uct_conn_t *conn,
                                                            const uct_conn_callbacks_t *callbacks)
{
    uct_slot_t *slot = uct_ring_get_slot(reader->ring, reader->position.frames);
    uint8_t type = slot_header >> UCT_SLOT_TYPE_SHIFT;
    size_t length = slot_header >> UCT_SLOT_LENGTH_SHIFT;
    uct_rx_status_t rx_status;

    if (uct_ring_is_inline(slot_header)) {
        __builtin_prefetch(slot + UCT_RING_LOOKAHEAD);
        rx_status = callbacks->on_frame(conn, type, slot->imm, slot->payload, length);
        if (ucs_likely(rx_status <= UCT_RX_OK_LAST))
            reader->position.frames++;
        return rx_status;
    }

    uint32_t bytes = reader->position.bytes;
    if (ucs_unlikely(slot_header & UCT_SLOT_WRAPPED))
        bytes = uct_ring_wrap_offset(bytes);
    bytes += (slot_header >> UCT_SLOT_ALIGN_SHIFT) % 8 * 8;
    if (ucs_unlikely(length > UCT_RING_DATA - bytes % UCT_RING_DATA))
        return UCT_RX_PROTO_ERROR;

    char *payload = reader->ring->data + bytes % UCT_RING_DATA;
    if (length > UCT_RING_PREFETCH_READ_MAX) /* overlaps with matching in on_frame */
        ucs_prefetch_range(payload, UCT_RING_PREFETCH_READ_MAX);
    rx_status = callbacks->on_frame(conn, type, slot->imm, payload, length);
    if (ucs_likely(rx_status <= UCT_RX_OK_LAST)) {
        reader->position.frames++;
        reader->position.bytes = uct_ring_get_next_offset(bytes, length);
        reader->prefetch_length = length <= UCT_RING_PREFETCH_READ_MAX ? length : 0;
    }
    return rx_status;
}
