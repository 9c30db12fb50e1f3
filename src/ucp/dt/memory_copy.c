/* A local copy between any two types of memory. */
#include <ucp/api/ucpx.h>
#include <ucp/dt/dt_iter.h>
#include <ucs/arch/copy.h>

ucs_status_t ucpx_memory_copy(void *target, const void *source, size_t length)
{
    const ucp_request_param_t detect = {};
    ucp_dt_iter_t to, from;

    if (!uct_gpu_has_driver() && !uct_gpu_load_drivers()) {
        ucs_copy(target, source, length);
        return UCS_OK;
    }

    ucs_status_t status = ucp_dt_iter_init(&from, UCP_PACK, source, length, &detect);
    if (status != UCS_OK)
        return status;
    if ((status = ucp_dt_iter_init(&to, UCP_UNPACK, target, length, &detect)) == UCS_OK) {
        status = ucp_dt_iter_copy(&to, &from);
        status = ucs_first_error(status, ucp_dt_iter_finish(&to));
    }
    return ucs_first_error(status, ucp_dt_iter_finish(&from));
}
