/* Puts a string into registered memory and notifies the target with an active message, over the
 * transport in argv[1]: uct_notify sm. The interface connects to itself. Two processes would
 * exchange the two addresses, the packed key and the buffer's address out of band. */
#include <uct/api/uct.h>

#include <stdlib.h>
#include <string.h>

enum {
    TEXT_READY = 1
};

static void check_status(ucs_status_t status, const char *action)
{
    if (status != UCS_OK) {
        fprintf(stderr, "%s: %s\n", action, ucs_status_string(status));
        exit(1);
    }
}

static uct_component_h find_component(const char *name)
{
    uct_component_h *components, found = NULL;
    unsigned count;

    check_status(uct_query_components(&components, &count), "listing components");
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        check_status(uct_component_query(components[i], &attr), "querying a component");
        if (strcmp(attr.name, name) == 0)
            found = components[i];
    }
    uct_release_component_list(components);
    check_status(found ? UCS_OK : UCS_ERR_NO_DEVICE, name);
    return found;
}

static uct_iface_h open_first_device(uct_md_h md, uct_worker_h worker)
{
    uct_tl_resource_desc_t *resources;
    uct_iface_config_t *config;
    uct_iface_h iface;
    unsigned count;

    check_status(uct_md_query_tl_resources(md, &resources, &count), "listing devices");
    check_status(count > 0 ? UCS_OK : UCS_ERR_NO_DEVICE, "finding a device");
    uct_iface_params_t params = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {.tl_name = resources->tl_name, .dev_name = resources->dev_name}};
    check_status(uct_md_iface_config_read(md, resources->tl_name, NULL, NULL, &config),
                 "reading the settings");
    check_status(uct_iface_open(md, worker, &params, config, &iface), "opening an interface");
    uct_config_release(config);
    uct_release_tl_resource_list(resources);
    uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    return iface;
}

static uct_ep_h connect_to_self(uct_iface_h iface)
{
    uct_iface_attr_t attr;
    uct_ep_h ep;

    check_status(uct_iface_query(iface, &attr), "querying the interface");
    uct_device_addr_t *device_address = malloc(attr.device_addr_len);
    uct_iface_addr_t *iface_address = malloc(attr.iface_addr_len);
    check_status(uct_iface_get_device_address(iface, device_address),
                 "querying the device address");
    check_status(uct_iface_get_address(iface, iface_address), "querying the interface address");

    uct_ep_params_t params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR |
                                            UCT_EP_PARAM_FIELD_IFACE_ADDR,
                              .iface = iface,
                              .dev_addr = device_address,
                              .iface_addr = iface_address};
    check_status(uct_ep_create(&params, &ep), "connecting");
    free(device_address);
    free(iface_address);
    return ep;
}

static uct_rkey_bundle_t create_rkey(uct_component_h component, uct_md_h md, uct_mem_h memh)
{
    uct_rkey_bundle_t key;
    uct_md_attr_t attr;

    check_status(uct_md_query(md, &attr), "querying the domain");
    void *packed = malloc(attr.rkey_packed_size);
    check_status(uct_md_mkey_pack(md, memh, packed), "packing a key");
    check_status(uct_rkey_unpack(component, packed, &key), "unpacking a key");
    free(packed);
    return key;
}

static ucs_status_t handle_text_ready(void *length, void *data, size_t size, unsigned flags)
{
    (void)size;
    (void)flags;
    memcpy(length, data, sizeof(uint64_t));
    return UCS_OK;
}

int main(int argc, char **argv)
{
    const char *transport = argc > 1 ? argv[1] : "sm", text[] = "delivered";
    uct_component_h component = find_component(transport);
    ucs_async_context_t *async;
    uct_md_config_t *config;
    uct_worker_h worker;
    uct_md_h md;

    check_status(uct_md_config_read(component, NULL, NULL, &config), "reading the settings");
    check_status(uct_md_open(component, transport, config, &md), "opening a domain");
    uct_config_release(config);
    check_status(ucs_async_context_create(UCS_ASYNC_MODE_POLL, &async), "creating a context");
    check_status(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker), "creating a worker");
    uct_iface_h iface = open_first_device(md, worker);

    /* Target side. */
    char target_buffer[64] = "";
    uint64_t length = 0;
    uct_mem_h memh;
    check_status(
        uct_md_mem_reg(md, target_buffer, sizeof(target_buffer), UCT_MD_MEM_ACCESS_RMA, &memh),
        "registering");
    check_status(uct_iface_set_am_handler(iface, TEXT_READY, handle_text_ready, &length, 0),
                 "setting the handler");

    /* Initiator side. */
    uct_ep_h ep = connect_to_self(iface);
    uct_rkey_bundle_t key = create_rkey(component, md, memh);
    ucs_status_t status;
    while ((status = uct_ep_put_short(ep, text, strlen(text), (uintptr_t)target_buffer,
                                      key.rkey)) == UCS_ERR_NO_RESOURCE)
        uct_worker_progress(worker);
    check_status(status, "putting");
    while ((status = uct_ep_am_short(ep, TEXT_READY, strlen(text), NULL, 0)) == UCS_ERR_NO_RESOURCE)
        uct_worker_progress(worker);
    check_status(status, "sending");

    while (length == 0)
        uct_worker_progress(worker);
    printf("%.*s\n", (int)length, target_buffer);

    while ((status = uct_iface_flush(iface, 0, NULL)) == UCS_INPROGRESS)
        uct_worker_progress(worker);
    check_status(status, "flushing");
    uct_rkey_release(component, &key);
    uct_ep_destroy(ep);
    uct_iface_close(iface);
    uct_md_mem_dereg(md, memh);
    uct_worker_destroy(worker);
    ucs_async_context_destroy(async);
    uct_md_close(md);
    return 0;
}
