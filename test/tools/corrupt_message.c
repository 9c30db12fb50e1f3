/* Interposes ucp_tag_send_nbx, and flips one bit of the 50th nonempty message. */
#include <ucp/api/ucp.h>

#include <dlfcn.h>

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    static unsigned message_count;
    typeof(ucp_tag_send_nbx) *real_send = dlsym(RTLD_NEXT, "ucp_tag_send_nbx");

    if (count && ++message_count == 50)
        ((char *)buffer)[count - 1] ^= 1;
    return real_send(ep, buffer, count, tag, param);
}
