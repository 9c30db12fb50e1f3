/* Receiving datagrams: finding the connection, dropping duplicates, and restoring order. */
#include <uct/dgram/dgram_private.h>

size_t dgram_pack_sack(const dgram_conn_t *conn, uint64_t *sack_bits)
{
    size_t word_count = 0;

    ucs_list_for_each(dgram_packet_t, packet, &conn->rx.reorder_queue, link) {
        uint32_t distance = packet->header.sequence - conn->rx.next;
        sack_bits[distance / 64] |= UCS_BIT(distance % 64);
        word_count = distance / 64 + 1;
    }
    return word_count * sizeof(*sack_bits);
}

static void schedule_ack(dgram_conn_t *conn, bool is_urgent)
{
    if (is_urgent)
        conn->rx.ack_due = 1;
    else if (!conn->rx.ack_due)
        conn->rx.ack_due = ucs_now() + DGRAM_ACK_DELAY;
}

/* Packet rx.next has been read, and is not in reorder_queue. */
static void advance_sequence(dgram_conn_t *conn, dgram_type_t type)
{
    ucs_store_relaxed(&conn->rx.next, conn->rx.next + 1); /* read by the internal thread */
    conn->rx.has_read = true;
    if (type == DGRAM_FIN) {
        dgram_send_ack(conn, 0);
        dgram_disconnect(conn, UCS_ERR_CONNECTION_RESET, true);
    }
}

/* Without memory, an unread packet counts as lost, and a partly read one ends the connection. */
static void enqueue_packet(dgram_conn_t *conn, const dgram_header_t *header, size_t length,
                           size_t offset)
{
    ucs_list_t *before = conn->rx.reorder_queue.prev;

    for (; before != &conn->rx.reorder_queue; before = before->prev) {
        uint32_t sequence = ucs_container_of(before, dgram_packet_t, link)->header.sequence;
        if (sequence == header->sequence)
            return;
        if (dgram_is_before(sequence, header->sequence))
            break;
    }

    dgram_packet_t *packet = dgram_alloc_packet(dgram_conn_get_iface(conn), length);
    if (!packet) {
        if (offset > sizeof(*header))
            dgram_disconnect(conn, UCS_ERR_NO_MEMORY, false);
        return;
    }
    memcpy((char *)packet + offsetof(dgram_packet_t, header), header, length);
    packet->length = length;
    packet->offset = offset;
    ucs_list_prepend(before, &packet->link);
    conn->rx.reorder_cost += dgram_get_packet_cost(conn, length);
}

void dgram_read_reorder_queue(dgram_conn_t *conn)
{
    while (dgram_is_stalled(conn) && conn->state != DGRAM_TIME_WAIT) {
        dgram_packet_t *packet = dgram_get_first_packet(&conn->rx.reorder_queue);
        dgram_type_t type = packet->header.type;
        if (!dgram_read_frames(conn, &packet->header, packet->length, &packet->offset))
            return;
        conn->rx.reorder_cost -= dgram_get_packet_cost(conn, packet->length);
        dgram_free_packet(dgram_conn_get_iface(conn), packet);
        advance_sequence(conn, type);
        schedule_ack(conn, true);
    }
}

static void on_packet(dgram_conn_t *conn, dgram_header_t *header, size_t length)
{
    uint32_t distance = header->sequence - conn->rx.next;
    size_t offset = sizeof(*header);
    bool is_in_order = distance == 0 && !dgram_is_stalled(conn);

    if (is_in_order && dgram_read_frames(conn, header, length, &offset)) {
        advance_sequence(conn, header->type);
        dgram_read_reorder_queue(conn);
    } else if (distance < DGRAM_WINDOW) {
        enqueue_packet(conn, header, length, offset);
    }
    schedule_ack(conn, !is_in_order || !ucs_list_is_empty(&conn->rx.reorder_queue));
}

static void send_reset(dgram_iface_t *iface, const dgram_header_t *header, const dgram_path_t *path)
{
    dgram_header_t reset = {.conn_id = header->conn_id ^ 1, .type = DGRAM_RESET};

    if (path && header->type != DGRAM_RESET)
        iface->ops->send(iface, path, &(struct iovec){.iov_base = &reset, .iov_len = sizeof(reset)},
                         1);
}

void dgram_on_datagram(dgram_iface_t *iface, void *data, size_t length, const dgram_path_t *source)
{
    dgram_header_t *header = data;

    if (length < sizeof(*header) || length > iface->max_size || header->type > DGRAM_RESET)
        return;

    dgram_conn_t *conn = ucs_map_get(&iface->conns_by_id, header->conn_id);
    if (!conn && header->type == DGRAM_HELLO)
        conn = dgram_accept(iface, header, length, source);
    if (!conn || conn->state == DGRAM_TIME_WAIT || conn->state == DGRAM_DISCONNECTED) {
        if (conn || header->type == DGRAM_HELLO || !(header->flags & DGRAM_NO_REPLY_YET))
            send_reset(iface, header, conn ? &conn->path : source);
        return;
    }
    if (header->type == DGRAM_RESET) {
        dgram_set_pending_error(conn, UCS_ERR_CONNECTION_RESET);
        return;
    }

    if (!conn->has_reply)
        dgram_on_first_reply(conn, header, source);
    conn->idle_sweeps = 0;
    dgram_activate(conn);
    dgram_on_ack(conn, header, length);

    /* ack_tx_seq rises only after on_packet: a reply from inside on_frame must not make the peer
     * treat this packet as lost. */
    if (header->type != DGRAM_ACK)
        on_packet(conn, header, length);
    if (dgram_is_before(conn->rx.ack_tx_seq, header->tx_seq))
        conn->rx.ack_tx_seq = header->tx_seq;
    if (header->flags & DGRAM_ACK_NOW)
        schedule_ack(conn, true);
}

void dgram_unread_add(dgram_unread_t *unread, const void *datagram)
{
    dgram_header_t header;

    memcpy(&header, datagram, sizeof(header));
    uint32_t index = header.sequence - unread->next;
    if (header.conn_id == unread->conn_id && header.type <= DGRAM_FIN && index < DGRAM_WINDOW)
        unread->is_queued[index] = true;
}

uint32_t dgram_unread_get_end(const dgram_unread_t *unread)
{
    uint32_t count = 0;

    while (count < DGRAM_WINDOW && unread->is_queued[count])
        count++;
    return unread->next + count;
}
