/* Input. Short frames are read in batches, and long data directly into the receive buffer. */
#include <ucs/debug/log.h>
#include <uct/tcp/tcp_private.h>
#include <uct/tl/data_imm.h>

#include <errno.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr unsigned READS_PER_DELAYED_ACK = 64;
constexpr size_t LONG_DATA = 32 * UCS_KIB;
constexpr size_t READ_SIZE = 2 * TCP_MAX_FRAME;
constexpr size_t LOOKAHEAD = 512;       /* read after long data, since more is likely to follow */
constexpr size_t READ_BUDGET = UCS_MIB; /* so that a busy peer cannot starve the others */

/* The result of parsing one record: a uct_rx_status_t, or STEP_NEED_MORE. */
typedef unsigned step_t;
constexpr step_t STEP_NEED_MORE = UCT_RX_PROTO_ERROR + 1;

void tcp_consume_peeked(tcp_conn_t *conn)
{
    static char discard_buffer[READ_SIZE]; /* MSG_TRUNC copies nothing; for memory checkers */

    if (conn->peeked == 0)
        return;
    /* ThreadSanitizer would report recv as a write to discard_buffer, which all workers share. */
    syscall(SYS_recvfrom, conn->socket.fd, discard_buffer, conn->peeked, MSG_TRUNC, nullptr,
            nullptr);
    conn->peeked = 0;
}

/* Reads into parts[0], then into parts[1] unless its length is 0. Returns the number of bytes.
 *
 * After a simultaneous connect each connection is one-way, so no reply carries the ACK, and the
 * read that empties the socket has to send one. MSG_PEEK defers that cost to the next poll, after
 * the upper layer has replied. */
static size_t read_socket(tcp_conn_t *conn, struct iovec parts[2], bool may_peek)
{
    int flags = may_peek && conn->one_way ? MSG_PEEK : 0;

    tcp_consume_peeked(conn);
    ssize_t count =
        parts[1].iov_len
            ? recvmsg(conn->socket.fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, flags)
            : recv(conn->socket.fd, parts[0].iov_base, parts[0].iov_len, flags);
    if (count <= 0) {
        conn->read_budget = 0;
        conn->is_eof = count == 0 || errno != EAGAIN;
        if (count < 0 && conn->is_eof && !conn->error)
            conn->error = errno;
        return 0;
    }

    bool emptied = (size_t)count < parts[0].iov_len + parts[1].iov_len;
    conn->read_budget -= emptied ? conn->read_budget : ucs_min(count, conn->read_budget);
    conn->has_new_input = true;
    if (flags) {
        conn->peeked = count;
        tcp_conn_activate(conn);
    }
    return count;
}

static bool fill_buffer(tcp_conn_t *conn)
{
    tcp_buffer_t *in = &conn->in;

    if (conn->read_budget == 0)
        return false;
    if (in->start >= TCP_ALIGN)
        tcp_buffer_compact(in);

    /* Long data tends to follow long data, and should bypass `in`. */
    bool head_only = conn->had_long_data && tcp_buffer_get_length(in) == 0;
    struct iovec parts[2] = {{in->bytes + in->end, head_only ? LOOKAHEAD : READ_SIZE - in->end}};
    size_t count = read_socket(conn, parts, !head_only && conn->read_budget == READ_BUDGET);
    in->end += count;
    return count > 0;
}

size_t tcp_recv_into(uct_conn_t *super, void *buffer, size_t length)
{
    tcp_conn_t *conn = tcp_get_conn(super);
    tcp_buffer_t *in = &conn->in;

    length = ucs_min(length, conn->data_left);
    size_t done = ucs_min(length, tcp_buffer_get_length(in));
    memcpy(buffer, in->bytes + in->start, done);
    in->start += done;

    if (done < length && conn->read_budget > 0) {
        size_t requested = length - done, next = (in->start + requested) % TCP_ALIGN;
        struct iovec parts[] = {{(char *)buffer + done, requested},
                                {in->bytes + next, length == conn->data_left ? LOOKAHEAD : 0}};
        size_t count = read_socket(conn, parts, false), received = ucs_min(count, requested);
        in->start = (in->start + received) % TCP_ALIGN;
        in->end = in->start + count - received;
        done += received;
    }
    conn->data_left -= done;
    conn->data_imm = uct_data_imm_advance(conn->data_imm, done);
    return done;
}

static step_t parse_data(tcp_conn_t *conn, const uct_conn_callbacks_t *callbacks)
{
    tcp_buffer_t *in = &conn->in;
    size_t left = conn->data_left, length = ucs_min(left, tcp_buffer_get_length(in));

    if (length == 0 && conn->read_budget == 0)
        return STEP_NEED_MORE;
    if (callbacks->on_data_readable &&
        callbacks->on_data_readable(&conn->super, conn->data_imm, left))
        return conn->data_left < left ? UCT_RX_OK : STEP_NEED_MORE;
    if (length < left && (length = ucs_align_down(length, UCT_DATA_UNIT)) == 0)
        return STEP_NEED_MORE;

    step_t step = callbacks->on_frame(&conn->super, UCT_FRAME_DATA, conn->data_imm,
                                      in->bytes + in->start, length);
    if (step <= UCT_RX_OK_LAST) {
        in->start += length;
        conn->data_left -= length;
        conn->data_imm = uct_data_imm_advance(conn->data_imm, length);
    }
    return step;
}

