/* Output. A system call costs as much as 100 short frames, so a burst of frames shares one. */
#include <ucs/arch/copy.h>
#include <ucs/sys/fd.h>
#include <uct/tcp/tcp_private.h>

#include <errno.h>

constexpr unsigned LONG_BURST = 16;
constexpr size_t DIRECT_SIZE = 16 * UCS_KIB; /* longer payloads are written with no copy */

static void set_blocked(tcp_conn_t *conn, bool blocked)
{
    if (conn->state == TCP_OPEN && blocked != (bool)(conn->socket.events & EPOLLOUT)) {
        ucs_fd_handler_set(tcp_conn_get_loop(conn), &conn->socket,
                           EPOLLIN | (blocked ? EPOLLOUT : 0));
        tcp_conn_get_iface(conn)->blocked_count += blocked ? 1 : -1;
    }
    conn->blocked = blocked;
    /* The TCP_RECORD_DISCONNECT that exit sends must not land inside a record. */
    if (conn->has_partial_record != blocked)
        ucs_fd_set_disconnect_byte(conn->socket.fd, blocked ? 0 : TCP_RECORD_DISCONNECT);
    conn->has_partial_record = blocked;
}

/* `result` is from a call that tried to write all posted bytes. Returns the number written. After
 * an error, `conn` stays blocked until its input, which may hold more frames, has ended. */
static size_t record_write(tcp_conn_t *conn, ssize_t result)
{
    if (result < 0 && errno != EAGAIN && errno != ENOBUFS && errno != ENOMEM) {
        conn->error = errno;
        shutdown(conn->socket.fd, SHUT_RDWR);
    }

    size_t count = result < 0 ? 0 : result;
    conn->written += count;
    if (!conn->awaited)
        conn->super.tx_completed = conn->written;
    if (conn->blocked || conn->written != conn->super.tx_posted)
        set_blocked(conn, conn->written != conn->super.tx_posted);
    if (!conn->unconfirmed)
        tcp_start_keepalive(conn);
    return count;
}

bool tcp_flush_output(tcp_conn_t *conn)
{
    tcp_buffer_t *out = &conn->out;

    if (tcp_buffer_get_length(out) == 0 || conn->error) {
        set_blocked(conn, conn->error);
        return false;
    }
    size_t count = record_write(conn, send(conn->socket.fd, out->bytes + out->start,
                                           tcp_buffer_get_length(out), MSG_NOSIGNAL));
    out->start += count;
    if (out->start == out->end)
        out->start = out->end = 0;
    return count > 0;
}

unsigned tcp_poll_output(tcp_conn_t *conn)
{
    /* After a long burst the next is likely long too, and only its first frame is urgent. */
    if (conn->burst > 0)
        conn->unbatched_count = conn->burst >= LONG_BURST ? 1 : TCP_UNBATCHED_SENDS;
    conn->burst = 0;

    bool wrote = !conn->blocked && tcp_buffer_get_length(&conn->out) > 0 && tcp_flush_output(conn);
    tcp_buffer_release(conn, &conn->out);
    return wrote;
}

/* Ensures that a record of any size fits after out.end. */
static UCS_F_NOINLINE bool make_space(tcp_conn_t *conn)
{
    tcp_buffer_t *out = &conn->out;

    if (tcp_buffer_get_length(out) >= TCP_BATCH_SIZE)
        return false;
    tcp_conn_activate(conn);
    if (!out->bytes)
        return tcp_buffer_acquire(conn, out);
    tcp_buffer_compact(out);
    return true;
}

inline void *tcp_reserve(uct_conn_t *super, size_t)
{
    tcp_conn_t *conn = tcp_get_conn(super);

    if (ucs_unlikely(!conn->out.bytes || conn->out.end >= TCP_BATCH_SIZE) && !make_space(conn))
        return nullptr;
    return conn->out.bytes + conn->out.end + sizeof(tcp_header_t);
}

