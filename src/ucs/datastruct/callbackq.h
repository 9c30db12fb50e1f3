/** @file
 * The callbacks of uct_worker_progress(). Callers inline the loop, so the layout is part of the
 * ABI. */
#ifndef UCS_CALLBACKQ_H
#define UCS_CALLBACKQ_H

#include <ucs/sys/compiler_def.h>

#define UCS_CALLBACKQ_FAST_COUNT 7

/** Returns nonzero if it did any work. */
typedef unsigned (*ucs_callback_t)(void *arg);

typedef struct ucs_callbackq_elem {
    ucs_callback_t cb;
    void *arg;
} ucs_callbackq_elem_t;

typedef struct ucs_callbackq {
    ucs_callbackq_elem_t fast_elems[UCS_CALLBACKQ_FAST_COUNT + 1]; /**< Ends at a NULL `cb`. */
    struct ucs_callbackq_priv *priv;
} ucs_callbackq_t;

/** Runs each callback once. @param queue Queue. @return The sum of their results. */
static inline unsigned ucs_callbackq_dispatch(ucs_callbackq_t *queue)
{
    unsigned work = 0;
    for (const ucs_callbackq_elem_t *at = queue->fast_elems; at->cb; at++)
        work += at->cb(at->arg);
    return work;
}

#endif
