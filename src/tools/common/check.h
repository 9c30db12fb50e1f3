#ifndef TOOL_CHECK_H
#define TOOL_CHECK_H

#include <ucs/type/status.h>

#include <err.h>

/* Exits with a message that names `call` unless `status` is UCS_OK. */
static inline void tool_check_status(ucs_status_t status, const char *call)
{
    if (status != UCS_OK)
        errx(1, "%s failed: %s", call, ucs_status_string(status));
}

#endif
