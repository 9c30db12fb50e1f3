/* The definition of a test. To add a test, add a row to a table of perf_test_t. */
#ifndef PERF_TEST_H
#define PERF_TEST_H

#include <tools/common/check.h>
#include <tools/perf/perf_buffer.h>
#include <tools/perf/perf_peer.h>

typedef struct perf_test perf_test_t;

/* One thread's state in a measurement. Each API embeds it as the first field of its own state. */
typedef struct {
    const perf_test_t *test;
    const perf_params_t *params;
    perf_peer_t *peer;
    size_t size;     /* of a message */
    size_t max_size; /* the transport's limit on `size` */
    perf_buffer_t buffers[PERF_BUFFER_COUNT];
    /* Message counts, reset for each slice. Message n uses slot `n & slot_mask` of a buffer. */
    size_t sent_count, received_count, arrived_count, slot_mask;
    uint8_t marks[PERF_BUFFER_COUNT]; /* the last values of perf_get_next_mark() */
    char transport[2 * PERF_NAME_SIZE];
} perf_context_t;

/* The setup and teardown functions of an API layer. Each exits the process on failure. */
typedef struct {
    const char *name;
    size_t context_size;
    /* Optional: sets the layer's defaults. `is_default_size` is true if -s has its default. */
    void (*set_defaults)(perf_params_t *params, bool is_default_size);
    /* Rejects `params` that the layer does not support. */
    void (*check)(const perf_test_t *test, const perf_params_t *params);
    /* Creates local resources. `first` is an open context to share resources with, or NULL. */
    void (*open)(perf_context_t *perf_context, const perf_context_t *first);
    /* Allocates the buffers and connects. The peer calls it at the same time. */
    void (*connect)(perf_context_t *perf_context);
    /* Takes a perf_context_t, and returns nonzero if it processed an event. */
    perf_progress_t progress;
    /* Ends a slice: waits until all sends are delivered and all receives have completed. */
    void (*finish)(perf_context_t *perf_context);
    void (*disconnect)(perf_context_t *perf_context);
    /* The first context is closed last. */
    void (*close)(perf_context_t *perf_context);
} perf_api_t;

typedef enum {
    PERF_PING_PONG, /* the two sides send and receive alternately */
    PERF_STREAM,    /* the client sends, the server receives */
    PERF_WRITE,     /* the client writes its send buffer into the server's receive buffer */
    PERF_READ,      /* the client reads the server's send buffer into its receive buffer */
    PERF_FETCH      /* like PERF_READ, with an atomic that also modifies the server's buffer */
} perf_pattern_t;

enum : unsigned {
    PERF_ATOMIC = UCS_BIT(0), /* the size is 4 or 8 */
    PERF_MARKED = UCS_BIT(1)  /* the receiver polls the last byte of a message */
};

struct perf_test {
    const char *name; /* NULL ends a table */
    const char *title;
    const perf_api_t *api;
    perf_pattern_t pattern;
    unsigned window; /* operations in flight, unless -O is given */
    /* Each function waits for a free entry in the window, then starts the operation on message
     * `sent_count` or `received_count`. In a ping-pong, `receive` also waits for the message. */
    void (*send)(perf_context_t *perf_context);
    void (*receive)(perf_context_t *perf_context);
    uint64_t required_features; /* UCP_FEATURE_* flags, or a perf_uct_kind_t */
    unsigned flags;
};

/* Exits if no test is named `name`. */
const perf_test_t *perf_test_find(const char *name);

/* Returns the test `params->test`. Exits if `params` are not valid for that test. */
const perf_test_t *perf_test_check(const perf_params_t *params);

void perf_test_print_list(void);

/* Returns the offset of `message` in the local or the remote `buffer`. */
static inline size_t perf_get_slot_offset(const perf_context_t *perf_context,
                                          perf_direction_t buffer, size_t message)
{
    return (message & perf_context->slot_mask) * perf_context->buffers[buffer].extent;
}

static inline char *perf_get_slot(const perf_context_t *perf_context, perf_direction_t buffer,
                                  size_t message)
{
    return perf_context->buffers[buffer].base + perf_get_slot_offset(perf_context, buffer, message);
}

/* Never returns 0, the value in a cleared buffer. */
static inline uint8_t perf_get_next_mark(perf_context_t *perf_context, perf_direction_t buffer)
{
    return perf_context->marks[buffer] = (perf_context->marks[buffer] + 1) | 0x80;
}

/* Writes the next mark to the last byte of the next message to send. */
static inline void perf_write_mark(perf_context_t *perf_context)
{
    perf_get_slot(perf_context, PERF_SEND, perf_context->sent_count)[perf_context->size - 1] =
        (char)perf_get_next_mark(perf_context, PERF_SEND);
}

/* Counts an eager active message, and copies `data` if -y or --verify is set. */
void perf_consume_message(perf_context_t *perf_context, size_t message, const void *data);

/* The `receive` function of a PERF_MARKED test. */
void perf_wait_for_mark(perf_context_t *perf_context);

#endif
