/* Fragmentation and reassembly of frames. */
#include <ucs/arch/copy.h>
#include <ucs/debug/log.h>
#include <uct/dgram/dgram_private.h>
#include <uct/tl/data_imm.h>

#include <stdlib.h>

constexpr unsigned MAX_UNBATCHED_SENDS = 3; /* between two progress calls */
constexpr size_t BATCH_BYTES = 64 * UCS_KIB;
constexpr size_t MAX_UNSENT_BYTES = 128 * UCS_KIB;

static size_t get_fragment_size(size_t length)
{
    return sizeof(dgram_fragment_t) + ucs_align_up(length, UCT_DATA_UNIT);
}

static dgram_fragment_t *get_packet_end(dgram_packet_t *packet)
{
    return (dgram_fragment_t *)((char *)&packet->header + packet->length);
}

dgram_packet_t *dgram_append_packet(dgram_conn_t *conn, dgram_type_t type, size_t capacity)
{
    dgram_packet_t *packet = dgram_alloc_packet(dgram_conn_get_iface(conn), capacity);

    dgram_activate(conn);
    if (!packet) {
        dgram_set_pending_error(conn, UCS_ERR_NO_MEMORY);
        return nullptr;
    }
    packet->length = sizeof(packet->header);
    packet->tx_mark = conn->super.tx_posted;
    packet->header = (dgram_header_t){
        .conn_id = conn->conn_id ^ 1, .sequence = conn->tx.sequence++, .type = type};
    conn->tx.unsent_bytes += packet->length;
    ucs_list_append(&conn->tx.unsent, &packet->link);
    return packet;
}

/* Returns a packet with space for `min_length` of the `length` bytes that remain of a frame. */
static dgram_packet_t *get_packet_with_space(dgram_conn_t *conn, size_t min_length, size_t length)
{
    dgram_tx_state_t *tx = &conn->tx;

    if (ucs_list_is_empty(&tx->unsent)) {
        bool is_small = sizeof(dgram_header_t) + get_fragment_size(length) <= DGRAM_SMALL_PACKET;
        return dgram_append_packet(conn, DGRAM_FRAMES,
                                   is_small ? ucs_min(DGRAM_SMALL_PACKET, tx->size) : tx->size);
    }
    dgram_packet_t *last = ucs_container_of(tx->unsent.prev, dgram_packet_t, link);
    return last->header.type == DGRAM_FRAMES &&
                   last->length + get_fragment_size(min_length) <= last->capacity
               ? last
               : dgram_append_packet(conn, DGRAM_FRAMES, tx->size);
}

/* The caller has written the payload after get_packet_end. */
static void add_fragment(dgram_conn_t *conn, dgram_packet_t *packet, dgram_fragment_t fragment)
{
    char *bytes = (char *)(get_packet_end(packet) + 1);
    size_t size = get_fragment_size(fragment.length);

    memset(bytes + fragment.length, 0, size - sizeof(fragment) - fragment.length);
    *get_packet_end(packet) = fragment;
    packet->length += size;
    conn->tx.unsent_bytes += size;
}

static ucs_status_t finish_frame(dgram_conn_t *conn, dgram_packet_t *last)
{
    dgram_tx_state_t *tx = &conn->tx;
    uint64_t progress_count = dgram_conn_get_iface(conn)->progress_count;

    conn->super.tx_posted++;
    if (!last) /* pending_error is set, so the frame never completes */
        return UCS_INPROGRESS;
    last->tx_mark = conn->super.tx_posted;
    tx->unbatched_count = tx->progress_count == progress_count ? tx->unbatched_count + 1 : 1;
    tx->progress_count = progress_count;
    if (tx->unbatched_count <= MAX_UNBATCHED_SENDS || tx->unsent_bytes >= BATCH_BYTES)
        dgram_transmit(conn);
    return conn->super.tx_completed == conn->super.tx_posted ? UCS_OK : UCS_INPROGRESS;
}

static ucs_status_t fragment_frame(dgram_conn_t *conn, unsigned type, uint64_t imm,
                                   const char *payload, size_t length)
{
    /* A frame that fits one packet is not split, so that the peer need not copy it. */
    bool is_unsplit = type != UCT_FRAME_DATA &&
                      sizeof(dgram_header_t) + get_fragment_size(length) <= conn->tx.size;
    size_t remaining = length;
    dgram_packet_t *packet;

    while ((packet = get_packet_with_space(conn, is_unsplit ? remaining : ucs_min(remaining, 1),
                                           remaining))) {
        size_t part_length =
            ucs_min(remaining, packet->capacity - packet->length - sizeof(dgram_fragment_t));
        ucs_copy(get_packet_end(packet) + 1, payload, part_length);
        add_fragment(
            conn, packet,
            (dgram_fragment_t){.imm = imm,
                               .frame_length = type == UCT_FRAME_DATA ? part_length : length,
                               .length = part_length,
                               .type = type});
        if ((remaining -= part_length) == 0)
            break;
        payload += part_length;
        if (type == UCT_FRAME_DATA)
            imm = uct_data_imm_advance(imm, part_length);
    }
    return finish_frame(conn, packet);
}

