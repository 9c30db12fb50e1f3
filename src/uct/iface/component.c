/* Components, memory domains, their devices, and settings. */
#include <ucs/config/global.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>
#include <uct/iface/md.h>
#include <uct/transports.h>

#include <stdlib.h>

constexpr unsigned MAX_MD_COUNT = 256;

const char *uct_device_type_names[] = {"network", "intra-node", "accelerator", "loopback"};

ucs_status_t uct_query_components(uct_component_h **components_p, unsigned *num_components_p)
{
    uct_component_h *components = calloc(UCT_MAX_TRANSPORTS, sizeof(uct_component_h));
    if (!components)
        return ucs_fail_errno("listing components");

    unsigned count = 0;
    for (; uct_transports[count]; count++)
        components[count] = (uct_component_h)uct_transports[count];
    *components_p = components;
    *num_components_p = count;
    return UCS_OK;
}

void uct_release_component_list(uct_component_h *components)
{
    free(components);
}

typedef struct {
    const uct_tl_t *tl;
    uct_tl_resource_desc_t *resources; /* the caller frees it */
    unsigned count;
    ucs_status_t status;
} device_list_t;

static void append_device(const char *device, void *arg)
{
    static const uct_device_type_t types[] = {[UCT_REACH_SELF] = UCT_DEVICE_TYPE_SELF,
                                              [UCT_REACH_HOST] = UCT_DEVICE_TYPE_SHM,
                                              [UCT_REACH_NETWORK] = UCT_DEVICE_TYPE_NET};
    device_list_t *list = arg;

    uct_tl_resource_desc_t *resources =
        reallocarray(list->resources, list->count + 1, sizeof(*resources));
    if (!resources) {
        list->status = ucs_fail_errno("listing devices");
        return;
    }
    list->resources = resources;

    uct_tl_resource_desc_t *resource = &resources[list->count++];
    *resource = (uct_tl_resource_desc_t){.dev_type = types[list->tl->reach],
                                         .sys_device = UCS_SYS_DEVICE_ID_UNKNOWN};
    snprintf(resource->tl_name, sizeof(resource->tl_name), "%s", list->tl->name);
    snprintf(resource->dev_name, sizeof(resource->dev_name), "%s", device);
}

/* The memory domain with `index` 0 has the name of `tl`; the others add their index. */
static void format_md_name(const uct_tl_t *tl, unsigned index, char name[UCT_MD_NAME_MAX])
{
    snprintf(name, UCT_MD_NAME_MAX, index ? "%s.%u" : "%s", tl->name, index);
}

ucs_status_t uct_component_query(uct_component_h component, uct_component_attr_t *attr)
{
    const uct_tl_t *tl = uct_component_get_tl(component);
    device_list_t list = {.tl = tl};
    ucs_config_t *config;

    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_NAME)
        snprintf(attr->name, sizeof(attr->name), "%s", tl->name);
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_FLAGS)
        attr->flags = tl->reach == UCT_REACH_NETWORK ? 0 : UCT_COMPONENT_FLAG_RKEY_PTR;
    if (!(attr->field_mask &
          (UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT | UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES)))
        return UCS_OK;

    ucs_status_t status = uct_config_copy(nullptr, &config);
    if (status != UCS_OK)
        return status;
    tl->list_devices(config, append_device, &list);
    ucs_config_release(config);
    free(list.resources);

    unsigned count = ucs_min(list.count, tl->open_domain ? MAX_MD_COUNT : 1);
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT)
        attr->md_resource_count = count;
    for (unsigned i = 0; i < count && (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES);
         i++)
        format_md_name(tl, i, attr->md_resources[i].md_name);
    return list.status;
}

ucs_status_t uct_md_config_read(uct_component_h, const char *env_prefix, const char *filename,
                                uct_md_config_t **config_p)
{
    return uct_read_settings(nullptr, env_prefix, filename, (ucs_config_t **)config_p);
}

ucs_status_t uct_md_iface_config_read(uct_md_h md, const char *tl_name, const char *env_prefix,
                                      const char *filename, uct_iface_config_t **config_p)
{
    if (tl_name && !uct_md_check_tl_name(md, tl_name, __func__))
        return UCS_ERR_NO_DEVICE;
    return uct_read_settings(nullptr, env_prefix, filename, (ucs_config_t **)config_p);
}

ucs_status_t uct_config_get(void *config, const char *name, char *value, size_t max)
{
    const char *text = ucs_config_get(config, name);
    if (!text)
        return UCS_ERR_NO_ELEM;
    return (size_t)snprintf(value, max, "%s", text) < max ? UCS_OK : UCS_ERR_BUFFER_TOO_SMALL;
}

ucs_status_t uct_config_modify(void *config, const char *name, const char *value)
{
    return ucs_config_set(config, name, value);
}

void uct_config_release(void *config)
{
    ucs_config_release(config);
}

