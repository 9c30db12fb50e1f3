/* UCP's settings, and the ucp_config_* calls, which cover the settings of all layers. */
#include <ucp/core/context.h>
#include <ucs/debug/log.h>
#include <uct/tl/tl_settings.h>

static const ucs_setting_t settings[] = {
    {.name = "RNDV_THRESH",
     .type = &ucs_type_size_pair,
     .offset = offsetof(ucp_settings_t, rndv_thresh),
     .default_text = "auto",
     .help = "From this size on, a tagged or active message uses the rendezvous protocol."},
    {.name = "MAX_UNEXPECTED",
     .type = &ucs_type_size,
     .offset = offsetof(ucp_settings_t, max_unexpected),
     .default_text = "auto",
     .help = "The memory limit of a worker for unexpected messages; above it, senders are paused. "
             "auto is a quarter of memory."},
    {}};

const ucs_setting_group_t ucp_settings = {.settings = settings, .size = sizeof(ucp_settings_t)};

ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p)
{
    return uct_read_settings(&ucp_settings, env_prefix, filename, (ucs_config_t **)config_p);
}

ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value)
{
    if (!name || !value)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "ucp_config_modify: `name` or `value` is NULL");

    ucs_status_t status = ucs_config_set((ucs_config_t *)config, name, value);
    if (status != UCS_ERR_NO_ELEM)
        return status;
    ucs_config_hint((ucs_config_t *)config, name);
    return UCS_OK;
}

void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t flags)
{
    ucs_config_print((const ucs_config_t *)config, stream, title, flags);
}

void ucp_config_release(ucp_config_t *config)
{
    ucs_config_release((ucs_config_t *)config);
}
