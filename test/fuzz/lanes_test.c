/* Checks frames from a peer with two connections, which the fuzz targets do not model. */
#include "fuzz.h"

static ucs_status_t discard_frame(uct_conn_t *, unsigned, uint64_t, const void *, size_t)
{
    return UCS_OK;
}

static void close_conn(uct_conn_t *) {}

static uct_rx_status_t deliver_rts(uct_conn_t *conn, uint64_t id)
{
    ucp_msg_hdr_t hdr = {.length = 1, .service = UCP_FRAME_TAG, .id = id};

    return conn->iface->params.callbacks->on_frame(conn, UCP_FRAME_RTS, 0, &hdr, sizeof(hdr));
}

/* An RTS on the second connection would stay pending after its lane has been freed. */
int main(void)
{
    fuzz_target_t target;
    uct_conn_t conns[2];
    char byte;

    fuzz_target_init(&target, "self");
    const uct_conn_callbacks_t *callbacks = target.worker->ifaces[0]->params.callbacks;
    for (size_t i = 0; i < ucs_array_size(conns); i++) {
        conns[i] = (uct_conn_t){.ops = {.send = discard_frame, .close = close_conn},
                                .iface = target.worker->ifaces[0],
                                .device = "mock",
                                .peer = fuzz_peer};
        REQUIRE(callbacks->on_accept(&conns[i]) == UCS_OK);
    }
    REQUIRE(deliver_rts(&conns[1], 1) == UCT_RX_OK);
    REQUIRE(deliver_rts(&conns[0], 2) == UCT_RX_PROTO_ERROR);

    target.worker->in_progress = true;
    for (size_t i = 0; i < ucs_array_size(conns); i++)
        callbacks->on_disconnect(&conns[i], UCS_ERR_IO_ERROR, false);
    target.worker->in_progress = false;
    ucp_worker_progress(target.worker);

    REQUIRE(ucp_tag_recv_nbx(target.worker, &byte, 1, 0, 0, &(ucp_request_param_t){}) ==
            UCS_STATUS_PTR(UCS_ERR_IO_ERROR));
    REQUIRE(!ucp_tag_probe_nb(target.worker, 0, 0, false, nullptr));
    fuzz_target_cleanup(&target);
    return 0;
}
