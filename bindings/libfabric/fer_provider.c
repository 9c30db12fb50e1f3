/* The provider's entry point and its fabric. */
#include "fer_provider.h"

#include <stdio.h>

ssize_t fer_return_enosys(void)
{
    return -FI_ENOSYS;
}

int fer_convert_status(ucs_status_t status)
{
    switch (status) {
    case UCS_OK:
        return 0;
    case UCS_ERR_NO_RESOURCE:
        return -FI_EAGAIN;
    case UCS_ERR_NO_MEMORY:
        return -FI_ENOMEM;
    case UCS_ERR_NO_MESSAGE:
        return -FI_ENOMSG;
    case UCS_ERR_MESSAGE_TRUNCATED:
        return -FI_ETRUNC;
    case UCS_ERR_CANCELED:
        return -FI_ECANCELED;
    case UCS_ERR_INVALID_PARAM:
        return -FI_EINVAL;
    case UCS_ERR_INVALID_ADDR:
    case UCS_ERR_OUT_OF_RANGE:
        return -FI_EACCES;
    case UCS_ERR_EXCEEDS_LIMIT:
        return -FI_EMSGSIZE;
    case UCS_ERR_UNSUPPORTED:
        return -FI_EOPNOTSUPP;
    case UCS_ERR_NO_DEVICE:
        return -FI_ENODEV;
    case UCS_ERR_UNREACHABLE:
        return -FI_EHOSTUNREACH;
    case UCS_ERR_CONNECTION_RESET:
        return -FI_ECONNRESET;
    case UCS_ERR_TIMED_OUT:
    case UCS_ERR_ENDPOINT_TIMEOUT:
        return -FI_ETIMEDOUT;
    default:
        return -FI_EIO;
    }
}

const char *fer_format_error(int prov_errno, char *buffer, size_t length)
{
    const char *text = ucs_status_string((ucs_status_t)prov_errno);

    if (!buffer || length == 0)
        return text;
    snprintf(buffer, length, "%s", text);
    return buffer;
}

int fer_copy_out(void *target, size_t *size_p, const void *source, size_t size)
{
    size_t capacity = *size_p;

    if (capacity > 0)
        memcpy(target, source, ucs_min(capacity, size));
    *size_p = size;
    return capacity < size ? -FI_ETOOSMALL : 0;
}

size_t fer_get_name_size(void)
{
    size_t size = FI_NAME_MAX;

    fi_param_get(&fer_provider, "name_size", &size);
    if (size >= UCPX_BRIEF_ADDRESS_MIN && size <= FER_MAX_NAME_SIZE)
        return size;
    FI_WARN(&fer_provider, FI_LOG_CORE, "FI_FERRULE_NAME_SIZE is %zu; use %d to %zu\n", size,
            UCPX_BRIEF_ADDRESS_MIN, FER_MAX_NAME_SIZE);
    return 0;
}

static int try_wait(struct fid_fabric *, struct fid **fids, int count)
{
    for (int i = 0; i < count; i++) {
        size_t fid_class = fids[i]->fclass;
        if (fid_class != FI_CLASS_CQ && fid_class != FI_CLASS_CNTR && fid_class != FI_CLASS_EQ)
            return -FI_EINVAL;
        if ((fid_class == FI_CLASS_CQ &&
             !fer_cq_try_arm(ucs_container_of(fids[i], fer_cq_t, fid.fid))) ||
            (fid_class == FI_CLASS_CNTR &&
             !fer_counter_try_arm(ucs_container_of(fids[i], fer_counter_t, fid.fid))))
            return -FI_EAGAIN;
    }
    return 0;
}

static int close_fabric(struct fid *fid)
{
    fer_fabric_t *fabric = ucs_container_of(fid, fer_fabric_t, fid.fid);

    if (fabric->refcount > 0)
        return fer_fail(FI_EBUSY, "the fabric has %zu open objects; close them first\n",
                        (size_t)fabric->refcount);
    free(fabric);
    return 0;
}

static struct fi_ops fabric_fid_ops = FER_FID_OPS(close_fabric, FER_UNSUPPORTED, FER_UNSUPPORTED);

static struct fi_ops_fabric fabric_ops = {
    .size = sizeof(fabric_ops),
    .domain = fer_domain_open,
    .passive_ep = FER_UNSUPPORTED,
    .eq_open = fer_eq_open,
    .wait_open = FER_UNSUPPORTED,
    .trywait = try_wait,
};

static int open_fabric(struct fi_fabric_attr *, struct fid_fabric **fabric_p, void *context)
{
    fer_fabric_t *fabric = calloc(1, sizeof(*fabric));

    if (!fabric)
        return -FI_ENOMEM;
    fabric->fid = (struct fid_fabric){
        .fid = {.fclass = FI_CLASS_FABRIC, .context = context, .ops = &fabric_fid_ops},
        .ops = &fabric_ops};
    *fabric_p = &fabric->fid;
    return 0;
}

struct fi_provider fer_provider = {
    .version = FI_VERSION(0, 1), .name = "ferrule", .getinfo = fer_getinfo, .fabric = open_fabric};

/* NOLINTNEXTLINE(misc-use-internal-linkage): libfabric finds it with dlsym */
struct fi_provider *fi_prov_ini(void);

FI_EXT_INI
{
    /* libfabric skips a provider whose `fi_version` is lower than the application's API version, so
     * report the version of the loaded library, which may be newer than the headers. */
    fer_provider.fi_version = fi_version();
    fi_param_define(&fer_provider, "name_size", FI_PARAM_SIZE_T,
                    "Bytes in an endpoint's name, the same in all processes. A longer name has "
                    "space for more transports (default: %d)",
                    FI_NAME_MAX);
    return &fer_provider;
}
