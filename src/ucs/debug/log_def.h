/** @file
 * Log output and log handlers. */
#ifndef UCS_LOG_DEF_H_
#define UCS_LOG_DEF_H_

#include <ucs/config/types.h>

#include <stdarg.h>

BEGIN_C_DECLS

typedef enum {
    UCS_LOG_FUNC_RC_STOP,    /**< The message is handled. */
    UCS_LOG_FUNC_RC_CONTINUE /**< Pass it to the handler pushed before, and last to the log file. */
} ucs_log_func_rc_t;

typedef ucs_log_func_rc_t (*ucs_log_func_t)(const char *file, unsigned line, const char *function,
                                            ucs_log_level_t level,
                                            const ucs_log_component_config_t *component,
                                            const char *format, va_list args);

extern const char *ucs_log_level_names[];

/** Logs one line, at any log level. @param file,line,function Source location. @param level
 * Severity. @param component Passed to handlers. @param format,... As for printf. */
void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *component, const char *format, ...)
    UCS_F_PRINTF(6, 7);

/** Pushes a handler, which gets later messages first; up to 32 are called. libucp and libuct have
 * separate logs, which it does not get. @param handler Callback. */
void ucs_log_push_handler(ucs_log_func_t handler);

/** Removes the handler that was pushed last. */
void ucs_log_pop_handler(void);

END_C_DECLS

#endif
