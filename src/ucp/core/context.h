/* A context: the settings in effect, and the memory that peers may access. */
#pragma once

#include <ucp/core/types.h>
#include <ucs/sys/fd.h>
#include <uct/mem/region.h>
#include <uct/transports.h>

#include <pthread.h>

typedef struct {
    ucs_size_pair_t rndv_thresh;
    uint64_t max_unexpected;
} ucp_settings_t;

extern UCS_HIDDEN const ucs_setting_group_t ucp_settings;

struct ucp_context {
    ucs_config_t *config;
    const ucp_settings_t *settings;
    const uct_tl_t *transports[UCT_MAX_TRANSPORTS + 1]; /* allowed by UCX_TLS; ends with nullptr */
    uint64_t features;
    ucs_memory_type_t unknown_mem_type; /* the program's value of UCS_MEMORY_TYPE_UNKNOWN */
    size_t request_size;
    ucp_request_init_callback_t request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    char name[UCP_ENTITY_NAME_MAX];
    unsigned fork_generation;

    pthread_mutex_t domain_lock; /* for the next two fields; not used on the data path */
    bool has_searched_domain;
    uct_domain_t *domain; /* of the NIC that workers use, if any; set by ucp_mem_map */
    uct_region_set_t region_set;
    uct_region_table_t region_table;
};

/* Whether `context` was created before a fork. If so, the parent owns it and all its objects. */
static inline bool ucp_context_is_inherited(const ucp_context_t *context)
{
    return context->fork_generation != ucs_get_fork_generation();
}

/* Logs and returns an error for an inherited `context`. `caller` is the name of the public call. */
[[nodiscard]] ucs_status_t ucp_context_check_not_inherited(const ucp_context_t *context,
                                                           const char *caller);

/* Sets `name` to `user_name`, or if that is nullptr, to `kind` and the address of `object`. */
void ucp_set_name(char name[UCP_ENTITY_NAME_MAX], const char *user_name, const char *kind,
                  const void *object);

typedef char ucp_tl_names_t[128]; /* a list of transports, for a message */
void ucp_append_tl_name(ucp_tl_names_t names, const char *separator, const uct_tl_t *tl);
