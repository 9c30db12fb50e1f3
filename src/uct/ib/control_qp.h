/* A UD queue pair for rare, short messages of one size: RC's handshake, and liveness probes. */
#pragma once

#include <uct/cm/liveness.h>
#include <uct/ib/ib_queues.h>

typedef struct {
    const uct_ib_port_t *port;
    uct_ib_ud_qp_t ud;
    pthread_mutex_t send_lock; /* of the fields below */
    unsigned posted_count, completed_count;
    uint64_t posted_at;
    struct ibv_ah *handles[32]; /* of the sends in progress */
} uct_ib_control_qp_t;

/* As uct_ib_ud_qp_open. */
bool uct_ib_control_qp_open(uct_ib_control_qp_t *control, const uct_ib_port_t *port,
                            size_t message_size);
void uct_ib_control_qp_close(uct_ib_control_qp_t *control);

/* Thread-safe. A message that cannot be posted is dropped. */
void uct_ib_control_qp_send(uct_ib_control_qp_t *control, const uct_ib_address_t *destination,
                            uint32_t qpn, const void *message);

/* Whether a send of the last second has not completed. */
bool uct_ib_control_qp_is_sending(uct_ib_control_qp_t *control);

/* Requests the next event, and calls `handle_message` for each message already received. */
void uct_ib_control_qp_receive(uct_ib_control_qp_t *control,
                               void (*handle_message)(void *arg, const void *message), void *arg);

/* The probe endpoint of an RDMA interface. */
typedef struct {
    uct_liveness_t liveness;
    uct_liveness_ops_t ops; /* the transport may add add_unread_input */
    uct_ib_control_qp_t control;
} uct_ib_probe_qp_t;

/* As uct_ib_ud_qp_open. Prepares `liveness` for uct_liveness_start. */
bool uct_ib_probe_qp_open(uct_ib_probe_qp_t *probe_qp, const uct_ib_port_t *port);
/* Calls uct_liveness_stop. */
void uct_ib_probe_qp_close(uct_ib_probe_qp_t *probe_qp);

uct_probe_address_t uct_ib_make_probe_address(const uct_ib_address_t *port, uint32_t qpn);
