/* A connection that reads its own ring. Frames wait for progress, so a send runs no callback. */
#include <ucs/debug/log.h>
#include <uct/self/self.h>
#include <uct/tl/ring.h>

#include <stdlib.h>

typedef struct {
    uct_conn_t super;
    uct_ring_writer_t writer;
    uct_ring_reader_t reader;
    uint64_t credit;
    ucs_poller_t poller; /* runs only while the ring has frames */
    ucs_deferred_free_t deferred_free;
    alignas(UCS_CACHE_LINE) uct_ring_t ring;
} self_conn_t;

static self_conn_t *get_self_conn(uct_conn_t *conn)
{
    return ucs_container_of(conn, self_conn_t, super);
}

static unsigned self_poll(ucs_poller_t *poller)
{
    self_conn_t *conn = ucs_container_of(poller, self_conn_t, poller);
    const uct_tl_iface_params_t *params = &conn->super.iface->params;
    uct_rx_status_t rx_status = UCT_RX_OK;
    unsigned work = 0;

    for (uint64_t slot_header; rx_status == UCT_RX_OK && poller->started && work < UCT_RING_SLOTS &&
                               (slot_header = uct_ring_peek(&conn->reader));) {
        rx_status = uct_ring_deliver(&conn->reader, slot_header, &conn->super, params->callbacks);
        work += rx_status != UCT_RX_AGAIN;
    }
    if (!uct_ring_peek(&conn->reader)) {
        ucs_poller_stop(params->loop, poller);
        conn->reader.position.bytes = conn->writer.position.bytes = 0; /* reuses cached lines */
        conn->writer.last_credit = conn->reader.position;
    }
    uct_ring_return_credit(&conn->reader);
    if (rx_status == UCT_RX_PROTO_ERROR) {
        ucs_poller_stop(params->loop, poller);
        params->callbacks->on_disconnect(&conn->super, UCS_ERR_IO_ERROR, false);
    }
    return work;
}

static void *self_reserve(uct_conn_t *conn, size_t length)
{
    return uct_ring_reserve(&get_self_conn(conn)->writer, length, UCT_RING_SHORT_WRAP_SIZE);
}

static ucs_status_t self_commit(uct_conn_t *conn, unsigned type, uint64_t imm, size_t length)
{
    uct_ring_commit(&get_self_conn(conn)->writer, type, imm, length, 0);
    ucs_poller_start(conn->iface->params.loop, &get_self_conn(conn)->poller);
    return UCS_OK;
}

static ucs_status_t self_send(uct_conn_t *conn, unsigned type, uint64_t imm, const void *payload,
                              size_t length)
{
    void *dest = self_reserve(conn, length);
    if (!dest)
        return UCS_ERR_NO_RESOURCE;
    ucs_copy(dest, payload, length);
    return self_commit(conn, type, imm, length);
}

static bool self_cma_read(uct_conn_t *, void *buffer, const uct_remote_buffer_t *source,
                          size_t length)
{
    if (*(const uint64_t *)source->guard_address != source->guard)
        return false;
    memmove(buffer, (const void *)source->address, length);
    return true;
}

static void destroy_conn(ucs_deferred_free_t *deferred_free)
{
    free(ucs_container_of(deferred_free, self_conn_t, deferred_free));
}

static void self_close_conn(uct_conn_t *conn)
{
    ucs_poller_stop(conn->iface->params.loop, &get_self_conn(conn)->poller);
    ucs_loop_defer_free(conn->iface->params.loop, &get_self_conn(conn)->deferred_free);
}

static bool self_is_reachable(const uct_tl_iface_t *iface, const uct_identity_t *peer, const void *,
                              size_t)
{
    return peer->id == iface->params.self.id;
}

static ucs_status_t self_connect(uct_tl_iface_t *iface, const uct_identity_t *peer, const void *,
                                 size_t, uct_conn_t **conn_p)
{
    self_conn_t *conn = aligned_alloc(UCS_CACHE_LINE, sizeof(*conn));
    if (!conn)
        return ucs_fail_errno("connecting a worker to itself");

    memset(conn, 0, offsetof(self_conn_t, ring.data));
    conn->super = (uct_conn_t){.ops = {.send = self_send,
                                       .reserve = self_reserve,
                                       .commit = self_commit,
                                       .close = self_close_conn,
                                       .cma_read = self_cma_read},
                               .iface = iface,
                               .sizes = UCT_RING_SIZES,
                               .can_cma_read = true,
                               .same_worker = true,
                               .device = "memory",
                               .peer = *peer};
    conn->writer = (uct_ring_writer_t){.ring = &conn->ring, .credit = &conn->credit};
    conn->reader = (uct_ring_reader_t){.ring = &conn->ring, .credit = &conn->credit};
    conn->poller.poll = self_poll;
    conn->deferred_free.destroy = destroy_conn;
    *conn_p = &conn->super;
    return UCS_OK;
}

static void self_list_devices(const ucs_config_t *, uct_device_cb_t device_cb, void *arg)
{
    device_cb("memory", arg);
}

static ucs_status_t self_open(const uct_tl_iface_params_t *params, uct_tl_iface_t **iface_p)
{
    uct_tl_iface_t *iface = malloc(sizeof(*iface));
    if (!iface)
        return ucs_fail_errno("opening the self transport");
    *iface = (uct_tl_iface_t){.tl = &uct_self_tl, .params = *params, .address = ""};
    *iface_p = iface;
    return UCS_OK;
}

static void self_close(uct_tl_iface_t *iface)
{
    free(iface);
}

const uct_tl_t uct_self_tl = {
    .name = "self",
    .aliases = "self",
    .wire_id = 1,
    .reach = UCT_REACH_SELF,
    .latency = 15e-9,
    .bandwidth = 50e9,
    .list_devices = self_list_devices,
    .open = self_open,
    .close = self_close,
    .is_reachable = self_is_reachable,
    .connect = self_connect,
};
