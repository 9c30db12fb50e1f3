/* Congestion control, loss detection and retransmission. */
#include <uct/dgram/dgram_private.h>

constexpr uint64_t INITIAL_RTO = 2 * UCS_MSEC;
constexpr uint64_t MAX_RTO = UCS_SEC;
constexpr uint64_t MAX_IDLE_RTO = 16 * UCS_SEC;
constexpr uint32_t REORDER_THRESHOLD = 3; /* a transmission is lost once tx_seq + 3 has arrived */
constexpr unsigned FINAL_RETRANSMITS = 7;
/* The window grows by this many packets in an RTT, and shrinks by as many for each lost packet.
 * Loss is proportional to the window, so competing connections converge; and rare losses, which
 * need not mean congestion, cost little. */
constexpr size_t WINDOW_STEP = 2;

static void fill_header(dgram_conn_t *conn, dgram_header_t *header, uint32_t tx_seq, unsigned flags)
{
    size_t rwnd = ucs_min(dgram_conn_get_iface(conn)->rx_capacity,
                          DGRAM_MAX_RWND - ucs_min(conn->rx.reorder_cost, DGRAM_MAX_RWND));

    header->next = conn->rx.next;
    header->tx_seq = tx_seq;
    header->ack_tx_seq = conn->rx.ack_tx_seq;
    header->rwnd = rwnd / UCS_KIB;
    header->max_size = conn->max_size;
    header->flags = flags | (conn->has_reply ? 0 : DGRAM_NO_REPLY_YET);
}

static uint64_t compute_rto(const dgram_conn_t *conn)
{
    const dgram_tx_state_t *tx = &conn->tx;
    uint64_t base = tx->srtt ? tx->srtt + 4 * tx->rttvar + 2 * DGRAM_ACK_DELAY : INITIAL_RTO;

    return ucs_min(base << ucs_min(tx->probe_count, 20),
                   dgram_has_output(conn) ? MAX_RTO : MAX_IDLE_RTO);
}

static void start_rto(dgram_conn_t *conn, uint64_t now)
{
    if (!conn->tx.unacked_since)
        conn->tx.unacked_since = now;
    conn->tx.deadline = now + compute_rto(conn);
}

static void start_rtt_sample(dgram_tx_state_t *tx, uint64_t now)
{
    tx->timed_tx_seq = tx->tx_seq;
    tx->timed_at = now;
}

/* Whether a packet in [first, end) is unacknowledged. A packet without user data counts only with
 * `include_control`. */
static bool has_unacknowledged(const dgram_conn_t *conn, uint32_t first, uint32_t end,
                               bool include_control)
{
    const dgram_tx_state_t *tx = &conn->tx;
    const ucs_list_t *lists[] = {&tx->in_flight, &tx->lost, &tx->unsent};

    for (size_t i = 0; i < ucs_array_size(lists); i++) {
        ucs_list_for_each(dgram_packet_t, packet, lists[i], link) {
            if (!dgram_is_before(packet->header.sequence, first) &&
                dgram_is_before(packet->header.sequence, end) &&
                (include_control || dgram_has_user_data(conn, packet)))
                return true;
        }
    }
    return false;
}

static void update_tx_completed(dgram_conn_t *conn)
{
    dgram_tx_state_t *tx = &conn->tx;

    if (!tx->unsent_bytes && conn->pending_error == UCS_OK)
        tx->sent_mark = conn->super.tx_posted;
    uint64_t completed =
        tx->confirm_mark ? ucs_min(tx->sent_mark, tx->confirm_mark - 1) : tx->sent_mark;
    dgram_conn_get_iface(conn)->work_count += completed != conn->super.tx_completed;
    conn->super.tx_completed = completed;
}

void dgram_update_confirmation(dgram_conn_t *conn, uint32_t sequence)
{
    if (!has_unacknowledged(conn, sequence, conn->tx.confirm_end,
                            dgram_conn_get_iface(conn)->drain.start_time))
        conn->tx.confirm_mark = 0;
}

