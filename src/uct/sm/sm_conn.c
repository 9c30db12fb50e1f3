/* Frames over shared memory. */
#include <ucs/debug/log.h>
#include <uct/sm/sm_private.h>

#include <errno.h>
#include <sys/uio.h>

constexpr size_t LONG_FRAME = 32 * UCS_KIB;
constexpr size_t LONG_BUFFER = UCS_MIB;
constexpr unsigned MAX_BATCHES = 8;

static inline ucs_status_t notify_peer(sm_conn_t *conn)
{
    if (ucs_unlikely(ucs_load_relaxed(&conn->remote->notify_flags.any)))
        sm_notify_peer(conn);
    return UCS_OK;
}

/* A short wrap size limits the memory of many connections. But a stream of long frames is faster if
 * the frames have left the writer's cache before they are read, unless the source buffer is long
 * enough to need the shared cache itself. */
static inline size_t get_wrap_size(sm_conn_t *conn, uintptr_t source, size_t length)
{
    if (ucs_likely(length < UCS_COPY_LONG) || sm_conn_get_iface(conn)->conn_count > SM_FEW_CONNS ||
        conn->tuner.is_non_temporal)
        return UCT_RING_SHORT_WRAP_SIZE;

    size_t range_length = source == conn->range_end ? conn->range_length : 0;
    if (ucs_copy_profile->use_vector_loops) {
        size_t cache_size = ucs_copy_profile->l2_cache_size;
        if (ucs_max(range_length, conn->last_range_length) > UCS_COPY_CACHED)
            return cache_size;
        return (sm_is_streaming(conn) ? 4 : 2) * cache_size;
    }
    return length >= LONG_FRAME && range_length < LONG_BUFFER ? UCT_RING_DATA
                                                              : UCT_RING_SHORT_WRAP_SIZE;
}

static inline void *reserve_space(sm_conn_t *conn, size_t length, size_t wrap_size)
{
    void *dest = uct_ring_reserve(&conn->writer, length, wrap_size);

    conn->is_out_of_credit = !dest;
    if (ucs_unlikely(!dest))
        sm_conn_activate(conn); /* sm_arm checks only active connections */
    return dest;
}

static inline void extend_source_range(sm_conn_t *conn, uintptr_t source, size_t length)
{
    if (ucs_likely(length < UCS_COPY_LONG))
        return;
    if (source != conn->range_end) {
        conn->last_range_length = conn->range_length;
        conn->range_length = 0;
    }
    conn->range_length += length;
    conn->range_end = source + length;
}

static void *sm_reserve(uct_conn_t *super, size_t length)
{
    sm_conn_t *conn = sm_get_conn(super);
    void *dest = reserve_space(conn, length, get_wrap_size(conn, 0, length));

    extend_source_range(conn, 0, length);
    conn->uses_bounce_buffer = dest && sm_tuner_needs_copy(&conn->tuner, length);
    return ucs_unlikely(conn->uses_bounce_buffer) ? conn->writer.ring->bounce_buffer : dest;
}

static inline ucs_status_t sm_commit(uct_conn_t *super, unsigned type, uint64_t imm, size_t length)
{
    sm_conn_t *conn = sm_get_conn(super);

    if (ucs_unlikely(conn->uses_bounce_buffer))
        sm_copy(conn, conn->writer.reserved, conn->writer.ring->bounce_buffer, length);
    uct_ring_commit(&conn->writer, type, imm, length, 0);
    return notify_peer(conn);
}

