/* A worker's event loop. It has no thread: all callbacks run inside ucs_loop_progress.
 *
 * Pollers run on every call. Descriptors and timers cost a system call or a clock reading, so they
 * are polled about once a millisecond, and more often when the loop is idle. */
#pragma once

#include <ucs/datastruct/list.h>
#include <ucs/sys/lock.h>
#include <ucs/time/time.h>

#include <sys/epoll.h>

/* The caller embeds a poller, fd handler or timer, zeroed except for its callbacks, and may stop it
 * from any callback. Callbacks return the number of events processed. */
typedef struct ucs_poller {
    unsigned (*poll)(struct ucs_poller *poller);
    /* Returns UCS_OK if a descriptor will signal the next event, else UCS_ERR_BUSY. It delivers
     * nothing. If `arm` is nullptr, the loop never sleeps. */
    ucs_status_t (*arm)(struct ucs_poller *poller);
    struct ucs_poller *next;
    bool started;
} ucs_poller_t;

typedef struct ucs_fd_handler {
    unsigned (*ready)(struct ucs_fd_handler *fd_handler, uint32_t events);
    int fd;
    uint32_t events; /* level-triggered EPOLL* bits; 0 while not watched */
} ucs_fd_handler_t;

typedef struct ucs_timer {
    unsigned (*expired)(struct ucs_timer *timer);
    bool lazy;         /* if true at ucs_timer_start, the expiry wakes no sleeping thread */
    uint64_t deadline; /* 0 while stopped */
    /* A node of a pairing heap. `link` is the address of the pointer to this node. */
    struct ucs_timer *child, *sibling, **link;
} ucs_timer_t;

/* An object that a callback further up the stack may still be using. */
typedef struct ucs_deferred_free {
    void (*destroy)(struct ucs_deferred_free *deferred_free);
    struct ucs_deferred_free *next;
} ucs_deferred_free_t;

typedef struct {
    ucs_poller_t *pollers;
    int countdown; /* calls until the clock is read */
    unsigned work; /* nonzero if events were processed since the last clock reading */
    int stride;    /* the initial value of `countdown` */
    bool yield_due, was_armed;
    unsigned yields_seen;
    uint64_t now, next_fd_poll_time, boost_end_time;
    ucs_timer_t *timers, *lazy_timers; /* roots of two heaps, ordered by deadline */
    ucs_deferred_free_t *deferred_free;
    int epoll_fd;
    ucs_fd_handler_t timer_fd; /* a timerfd, created by the first ucs_loop_arm that needs one */
    struct epoll_event *batch; /* events being dispatched */
    int batch_size;
    ucs_lock_t *lock; /* that a progress thread holds while it runs the loop; else nullptr */
} ucs_loop_t;

ucs_status_t ucs_loop_init(ucs_loop_t *loop);
void ucs_loop_cleanup(ucs_loop_t *loop);

/* Both calls are idempotent. */
void ucs_poller_start(ucs_loop_t *loop, ucs_poller_t *poller);
void ucs_poller_stop(ucs_loop_t *loop, ucs_poller_t *poller);

/* Sets the events to watch for; 0 stops watching. */
ucs_status_t ucs_fd_handler_set(ucs_loop_t *loop, ucs_fd_handler_t *fd_handler, uint32_t events);

/* Stops watching, closes the descriptor and sets it to -1. */
void ucs_fd_handler_close(ucs_loop_t *loop, ucs_fd_handler_t *fd_handler);

/* Fires once, no sooner than `delay` nanoseconds from now. Restarts a timer that is running. */
void ucs_timer_start(ucs_loop_t *loop, ucs_timer_t *timer, uint64_t delay);
void ucs_timer_stop(ucs_timer_t *timer);

/* Calls deferred_free->destroy from a progress call, outside any other callback. */
void ucs_loop_defer_free(ucs_loop_t *loop, ucs_deferred_free_t *deferred_free);

/* Polls descriptors on idle progress calls for 1 ms, because a handshake is expected. */
void ucs_loop_boost_fd_polling(ucs_loop_t *loop);

/* UCS_OK if it is safe to sleep until epoll_fd is readable, UCS_ERR_BUSY if progress is due. */
ucs_status_t ucs_loop_arm(ucs_loop_t *loop);

/* Runs the handlers of ready descriptors now, ahead of the periodic poll. */
unsigned ucs_loop_poll_fds(ucs_loop_t *loop);

/* The slow part of ucs_loop_progress: reads the clock, polls descriptors and runs timers. */
unsigned ucs_loop_check(ucs_loop_t *loop);

/* Yields the CPU. Call it with no lock held, after a progress call has set `yield_due`. */
void ucs_loop_yield(void);

/* Returns nonzero if there was work. Not re-entrant. */
static inline unsigned ucs_loop_progress(ucs_loop_t *loop)
{
    unsigned work = 0;
    for (ucs_poller_t *poller = loop->pollers; poller; poller = poller->next)
        work += poller->poll(poller);
    loop->work |= work;
    if (ucs_unlikely(--loop->countdown <= 0))
        work += ucs_loop_check(loop);
    return work;
}
