/* The client's control loop: message sizes, run length and reporting intervals. */
#ifndef PERF_MEASURE_H
#define PERF_MEASURE_H

#include <tools/perf/perf_options.h>
#include <tools/perf/perf_peer.h>

/* Exits if `options` do not describe a valid measurement. */
void perf_measure_check(const perf_options_t *options);

/* `label` is the name of a line in a batch file, or NULL. */
void perf_measure_run(const perf_options_t *options, const char *label, perf_peer_t *peer);

#endif
