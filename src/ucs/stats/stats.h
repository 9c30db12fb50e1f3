/* Counters for each operation of an endpoint. */
#pragma once

#include <ucs/sys/base.h>

#include <stdio.h>

typedef enum {
    UCS_OP_TAG_SEND,
    UCS_OP_TAG_RECV,
    UCS_OP_AM_SEND,
    UCS_OP_AM_RECV,
    UCS_OP_STREAM_SEND,
    UCS_OP_STREAM_RECV,
    UCS_OP_PUT,
    UCS_OP_GET,
    UCS_OP_ATOMIC,
    UCS_OP_FLUSH,
    UCS_OP_COUNT
} ucs_op_t;

typedef struct {
    struct {
        uint64_t calls, bytes;
    } ops[UCS_OP_COUNT];
} ucs_stats_t;

/* `destination` is stdout, stderr or file:PATH; "" keeps the current one. */
ucs_status_t ucs_stats_configure(const char *destination);

/* Whether operations are counted, traced or profiled. Objects cache this at creation. */
bool ucs_is_instrumented(void);

/* Counts one operation, and traces it at log level `data`. */
void ucs_stats_update(ucs_stats_t *stats, const char *object_name, ucs_op_t op, size_t bytes);

/* Prints the nonzero counters on one line. */
void ucs_stats_print(const ucs_stats_t *stats, const char *object_name, FILE *stream);

/* Prints to the destination, if there is one. */
void ucs_stats_report(const ucs_stats_t *stats, const char *object_name);