static UCS_F_NOINLINE ucs_status_t send_slow_path(uct_conn_t *super, unsigned type, uint64_t imm,
                                                  const void *payload, size_t length)
{
    sm_conn_t *conn = sm_get_conn(super);
    size_t align_offset = uct_ring_get_align_offset(payload, length);
    size_t wrap_size = get_wrap_size(conn, (uintptr_t)payload, length);
    char *dest = reserve_space(conn, align_offset + length, wrap_size);

    if (ucs_unlikely(!dest))
        return UCS_ERR_NO_RESOURCE;
    extend_source_range(conn, (uintptr_t)payload, length);
    if (sm_tuner_needs_copy(&conn->tuner, length))
        sm_copy(conn, dest + align_offset, payload, length);
    else if (length > LONG_FRAME && wrap_size >= ucs_copy_profile->l2_cache_size &&
             sm_is_streaming(conn))
        ucs_copy_long(dest + align_offset, payload, length,
                      wrap_size == ucs_copy_profile->l2_cache_size ? UCS_COPY_UNCACHED
                                                                   : UCS_COPY_TO_RING);
    else
        ucs_copy(dest + align_offset, payload, length);
    uct_ring_commit(&conn->writer, type, imm, length, align_offset);
    return notify_peer(conn);
}

static ucs_status_t sm_send(uct_conn_t *super, unsigned type, uint64_t imm, const void *payload,
                            size_t length)
{
    sm_conn_t *conn = sm_get_conn(super);

    if (ucs_unlikely(length > UCT_RING_INLINE || !uct_ring_has_slot(&conn->writer)))
        return send_slow_path(super, type, imm, payload, length);
    uct_ring_put_inline(&conn->writer, type, imm, payload, length);
    return notify_peer(conn);
}

/* The guard is read last, so a matching guard shows that the buffer was valid throughout. */
static bool sm_cma_read(uct_conn_t *conn, void *buffer, const uct_remote_buffer_t *source,
                        size_t length)
{
    uint64_t guard = ~source->guard;
    struct iovec local[] = {{buffer, length}, {&guard, sizeof(guard)}};
    struct iovec remote[] = {{(void *)source->address, length},
                             {(void *)source->guard_address, sizeof(guard)}};

    ssize_t copied = process_vm_readv(conn->pid, local, 2, remote, 2, 0);
    if (copied < 0 && errno != EFAULT && errno != ENOMEM) {
        ucs_diag("sm: cannot read the memory of %s (%m); long messages wait for its progress calls",
                 conn->peer.name);
        conn->can_cma_read = false;
    }
    return copied == (ssize_t)(length + sizeof(guard)) && guard == source->guard;
}

const uct_conn_ops_t sm_conn_ops = {.send = sm_send,
                                    .reserve = sm_reserve,
                                    .commit = sm_commit,
                                    .close = sm_conn_close,
                                    .cma_read = sm_cma_read,
                                    .get_data_size = sm_get_data_size,
                                    .copy_data = sm_copy_data};

/* Until the peer's socket holds the segment, an exit would lose any frame in the ring. */
static ucs_status_t reject_send(uct_conn_t *, unsigned, uint64_t, const void *, size_t)
{
    return UCS_ERR_NO_RESOURCE;
}

static void *reject_reserve(uct_conn_t *, size_t)
{
    return nullptr;
}

const uct_conn_ops_t sm_connecting_ops = {
    .send = reject_send, .reserve = reject_reserve, .close = sm_conn_close};

void sm_return_credit(sm_conn_t *conn)
{
    sm_notify_flags_t *notify_flags = &conn->remote->notify_flags;

    uct_ring_return_credit(&conn->reader);
    if (conn->super.peer.may_sleep) {
        ucs_full_fence(); /* pairs with sm_arm, which sees the credit or has set needs_credit */
        if (ucs_load_relaxed(&notify_flags->needs_credit) &&
            ucs_exchange(&notify_flags->needs_credit, 0))
            sm_send_ctrl(conn, SM_CTRL_WAKE, -1);
    }
}

/* For use after an inline frame. */
static UCS_F_ALWAYS_INLINE bool is_batch_end(const uct_ring_reader_t *reader,
                                             uct_rx_status_t rx_status)
{
    return rx_status != UCT_RX_OK || reader->position.frames % UCT_RING_SLOT_BATCH == 0;
}

