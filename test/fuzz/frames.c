/* Fuzzes UCP's frames over a mock connection, interleaved with the user's calls. */
#include "fuzz.h"

#include <stdlib.h>

typedef struct {
    uct_conn_t conn;
    ucs_poller_t poller;
    input_t input;
    bool is_full, defers_tx_completion, is_closed;
    uint64_t send_id;  /* in the worker's last RTS */
    uint64_t recv_id;  /* in its last RTR or GET */
    uint64_t data_imm; /* of the next valid UCT_FRAME_DATA */
    uint64_t claim_words[2][UCT_CLAIM_WORD_COUNT];
    uint64_t tx_buffer[UCT_MIN_FRAME / sizeof(uint64_t)];
} mock_t;

static mock_t mock;

static void *reserve_frame(uct_conn_t *conn, size_t length)
{
    REQUIRE(!mock.is_closed && length <= conn->sizes.max_frame);
    return mock.is_full ? nullptr : mock.tx_buffer;
}

static ucs_status_t commit_frame(uct_conn_t *conn, unsigned type, uint64_t imm, size_t)
{
    if (type == UCP_FRAME_RTS)
        mock.send_id = ((const ucp_msg_hdr_t *)mock.tx_buffer)->id;
    else if (type == UCP_FRAME_RTR)
        mock.data_imm = mock.recv_id = ((const ucp_rtr_t *)mock.tx_buffer)->id;
    else if (type == UCP_FRAME_GET)
        mock.data_imm = mock.recv_id = imm;
    if (!mock.defers_tx_completion)
        return UCS_OK;
    conn->tx_posted++;
    return UCS_INPROGRESS;
}

static ucs_status_t send_frame(uct_conn_t *conn, unsigned type, uint64_t imm, const void *payload,
                               size_t length)
{
    if (!reserve_frame(conn, length))
        return UCS_ERR_NO_RESOURCE;
    if (length > 0)
        memcpy(mock.tx_buffer, payload, length);
    return commit_frame(conn, type, imm, length);
}

static void close_conn(uct_conn_t *)
{
    mock.is_closed = true;
}

static bool read_cma(uct_conn_t *, void *buffer, const uct_remote_buffer_t *source, size_t length)
{
    memset(buffer, 0, length);
    return source->guard % 2;
}

/* Returns an arbitrary value, or one that names a live transfer, perhaps at a wrong offset. */
static uint64_t choose_imm(void)
{
    switch (input_read_byte(&mock.input) % 8) {
    case 0:
        return mock.send_id;
    case 1:
        return mock.recv_id;
    case 2:
        return mock.data_imm;
    case 3:
        return uct_data_imm_advance(mock.data_imm, (size_t)(int8_t)input_read_byte(&mock.input));
    default:
        return input_read_word(&mock.input);
    }
}

static unsigned deliver_frame(ucs_poller_t *poller)
{
    const uct_conn_callbacks_t *callbacks = mock.conn.iface->params.callbacks;
    unsigned type = input_read_byte(&mock.input) % (UCP_FRAME_COUNT + 3);
    uint64_t imm = choose_imm();
    size_t length;
    void *payload = input_read_payload(&mock.input, &length);

    if (type > UCP_FRAME_COUNT) {
        type = UCT_FRAME_DATA;
        mock.data_imm = uct_data_imm_advance(imm, length);
    } else if (type == UCP_FRAME_BEGIN) {
        mock.data_imm = 0;
    }
    if (!mock.is_closed &&
        callbacks->on_frame(&mock.conn, type, imm, payload, length) == UCT_RX_PROTO_ERROR)
        callbacks->on_disconnect(&mock.conn, UCS_ERR_IO_ERROR, false);
    free(payload);
    ucs_poller_stop(mock.conn.iface->params.loop, poller);
    return 1;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_target_t target;

    fuzz_target_init(&target, "self");
    mock = (mock_t){.conn = {.ops = {.send = send_frame,
                                     .reserve = reserve_frame,
                                     .commit = commit_frame,
                                     .close = close_conn,
                                     .cma_read = read_cma},
                             .iface = target.worker->ifaces[0],
                             .sizes = {.max_frame = UCT_MIN_FRAME,
                                       .fragment = 4096,
                                       .max_data = 8192,
                                       .eager_size = 16384},
                             .device = "mock",
                             .peer = fuzz_peer},
                    .poller = {.poll = deliver_frame},
                    .input = {.data = data, .remaining = size}};
    uint8_t capabilities = input_read_byte(&mock.input);
    mock.conn.can_cma_read = capabilities & 1;
    mock.defers_tx_completion = capabilities & 2;
    if (capabilities & 4) {
        mock.conn.claim_words_out = mock.claim_words[0];
        mock.conn.claim_words_in = mock.claim_words[1];
    }
    REQUIRE(mock.conn.iface->params.callbacks->on_accept(&mock.conn) == UCS_OK);

    while (mock.input.remaining > 0) {
        uint8_t choice = input_read_byte(&mock.input);
        if (choice % 4 == 0) {
            fuzz_target_run_call(&target, &mock.input);
            continue;
        }
        if (choice % 4 == 1) {
            mock.is_full = choice & 4;
            mock.conn.tx_completed = mock.conn.tx_posted;
        } else {
            ucs_poller_start(&target.worker->loop, &mock.poller);
        }
        ucp_worker_progress(target.worker);
    }
    fuzz_target_cleanup(&target);
    return 0;
}
