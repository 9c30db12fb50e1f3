/* UCT device enumeration and interface setup, shared by ucx_info and ucx_perftest. */
#ifndef TOOL_DEVICE_H
#define TOOL_DEVICE_H

#include <uct/api/uct.h>

typedef struct {
    uct_component_h component;
    uct_md_h md;
    uct_tl_resource_desc_t resource;
} tool_device_t;

/* Calls `filter` on each device until it returns true. On a match, fills `device` and returns true;
 * the caller closes `device->md`. */
bool tool_find_device(bool (*filter)(const tool_device_t *device, const void *arg), const void *arg,
                      tool_device_t *device);

/* Whether `device` belongs to `transport`. UCX's shared memory transport names all match `sm`. */
bool tool_device_has_transport(const tool_device_t *device, const char *transport);

typedef struct {
    ucs_async_context_t *async;
    uct_worker_h worker;
    uct_iface_h iface;
    uct_iface_attr_t attr;
    uct_md_attr_t md_attr;
} tool_iface_t;

/* The caller must call tool_iface_close() even if this call fails. */
ucs_status_t tool_iface_open(const tool_device_t *device, tool_iface_t *iface);
void tool_iface_close(tool_iface_t *iface);

#endif
