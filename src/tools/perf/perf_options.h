/* The command line. */
#ifndef PERF_OPTIONS_H
#define PERF_OPTIONS_H

#include <tools/perf/perf_params.h>

#include <sched.h>

/* The value of a numeric option that is not on the command line. */
constexpr uint64_t PERF_UNSET = UINT64_MAX;

typedef struct {
    perf_params_t params;
    const char *host, *bind_address, *batch_file;
    uint64_t port, ipv6, local, loopback;
    uint64_t iterations, warmup, duration_ns;
    uint64_t sweep, sweep_first, sweep_last;
    uint64_t final_only, csv, json, group_digits, quiet;
    double percentile;
    cpu_set_t cpus;
} perf_options_t;

void perf_options_init(perf_options_t *options);

/* Sets the fields of `options` that `argv` names, and exits on an invalid argument. The strings in
 * `argv` must outlive `options`. */
void perf_options_parse(perf_options_t *options, int argc, char **argv);

/* Whether every field of `params` is within the range of its command-line option. */
bool perf_params_are_in_range(const perf_params_t *params);

#endif
