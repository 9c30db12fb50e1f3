#include <ucs/debug/log.h>
#include <ucs/profile/profile.h>
#include <ucs/stats/stats.h>
#include <ucs/sys/sys.h>

#include <limits.h>

static const char *const op_names[UCS_OP_COUNT] = {
    "tag_send",    "tag_recv", "am_send", "am_recv", "stream_send",
    "stream_recv", "put",      "get",     "atomic",  "flush"};

static char report_path[PATH_MAX];

ucs_status_t ucs_stats_configure(const char *destination)
{
    bool is_file = !strncasecmp(destination, "file:", 5);
    const char *path = is_file ? destination + 5 : destination;

    if (!*destination || !strcmp(path, report_path))
        return UCS_OK;
    if (!is_file && strcasecmp(path, "stdout") != 0 && strcasecmp(path, "stderr") != 0)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "UCX_STATS_DEST=%s is not valid: expected stdout, stderr or file:PATH",
                        destination);

    FILE *stream = ucs_output_open(path, "ae");
    if (!stream)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "UCX_STATS_DEST=%s cannot be opened: %m",
                        destination);
    ucs_output_close(stream);
    snprintf(report_path, sizeof(report_path), "%s", path);
    return UCS_OK;
}

bool ucs_is_instrumented(void)
{
    return *report_path || ucs_profile_modes || ucs_log_is_enabled(UCS_LOG_LEVEL_TRACE_DATA);
}

void ucs_stats_update(ucs_stats_t *stats, const char *object_name, ucs_op_t op, size_t bytes)
{
    stats->ops[op].calls++;
    stats->ops[op].bytes += bytes;
    ucs_trace_data("%s: %s of %zu bytes", object_name, op_names[op], bytes);
}

void ucs_stats_print(const ucs_stats_t *stats, const char *object_name, FILE *stream)
{
    flockfile(stream);
    fprintf(stream, "# counters of %s:", object_name);
    for (int op = 0; op < UCS_OP_COUNT; op++) {
        if (stats->ops[op].calls)
            fprintf(stream, " %s=%lu (%lu bytes)", op_names[op], stats->ops[op].calls,
                    stats->ops[op].bytes);
    }
    fputc('\n', stream);
    funlockfile(stream);
}

void ucs_stats_report(const ucs_stats_t *stats, const char *object_name)
{
    FILE *stream = *report_path ? ucs_output_open(report_path, "ae") : nullptr;
    if (stream) {
        ucs_stats_print(stats, object_name, stream);
        ucs_output_close(stream);
    }
}
