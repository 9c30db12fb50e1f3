/* The transports that are built in. */
#pragma once

#include <uct/tl/conn.h>

constexpr int UCT_MAX_TRANSPORTS = 8;

/* In order of preference, and terminated by nullptr. */
extern const uct_tl_t *const uct_transports[];

/* Reads the process-wide settings, those of all transports, and extra_group unless nullptr. */
ucs_status_t uct_read_settings(const ucs_setting_group_t *extra_group, const char *prefix,
                               const char *filename, ucs_config_t **config_p);