static step_t parse_control(tcp_conn_t *conn, const tcp_header_t *header)
{
    if (header->record != TCP_RECORD_ACK_REQUEST || header->length != 0)
        return UCT_RX_PROTO_ERROR;
    conn->in.start = (const char *)(header + 1) - conn->in.bytes;
    ucs_socket_set_option(conn->socket.fd, IPPROTO_TCP, TCP_QUICKACK, 1);
    return UCT_RX_OK;
}

static inline step_t parse_record(tcp_conn_t *conn, const uct_conn_callbacks_t *callbacks)
{
    tcp_buffer_t *in = &conn->in;
    size_t offset = ucs_align_up(in->start, TCP_ALIGN), payload = offset + sizeof(tcp_header_t);
    const tcp_header_t *header = (const tcp_header_t *)(in->bytes + offset);

    if (payload > in->end) {
        if (offset < in->end && header->record == TCP_RECORD_DISCONNECT) {
            conn->is_eof = conn->is_disconnect_received = true;
            conn->read_budget = 0;
        }
        return STEP_NEED_MORE;
    }
    if (ucs_unlikely(header->record != TCP_RECORD_FRAME))
        return parse_control(conn, header);

    size_t length = header->length;
    bool is_data = header->frame_type == UCT_FRAME_DATA;
    if (ucs_unlikely(length > (is_data ? TCP_MAX_DATA : TCP_MAX_FRAME)))
        return UCT_RX_PROTO_ERROR;
    conn->had_long_data = is_data && length >= LONG_DATA;
    if (payload + length > in->end) {
        if (!is_data)
            return STEP_NEED_MORE;
        in->start = payload;
        conn->data_left = length;
        conn->data_imm = header->imm;
        return UCT_RX_OK;
    }

    step_t step = callbacks->on_frame(&conn->super, header->frame_type, header->imm,
                                      in->bytes + payload, length);
    if (ucs_likely(step <= UCT_RX_OK_LAST))
        in->start = payload + length;
    return step;
}

static ucs_status_t get_disconnect_status(const tcp_conn_t *conn)
{
    return conn->error == 0 || conn->error == ECONNRESET || conn->error == EPIPE
               ? UCS_ERR_CONNECTION_RESET
               : UCS_ERR_ENDPOINT_TIMEOUT;
}

static void update_input_state(tcp_conn_t *conn)
{
    tcp_iface_t *iface = tcp_conn_get_iface(conn);

    conn->one_way = conn->written == conn->written_before_input;
    conn->written_before_input = conn->written;
    /* Enables delayed ACKs, which halves their number. The kernel disables them again whenever the
     * delayed ACK timer expires. */
    if (conn->one_way && conn->one_way_reads++ % READS_PER_DELAYED_ACK == 0)
        ucs_socket_set_option(conn->socket.fd, IPPROTO_TCP, TCP_QUICKACK, 0);
    iface->streak = iface->last_rx_conn == conn ? iface->streak + 1 : 0;
    iface->last_rx_conn = conn;
    iface->idle_polls = 0;
}

unsigned tcp_receive(tcp_conn_t *conn)
{
    const uct_conn_callbacks_t *callbacks = conn->super.iface->params.callbacks;
    unsigned work = 0;
    step_t step = UCT_RX_AGAIN;

    conn->read_budget = conn->is_eof ? 0 : READ_BUDGET;
    for (bool has_more = conn->in.bytes || tcp_buffer_acquire(conn, &conn->in); has_more;) {
        step = conn->data_left ? parse_data(conn, callbacks) : parse_record(conn, callbacks);
        if (ucs_unlikely(conn->state > TCP_OPEN))
            return work + 1;
        has_more = step == UCT_RX_OK || (step == STEP_NEED_MORE && fill_buffer(conn));
        work += has_more || step == UCT_RX_OK_LAST;
    }

    if (step == UCT_RX_PROTO_ERROR || (step == STEP_NEED_MORE && conn->is_eof)) {
        if (step == UCT_RX_PROTO_ERROR)
            ucs_diag("tcp: dropped %s, which violated the protocol", conn->super.peer.name);
        tcp_conn_disconnect(conn, step == UCT_RX_PROTO_ERROR ? UCS_ERR_IO_ERROR
                                                             : get_disconnect_status(conn));
        return work + 1;
    }
    conn->backlog =
        step == UCT_RX_AGAIN ||
        (step == UCT_RX_OK_LAST && (tcp_buffer_get_length(&conn->in) > 0 || conn->is_eof));
    if (conn->backlog)
        tcp_conn_activate(conn);
    tcp_buffer_release(conn, &conn->in);
    if (work > 0) {
        update_input_state(conn);
        tcp_poll_output(conn); /* replies have no request that would cause a later progress call */
    }
    return work;
}

bool tcp_is_receiving(uct_conn_t *super)
{
    tcp_conn_t *conn = tcp_get_conn(super);
    int pending_bytes = 0;

    bool had_input = conn->has_new_input;
    conn->has_new_input = false;
    return had_input || conn->backlog ||
           (conn->socket.events && ioctl(conn->socket.fd, FIONREAD, &pending_bytes) == 0 &&
            (size_t)pending_bytes > conn->peeked);
}