ucs_status_t uct_config_copy(const void *config, ucs_config_t **copy_p)
{
    if (!config)
        return uct_read_settings(nullptr, nullptr, nullptr, copy_p);

    ucs_status_t status = ucs_global_apply(config);
    return status == UCS_OK ? ucs_config_clone(config, copy_p) : status;
}

bool uct_md_check_tl_name(const uct_md_t *md, const char *tl_name, const char *caller)
{
    const char *aliases = md->tl->aliases;

    for (char alias[UCS_MAX_WORD]; ucs_get_next_word(&aliases, " |", alias);) {
        if (!strcasecmp(tl_name, alias))
            return true;
    }
    ucs_error("%s: memory domain %s has no transport \"%s\"; uct_md_query_tl_resources lists them",
              caller, md->tl->name, tl_name);
    return false;
}

ucs_status_t uct_md_reject_inherited(void)
{
    return ucs_fail(UCS_ERR_INVALID_PARAM,
                    "the memory domain is from before a fork; open one in the child");
}

/* Checks `md_name`. For a transport with RDMA, opens the domain of the device with that name. */
static ucs_status_t open_domain(uct_md_t *md, const char *md_name)
{
    const uct_tl_t *tl = md->tl;
    device_list_t list = {.tl = tl};
    char name[UCT_MD_NAME_MAX];

    if (tl->open_domain)
        tl->list_devices(md->config, append_device, &list);
    else if (!strcmp(md_name, tl->name))
        return UCS_OK;
    for (unsigned i = 0; i < list.count; i++) {
        format_md_name(tl, i, name);
        if (!strcmp(name, md_name))
            memcpy(md->device, list.resources[i].dev_name, sizeof(md->device));
    }
    free(list.resources);
    if (list.status != UCS_OK)
        return list.status;
    if (tl->open_domain && *md->device)
        return tl->open_domain(md->config, md->device, &md->domain);
    return ucs_fail(UCS_ERR_NO_DEVICE,
                    "uct_md_open: component %s has no memory domain \"%s\"; "
                    "uct_component_query lists them",
                    tl->name, md_name);
}

ucs_status_t uct_md_open(uct_component_h component, const char *md_name,
                         const uct_md_config_t *config, uct_md_h *md_p)
{
    const uct_tl_t *tl = uct_component_get_tl(component);
    uct_md_t *md = malloc(sizeof(*md));
    if (!md)
        return ucs_fail_errno("opening a memory domain");
    *md = (uct_md_t){.tl = tl, .fork_generation = ucs_get_fork_generation()};
    uct_region_set_init(&md->region_set, uct_md_get_region_table());

    ucs_status_t status = uct_config_copy(config, &md->config);
    if (status == UCS_OK && (status = open_domain(md, md_name ? md_name : "")) != UCS_OK)
        ucs_config_release(md->config);
    if (status == UCS_OK)
        *md_p = md;
    else
        free(md);
    return status;
}

void uct_md_close(uct_md_h md)
{
    if (uct_md_is_inherited(md))
        return;

    uct_region_set_cleanup(&md->region_set);
    if (md->domain)
        md->domain->close(md->domain);
    ucs_config_release(md->config);
    free(md);
}

ucs_status_t uct_md_query(uct_md_h md, uct_md_attr_t *attr)
{
    const uint64_t host = UCS_BIT(UCS_MEMORY_TYPE_HOST);

    *attr = (uct_md_attr_t){
        .cap = {.max_alloc = UCT_MAX_LENGTH,
                .max_reg = UCT_MAX_LENGTH,
                .flags = UCT_MD_FLAG_ALLOC | UCT_MD_FLAG_FIXED | UCT_MD_FLAG_REG |
                         UCT_MD_FLAG_NEED_RKEY | (md->domain ? UCT_MD_FLAG_NEED_MEMH : 0) |
                         (md->tl->reach == UCT_REACH_NETWORK ? 0 : UCT_MD_FLAG_RKEY_PTR),
                .reg_mem_types = host,
                .alloc_mem_types = host,
                .access_mem_types = host},
        .rkey_packed_size = UCT_MD_PACKED_KEY_SIZE};
    snprintf(attr->component_name, sizeof(attr->component_name), "%s", md->tl->name);
    memset(&attr->local_cpus, 0xff, sizeof(attr->local_cpus));
    return UCS_OK;
}

ucs_status_t uct_md_query_tl_resources(uct_md_h md, uct_tl_resource_desc_t **resources_p,
                                       unsigned *num_resources_p)
{
    device_list_t list = {.tl = md->tl};

    if (md->domain)
        append_device(md->device, &list);
    else
        md->tl->list_devices(md->config, append_device, &list);
    if (list.status != UCS_OK) {
        free(list.resources);
        return list.status;
    }
    *resources_p = list.resources;
    *num_resources_p = list.count;
    return UCS_OK;
}

void uct_release_tl_resource_list(uct_tl_resource_desc_t *resources)
{
    free(resources);
}
