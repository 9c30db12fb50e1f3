/* Components and memory domains. */
#pragma once

#include <ucs/sys/fd.h>
#include <uct/api/uct.h>
#include <uct/mem/rkey.h>

constexpr size_t UCT_MAX_LENGTH = UCS_BIT(47);

/* Every key of a memory domain is padded to the size of one registration and a host location. */
constexpr size_t UCT_MD_PACKED_KEY_SIZE = sizeof(uct_key_header_t) +
                                          sizeof(uct_key_registration_t) +
                                          offsetof(uct_key_location_t, gpu_ref);

/* A component is an entry of uct_transports. */
static inline const uct_tl_t *uct_component_get_tl(uct_component_h component)
{
    return (const uct_tl_t *)component;
}

typedef struct uct_md {
    const uct_tl_t *tl;
    ucs_config_t *config;
    uct_domain_t *domain; /* with RDMA, where each device has a memory domain; else nullptr */
    char device[UCT_DEVICE_NAME_MAX]; /* of `domain` */
    uct_region_set_t region_set;
    unsigned fork_generation;
} uct_md_t;

/* Whether `md` was opened before a fork, so that it and its objects belong to the parent. */
static inline bool uct_md_is_inherited(const uct_md_t *md)
{
    return md->fork_generation != ucs_get_fork_generation();
}

/* Logs and returns the error for creating an object with an inherited memory domain. */
ucs_status_t uct_md_reject_inherited(void);

/* Returns the key that `rkey` points to. Valid only if uct_key_is_given. */
static inline uct_key_t *uct_get_key(uct_rkey_t rkey)
{
    return (uct_key_t *)rkey;
}

/* Whether `rkey` points to a key. */
static inline bool uct_key_is_given(uct_rkey_t rkey)
{
    return rkey != 0 && rkey != UCT_INVALID_RKEY;
}

/* Whether `tl_name` names the transport of `md`. If not, logs an error for `caller`. */
bool uct_md_check_tl_name(const uct_md_t *md, const char *tl_name, const char *caller);

/* Sets *copy_p to a copy of `config`, or to the environment's settings if `config` is nullptr. */
[[nodiscard]] ucs_status_t uct_config_copy(const void *config, ucs_config_t **copy_p);

/* Returns the table that all memory domains share, because a key is unpacked with no domain. It is
 * never freed, so a key may outlive its domain. */
uct_region_table_t *uct_md_get_region_table(void);
