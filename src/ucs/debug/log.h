/* Logging for the library's own code. Log a failure once, where it is first understood. */
#pragma once

#include <ucs/debug/log_def.h>
#include <ucs/sys/base.h>

extern UCS_HIDDEN ucs_log_component_config_t ucs_log_component;

static inline bool ucs_log_is_enabled(ucs_log_level_t level)
{
    return ucs_unlikely(level <= ucs_log_component.log_level);
}

#define ucs_log(level, ...)                                                                       \
    (ucs_log_is_enabled(level)                                                                    \
         ? ucs_log_dispatch(__FILE__, __LINE__, __func__, level, &ucs_log_component, __VA_ARGS__) \
         : (void)0)

#define ucs_error(...) ucs_log(UCS_LOG_LEVEL_ERROR, __VA_ARGS__)
#define ucs_warn(...) ucs_log(UCS_LOG_LEVEL_WARN, __VA_ARGS__)
#define ucs_diag(...) ucs_log(UCS_LOG_LEVEL_DIAG, __VA_ARGS__)
#define ucs_info(...) ucs_log(UCS_LOG_LEVEL_INFO, __VA_ARGS__)
#define ucs_debug(...) ucs_log(UCS_LOG_LEVEL_DEBUG, __VA_ARGS__)
#define ucs_trace_data(...) ucs_log(UCS_LOG_LEVEL_TRACE_DATA, __VA_ARGS__)

/* Logs an error and yields the status: `return ucs_fail(UCS_ERR_..., "why");`. */
#define ucs_fail(status, ...) (ucs_error(__VA_ARGS__), (ucs_status_t)(status))

/* Logs that `operation` failed with errno, names any exhausted limit, and returns the status. */
ucs_status_t ucs_fail_errno(const char *operation);

/* Whether errno reports exhausted descriptors or memory. */
bool ucs_errno_is_resource_exhaustion(void);

/* Sends the log to a file (see ucs_output_open), or to standard error for "". */
ucs_status_t ucs_log_set_file(const char *pattern);
