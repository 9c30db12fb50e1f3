/* Delivers the completed sends that a transport still holds when its worker is destroyed or the
 * process exits.
 *
 * The final drain runs when no worker of this process can receive: when the last interface closes,
 * and at exit. It discards all input, so two draining processes cannot deadlock. Until then, the
 * output of a closed interface is delivered in the background. */
#pragma once

#include <uct/tl/conn.h>

typedef struct uct_drain uct_drain_t;

typedef struct {
    /* Closes all connections, and removes every poller, timer and descriptor from the loop.
     * Afterwards the interface uses neither the loop, the configuration nor the callbacks. */
    void (*start)(uct_drain_t *drain);
    /* Discards input and retransmits, on any one thread. Returns whether output is undelivered. */
    bool (*progress)(uct_drain_t *drain);
    void (*destroy)(uct_drain_t *drain);
} uct_drain_ops_t;

/* Embedded in an interface whose output needs more than a kernel socket. */
struct uct_drain {
    const uct_drain_ops_t *ops;
    ucs_loop_t *loop;    /* nullptr once the interface is closed */
    void *thread;        /* the last to use the interface; updated by the transport */
    uint64_t start_time; /* 0 until ops->start is called */
    ucs_list_t link;
};

void uct_drain_register_iface(uct_drain_t *drain, const uct_drain_ops_t *ops,
                              const uct_tl_iface_params_t *params);
/* Drains the interface as uct_drain_release_iface does. Calls ops->destroy, perhaps later. */
void uct_drain_close_iface(uct_drain_t *drain);

/* For an interface without a uct_drain_t. */
void uct_drain_count_iface(void);
/* Blocks for the last interface of the process, in the final drain. */
void uct_drain_release_iface(void);

/* For the internal thread. Returns the milliseconds until the next call, or -1. */
int uct_drain_progress_background(void);

/* Takes `fd`, sends `disconnect_byte` on it unless that is 0, and closes it once it is drained. */
void uct_drain_add_socket(int fd, uint8_t disconnect_byte);

/* Returns false once the peer has closed its end. */
bool uct_drain_discard_input(int fd);
