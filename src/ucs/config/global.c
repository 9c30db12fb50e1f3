#include <ucs/config/global.h>
#include <ucs/debug/log.h>
#include <ucs/profile/profile.h>
#include <ucs/stats/stats.h>

#include <limits.h>
#include <pthread.h>

typedef struct {
    unsigned log_level, profile_modes;
    const char *log_file, *profile_file, *stats_dest;
} global_values_t;

static const char *const log_levels[] = {"fatal", "error", "warn", "diag", "info",
                                         "debug", "trace", "req",  "data", "async",
                                         "func",  "poll",  nullptr};

static bool parse_profile_modes(const ucs_setting_t *, const char *text, void *value)
{
    unsigned modes = 0;

    for (char word[UCS_MAX_WORD]; ucs_get_next_word(&text, ", ", word);) {
        if (!strcasecmp(word, "accum"))
            modes |= UCS_PROFILE_SUMMARY;
        else if (!strcasecmp(word, "log"))
            modes |= UCS_PROFILE_TRACE;
        else
            return false;
    }
    *(unsigned *)value = modes;
    return true;
}

static const ucs_setting_type_t type_profile_modes = {.syntax = "accum, log, or both with a comma",
                                                      .parse = parse_profile_modes};

static const ucs_setting_t settings[] = {
    {.name = "LOG_LEVEL",
     .type = &ucs_type_choice,
     .offset = offsetof(global_values_t, log_level),
     .default_text = "warn",
     .help = "The most verbose level that is logged. info shows each endpoint's transport, and "
             "data each operation.",
     .choices = log_levels},
    {.name = "LOG_FILE",
     .type = &ucs_type_text,
     .offset = offsetof(global_values_t, log_file),
     .default_text = "",
     .help = "Where the log goes instead of standard error: stdout or a path, in which %p is the "
             "process id and %h the host."},
    {.name = "PROFILE_MODE",
     .type = &type_profile_modes,
     .offset = offsetof(global_values_t, profile_modes),
     .default_text = "",
     .help = "Times copies and callbacks. accum writes a summary at exit, and log a Chrome trace "
             "that Perfetto opens."},
    {.name = "PROFILE_FILE",
     .type = &ucs_type_text,
     .offset = offsetof(global_values_t, profile_file),
     .default_text = "",
     .help = "Where the profile goes, with %p and %h as in UCX_LOG_FILE. If empty, a trace goes to "
             "ferrule_%h_%p.json and a summary to standard error."},
    {.name = "STATS_DEST",
     .type = &ucs_type_text,
     .offset = offsetof(global_values_t, stats_dest),
     .default_text = "",
     .help = "Counts each endpoint's operations and writes them, when it closes, to stdout, stderr "
             "or file:PATH."},
    {}};

const ucs_setting_group_t ucs_global_settings = {.settings = settings,
                                                 .size = sizeof(global_values_t)};

/* Other threads read these values with no lock, so each is written only when it changes. */
ucs_status_t ucs_global_apply(const ucs_config_t *config)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static char log_file[PATH_MAX];
    const global_values_t *values = ucs_config_get_values(config, &ucs_global_settings);
    ucs_status_t status = UCS_OK;

    pthread_mutex_lock(&lock);
    if (ucs_log_component.log_level != values->log_level)
        ucs_log_component.log_level = values->log_level;
    if (strcmp(log_file, values->log_file) != 0 &&
        (status = ucs_log_set_file(values->log_file)) == UCS_OK)
        snprintf(log_file, sizeof(log_file), "%s", values->log_file);
    if (status == UCS_OK)
        status = ucs_profile_configure(values->profile_modes, values->profile_file);
    if (status == UCS_OK)
        status = ucs_stats_configure(values->stats_dest);
    pthread_mutex_unlock(&lock);
    return status;
}
