#include <tools/perf/perf_report.h>
#include <ucp/api/ucp.h>

#include <dlfcn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

/* In UCX's units: ping-pong latency is half of a round trip, and a megabyte is 2^20 bytes. */
typedef struct {
    double latency_us, bandwidth, message_rate;
} metrics_t;

static double get_messages_per_iteration(const perf_result_t *result)
{
    const perf_context_t *perf_context = result->perf_context;
    return perf_context->test->pattern == PERF_PING_PONG && !perf_context->peer->is_server ? 2 : 1;
}

static metrics_t compute_metrics(const perf_result_t *result, const perf_slice_t *span)
{
    double latency_us = (double)span->nanoseconds / 1e3 / get_messages_per_iteration(result) /
                        (double)span->iterations;
    double message_rate = 1e6 / latency_us * (double)result->perf_context->params->threads;

    return (metrics_t){.latency_us = latency_us,
                       .bandwidth = message_rate * (double)result->perf_context->size / UCS_MIB,
                       .message_rate = message_rate};
}

static double get_percentile_us(const perf_result_t *result)
{
    return result->percentile_ns ? result->percentile_ns / 1e3 / get_messages_per_iteration(result)
                                 : compute_metrics(result, &result->overall).latency_us;
}

/* The program can run on any libucp, so the output names the loaded library. */
static const char *get_library_path(void)
{
    Dl_info library;
    return dladdr(ucp_init_version, &library) ? library.dli_fname : "";
}

static bool shows_progress;

static void clear_progress(void)
{
    if (shows_progress)
        fputs("\r\033[K", stderr);
    shows_progress = false;
}

void perf_report_progress(const perf_result_t *result, double fraction)
{
    if (!isatty(fileno(stderr)))
        return;
    fprintf(stderr, "\r\033[K%s, %zu bytes: %.0f%%", result->perf_context->test->name,
            result->perf_context->size, 100 * fraction);
    shows_progress = true;
}

static void print_json_text(const char *key, const char *text)
{
    printf("\"%s\": \"", key);
    for (const unsigned char *character = (const unsigned char *)text; *character; character++)
        printf(*character < ' ' || strchr("\"\\", *character) ? "\\u%04x" : "%c", *character);
    printf("\", ");
}

static void close_json_array(void)
{
    puts("\n]");
}

/* The array is closed at exit, so that the output is valid JSON even if a later test fails. */
static void print_json(const perf_result_t *result)
{
    static bool started;
    const perf_context_t *perf_context = result->perf_context;
    metrics_t overall = compute_metrics(result, &result->overall);

    printf(started ? ",\n {" : "[\n {");
    if (!started)
        atexit(close_json_array);
    started = true;
    if (result->label)
        print_json_text("name", result->label);
    print_json_text("test", perf_context->test->name);
    print_json_text("library", get_library_path());
    print_json_text("version", ucp_get_version_string());
    print_json_text("transport", perf_context->transport);
    printf("\"size\": %zu, \"threads\": %lu, \"window\": %lu, \"verified\": %s, "
           "\"iterations\": %lu, \"seconds\": %.9f, \"percentile\": %g, \"percentile_us\": %.6f, "
           "\"latency_us\": %.6f, \"bandwidth_mib_s\": %.3f, \"messages_per_s\": %.3f",
           perf_context->size, perf_context->params->threads, perf_context->params->window,
           perf_context->params->verify ? "true" : "false", result->overall.iterations,
           (double)result->overall.nanoseconds / 1e9, result->options->percentile,
           get_percentile_us(result), overall.latency_us, overall.bandwidth, overall.message_rate);
    if (perf_context->params->probe_cores) {
        printf(", \"slices\": [");
        for (size_t i = 0; i < result->slice_count; i++) {
            const perf_slice_t *slice = &result->slices[i];
            printf("%s{\"latency_us\": %.6f, \"handoff_ns\": [%.1f, %.1f]}", i ? ", " : "",
                   compute_metrics(result, slice).latency_us, slice->core_latency_ns[0],
                   slice->core_latency_ns[1]);
        }
        putchar(']');
    }
    putchar('}');
}

static void print_csv_heading(const perf_result_t *result)
{
    printf("%s%siterations,%.1f_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,"
           "overall_mr\n",
           result->label ? "test," : "", result->options->sweep ? "size," : "",
           result->options->percentile);
}