ucs_status_t dgram_confirm_delivery(uct_conn_t *super)
{
    dgram_conn_t *conn = dgram_get_conn(super);

    dgram_transmit(conn);
    if (!has_unacknowledged(conn, conn->tx.peer_next, conn->tx.sequence,
                            dgram_conn_get_iface(conn)->drain.start_time)) {
        if (conn->rx.ack_due) /* the peer may be waiting likewise, and we may not progress again */
            dgram_send_ack(conn, 0);
        return UCS_OK;
    }
    super->tx_posted++;
    if (!conn->tx.confirm_mark)
        conn->tx.confirm_mark = super->tx_posted;
    conn->tx.confirm_end = conn->tx.sequence;
    conn->tx.probe_count = conn->tx.final_retransmit_count = 0;
    if (!conn->candidates)
        dgram_send_ack(conn, DGRAM_ACK_NOW);
    start_rto(conn, ucs_now());
    return UCS_INPROGRESS;
}

/* A retransmission ignores peer_rwnd, which packets behind the gap may have filled. A final
 * retransmission also ignores `window`. */
static bool is_within_window(const dgram_conn_t *conn, const dgram_packet_t *packet,
                             bool is_retransmit, size_t cost)
{
    const dgram_tx_state_t *tx = &conn->tx;

    if (is_retransmit)
        return cost < tx->window || tx->final_retransmit_count > 0;
    return cost < tx->window && cost < tx->peer_rwnd &&
           packet->header.sequence - tx->peer_next < DGRAM_WINDOW;
}

/* Sends one batch from the front of a list. Returns whether another may follow. */
static bool transmit_batch(dgram_conn_t *conn, ucs_list_t *packets)
{
    dgram_iface_t *iface = dgram_conn_get_iface(conn);
    dgram_tx_state_t *tx = &conn->tx;
    const bool is_retransmit = packets == &tx->lost;
    const size_t half_window = ucs_min(tx->window, tx->peer_rwnd) / 2;
    struct iovec batch[DGRAM_BATCH];
    size_t count = 0, cost = tx->in_flight_cost;

    ucs_list_for_each(dgram_packet_t, packet, packets, link) {
        if (count == DGRAM_BATCH || !is_within_window(conn, packet, is_retransmit, cost))
            break;
        cost += dgram_get_packet_cost(conn, packet->length);
        bool is_urgent = is_retransmit || cost >= half_window ||
                         packet->header.sequence - tx->peer_next >= DGRAM_WINDOW / 2;
        batch[count++] = (struct iovec){.iov_base = &packet->header, .iov_len = packet->length};
        fill_header(conn, &packet->header, tx->tx_seq + count, is_urgent ? DGRAM_ACK_NOW : 0);
    }
    size_t sent_count = count ? iface->ops->send(iface, &conn->path, batch, count) : 0;
    if (sent_count == 0)
        return false;

    for (size_t i = 0; i < sent_count; i++) {
        dgram_packet_t *packet = dgram_get_first_packet(packets);
        ucs_list_remove(&packet->link);
        ucs_list_append(&tx->in_flight, &packet->link);
        tx->in_flight_cost += dgram_get_packet_cost(conn, packet->length);
        if (!is_retransmit) {
            tx->unsent_bytes -= packet->length;
            tx->sent_mark = packet->tx_mark;
        }
    }
    uint64_t now = ucs_now();
    tx->tx_seq += sent_count;
    if (!tx->timed_at)
        start_rtt_sample(tx, now);
    if (!tx->probe_count || tx->deadline > now + MAX_RTO)
        start_rto(conn, now);
    if (ucs_list_is_empty(&conn->rx.reorder_queue)) /* the header was a complete ACK */
        conn->rx.ack_due = 0;
    return sent_count == DGRAM_BATCH;
}

