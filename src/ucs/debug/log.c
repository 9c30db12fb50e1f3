#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <errno.h>
#include <stdio.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

constexpr size_t MAX_HANDLERS = 32;
constexpr size_t MAX_LINE = 1024;

const char *ucs_log_level_names[] = {"FATAL", "ERROR", "WARN",  "DIAG", "INFO", "DEBUG", "TRACE",
                                     "REQ",   "DATA",  "ASYNC", "FUNC", "POLL", nullptr, "PRINT"};

ucs_log_component_config_t ucs_log_component = {
    .log_level = UCS_LOG_LEVEL_WARN, .name = "Ferrule", .file_filter = "*"};

static ucs_log_func_t handlers[MAX_HANDLERS];
static unsigned handler_count; /* may exceed MAX_HANDLERS, so that pushes and pops stay paired */
static FILE *log_file;

static void write_line(const char *file, unsigned line, ucs_log_level_t level,
                       const char *component, const char *format, va_list args)
{
    char text[MAX_LINE];
    vsnprintf(text, sizeof(text), format, args);
    ucs_make_printable(text);

    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const char *level_name = level <= UCS_LOG_LEVEL_PRINT ? ucs_log_level_names[level] : nullptr;
    FILE *stream = log_file ? log_file : stderr;
    fprintf(stream, "[%ld.%06ld] [%s:%d] %s:%u %s %s %s\n", (long)now.tv_sec, now.tv_nsec / 1000,
            ucs_get_host_name(), getpid(), basename(file), line, component,
            level_name ? level_name : "?", text);
    fflush(stream);
}

void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *component, const char *format, ...)
{
    int saved_errno = errno;
    ucs_log_func_rc_t action = UCS_LOG_FUNC_RC_CONTINUE;
    va_list args;

    if (!component)
        component = &ucs_log_component;
    for (size_t i = ucs_min(handler_count, MAX_HANDLERS);
         i-- > 0 && action == UCS_LOG_FUNC_RC_CONTINUE;) {
        va_start(args, format);
        action = handlers[i](file, line, function, level, component, format, args);
        va_end(args);
    }
    if (action == UCS_LOG_FUNC_RC_CONTINUE) {
        va_start(args, format);
        write_line(file, line, level, component->name, format, args);
        va_end(args);
    }
    errno = saved_errno;
}

void ucs_log_push_handler(ucs_log_func_t handler)
{
    if (handler_count < MAX_HANDLERS)
        handlers[handler_count] = handler;
    handler_count++;
}

void ucs_log_pop_handler(void)
{
    if (handler_count > 0)
        handler_count--;
}

ucs_status_t ucs_log_set_file(const char *pattern)
{
    FILE *stream = ucs_output_open(*pattern ? pattern : "stderr", "ae");
    if (!stream)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "UCX_LOG_FILE=%s cannot be opened: %m", pattern);

    /* The old file stays open, as another thread may be writing to it. */
    log_file = stream;
    return UCS_OK;
}

bool ucs_errno_is_resource_exhaustion(void)
{
    return errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS;
}

ucs_status_t ucs_fail_errno(const char *operation)
{
    struct rlimit limit = {};

    switch (errno) {
    case EMFILE:
    case ETOOMANYREFS:
        getrlimit(RLIMIT_NOFILE, &limit);
        return ucs_fail(UCS_ERR_EXCEEDS_LIMIT,
                        "%s: out of file descriptors; raise `ulimit -n` (now %lu)", operation,
                        (unsigned long)limit.rlim_cur);
    case ENFILE:
        return ucs_fail(UCS_ERR_EXCEEDS_LIMIT,
                        "%s: the system is out of file descriptors; raise fs.file-max", operation);
    case ENOMEM:
    case ENOBUFS:
        return ucs_fail(
            UCS_ERR_NO_MEMORY,
            "%s: out of memory; check `ulimit -v`, the control group's limit and vm.max_map_count",
            operation);
    case EFBIG:
        return ucs_fail(UCS_ERR_EXCEEDS_LIMIT, "%s: past the limit on file size; raise `ulimit -f`",
                        operation);
    default:
        return ucs_fail(UCS_ERR_IO_ERROR, "%s: %m", operation);
    }
}
