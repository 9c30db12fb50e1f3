/* The settings that act on the whole process: logging, profiling and counters. */
#pragma once

#include <ucs/config/config.h>

extern const ucs_setting_group_t ucs_global_settings;

/* Applies the values of ucs_global_settings, which `config` must contain. */
ucs_status_t ucs_global_apply(const ucs_config_t *config);