/* Delivers at most one batch of frames, after which credit is due. */
static UCS_F_ALWAYS_INLINE uct_rx_status_t receive_batch(sm_conn_t *conn, uint64_t slot_header)
{
    const uct_conn_callbacks_t *callbacks = conn->super.iface->params.callbacks;
    uct_ring_reader_t *reader = &conn->reader;
    bool try_short_frames = callbacks->on_short_frames;

    do {
        uct_rx_status_t rx_status;
        if (ucs_likely(uct_ring_is_inline(slot_header))) {
            rx_status = uct_ring_deliver(reader, slot_header, &conn->super, callbacks);
            if (is_batch_end(reader, rx_status))
                return rx_status;
            if (ucs_unlikely(try_short_frames)) {
                try_short_frames = false;
                rx_status = callbacks->on_short_frames(&conn->super, reader);
                if (is_batch_end(reader, rx_status))
                    return rx_status;
            }
        } else if ((rx_status = uct_ring_deliver(reader, slot_header, &conn->super, callbacks)) !=
                       UCT_RX_OK ||
                   uct_ring_credit_is_due(reader)) {
            return rx_status;
        }
    } while ((slot_header = uct_ring_peek(reader)));
    return UCT_RX_OK_LAST;
}

static UCS_F_ALWAYS_INLINE void prefetch_reply(sm_conn_t *conn, uint64_t slot_header)
{
    if (conn->tx_frames_at_last_rx == conn->writer.position.frames) /* one-way traffic */
        return;
    conn->tx_frames_at_last_rx = conn->writer.position.frames;
    uct_ring_prefetch_reply(&conn->writer, slot_header >> UCT_SLOT_LENGTH_SHIFT);
}

/* Delivers about one ring of frames at most, so that a busy peer cannot starve the others. */
static UCS_F_ALWAYS_INLINE unsigned receive_frames(sm_conn_t *conn, uint64_t slot_header)
{
    uct_ring_reader_t *reader = &conn->reader;
    uint32_t first = reader->position.frames;
    uct_rx_status_t rx_status;
    unsigned batches = 0;

    prefetch_reply(conn, slot_header);
    if (conn->reverse_conn)
        prefetch_reply(conn->reverse_conn, slot_header);
    reader->prefetch_length = 0;
    do {
        rx_status = receive_batch(conn, slot_header);
        if (ucs_unlikely(uct_ring_credit_is_due(reader)))
            sm_return_credit(conn);
    } while (rx_status == UCT_RX_OK && ++batches < MAX_BATCHES &&
             (slot_header = uct_ring_peek(reader)));
    if (ucs_likely(rx_status != UCT_RX_PROTO_ERROR))
        return reader->position.frames - first;
    sm_conn_disconnect(conn, UCS_ERR_IO_ERROR);
    return 1;
}

UCS_F_NOINLINE unsigned sm_receive(sm_conn_t *conn)
{
    uint64_t slot_header = uct_ring_peek(&conn->reader);
    return slot_header ? receive_frames(conn, slot_header) : 0;
}

unsigned sm_poll(ucs_poller_t *poller)
{
    sm_iface_t *iface = ucs_container_of(poller, sm_iface_t, poller);
    unsigned work = 0;

    if (ucs_unlikely(ucs_load_relaxed(&iface->doorbell->is_set) | iface->armed))
        sm_wake_up(iface);
    /* A connection that a callback closes keeps poll_link.next until its deferred free. */
    for (ucs_list_t *link = iface->active.next; link != &iface->active; link = link->next) {
        sm_conn_t *conn = ucs_container_of(link, sm_conn_t, poll_link);
        uint64_t slot_header = uct_ring_peek(&conn->reader);
        if (slot_header)
            work += receive_frames(conn, slot_header);
        else if (conn->writer.prefetch_length)
            uct_ring_prefetch_write(&conn->writer);
        else
            uct_ring_prefetch_read(&conn->reader);
    }
    return work;
}