static void print_csv_label(const char *label)
{
    const char *quote = strpbrk(label, ",\"") ? "\"" : "";

    fputs(quote, stdout);
    for (; *label; label++)
        printf(*label == '"' ? "\"%c" : "%c", *label);
    printf("%s,", quote);
}

[[gnu::format(printf, 2, 3)]] static void print_property(const char *name, const char *format, ...)
{
    va_list arguments;

    printf("| %-14s", name);
    va_start(arguments, format);
    int width = vprintf(format, arguments);
    va_end(arguments);
    printf("%*s|\n", width < 91 ? 91 - width : 1, "");
}

static void print_properties(const perf_result_t *result)
{
    const perf_context_t *perf_context = result->perf_context;
    const perf_params_t *params = perf_context->params;

    printf("+%s+\n", "-----------------------------------------------------"
                     "-----------------------------------------------------");
    print_property("Test:", "%s %s%s", perf_context->test->api->name, perf_context->test->title,
                   params->verify ? ", with every byte checked" : "");
    print_property("Library:", "%s", get_library_path());
    if (*perf_context->transport)
        print_property("Transport:", "%s", perf_context->transport);
    print_property("Data layout:", "%s, %s", perf_layout_names[params->layout[PERF_SEND]],
                   perf_layout_names[params->layout[PERF_RECV]]);
    print_property("Memory:", "%s, %s; from %s", perf_memory_names[params->memory[PERF_SEND]],
                   perf_memory_names[params->memory[PERF_RECV]],
                   params->heap ? "malloc" : "the library");
    if (!result->options->sweep)
        print_property("Message size:", "%zu", perf_context->size);
    print_property("Window size:", "%lu", params->window);
}

static void print_table_heading(const perf_result_t *result)
{
    static const char separator[] = "+--------------+--------------+----------+---------+---------+"
                                    "----------+----------+-----------+-----------+";
    const perf_options_t *options = result->options;

    puts("+--------------+--------------+------------------------------+---------------------+"
         "-----------------------+");
    printf("|              |              |       %8s (usec)        |   bandwidth (MB/s)  |  "
           "message rate (msg/s) |\n%s\n",
           result->perf_context->params->window > 1 ? "overhead" : "latency", separator);
    printf("|    %-10s| # iterations |%5.1f%%ile | average | overall |  average |  overall |  "
           "average  |  overall  |\n%s\n",
           options->sweep                         ? " Size"
           : options->final_only || result->label ? " Test"
                                                  : "Stage",
           options->percentile, separator);
}

void perf_report_begin(const perf_result_t *result, bool is_first)
{
    static bool has_heading;
    bool shares_heading = result->label && has_heading; /* batch lines share one heading */

    if (!is_first || result->options->json || shares_heading)
        return;
    has_heading = true;
    if (result->options->csv) {
        print_csv_heading(result);
        return;
    }
    if (!result->label)
        print_properties(result);
    print_table_heading(result);
    fflush(stdout);
}

static void print_row(const perf_result_t *result, const char *stage)
{
    const perf_options_t *options = result->options;
    metrics_t overall = compute_metrics(result, &result->overall);
    metrics_t recent =
        result->recent.iterations ? compute_metrics(result, &result->recent) : overall;
    const char *format = "%lu,%.3f,%.3f,%.3f,%.2f,%.2f,%.0f,%.0f\n";

    if (options->csv) {
        if (result->label)
            print_csv_label(result->label);
        if (options->sweep)
            printf("%zu,", result->perf_context->size);
    } else {
        int width = printf("%s", result->label ? result->label : options->sweep ? "" : stage);
        if (options->sweep)
            width += printf(" %*zu", width < 13 ? 13 - width : 0, result->perf_context->size);
        printf("%*s", width < 14 ? 14 - width : 0, "");
        format = " %'13lu %'10.3f %'9.3f %'9.3f %'11.2f %'10.2f %'11.0f %'11.0f\n";
    }
    printf(format, result->overall.iterations, get_percentile_us(result), recent.latency_us,
           overall.latency_us, recent.bandwidth, overall.bandwidth, recent.message_rate,
           overall.message_rate);
}

void perf_report_interim(const perf_result_t *result)
{
    const perf_options_t *options = result->options;

    if (options->final_only || options->json || options->sweep || result->label)
        return;
    clear_progress();
    print_row(result, "[thread 0]");
    fflush(stdout);
}

void perf_report_final(const perf_result_t *result)
{
    clear_progress();
    if (result->options->json)
        print_json(result);
    else
        print_row(result, result->options->final_only ? "" : "Final:");
    fflush(stdout);
}
