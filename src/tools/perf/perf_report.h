/* Results as a table, CSV or JSON, and progress on a terminal. */
#ifndef PERF_REPORT_H
#define PERF_REPORT_H

#include <tools/perf/perf_options.h>
#include <tools/perf/perf_session.h>

constexpr size_t PERF_MAX_LISTED_SLICES = 256;

typedef struct {
    const perf_options_t *options;
    const char *label; /* from a batch file, or NULL */
    const perf_context_t *perf_context;
    perf_slice_t overall, recent; /* totals for the whole run, and since the last row */
    double percentile_ns;
    size_t slice_count;
    perf_slice_t slices[PERF_MAX_LISTED_SLICES];
} perf_result_t;

/* Prints the heading. `is_first` is false for all sizes of a sweep but the first. */
void perf_report_begin(const perf_result_t *result, bool is_first);
void perf_report_progress(const perf_result_t *result, double fraction);
void perf_report_interim(const perf_result_t *result);
void perf_report_final(const perf_result_t *result);

#endif
