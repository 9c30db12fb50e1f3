#include <tools/perf/perf_measure.h>
#include <tools/perf/perf_report.h>
#include <ucs/time/time.h>

#include <err.h>

constexpr uint64_t MIN_SLICE_COUNT = 8;
constexpr uint64_t MAX_SLICE_NS = 100 * UCS_MSEC;
constexpr uint64_t WARMUP_DIVISOR = 10;  /* the run's length over the default warm-up's */
constexpr uint64_t MAX_SLICE_GROWTH = 4; /* the ratio of consecutive warm-up slices */

/* A phase ends when it reaches either `iterations` or `nanoseconds`. */
typedef perf_slice_t limit_t;

static limit_t get_run_limit(const perf_options_t *options)
{
    limit_t limit = {.iterations = options->iterations, .nanoseconds = options->duration_ns};

    if (limit.iterations == PERF_UNSET && limit.nanoseconds == PERF_UNSET)
        limit.nanoseconds = options->sweep ? 100 * UCS_MSEC : UCS_SEC;
    return limit;
}

static limit_t get_warmup_limit(const perf_options_t *options)
{
    limit_t limit = get_run_limit(options);

    if (options->warmup != PERF_UNSET)
        return (limit_t){.iterations = options->warmup, .nanoseconds = PERF_UNSET};
    return (limit_t){.iterations = limit.iterations / WARMUP_DIVISOR + 1,
                     .nanoseconds = limit.nanoseconds / WARMUP_DIVISOR + 1};
}

static double get_completed_fraction(const perf_slice_t *completed, const limit_t *limit)
{
    double by_count = (double)completed->iterations / (double)limit->iterations;
    double by_time = (double)completed->nanoseconds / (double)limit->nanoseconds;
    return by_count > by_time ? by_count : by_time;
}

static bool is_limit_reached(const perf_slice_t *completed, const limit_t *limit)
{
    return completed->iterations >= limit->iterations ||
           completed->nanoseconds >= limit->nanoseconds;
}

static void add_slice(perf_slice_t *sum, const perf_slice_t *slice)
{
    sum->iterations += slice->iterations;
    sum->nanoseconds += slice->nanoseconds;
}

/* Estimates the iterations that fill one slice from the rate of `last`. A stall may have lengthened
 * `last`, so the count at most halves. */
static uint64_t estimate_slice_iterations(const perf_options_t *options, const perf_slice_t *last)
{
    uint64_t target_ns =
        ucs_min(get_run_limit(options).nanoseconds / MIN_SLICE_COUNT, MAX_SLICE_NS);
    double growth = (double)target_ns / (double)last->nanoseconds;

    return ucs_max((uint64_t)((double)last->iterations * growth) + 1, last->iterations / 2);
}

/* Returns the last warm-up slice, from which the caller estimates the iteration rate. */
static perf_slice_t run_warmup(perf_session_t *session, const perf_options_t *options)
{
    limit_t limit = get_warmup_limit(options);
    perf_slice_t completed = {}, last = {.iterations = 1, .nanoseconds = MAX_SLICE_NS};

    for (bool is_first = true; !is_limit_reached(&completed, &limit); is_first = false) {
        uint64_t count =
            ucs_min(estimate_slice_iterations(options, &last), MAX_SLICE_GROWTH * last.iterations);
        last = perf_session_run(session, ucs_min(count, limit.iterations - completed.iterations));
        completed.iterations += last.iterations;
        completed.nanoseconds += is_first ? 0 : last.nanoseconds; /* excludes connection setup */
    }
    return last;
}

static void run_measurement(perf_session_t *session, perf_result_t *result)
{
    const perf_options_t *options = result->options;
    limit_t limit = get_run_limit(options);
    perf_slice_t last = run_warmup(session, options);

    perf_session_reset_samples(session);
    while (!is_limit_reached(&result->overall, &limit)) {
        if (result->recent.nanoseconds >= UCS_SEC) {
            result->percentile_ns = perf_session_get_percentile(session, options->percentile);
            perf_report_interim(result);
            result->recent = (perf_slice_t){};
        }
        perf_report_progress(result, get_completed_fraction(&result->overall, &limit));
        last = perf_session_run(session, ucs_min(estimate_slice_iterations(options, &last),
                                                 limit.iterations - result->overall.iterations));
        add_slice(&result->overall, &last);
        add_slice(&result->recent, &last);
        if (result->slice_count < PERF_MAX_LISTED_SLICES)
            result->slices[result->slice_count++] = last;
    }
    result->percentile_ns = perf_session_get_percentile(session, options->percentile);
}

/* In a sweep, `size` is divided among the segments that -s specified. */
static perf_params_t get_params_for_size(const perf_options_t *options, size_t size)
{
    perf_params_t params = options->params;

    for (size_t i = 0, count = params.segment_count; options->sweep && i < count; i++)
        params.segments[i] = size * (i + 1) / count - size * i / count;
    const perf_test_t *test = perf_test_find(params.test);
    if (test->api->set_defaults)
        test->api->set_defaults(&params, !options->sweep && params.segment_count == 1 &&
                                             params.segments[0] == sizeof(uint64_t));
    perf_test_check(&params);
    if (!params.window)
        params.window = test->window;
    return params;
}

static void get_size_range(const perf_options_t *options, size_t *first, size_t *last)
{
    bool is_atomic = perf_test_find(options->params.test)->flags & PERF_ATOMIC;

    *first = is_atomic ? sizeof(uint32_t) : options->sweep_first;
    *last = !options->sweep ? *first : is_atomic ? sizeof(uint64_t) : options->sweep_last;
}

void perf_measure_check(const perf_options_t *options)
{
    size_t first, last;

    get_size_range(options, &first, &last);
    get_params_for_size(options, last);
    if (options->params.probe_cores && !options->local)
        errx(2, "--probe-cores needs --local");
}

void perf_measure_run(const perf_options_t *options, const char *label, perf_peer_t *peer)
{
    size_t first, last;

    get_size_range(options, &first, &last);
    for (size_t size = first; size <= last; size *= 2) {
        perf_params_t params = get_params_for_size(options, size);
        perf_session_t *session = perf_session_open(&params, peer);
        perf_result_t result = {
            .options = options, .label = label, .perf_context = perf_session_get_context(session)};
        size_t max_size = result.perf_context->max_size;

        if (result.perf_context->size <= max_size) {
            perf_session_start(session);
            perf_report_begin(&result, size == first);
            run_measurement(session, &result);
            perf_session_stop(session);
            perf_report_final(&result);
        } else if (size == first) {
            errx(2,
                 "the message size %zu exceeds the limit of %s, %zu bytes; lower -s, or choose "
                 "another -D",
                 result.perf_context->size, result.perf_context->transport, max_size);
        }
        perf_session_close(session);
        last = ucs_min(last, max_size);
    }
}
