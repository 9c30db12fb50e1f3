#include <ucs/async/async_fwd.h>
#include <ucs/debug/log.h>

#include <stdlib.h>

struct ucs_async_context {
    ucs_async_mode_t mode;
};

ucs_status_t ucs_async_context_create(ucs_async_mode_t mode, ucs_async_context_t **async_p)
{
    if ((unsigned)mode >= UCS_ASYNC_MODE_LAST)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucs_async_context_create: mode %u is unknown; use a UCS_ASYNC_MODE_ value",
                        mode);

    ucs_async_context_t *async = malloc(sizeof(*async));
    if (!async)
        return ucs_fail_errno("creating an event context");
    async->mode = mode;
    *async_p = async;
    return UCS_OK;
}

void ucs_async_context_destroy(ucs_async_context_t *async)
{
    free(async);
}
