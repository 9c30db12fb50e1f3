/* The threads of one measurement. The client runs it in slices, and the server follows. */
#ifndef PERF_SESSION_H
#define PERF_SESSION_H

#include <tools/perf/perf_test.h>

typedef struct perf_session perf_session_t;

typedef struct {
    uint64_t iterations; /* per thread */
    uint64_t nanoseconds;
    double core_latency_ns[2]; /* with probe_cores: the core-to-core latency before and after */
} perf_slice_t;

/* Does not communicate with `peer`. `params` must outlive the session. */
perf_session_t *perf_session_open(const perf_params_t *params, perf_peer_t *peer);
void perf_session_close(perf_session_t *session);

/* Returns the first thread's context; all threads have the same sizes and transport. */
const perf_context_t *perf_session_get_context(const perf_session_t *session);

/* The client calls start, then run for each slice, then stop. A slice may have fewer iterations
 * than `iterations`. */
void perf_session_start(perf_session_t *session);
perf_slice_t perf_session_run(perf_session_t *session, uint64_t iterations);
void perf_session_stop(perf_session_t *session);

/* Returns the percentile `rank` of the iteration times since the last reset, in nanoseconds. */
double perf_session_get_percentile(perf_session_t *session, double rank);
void perf_session_reset_samples(perf_session_t *session);

/* Notifies the server that no measurement follows. */
void perf_send_disconnect(perf_peer_t *peer);

/* Serves the measurements of `peer` until it sends the disconnect message. */
void perf_serve_client(perf_peer_t *peer);

#endif
