/* ucx_info -d */
#include <tools/common/check.h>
#include <tools/common/tool_device.h>
#include <tools/info/info.h>
#include <ucs/sys/base.h>

static void print_limit(const char *operation, uint64_t supported, size_t limit)
{
    if (!supported)
        return;
    if (limit >= UINT32_MAX)
        printf("# %20s: unlimited\n", operation);
    else if (limit >= UCS_KIB && limit % UCS_KIB == 0)
        printf("# %20s: <= %zuK\n", operation, limit / UCS_KIB);
    else
        printf("# %20s: <= %zu\n", operation, limit);
}

static void print_atomics(const char *title, uint64_t ops32, uint64_t ops64)
{
    static const char *const names[] = {"add", "and", "or", "xor", "swap", "cswap"};
    const char *separator = "";

    if (!(ops32 | ops64))
        return;
    printf("# %20s:", title);
    for (size_t op = 0; op < ucs_array_size(names); op++) {
        if ((ops32 | ops64) & UCS_BIT(op)) {
            printf("%s %s%s", separator, names[op],
                   !(ops32 & UCS_BIT(op))   ? " (64 bits only)"
                   : !(ops64 & UCS_BIT(op)) ? " (32 bits only)"
                                            : "");
            separator = ",";
        }
    }
    putchar('\n');
}

static void print_capabilities(const uct_iface_attr_t *attr)
{
    uint64_t flags = attr->cap.flags;

    printf("# %20s: %.0f MB/sec\n", "typical bandwidth",
           (attr->bandwidth.dedicated + attr->bandwidth.shared) / UCS_MIB);
    printf("# %20s: %.0f nsec\n", "typical latency", attr->latency.c * 1e9);
    print_limit("am_short", flags & UCT_IFACE_FLAG_AM_SHORT, attr->cap.am.max_short);
    print_limit("am_bcopy", flags & UCT_IFACE_FLAG_AM_BCOPY, attr->cap.am.max_bcopy);
    print_limit("am_zcopy", flags & UCT_IFACE_FLAG_AM_ZCOPY, attr->cap.am.max_zcopy);
    print_limit("put_short", flags & UCT_IFACE_FLAG_PUT_SHORT, attr->cap.put.max_short);
    print_limit("put_bcopy", flags & UCT_IFACE_FLAG_PUT_BCOPY, attr->cap.put.max_bcopy);
    print_limit("put_zcopy", flags & UCT_IFACE_FLAG_PUT_ZCOPY, attr->cap.put.max_zcopy);
    print_limit("get_short", flags & UCT_IFACE_FLAG_GET_SHORT, attr->cap.get.max_short);
    print_limit("get_bcopy", flags & UCT_IFACE_FLAG_GET_BCOPY, attr->cap.get.max_bcopy);
    print_limit("get_zcopy", flags & UCT_IFACE_FLAG_GET_ZCOPY, attr->cap.get.max_zcopy);
    print_atomics("posted atomics", attr->cap.atomic32.op_flags, attr->cap.atomic64.op_flags);
    print_atomics("fetching atomics", attr->cap.atomic32.fop_flags, attr->cap.atomic64.fop_flags);
}

static unsigned printed_device_count;

static bool print_device(const tool_device_t *device, const void *transport)
{
    static const char *const types[] = {[UCT_DEVICE_TYPE_NET] = "network",
                                        [UCT_DEVICE_TYPE_SHM] = "intra-node",
                                        [UCT_DEVICE_TYPE_ACC] = "accelerator",
                                        [UCT_DEVICE_TYPE_SELF] = "loopback"};
    const uct_tl_resource_desc_t *resource = &device->resource;
    tool_iface_t iface;

    if (transport && !tool_device_has_transport(device, transport))
        return false;
    printf("#\n# %14s: %s\n# %14s: %s\n# %14s: %s\n#\n", "Transport", resource->tl_name, "Device",
           resource->dev_name, "Type", types[resource->dev_type]);
    ucs_status_t status = tool_iface_open(device, &iface);
    if (status == UCS_OK)
        print_capabilities(&iface.attr);
    else
        printf("# %20s: %s\n", "cannot be opened", ucs_status_string(status));
    tool_iface_close(&iface);
    printed_device_count++;
    return false;
}

void info_print_devices(const char *transport)
{
    tool_device_t device;

    tool_find_device(print_device, transport, &device);
    if (transport && !printed_device_count)
        errx(1, "-t '%s': the transport has no device on this host; -d lists all devices",
             transport);
}
