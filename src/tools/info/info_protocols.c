/* ucx_info -p, -w and -e */
#include <tools/common/check.h>
#include <tools/info/info.h>
#include <ucp/api/ucp.h>
#include <ucs/time/time.h>

static ucp_context_h open_context(const info_ucp_options_t *options)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = options->features};
    ucp_config_t *config;
    ucp_context_h context;

    tool_check_status(ucp_config_read(nullptr, nullptr, &config), "reading the settings");
    if (options->transports)
        tool_check_status(ucp_config_modify(config, "TLS", options->transports),
                          "ucp_config_modify");
    ucs_status_t status = ucp_init(&params, config, &context);
    ucp_config_release(config);
    tool_check_status(status, "ucp_init");
    return context;
}

static ucp_worker_h open_worker(ucp_context_h context)
{
    ucp_worker_params_t params = {};
    ucp_worker_h worker;

    tool_check_status(ucp_worker_create(context, &params, &worker), "ucp_worker_create");
    return worker;
}

/* A second worker acts as the peer. With a network-only address, the endpoint selects the
 * transports that it would use for another host. */
static void print_endpoint(ucp_context_h context, ucp_worker_h worker,
                           const info_ucp_options_t *options)
{
    ucp_worker_h peer = options->peer == INFO_PEER_SELF ? worker : open_worker(context);
    ucp_worker_attr_t attr = {
        .field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
        .address_flags = options->peer == INFO_PEER_INTER ? UCP_WORKER_ADDRESS_FLAG_NET_ONLY : 0};
    ucp_ep_h ep;

    tool_check_status(ucp_worker_query(peer, &attr), "ucp_worker_query");
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                              .address = attr.address,
                              .err_mode = options->error_handling ? UCP_ERR_HANDLING_MODE_PEER
                                                                  : UCP_ERR_HANDLING_MODE_NONE};
    tool_check_status(ucp_ep_create(worker, &params, &ep), "ucp_ep_create");
    ucp_worker_release_address(peer, attr.address);

    /* The handshake can change the connection's capabilities, so let it complete. */
    for (uint64_t end = ucs_now() + 10 * UCS_MSEC; ucs_now() < end;) {
        ucp_worker_progress(worker);
        ucp_worker_progress(peer);
    }
    ucp_ep_print_info(ep, stdout);
    if (peer != worker)
        ucp_worker_destroy(peer);
}

void info_print_ucp(const info_ucp_options_t *options)
{
    ucp_context_h context = open_context(options);

    if (options->context)
        ucp_context_print_info(context, stdout);
    if (options->worker || options->endpoint) {
        ucp_worker_h worker = open_worker(context);
        if (options->worker)
            ucp_worker_print_info(worker, stdout);
        if (options->endpoint)
            print_endpoint(context, worker, options);
        ucp_worker_destroy(worker);
    }
    ucp_cleanup(context);
}
