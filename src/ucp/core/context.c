#include <ucp/core/request.h>
#include <ucs/config/global.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <uct/mem/memtype.h>
#include <uct/tl/tl_settings.h>

#include <dlfcn.h>
#include <stdlib.h>

#define STRINGIFY(number) #number
#define API_STRING(major, minor) STRINGIFY(major) "." STRINGIFY(minor) ".0"

constexpr uint64_t SUPPORTED_FEATURES = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 |
                                        UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP |
                                        UCP_FEATURE_STREAM | UCP_FEATURE_AM;

ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr)
{
    if (attr->field_mask & UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL)
        attr->max_thread_level = UCS_THREAD_MODE_MULTI;
    return UCS_OK;
}

void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release)
{
    *major = UCP_API_MAJOR;
    *minor = UCP_API_MINOR;
    *release = 0;
}

const char *ucp_get_version_string(void)
{
    return API_STRING(UCP_API_MAJOR, UCP_API_MINOR);
}

void ucp_set_name(char name[UCP_ENTITY_NAME_MAX], const char *user_name, const char *kind,
                  const void *object)
{
    if (user_name)
        snprintf(name, UCP_ENTITY_NAME_MAX, "%s", user_name);
    else
        snprintf(name, UCP_ENTITY_NAME_MAX, "%s %p", kind, object);
    ucs_make_printable(name);
}

void ucp_append_tl_name(ucp_tl_names_t names, const char *separator, const uct_tl_t *tl)
{
    size_t length = strlen(names);
    snprintf(names + length, sizeof(ucp_tl_names_t) - length, "%s%s", length ? separator : "",
             tl->name);
}

static ucs_status_t check_features(const ucp_params_t *params)
{
    if (!params || !UCS_FIELD_OR(params, UCP_PARAM_FIELD_FEATURES, features, 0))
        return ucs_fail(
            UCS_ERR_INVALID_PARAM,
            "ucp_init: no features are set; set `features` and UCP_PARAM_FIELD_FEATURES");

    uint64_t unsupported = params->features & (UCP_FEATURE_EXPORTED_MEMH | UCP_FEATURE_DEVICE);
    if (unsupported)
        return ucs_fail(UCS_ERR_UNSUPPORTED, "ucp_init: `features` has %s, which is not supported",
                        (unsupported & UCP_FEATURE_DEVICE) ? "UCP_FEATURE_DEVICE"
                                                           : "UCP_FEATURE_EXPORTED_MEMH");
    if (!(params->features & SUPPORTED_FEATURES))
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "ucp_init: features 0x%lx are unknown; use UCP_FEATURE_* of ucp.h",
                        params->features);
    return UCS_OK;
}

static ucs_status_t init_transports(ucp_context_t *context)
{
    ucp_tl_names_t tl_names = "";
    size_t count = 0;

    for (const uct_tl_t *const *tl = uct_transports; *tl; tl++) {
        ucp_append_tl_name(tl_names, ", ", *tl);
        if (uct_tl_is_allowed(*tl, context->config))
            context->transports[count++] = *tl;
    }
    if (count)
        return UCS_OK;
    return ucs_fail(UCS_ERR_NO_DEVICE, "UCX_TLS=%s allows no transport; choose among %s",
                    uct_get_settings(context->config)->tls, tl_names);
}

static void log_library_path(void)
{
    Dl_info library = {};

    if (ucs_log_is_enabled(UCS_LOG_LEVEL_INFO) && dladdr(&ucp_settings, &library))
        ucs_info("Ferrule " PACKAGE_VERSION " (UCX API %s) loaded from %s",
                 ucp_get_version_string(), library.dli_fname);
}