/* The payload is already in `out`. */
static inline void append_record(tcp_conn_t *conn, tcp_header_t header)
{
    char *at = conn->out.bytes + conn->out.end;
    size_t size = sizeof(header) + ucs_align_up(header.length, TCP_ALIGN);

    memcpy(at, &header, sizeof(header));
    memset(at + sizeof(header) + header.length, 0, TCP_ALIGN);
    conn->out.end += size;
    conn->super.tx_posted += size;
}

static inline ucs_status_t get_send_status(const tcp_conn_t *conn)
{
    return conn->written == conn->super.tx_posted ? UCS_OK : UCS_INPROGRESS;
}

inline ucs_status_t tcp_commit(uct_conn_t *super, unsigned type, uint64_t imm, size_t length)
{
    tcp_conn_t *conn = tcp_get_conn(super);

    append_record(
        conn, (tcp_header_t){
                  .record = TCP_RECORD_FRAME, .frame_type = type, .length = length, .imm = imm});
    if (conn->burst++ == 0)
        tcp_conn_activate(conn);
    if (conn->blocked || ((conn->burst > conn->unbatched_count || super->more_follows) &&
                          conn->out.end < TCP_BATCH_SIZE))
        return UCS_INPROGRESS;
    tcp_flush_output(conn);
    return get_send_status(conn);
}

/* Writes `head` bytes of the output and then `payload`. Returns the number of bytes written. */
static size_t write_with_payload(tcp_conn_t *conn, size_t head, const void *payload, size_t length)
{
    static const char padding[TCP_ALIGN];
    size_t padded = ucs_align_up(length, TCP_ALIGN);
    struct iovec parts[] = {{conn->out.bytes + conn->out.start, head},
                            {(void *)payload, length},
                            {(void *)padding, padded - length}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = ucs_array_size(parts)};

    conn->super.tx_posted += padded;
    return record_write(conn, sendmsg(conn->socket.fd, &message, MSG_NOSIGNAL));
}

/* Writes the batched output and the new frame, and copies the unwritten rest to `out`. */
static UCS_F_NOINLINE ucs_status_t send_directly(tcp_conn_t *conn, tcp_header_t header,
                                                 const void *payload)
{
    tcp_buffer_t *out = &conn->out;

    if (conn->blocked || !tcp_reserve(&conn->super, 0))
        return UCS_ERR_NO_RESOURCE;
    memcpy(out->bytes + out->end, &header, sizeof(header));
    out->end += sizeof(header);
    conn->super.tx_posted += sizeof(header);

    size_t head = tcp_buffer_get_length(out), padded = ucs_align_up(header.length, TCP_ALIGN);
    size_t count = write_with_payload(conn, head, payload, header.length);

    tcp_conn_activate(conn);
    if (count == head + padded) {
        out->start = out->end = 0;
        return UCS_OK;
    }
    size_t done = ucs_min(ucs_max(count, head) - head, header.length);
    memcpy(out->bytes + out->end + done, (const char *)payload + done, header.length - done);
    memset(out->bytes + out->end + header.length, 0, TCP_ALIGN);
    out->start += count;
    out->end += padded;
    return UCS_INPROGRESS;
}

ucs_status_t tcp_send(uct_conn_t *super, unsigned type, uint64_t imm, const void *payload,
                      size_t length)
{
    if (length >= DIRECT_SIZE)
        return send_directly(
            tcp_get_conn(super),
            (tcp_header_t){
                .record = TCP_RECORD_FRAME, .frame_type = type, .length = length, .imm = imm},
            payload);

    void *dest = tcp_reserve(super, length);
    if (ucs_unlikely(!dest))
        return UCS_ERR_NO_RESOURCE;
    ucs_copy(dest, payload, length);
    return tcp_commit(super, type, imm, length);
}

void tcp_request_ack(tcp_conn_t *conn)
{
    if (!tcp_reserve(&conn->super, 0))
        return;
    append_record(conn, (tcp_header_t){.record = TCP_RECORD_ACK_REQUEST});
    if (!conn->blocked)
        tcp_flush_output(conn);
}