void dgram_transmit(dgram_conn_t *conn)
{
    dgram_tx_state_t *tx = &conn->tx;

    while (transmit_batch(conn, &tx->lost)) {
    }
    while (ucs_list_is_empty(&tx->lost) && transmit_batch(conn, &tx->unsent)) {
    }
    if (!tx->deadline && dgram_has_output(conn)) /* blocked by the window or the medium */
        start_rto(conn, ucs_now());
    update_tx_completed(conn);
}

void dgram_send_ack(dgram_conn_t *conn, unsigned flags)
{
    dgram_iface_t *iface = dgram_conn_get_iface(conn);
    struct {
        dgram_header_t header;
        uint64_t sack_bits[DGRAM_WINDOW / 64];
    } ack = {.header = {.conn_id = conn->conn_id ^ 1, .type = DGRAM_ACK}};
    struct iovec datagram = {.iov_base = &ack,
                             .iov_len = sizeof(ack.header) + dgram_pack_sack(conn, ack.sack_bits)};

    fill_header(conn, &ack.header, ++conn->tx.tx_seq, flags);
    iface->ops->send(iface, &conn->path, &datagram, 1);
    conn->rx.ack_due = 0;
}

static void resend_hello(dgram_conn_t *conn)
{
    dgram_iface_t *iface = dgram_conn_get_iface(conn);
    dgram_packet_t *hello = dgram_get_first_packet(&conn->tx.in_flight);

    if (hello && hello->header.type == DGRAM_HELLO) {
        fill_header(conn, &hello->header, ++conn->tx.tx_seq, DGRAM_ACK_NOW);
        iface->ops->send(iface, &conn->path,
                         &(struct iovec){.iov_base = &hello->header, .iov_len = hello->length}, 1);
    }
}

/* A FIN or an advisory frame must not wait for the peer, so its confirmation ends after
 * FINAL_RETRANSMITS. */
static void retransmit_final(dgram_conn_t *conn)
{
    dgram_tx_state_t *tx = &conn->tx;

    if (++tx->final_retransmit_count == FINAL_RETRANSMITS)
        tx->confirm_mark = 0;
    ucs_list_splice(&tx->in_flight, &tx->lost); /* so that a HELLO stays in front */
    ucs_list_splice(&tx->lost, &tx->in_flight);
    tx->in_flight_cost = 0;
    dgram_transmit(conn);
}

/* A silent peer usually has our packets in its buffers and makes no progress calls. So an RTO
 * retransmits no data: the reply to the ACK request shows what is missing. */
void dgram_send_ack_request(dgram_conn_t *conn)
{
    dgram_tx_state_t *tx = &conn->tx;
    uint64_t now = ucs_now();

    tx->probe_count++;
    tx->tx_seq += REORDER_THRESHOLD;
    if (conn->has_reply)
        dgram_send_ack(conn, DGRAM_ACK_NOW);
    else
        resend_hello(conn);
    start_rtt_sample(tx, now);
    start_rto(conn, now);

    if (conn->candidates || tx->confirm_mark)
        dgram_send_liveness_probes(conn);
    if (tx->confirm_mark && dgram_conn_get_iface(conn)->drain.start_time &&
        now - tx->unacked_since >= UCS_MSEC &&
        !has_unacknowledged(conn, tx->peer_next, tx->confirm_end, false))
        retransmit_final(conn);
}

/* Each sample is capped, because it includes time in which the peer made no progress calls. */
static void update_rtt(dgram_tx_state_t *tx, uint64_t rtt)
{
    if (!tx->srtt) {
        tx->srtt = ucs_min(rtt, INITIAL_RTO) + 1;
        tx->rttvar = tx->srtt / 2;
        return;
    }
    rtt = ucs_min(rtt, 4 * tx->srtt + UCS_MSEC);
    tx->rttvar = (3 * tx->rttvar + ucs_max(rtt, tx->srtt) - ucs_min(rtt, tx->srtt)) / 4;
    tx->srtt = (7 * tx->srtt + rtt) / 8 + 1;
}