static bool can_send(const dgram_conn_t *conn)
{
    return conn->tx.unsent_bytes < MAX_UNSENT_BYTES && conn->state == DGRAM_OPEN &&
           conn->pending_error == UCS_OK && !conn->super.can_fall_back;
}

ucs_status_t dgram_send(uct_conn_t *super, unsigned type, uint64_t imm, const void *payload,
                        size_t length)
{
    dgram_conn_t *conn = dgram_get_conn(super);
    return can_send(conn) ? fragment_frame(conn, type, imm, payload, length) : UCS_ERR_NO_RESOURCE;
}

void *dgram_reserve(uct_conn_t *super, size_t length)
{
    dgram_conn_t *conn = dgram_get_conn(super);

    if (!can_send(conn))
        return nullptr;
    conn->tx.in_scratch = sizeof(dgram_header_t) + get_fragment_size(length) > conn->tx.size;
    if (conn->tx.in_scratch)
        return dgram_conn_get_iface(conn)->scratch;

    dgram_packet_t *packet = get_packet_with_space(conn, length, length);
    return packet ? get_packet_end(packet) + 1 : nullptr;
}

ucs_status_t dgram_commit(uct_conn_t *super, unsigned type, uint64_t imm, size_t length)
{
    dgram_conn_t *conn = dgram_get_conn(super);

    if (conn->tx.in_scratch)
        return fragment_frame(conn, type, imm, dgram_conn_get_iface(conn)->scratch, length);

    dgram_packet_t *packet = ucs_container_of(conn->tx.unsent.prev, dgram_packet_t, link);
    add_fragment(
        conn, packet,
        (dgram_fragment_t){.imm = imm, .frame_length = length, .length = length, .type = type});
    return finish_frame(conn, packet);
}

bool dgram_has_user_data(const dgram_conn_t *conn, const dgram_packet_t *packet)
{
    bool (*is_advisory)(unsigned) = conn->super.iface->params.callbacks->is_advisory;
    const char *datagram = (const char *)packet + offsetof(dgram_packet_t, header);
    size_t offset = sizeof(packet->header);

    while (packet->header.type == DGRAM_FRAMES && offset < packet->length) {
        const dgram_fragment_t *fragment = (const void *)(datagram + offset);
        if (!is_advisory || !is_advisory(fragment->type))
            return true;
        offset += get_fragment_size(fragment->length);
    }
    return false;
}

/* After UCT_RX_AGAIN, the last fragment is copied again on the next attempt. */
static uct_rx_status_t reassemble_frame(dgram_conn_t *conn, const dgram_fragment_t *fragment)
{
    dgram_rx_state_t *rx = &conn->rx;

    if (!rx->frame) {
        if (fragment->frame_length > DGRAM_MAX_FRAME)
            return UCT_RX_PROTO_ERROR;
        if (!(rx->frame = malloc(fragment->frame_length)))
            return UCT_RX_AGAIN;
        rx->frame_length = fragment->frame_length;
        rx->frame_offset = 0;
    }
    if (fragment->frame_length != rx->frame_length ||
        fragment->length > rx->frame_length - rx->frame_offset)
        return UCT_RX_PROTO_ERROR;
    memcpy(rx->frame + rx->frame_offset, fragment + 1, fragment->length);
    if (rx->frame_offset + fragment->length < rx->frame_length) {
        rx->frame_offset += fragment->length;
        return UCT_RX_OK;
    }

    uct_rx_status_t rx_status = conn->super.iface->params.callbacks->on_frame(
        &conn->super, fragment->type, fragment->imm, rx->frame, rx->frame_length);
    if (rx_status != UCT_RX_AGAIN) {
        free(rx->frame);
        rx->frame = nullptr;
    }
    return rx_status;
}

bool dgram_read_frames(dgram_conn_t *conn, dgram_header_t *header, size_t length, size_t *offset)
{
    const uct_conn_callbacks_t *callbacks = conn->super.iface->params.callbacks;

    while (header->type == DGRAM_FRAMES && *offset < length && conn->state == DGRAM_OPEN) {
        dgram_fragment_t *fragment = (dgram_fragment_t *)((char *)header + *offset);
        size_t remaining = length - *offset;
        uct_rx_status_t rx_status;

        if (remaining < sizeof(*fragment) || remaining < get_fragment_size(fragment->length))
            rx_status = UCT_RX_PROTO_ERROR;
        else if (conn->rx.frame || fragment->length != fragment->frame_length)
            rx_status = reassemble_frame(conn, fragment);
        else
            rx_status = callbacks->on_frame(&conn->super, fragment->type, fragment->imm,
                                            fragment + 1, fragment->length);

        if (rx_status == UCT_RX_AGAIN)
            return conn->state != DGRAM_OPEN;
        if (rx_status == UCT_RX_PROTO_ERROR) {
            dgram_disconnect(conn, UCS_ERR_IO_ERROR, false);
            break;
        }
        dgram_conn_get_iface(conn)->work_count++;
        *offset += get_fragment_size(fragment->length);
    }
    return true;
}
