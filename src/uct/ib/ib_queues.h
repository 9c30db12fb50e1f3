/* The buffers and queue pairs that transports create on an open port. Functions that return a
 * pointer or a bool set errno on failure. */
#pragma once

#include <uct/ib/ib_device.h>

constexpr uint32_t UCT_IB_QKEY = 0x1ee7f3aa;
constexpr size_t UCT_IB_GRH_SIZE = 40; /* precedes the data in a UD receive buffer */
constexpr int UCT_IB_RX_BATCH = 32;

/* Zeroed, registered memory that a forked child does not inherit. */
struct ibv_mr *uct_ib_alloc_buffers(uct_ib_device_t *device, size_t size);
void uct_ib_free_buffers(struct ibv_mr *buffers); /* ignores nullptr */

static inline struct ibv_sge uct_ib_make_sge(const void *data, uint32_t length, uint32_t lkey)
{
    return (struct ibv_sge){.addr = (uintptr_t)data, .length = length, .lkey = lkey};
}

/* A UD queue pair with its completion queues and buffers. */
typedef struct {
    struct ibv_comp_channel *channel; /* of recv_cq; non-blocking, and closed in a forked child */
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_qp *qp;
    struct ibv_mr *buffers; /* receive buffers, then send buffers */
    size_t buffer_size, max_inline;
} uct_ib_ud_qp_t;

/* Posts all receives and requests an event. `ud` starts zeroed; close it after a failure too. */
bool uct_ib_ud_qp_open(uct_ib_ud_qp_t *ud, const uct_ib_port_t *port, struct ibv_qp_cap cap,
                       size_t buffer_size);
void uct_ib_ud_qp_close(uct_ib_ud_qp_t *ud);
/* Posts the buffers that the wr_id of `count` completions name; `count` is 1 to UCT_IB_RX_BATCH. */
bool uct_ib_ud_qp_post_recv(uct_ib_ud_qp_t *ud, const struct ibv_wc *wcs, int count);

/* Acknowledges the next event of ud->channel, and returns its completion queue or nullptr. */
struct ibv_cq *uct_ib_ud_qp_get_event(uct_ib_ud_qp_t *ud);

static inline char *uct_ib_ud_qp_get_buffer(const uct_ib_ud_qp_t *ud, size_t index)
{
    return (char *)ud->buffers->addr + index * ud->buffer_size;
}

/* The limit on outstanding reads and atomics of one queue pair, in each direction. */
uint8_t uct_ib_get_read_depth(const uct_ib_device_t *device);

/* Moves a new RC queue pair to RTS. Both ends pass the same 24-bit `psn`. */
bool uct_ib_connect_rc_qp(const uct_ib_port_t *port, struct ibv_qp *qp,
                          const uct_ib_address_t *peer, uint32_t peer_qpn, uint32_t psn,
                          uint8_t peer_read_depth);
