#include <tools/common/check.h>
#include <tools/common/tool_device.h>
#include <ucp/api/ucp.h>

#include <string.h>

typedef bool (*device_filter_t)(const tool_device_t *device, const void *arg);

static bool search_domain(const char *name, device_filter_t filter, const void *arg,
                          tool_device_t *device)
{
    uct_tl_resource_desc_t *resources;
    uct_md_config_t *config;
    unsigned count;
    bool is_found = false;

    tool_check_status(uct_md_config_read(device->component, nullptr, nullptr, &config),
                      "reading the settings");
    ucs_status_t status = uct_md_open(device->component, name, config, &device->md);
    uct_config_release(config);
    if (status != UCS_OK)
        return false;

    tool_check_status(uct_md_query_tl_resources(device->md, &resources, &count), "listing devices");
    for (unsigned i = 0; i < count && !is_found; i++) {
        device->resource = resources[i];
        is_found = filter(device, arg);
    }
    uct_release_tl_resource_list(resources);
    if (!is_found)
        uct_md_close(device->md);
    return is_found;
}

static bool search_component(device_filter_t filter, const void *arg, tool_device_t *device)
{
    uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};

    tool_check_status(uct_component_query(device->component, &attr), "uct_component_query");
    uct_md_resource_desc_t domains[attr.md_resource_count + 1];
    attr.field_mask |= UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    attr.md_resources = domains;
    tool_check_status(uct_component_query(device->component, &attr), "uct_component_query");

    for (unsigned i = 0; i < attr.md_resource_count; i++) {
        if (search_domain(domains[i].md_name, filter, arg, device))
            return true;
    }
    return false;
}

/* The layout of UCT's structs differs between UCX releases, and only libucp reports the version. */
static void check_version(void)
{
    unsigned major, minor, release;

    ucp_get_version(&major, &minor, &release);
    if (major != UCP_API_MAJOR || minor != UCP_API_MINOR)
        errx(1, "UCT differs between releases: this program needs %d.%d, and UCX %u.%u is loaded",
             UCP_API_MAJOR, UCP_API_MINOR, major, minor);
}

bool tool_find_device(device_filter_t filter, const void *arg, tool_device_t *device)
{
    uct_component_h *components;
    unsigned count;
    bool is_found = false;

    check_version();
    tool_check_status(uct_query_components(&components, &count), "uct_query_components");
    for (unsigned i = 0; i < count && !is_found; i++) {
        device->component = components[i];
        is_found = search_component(filter, arg, device);
    }
    uct_release_component_list(components);
    return is_found;
}

bool tool_device_has_transport(const tool_device_t *device, const char *transport)
{
    static const char *const aliases[] = {"shm", "mm", "posix", "sysv", "cma", nullptr};
    const char *name = device->resource.tl_name;

    for (const char *const *alias = aliases; *alias && !strcmp(name, "sm"); alias++) {
        if (!strcasecmp(transport, *alias))
            return true;
    }
    return !strcasecmp(transport, name);
}

ucs_status_t tool_iface_open(const tool_device_t *device, tool_iface_t *iface)
{
    uct_iface_params_t params = {.field_mask =
                                     UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
                                 .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
                                 .mode.device = {.tl_name = device->resource.tl_name,
                                                 .dev_name = device->resource.dev_name}};
    uct_iface_config_t *config;

    *iface = (tool_iface_t){};
    tool_check_status(uct_md_query(device->md, &iface->md_attr), "uct_md_query");
    tool_check_status(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &iface->async),
                      "ucs_async_context_create");
    tool_check_status(uct_worker_create(iface->async, UCS_THREAD_MODE_SINGLE, &iface->worker),
                      "uct_worker_create");
    tool_check_status(
        uct_md_iface_config_read(device->md, device->resource.tl_name, nullptr, nullptr, &config),
        "reading the settings");
    ucs_status_t status = uct_iface_open(device->md, iface->worker, &params, config, &iface->iface);
    uct_config_release(config);
    return status == UCS_OK ? uct_iface_query(iface->iface, &iface->attr) : status;
}

void tool_iface_close(tool_iface_t *iface)
{
    if (iface->iface)
        uct_iface_close(iface->iface);
    uct_worker_destroy(iface->worker);
    ucs_async_context_destroy(iface->async);
}
