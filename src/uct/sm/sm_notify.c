/* Idle connections, which are not polled and release their ring pages, and sleeping workers. */
#include <ucs/memory/shm.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/sys.h>
#include <uct/sm/sm_private.h>

#include <sys/mman.h>

constexpr uint64_t DEACTIVATE_INTERVAL = UCS_MSEC;
constexpr uint64_t TRIM_INTERVAL = 500 * UCS_MSEC;
constexpr size_t MIN_TRIM_SIZE = 8 * UCS_KIB;

static uint32_t get_frame_count(const sm_conn_t *conn)
{
    return conn->reader.position.frames + conn->writer.position.frames;
}

static void start_deactivate_timer(sm_iface_t *iface)
{
    if (iface->conn_count > SM_FEW_CONNS && !iface->deactivate_timer.deadline)
        ucs_timer_start(iface->super.params.loop, &iface->deactivate_timer, DEACTIVATE_INTERVAL);
}

void sm_conn_activate(sm_conn_t *conn)
{
    sm_iface_t *iface = sm_conn_get_iface(conn);

    if (conn->is_active || conn->state != SM_OPEN)
        return;
    conn->is_active = true;
    conn->deactivate_mark = get_frame_count(conn) - 1;
    ucs_store_relaxed(&conn->local->notify_flags.is_idle, 0);
    ucs_list_remove(&conn->poll_link);
    ucs_list_append(&iface->active, &conn->poll_link);
    start_deactivate_timer(iface);
}

static bool create_doorbell(sm_iface_t *iface)
{
    int fd = ucs_shm_create("ferrule-doorbell", sizeof(sm_doorbell_t));
    sm_doorbell_t *doorbell = fd < 0 ? nullptr : ucs_shm_map(fd, sizeof(sm_doorbell_t));
    if (!doorbell) {
        ucs_fd_close(fd);
        return false;
    }
    iface->doorbell_fd = fd;
    iface->doorbell = doorbell;
    return true;
}

/* A failure needs no report: the connection stays active. */
static bool send_doorbell(sm_conn_t *conn)
{
    sm_iface_t *iface = sm_conn_get_iface(conn);

    if (!conn->is_doorbell_sent && (iface->doorbell_fd >= 0 || create_doorbell(iface)))
        conn->is_doorbell_sent = sm_send_ctrl(conn, SM_CTRL_DOORBELL, iface->doorbell_fd);
    return conn->is_doorbell_sent;
}

/* A connection becomes idle in two timer expiries. A writer that missed is_idle had stored its
 * frame before, and the frame is visible at the next expiry, so neither side needs a fence. */
static unsigned deactivate_conns(ucs_timer_t *timer)
{
    sm_iface_t *iface = ucs_container_of(timer, sm_iface_t, deactivate_timer);

    ucs_list_for_each(sm_conn_t, conn, &iface->active, poll_link) {
        uint8_t *is_idle = &conn->local->notify_flags.is_idle;
        if (conn->deactivate_mark != get_frame_count(conn) || conn->is_out_of_credit ||
            uct_ring_peek(&conn->reader)) {
            conn->deactivate_mark = get_frame_count(conn);
            if (ucs_load_relaxed(is_idle))
                ucs_store_relaxed(is_idle, 0);
        } else if (ucs_load_relaxed(is_idle)) {
            conn->is_active = false;
            ucs_list_remove(&conn->poll_link);
            ucs_list_append(&iface->idle[conn->local->bucket % SM_BUCKETS], &conn->poll_link);
        } else if (send_doorbell(conn)) {
            ucs_store_release(is_idle, 1); /* pairs with the load in sm_notify_peer */
        }
    }
    if (!ucs_list_is_empty(&iface->active))
        start_deactivate_timer(iface);
    return 0;
}

static void ring_doorbell(sm_conn_t *conn)
{
    if (!conn->peer_doorbell)
        sm_read_ctrl(conn);

    sm_doorbell_t *doorbell = conn->peer_doorbell;
    if (!doorbell) { /* no descriptor was available; the socket is a slower substitute */
        sm_send_ctrl(conn, SM_CTRL_WAKE, -1);
        return;
    }
    /* Both pair with the exchanges in sm_wake_up. */
    ucs_store_release(&doorbell->buckets[conn->remote->bucket % SM_BUCKETS], 1);
    ucs_store_release(&doorbell->is_set, 1);
    if (conn->super.peer.may_sleep) {
        ucs_full_fence(); /* pairs with the fence in sm_arm */
        if (ucs_load_relaxed(&doorbell->asleep) && ucs_exchange(&doorbell->asleep, 0))
            sm_send_ctrl(conn, SM_CTRL_WAKE, -1);
    }
}

void sm_notify_peer(sm_conn_t *conn)
{
    sm_notify_flags_t *notify_flags = &conn->remote->notify_flags;

    if (conn->super.peer.may_sleep)
        ucs_full_fence(); /* pairs with sm_arm, which sees the frame or has set `asleep` */
    if (ucs_load_relaxed(&notify_flags->asleep) && ucs_exchange(&notify_flags->asleep, 0))
        sm_send_ctrl(conn, SM_CTRL_WAKE, -1);
    if (ucs_load_acquire(&notify_flags->is_idle))
        ring_doorbell(conn);
}

