#include <ucs/config/global.h>
#include <uct/dgram/udp.h>
#include <uct/ib/ib_transports.h>
#include <uct/self/self.h>
#include <uct/sm/sm.h>
#include <uct/tcp/tcp.h>
#include <uct/tl/tl_settings.h>
#include <uct/transports.h>

/* clang-format off */
const uct_tl_t *const uct_transports[] = {
    &uct_self_tl,
    &uct_sm_tl,
#if HAVE_VERBS
    &uct_rc_mlx5_tl,
    &uct_rc_verbs_tl,
    &uct_ud_verbs_tl,
#endif
    &uct_tcp_tl,
    &uct_udp_tl,
    nullptr,
};
/* clang-format on */

static_assert(ucs_array_size(uct_transports) <= UCT_MAX_TRANSPORTS + 1, "raise UCT_MAX_TRANSPORTS");

static size_t add_setting_group(const ucs_setting_group_t **groups, size_t count,
                                const ucs_setting_group_t *group)
{
    for (size_t i = 0; i < count; i++) {
        if (groups[i] == group) /* transports may share a group */
            return count;
    }
    groups[count] = group;
    return count + (group != nullptr);
}

ucs_status_t uct_read_settings(const ucs_setting_group_t *extra_group, const char *prefix,
                               const char *filename, ucs_config_t **config_p)
{
    const ucs_setting_group_t *groups[UCT_MAX_TRANSPORTS + 3] = {&ucs_global_settings,
                                                                 &uct_settings};
    size_t count = add_setting_group(groups, 2, extra_group);
    for (const uct_tl_t *const *tl = uct_transports; *tl; tl++)
        count = add_setting_group(groups, count, (*tl)->settings);

    ucs_config_t *config;
    ucs_status_t status = ucs_config_read(groups, count, prefix, filename, &config);
    if (status != UCS_OK)
        return status;
    if ((status = ucs_global_apply(config)) != UCS_OK) {
        ucs_config_release(config);
        return status;
    }
    ucs_config_hint_environment(config);
    *config_p = config;
    return UCS_OK;
}
