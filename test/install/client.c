/* Uses each installed library. */
#include <ucp/api/ucpx.h>
#include <uct/api/uct.h>

int main(void)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    uct_component_h *components;
    ucp_context_h context;
    unsigned count;

    if (ucp_init(&params, NULL, &context) != UCS_OK ||
        uct_query_components(&components, &count) != UCS_OK)
        return 1;
    uct_release_component_list(components);
    ucp_cleanup(context);
    return puts(ucs_status_string(UCS_OK)) < 0;
}