static bool is_acked(const dgram_packet_t *packet, const dgram_header_t *ack, size_t bit_count)
{
    const uint64_t *sack_bits = (const uint64_t *)(ack + 1);
    uint32_t distance = packet->header.sequence - ack->next;

    return dgram_is_before(packet->header.sequence, ack->next) ||
           (distance < bit_count && (sack_bits[distance / 64] & UCS_BIT(distance % 64)));
}

/* Frees acknowledged packets. For a DGRAM_ACK, also moves lost packets to tx->lost. */
static void process_acked_packets(dgram_conn_t *conn, const dgram_header_t *header,
                                  size_t bit_count)
{
    dgram_iface_t *iface = dgram_conn_get_iface(conn);
    dgram_tx_state_t *tx = &conn->tx;
    const size_t step = WINDOW_STEP * dgram_get_packet_cost(conn, tx->size);
    const bool window_is_used = 2 * tx->in_flight_cost >= tx->window;

    ucs_list_for_each(dgram_packet_t, packet, &tx->lost, link) {
        if (is_acked(packet, header, bit_count))
            dgram_free_packet(iface, packet);
    }
    ucs_list_for_each(dgram_packet_t, packet, &tx->in_flight, link) {
        size_t cost = dgram_get_packet_cost(conn, packet->length);
        if (is_acked(packet, header, bit_count)) {
            dgram_free_packet(iface, packet);
            if (window_is_used)
                tx->window += tx->has_loss ? step * cost / tx->window : cost;
        } else if (header->type == DGRAM_ACK &&
                   !dgram_is_before(header->ack_tx_seq,
                                    packet->header.tx_seq + REORDER_THRESHOLD)) {
            ucs_list_remove(&packet->link);
            ucs_list_append(&tx->lost, &packet->link);
            tx->window -= ucs_min(tx->window, WINDOW_STEP * cost);
            tx->window = ucs_max(tx->window, 2 * step);
            tx->has_loss = true;
        } else if (dgram_is_before(header->ack_tx_seq, packet->header.tx_seq)) {
            break;
        } else {
            continue;
        }
        tx->in_flight_cost -= cost;
    }
}

void dgram_on_ack(dgram_conn_t *conn, const dgram_header_t *header, size_t length)
{
    dgram_tx_state_t *tx = &conn->tx;
    bool has_new_ack = dgram_is_before(tx->peer_ack_tx_seq, header->ack_tx_seq);

    if (dgram_is_before(tx->sequence, header->next) ||
        dgram_is_before(tx->tx_seq, header->ack_tx_seq) ||
        dgram_is_before(header->next, tx->peer_next) ||
        dgram_is_before(header->ack_tx_seq, tx->peer_ack_tx_seq))
        return; /* invalid or reordered */
    tx->peer_rwnd = (size_t)header->rwnd * UCS_KIB;
    if (!has_new_ack && header->next == tx->peer_next && header->type != DGRAM_ACK)
        return;

    uint64_t now = ucs_now();
    size_t old_cost = tx->in_flight_cost;
    bool has_advanced = header->next != tx->peer_next;
    tx->peer_next = header->next;
    tx->peer_ack_tx_seq = header->ack_tx_seq;
    if (tx->timed_at && !dgram_is_before(header->ack_tx_seq, tx->timed_tx_seq)) {
        update_rtt(tx, now - tx->timed_at);
        tx->timed_at = 0;
    }
    process_acked_packets(conn, header,
                          header->type == DGRAM_ACK ? (length - sizeof(*header)) / 8 * 64 : 0);
    if (tx->confirm_mark)
        dgram_update_confirmation(conn, tx->peer_next);

    /* The backoff continues until an ACK covers a new packet. */
    tx->unacked_since = 0;
    if (has_advanced || tx->in_flight_cost != old_cost || !dgram_has_output(conn)) {
        tx->probe_count = tx->final_retransmit_count = 0;
        tx->deadline = tx->in_flight_cost ? now + compute_rto(conn) : 0;
    }
    update_tx_completed(conn);
}
