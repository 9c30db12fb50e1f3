/* The settings that choose transports and devices. */
#pragma once

#include <uct/tl/conn.h>

typedef struct {
    const char *tls, *net_devices;
    uint64_t keepalive;
} uct_settings_t;

extern const ucs_setting_group_t uct_settings;

static inline const uct_settings_t *uct_get_settings(const ucs_config_t *config)
{
    return (const uct_settings_t *)ucs_config_get_values(config, &uct_settings);
}

/* UCX_KEEPALIVE_INTERVAL in nanoseconds, or UCS_TIME_NEVER. */
uint64_t uct_get_keepalive_timeout(const ucs_config_t *config);

/* Whether UCX_TLS allows `tl`. */
bool uct_tl_is_allowed(const uct_tl_t *tl, const ucs_config_t *config);
