/** @file
 * Types that settings and parameter structs share. */
#ifndef UCS_CONFIG_TYPES_H
#define UCS_CONFIG_TYPES_H

#include <ucs/sys/compiler_def.h>

#include <sys/socket.h>

/** From the most severe to the most verbose. UCX_LOG_LEVEL names the last one shown. */
typedef enum {
    UCS_LOG_LEVEL_FATAL,
    UCS_LOG_LEVEL_ERROR,
    UCS_LOG_LEVEL_WARN,
    UCS_LOG_LEVEL_DIAG,
    UCS_LOG_LEVEL_INFO,
    UCS_LOG_LEVEL_DEBUG,
    UCS_LOG_LEVEL_TRACE,
    UCS_LOG_LEVEL_TRACE_REQ,
    UCS_LOG_LEVEL_TRACE_DATA,
    UCS_LOG_LEVEL_TRACE_ASYNC,
    UCS_LOG_LEVEL_TRACE_FUNC,
    UCS_LOG_LEVEL_TRACE_POLL,
    UCS_LOG_LEVEL_LAST,
    UCS_LOG_LEVEL_PRINT
} ucs_log_level_t;

/** All modes are equivalent: events are handled inside progress calls. */
typedef enum {
    UCS_ASYNC_MODE_SIGNAL,
    UCS_ASYNC_MODE_THREAD,
    UCS_ASYNC_MODE_THREAD_SPINLOCK = UCS_ASYNC_MODE_THREAD,
    UCS_ASYNC_MODE_THREAD_MUTEX,
    UCS_ASYNC_MODE_POLL,
    UCS_ASYNC_MODE_LAST
} ucs_async_mode_t;

/** What to include when settings are printed. */
typedef enum {
    UCS_CONFIG_PRINT_CONFIG = UCS_BIT(0),         /**< A line `UCX_NAME=value` for each. */
    UCS_CONFIG_PRINT_HEADER = UCS_BIT(1),         /**< The title. */
    UCS_CONFIG_PRINT_DOC = UCS_BIT(2),            /**< Help and syntax, as comments. */
    UCS_CONFIG_PRINT_HIDDEN = UCS_BIT(3),         /**< No effect: no setting is hidden. */
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = UCS_BIT(4) /**< Comment out those left at the default. */
} ucs_config_print_flags_t;

/** An IPv4 or IPv6 address with a port. */
typedef struct ucs_sock_addr {
    const struct sockaddr *addr;
    socklen_t addrlen;
} ucs_sock_addr_t;

/** The source of a log message. */
typedef struct ucs_log_component_config {
    ucs_log_level_t log_level;
    char name[16];
    const char *file_filter;
} ucs_log_component_config_t;

#endif
