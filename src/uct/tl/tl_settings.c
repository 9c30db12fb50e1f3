#include <uct/tl/tl_settings.h>

static const ucs_setting_t settings[] = {
    {.name = "TLS",
     .type = &ucs_type_list,
     .offset = offsetof(uct_settings_t, tls),
     .default_text = "all",
     .help =
         "The transports that may be used, by their names or UCX's aliases. `ucx_info -d` lists "
         "them."},
    {.name = "NET_DEVICES",
     .type = &ucs_type_list,
     .offset = offsetof(uct_settings_t, net_devices),
     .default_text = "all",
     .help = "The network devices that may be used, such as eth0 or mlx5_0:1."},
    {.name = "KEEPALIVE_INTERVAL",
     .type = &ucs_type_time,
     .offset = offsetof(uct_settings_t, keepalive),
     .default_text = "20s",
     .help = "A peer that replies to no probe for this long is considered dead; a busy one is not. "
             "The minimum is 2s; 0 or inf sets no limit, except the kernel's own on TCP."},
    {}};

const ucs_setting_group_t uct_settings = {.settings = settings, .size = sizeof(uct_settings_t)};

uint64_t uct_get_keepalive_timeout(const ucs_config_t *config)
{
    uint64_t time = uct_get_settings(config)->keepalive;

    if (time == UCS_SETTING_AUTO)
        return 20 * UCS_SEC;
    return time == 0 ? UCS_TIME_NEVER : ucs_max(time, 2 * UCS_SEC);
}

bool uct_tl_is_allowed(const uct_tl_t *tl, const ucs_config_t *config)
{
    const char *list = uct_get_settings(config)->tls;

    /* A list that allows the invalid name "-" allows transports without naming them. */
    if (tl->opt_in && ucs_list_setting_allows(list, "-"))
        return false;

    const char *aliases = tl->aliases;
    for (char names[UCS_MAX_WORD]; ucs_get_next_word(&aliases, "|", names);) {
        if (ucs_list_setting_allows(list, names))
            return true;
    }
    return false;
}
