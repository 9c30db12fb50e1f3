/* TCP records, split at any offset, over a socket pair. */
#include "fuzz.h"

#include <ucs/sys/fd.h>
#include <uct/tcp/tcp_private.h>

#include <stdlib.h>
#include <unistd.h>

static size_t write_record(input_t *input, char *dest)
{
    uint8_t choice = input_read_byte(input), type = input_read_byte(input) % (UCP_FRAME_COUNT + 4);
    tcp_header_t header = {.record = choice % 8 ? TCP_RECORD_FRAME : choice / 32,
                           .frame_type = type < UCP_FRAME_COUNT ? type : UCT_FRAME_DATA,
                           .imm = input_read_word(input)};
    size_t length;
    void *payload = input_read_payload(input, &length);

    header.length = choice % 8 == 7 ? (uint32_t)input_read_word(input) : length;
    memcpy(mempcpy(dest, &header, sizeof(header)), payload, length);
    free(payload);
    return ucs_align_up(sizeof(header) + length, TCP_ALIGN);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static char stream[UCS_MIB], replies[UCS_MIB];
    input_t input = {.data = data, .remaining = size};
    size_t written = 0, sent = 0;
    fuzz_target_t target;
    uct_conn_t *conn;
    int sockets[2];

    fuzz_target_init(&target, "tcp");
    uct_tl_iface_t *iface = target.worker->ifaces[0];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets) == 0);
    REQUIRE(iface->tl->adopt(iface, ucs_fd_own(sockets[0]), &fuzz_peer, &conn) == UCS_OK);
    REQUIRE(iface->params.callbacks->on_accept(conn) == UCS_OK);

    while (input.remaining > 0 && written < sizeof(stream) / 2) {
        uint8_t choice = input_read_byte(&input);
        if (choice % 4 == 0)
            fuzz_target_run_call(&target, &input);
        else if (choice % 4 == 1)
            written += write_record(&input, stream + written);
        if (choice % 4 < 2)
            continue;

        size_t length = ucs_min(written - sent, choice % 4 == 2 ? choice / 4 : SIZE_MAX);
        ssize_t count = send(sockets[1], stream + sent, length, MSG_NOSIGNAL);
        sent += count > 0 ? count : 0;
        target.worker->loop.countdown = 0; /* poll the socket in the next progress call */
        target.worker->loop.next_fd_poll_time = 0;
        ucp_worker_progress(target.worker);
        recv(sockets[1], replies, sizeof(replies), 0);
    }
    close(sockets[1]);
    fuzz_target_cleanup(&target);
    return 0;
}
