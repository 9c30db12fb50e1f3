// Links CUDA's static runtime, which has not loaded the driver yet when ucp_init runs.
#include <ucp/api/ucp.h>

int main(int argc, char **)
{
    ucp_params_t params = {UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG};
    ucp_context_attr_t attr = {UCP_ATTR_FIELD_MEMORY_TYPES};
    ucp_context_h context;

    if (ucp_init(&params, NULL, &context) != UCS_OK || ucp_context_query(context, &attr) != UCS_OK)
        return 2;
    return argc > 1 ? cudaSetDevice(0) : !(attr.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
}