static void set_asleep(sm_iface_t *iface, bool asleep)
{
    iface->armed = asleep;
    ucs_store_relaxed(&iface->doorbell->asleep, asleep);
    ucs_list_for_each(sm_conn_t, conn, &iface->active, poll_link) {
        sm_notify_flags_t *notify_flags = &conn->local->notify_flags;
        ucs_store_relaxed(&notify_flags->asleep, asleep);
        ucs_store_relaxed(&notify_flags->needs_credit, asleep && conn->is_out_of_credit);
    }
}

void sm_wake_up(sm_iface_t *iface)
{
    sm_doorbell_t *doorbell = iface->doorbell;

    if (iface->armed)
        set_asleep(iface, false);
    if (!ucs_load_relaxed(&doorbell->is_set) || !ucs_exchange(&doorbell->is_set, 0))
        return;
    for (int bucket = 0; bucket < SM_BUCKETS; bucket++) {
        if (!ucs_load_relaxed(&doorbell->buckets[bucket]) ||
            !ucs_exchange(&doorbell->buckets[bucket], 0))
            continue;
        ucs_list_for_each(sm_conn_t, conn, &iface->idle[bucket], poll_link) {
            if (uct_ring_peek(&conn->reader))
                sm_conn_activate(conn);
        }
    }
}

ucs_status_t sm_arm(ucs_poller_t *poller)
{
    sm_iface_t *iface = ucs_container_of(poller, sm_iface_t, poller);

    set_asleep(iface, true);
    ucs_full_fence(); /* pairs with those in sm_notify_peer, ring_doorbell and sm_return_credit */
    ucs_list_for_each(sm_conn_t, conn, &iface->active, poll_link) {
        if (conn->is_out_of_credit && uct_ring_refresh_credit(&conn->writer)) {
            conn->is_out_of_credit = false;
            return UCS_ERR_BUSY;
        }
        if (uct_ring_peek(&conn->reader))
            return UCS_ERR_BUSY;
    }
    return ucs_load_relaxed(&iface->doorbell->is_set) ? UCS_ERR_BUSY : UCS_OK;
}

/* Only the writer knows that a ring stays empty while its pages are released. */
static void trim_ring(sm_conn_t *conn)
{
    uct_ring_writer_t *writer = &conn->writer;

    if (conn->is_out_of_credit || conn->trimmed_at == writer->position.frames)
        return;
    uct_ring_refresh_credit(writer);
    if (writer->last_credit.raw != writer->position.raw)
        return;

    uintptr_t start = ucs_align_up((uintptr_t)writer->ring, ucs_get_page_size());
    uintptr_t end = ucs_align_down((uintptr_t)(writer->ring + 1), ucs_get_page_size());
    madvise((void *)start, end - start, MADV_REMOVE);
    conn->trimmed_at = writer->position.frames;
}

static unsigned trim_rings(ucs_timer_t *timer)
{
    sm_iface_t *iface = ucs_container_of(timer, sm_iface_t, trim_timer);

    ucs_list_for_each(sm_conn_t, conn, &iface->conns, iface_link) {
        if (conn->state != SM_OPEN || conn->trim_mark != get_frame_count(conn)) {
            conn->trim_mark = get_frame_count(conn);
            continue;
        }
        if (conn->reader.last_credit.raw != conn->reader.position.raw)
            sm_return_credit(conn);
        if (conn->writer.position.frames * sizeof(uct_slot_t) + conn->writer.position.bytes >=
            MIN_TRIM_SIZE)
            trim_ring(conn);
    }
    ucs_timer_start(iface->super.params.loop, timer, TRIM_INTERVAL);
    return 0;
}

void sm_notify_add_conn(sm_conn_t *conn)
{
    sm_iface_t *iface = sm_conn_get_iface(conn);

    conn->local->bucket = iface->next_bucket++;
    iface->conn_count++;
    ucs_list_init(&conn->poll_link);
    sm_conn_activate(conn);
    ucs_poller_start(iface->super.params.loop, &iface->poller);
    if (!iface->trim_timer.deadline)
        ucs_timer_start(iface->super.params.loop, &iface->trim_timer, TRIM_INTERVAL);
}

void sm_notify_remove_conn(sm_conn_t *conn)
{
    sm_iface_t *iface = sm_conn_get_iface(conn);

    ucs_list_remove(&conn->poll_link);
    if (--iface->conn_count == 0)
        ucs_poller_stop(iface->super.params.loop, &iface->poller);
}

void sm_notify_init(sm_iface_t *iface)
{
    iface->poller = (ucs_poller_t){.poll = sm_poll, .arm = sm_arm};
    iface->deactivate_timer = (ucs_timer_t){.expired = deactivate_conns, .lazy = true};
    iface->trim_timer = (ucs_timer_t){.expired = trim_rings, .lazy = true};
    iface->doorbell = &iface->local_doorbell;
    iface->doorbell_fd = -1;
    ucs_list_init(&iface->active);
    for (int bucket = 0; bucket < SM_BUCKETS; bucket++)
        ucs_list_init(&iface->idle[bucket]);
}

void sm_notify_cleanup(sm_iface_t *iface)
{
    ucs_timer_stop(&iface->deactivate_timer);
    ucs_timer_stop(&iface->trim_timer);
    if (iface->doorbell_fd >= 0)
        munmap(iface->doorbell, sizeof(sm_doorbell_t));
    ucs_fd_close(iface->doorbell_fd);
}