ucs_status_t ucp_init_version(unsigned api_major, unsigned api_minor, const ucp_params_t *params,
                              const ucp_config_t *config, ucp_context_h *context_p)
{
    ucp_context_t *context = calloc(1, sizeof(*context));
    if (!context)
        return ucs_fail_errno("creating a context");

    ucs_status_t status =
        config ? ucs_config_clone((const ucs_config_t *)config, &context->config)
               : uct_read_settings(&ucp_settings, nullptr, nullptr, &context->config);
    if (status != UCS_OK || (status = ucs_global_apply(context->config)) != UCS_OK ||
        (status = check_features(params)) != UCS_OK ||
        (status = init_transports(context)) != UCS_OK) {
        ucs_config_release(context->config);
        free(context);
        return status;
    }

    if (UCP_VERSION(api_major, api_minor) > UCP_API_VERSION)
        ucs_diag("the program was built for UCX API %u.%u, which is newer than %s", api_major,
                 api_minor, ucp_get_version_string());
    log_library_path();
    context->settings = ucs_config_get_values(context->config, &ucp_settings);
    context->features = params->features;
    /* Up to UCX 1.13, UCS_MEMORY_TYPE_UNKNOWN had the value that UCS_MEMORY_TYPE_RDMA has now. */
    bool is_legacy = UCP_VERSION(api_major, api_minor) <= UCP_VERSION(1, 13);
    context->unknown_mem_type = is_legacy ? UCS_MEMORY_TYPE_RDMA : UCS_MEMORY_TYPE_UNKNOWN;
    context->request_size = UCS_FIELD_OR(params, UCP_PARAM_FIELD_REQUEST_SIZE, request_size, 0);
    context->request_init =
        UCS_FIELD_OR(params, UCP_PARAM_FIELD_REQUEST_INIT, request_init, nullptr);
    context->request_cleanup =
        UCS_FIELD_OR(params, UCP_PARAM_FIELD_REQUEST_CLEANUP, request_cleanup, nullptr);
    context->fork_generation = ucs_get_fork_generation();
    ucp_set_name(context->name, UCS_FIELD_OR(params, UCP_PARAM_FIELD_NAME, name, nullptr),
                 "context", context);
    pthread_mutex_init(&context->domain_lock, nullptr);
    uct_region_table_init(&context->region_table);
    uct_region_set_init(&context->region_set, &context->region_table);
    *context_p = context;
    return UCS_OK;
}

ucs_status_t ucp_context_check_not_inherited(const ucp_context_t *context, const char *caller)
{
    if (!ucp_context_is_inherited(context))
        return UCS_OK;
    return ucs_fail(UCS_ERR_INVALID_PARAM,
                    "%s: the context was created before a fork; call ucp_init in the child",
                    caller);
}

void ucp_cleanup(ucp_context_h context)
{
    if (ucp_context_is_inherited(context))
        return;

    uct_region_set_cleanup(&context->region_set);
    uct_region_table_cleanup(&context->region_table);
    if (context->domain)
        context->domain->close(context->domain);
    pthread_mutex_destroy(&context->domain_lock);
    ucs_config_release(context->config);
    free(context);
}

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr)
{
    if (attr->field_mask & UCP_ATTR_FIELD_REQUEST_SIZE)
        attr->request_size = sizeof(ucp_request_t);
    if (attr->field_mask & UCP_ATTR_FIELD_THREAD_MODE)
        attr->thread_mode = UCS_THREAD_MODE_MULTI;
    if (attr->field_mask & UCP_ATTR_FIELD_MEMORY_TYPES)
        attr->memory_types = UCS_BIT(UCS_MEMORY_TYPE_HOST) | uct_gpu_load_drivers();
    if (attr->field_mask & UCP_ATTR_FIELD_NAME)
        memcpy(attr->name, context->name, sizeof(attr->name));
    if (attr->field_mask & UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE)
        attr->device_counter_size = 0;
    return UCS_OK;
}

typedef struct {
    FILE *stream;
    const uct_tl_t *tl;
    unsigned tl_index, count;
} resource_printer_t;

/* Open MPI parses exactly this format. */
static void print_resource(const char *device, void *arg)
{
    resource_printer_t *printer = arg;
    fprintf(printer->stream, "#      resource %-2u :  md %-2u dev %-2u flags -- %s/%s\n",
            printer->count, printer->tl_index, printer->count, printer->tl->name, device);
    printer->count++;
}

void ucp_context_print_info(ucp_context_h context, FILE *stream)
{
    resource_printer_t printer = {.stream = stream};

    fprintf(stream, "#\n# Ferrule " PACKAGE_VERSION ", %s\n#\n", context->name);
    for (; (printer.tl = context->transports[printer.tl_index]); printer.tl_index++)
        printer.tl->list_devices(context->config, print_resource, &printer);
    fputs("#\n", stream);
}
