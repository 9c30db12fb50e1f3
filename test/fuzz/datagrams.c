/* The reliability layer of udp and ud_verbs, over mock dgram_ops_t that send nothing. */
#include "fuzz.h"

#include <uct/dgram/dgram.h>
#include <uct/dgram/udp.h>

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    CONN_ID = 0x4c01
};

static input_t input;
static bool is_hello_sent, is_datagram_due;

static size_t drop_datagrams(dgram_iface_t *iface, const dgram_path_t *,
                             const struct iovec *datagrams, size_t count)
{
    for (size_t i = 0; i < count; i++)
        REQUIRE(datagrams[i].iov_len <= iface->max_size);
    return count;
}

static size_t get_path_mtu(dgram_iface_t *iface, const dgram_path_t *, bool, const char **device_p)
{
    *device_p = "mock";
    return iface->max_size;
}

static size_t write_fragments(char *dest, size_t capacity)
{
    size_t used = 0;

    for (int count = input_read_byte(&input) % 4; count > 0; count--) {
        uint8_t choice = input_read_byte(&input), type = choice / 4 % (UCP_FRAME_COUNT + 2);
        dgram_fragment_t fragment = {.imm = input_read_word(&input),
                                     .type = type < UCP_FRAME_COUNT ? type : UCT_FRAME_DATA};
        size_t length;
        void *payload = input_read_payload(&input, &length);

        fragment.frame_length = choice & 1 ? (uint32_t)input_read_word(&input) : length;
        fragment.length = choice % 4 == 3 ? (uint16_t)input_read_word(&input) : length;
        if (sizeof(fragment) + length <= capacity - used) {
            memcpy(mempcpy(dest + used, &fragment, sizeof(fragment)), payload, length);
            used += ucs_align_up(sizeof(fragment) + length, UCT_DATA_UNIT);
        }
        free(payload);
    }
    return used;
}

static bool receive_datagram(dgram_iface_t *iface)
{
    if (!is_datagram_due)
        return false;

    dgram_header_t *header = calloc(1, iface->max_size);
    size_t length = sizeof(*header);
    *header = (dgram_header_t){.conn_id = CONN_ID, .rwnd = UINT16_MAX, .max_size = iface->max_size};
    if (!is_hello_sent) {
        uct_hello_t hello = uct_hello_make(&iface->super, &iface->super.params.self);
        hello.initiator.id = fuzz_peer.id;
        length += sizeof(hello);
        memcpy(header + 1, &hello, sizeof(hello));
    } else {
        uint8_t choice = input_read_byte(&input);
        header->type = choice % 8 > DGRAM_RESET ? DGRAM_FRAMES : choice % 8;
        header->flags = choice / 8 % 4;
        header->sequence = (uint32_t)input_read_word(&input);
        header->next = (uint32_t)input_read_word(&input);
        header->tx_seq = (uint32_t)input_read_word(&input);
        header->ack_tx_seq = (uint32_t)input_read_word(&input);
        if (choice & 32)
            header->rwnd = header->max_size = (uint16_t)input_read_word(&input);
        length += write_fragments((char *)(header + 1), iface->max_size - length);
        if (choice & 64)
            length -= input_read_byte(&input) % length;
    }
    is_hello_sent = true;
    is_datagram_due = false;
    dgram_header_t *datagram = realloc(header, length);
    REQUIRE(datagram);
    dgram_on_datagram(iface, datagram, length, &(dgram_path_t){});
    free(datagram);
    return false;
}

static void close_iface(uct_tl_iface_t *super)
{
    dgram_iface_t *iface = ucs_container_of(super, dgram_iface_t, super);

    dgram_iface_set_failed(iface, "end of the fuzzer's input"); /* skips the wait for ACKs */
    dgram_close(super);
}

static void destroy_iface(dgram_iface_t *iface)
{
    uct_liveness_stop(iface->liveness);
    close(iface->liveness->fd);
    close(iface->fd_handler.fd);
}

static void init_monitor(dgram_iface_t *, const void *, size_t, uct_monitor_t *) {}

static void drop_probe(uct_liveness_t *, const uct_probe_address_t *, const uct_probe_t *) {}

static void receive_no_probes(uct_liveness_t *) {}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const dgram_ops_t ops = {.send = drop_datagrams,
                                    .receive = receive_datagram,
                                    .get_mtu = get_path_mtu,
                                    .init_monitor = init_monitor,
                                    .destroy = destroy_iface,
                                    .has_source_addresses = true};
    static const uct_liveness_ops_t liveness_ops = {.send = drop_probe,
                                                    .receive = receive_no_probes};
    uct_liveness_t liveness = {.ops = &liveness_ops, .fd = eventfd(0, 0)};
    uct_tl_t tl = uct_udp_tl;
    fuzz_target_t target;

    input = (input_t){.data = data, .remaining = size};
    is_hello_sent = false;
    tl.close = close_iface;
    fuzz_target_init(&target, "self");
    dgram_iface_t iface = {.super = {.tl = &tl, .params = target.worker->ifaces[0]->params},
                           .max_size = 1024 << input_read_byte(&input) % 4,
                           .rx_capacity = 256 * UCS_KIB};
    REQUIRE(dgram_iface_init(&iface, &ops, eventfd(0, 0), &liveness) == UCS_OK);
    target.worker->ifaces[1] = &iface.super;

    while (input.remaining > 0) {
        if (is_hello_sent && input_read_byte(&input) % 4 == 0) {
            fuzz_target_run_call(&target, &input);
        } else {
            is_datagram_due = true;
            ucs_poller_start(&target.worker->loop, &iface.poller);
            ucp_worker_progress(target.worker);
        }
    }
    is_datagram_due = false;
    fuzz_target_cleanup(&target);
    return 0;
}
