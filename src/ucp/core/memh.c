#include <ucp/core/memh.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <sys/mman.h>

bool ucp_region_get_shm_ref(ucp_context_t *context, const void *buffer, size_t length,
                            ucp_shm_ref_t *shm_ref)
{
    const uct_region_t *region = uct_region_find_allocated(&context->region_table, buffer);

    if (!region || !ucs_range_contains((uintptr_t)region->block.data, region->block.ref.length,
                                       (uintptr_t)buffer, length))
        return false;
    *shm_ref = (ucp_shm_ref_t){.block = region->block.ref,
                               .offset = (const char *)buffer - region->block.data};
    return true;
}

/* Returns the domain of the NIC that the workers of `context` use, or nullptr. */
static uct_domain_t *get_domain(ucp_context_t *context)
{
    pthread_mutex_lock(&context->domain_lock);
    for (const uct_tl_t *const *tl = context->transports; !context->has_searched_domain && *tl;
         tl++) {
        if ((*tl)->open_domain &&
            (*tl)->open_domain(context->config, nullptr, &context->domain) == UCS_OK)
            break;
    }
    context->has_searched_domain = true;
    pthread_mutex_unlock(&context->domain_lock);
    return context->domain;
}

/* Converts the UCP_MEM_MAP_PROT_* bits in `prot` to UCT_ACCESS_* flags. */
static unsigned convert_access_flags(unsigned prot)
{
    bool can_read = prot & UCP_MEM_MAP_PROT_REMOTE_READ;
    bool can_write = prot & UCP_MEM_MAP_PROT_REMOTE_WRITE;

    return (can_write || (prot & UCP_MEM_MAP_PROT_LOCAL_WRITE) ? UCT_ACCESS_LOCAL_WRITE : 0) |
           (can_read ? UCT_ACCESS_REMOTE_READ : 0) | (can_write ? UCT_ACCESS_REMOTE_WRITE : 0) |
           (can_read && can_write ? UCT_ACCESS_REMOTE_ATOMIC : 0);
}

static ucs_status_t check_params(const ucp_mem_map_params_t *params, uintptr_t address,
                                 unsigned flags, ucs_memory_type_t type)
{
    if (params->field_mask & UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER)
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "ucp_mem_map: exported handles are not supported; use a remote key");
    if (!(params->field_mask & UCP_MEM_MAP_PARAM_FIELD_LENGTH))
        return ucs_fail(UCS_ERR_INVALID_PARAM, "ucp_mem_map: no length in field_mask");
    ucs_status_t status = uct_gpu_check_mem_type(type);
    if (status != UCS_OK)
        return status;
    if ((flags & UCP_MEM_MAP_ALLOCATE) && (flags & UCP_MEM_MAP_FIXED) &&
        uct_gpu_is_memory_type(type))
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "ucp_mem_map: UCP_MEM_MAP_FIXED is not supported for GPU memory");
    if (params->length > UCP_MAX_LENGTH || address + params->length < address)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_mem_map: %zu bytes exceed the address space; check the length",
                        params->length);
    if ((flags & UCP_MEM_MAP_FIXED) &&
        (!(flags & UCP_MEM_MAP_ALLOCATE) || !address || address % ucs_get_page_size()))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_mem_map: UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and an address "
                        "at the start of a page");
    if (!(flags & UCP_MEM_MAP_ALLOCATE) && !address && params->length > 0)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_mem_map: `address` is NULL; give an address, or UCP_MEM_MAP_ALLOCATE");
    if ((flags & (UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_NONBLOCK)) == UCP_MEM_MAP_ALLOCATE &&
        !uct_gpu_is_memory_type(type) && params->length > 64UL * UCS_MIB &&
        params->length > ucs_get_memory_size())
        return ucs_fail(UCS_ERR_NO_MEMORY,
                        "ucp_mem_map: %zu bytes are more than there is memory; reduce `length`, or "
                        "add UCP_MEM_MAP_NONBLOCK",
                        params->length);
    return UCS_OK;
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p)
{
    void *address = UCS_FIELD_OR(params, UCP_MEM_MAP_PARAM_FIELD_ADDRESS, address, nullptr);
    unsigned flags = UCS_FIELD_OR(params, UCP_MEM_MAP_PARAM_FIELD_FLAGS, flags, 0);
    ucs_memory_type_t type = UCS_FIELD_OR(params, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE, memory_type,
                                          UCS_MEMORY_TYPE_UNKNOWN);

    if (type == context->unknown_mem_type)
        type = UCS_MEMORY_TYPE_UNKNOWN;
    ucs_status_t status = ucp_context_check_not_inherited(context, "ucp_mem_map");
    if (status == UCS_OK)
        status = check_params(params, (uintptr_t)address, flags, type);
    if (status != UCS_OK)
        return status;

    bool allocate = flags & UCP_MEM_MAP_ALLOCATE;
    const uct_region_params_t region_params = {
        .address = !allocate || (flags & UCP_MEM_MAP_FIXED) ? address : nullptr,
        .length = params->length,
        .access =
            convert_access_flags(UCS_FIELD_OR(params, UCP_MEM_MAP_PARAM_FIELD_PROT, prot, ~0U)),
        .memory_type = type,
        .allocate = allocate};
    if ((status = uct_region_create(&context->region_set, &region_params, memh_p)) != UCS_OK)
        return status;

    /* If registration fails, progress calls serve remote access. The NIC gets no atomic access,
     * because its atomics are not atomic against the CPU's. */
    uct_domain_t *domain;
    if (!(flags & UCP_MEM_MAP_NONBLOCK) && !(*memh_p)->gpu && (domain = get_domain(context)))
        uct_region_register(*memh_p, domain, region_params.access & ~UCT_ACCESS_REMOTE_ATOMIC,
                            UCS_LOG_LEVEL_WARN);
    return UCS_OK;
}

ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh)
{
    if (ucp_context_is_inherited(context) || uct_region_destroy(&context->region_set, memh))
        return UCS_OK;
    return ucs_fail(UCS_ERR_INVALID_PARAM,
                    "ucp_mem_unmap: memh %p is not mapped in this context; unmap each once",
                    (void *)memh);
}

ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr)
{
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_ADDRESS)
        attr->address = memh->address;
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_LENGTH)
        attr->length = memh->length;
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_MEM_TYPE)
        attr->mem_type = uct_gpu_get_memory_type(memh->gpu);
    return UCS_OK;
}

ucs_status_t ucp_mem_advise(ucp_context_h, ucp_mem_h memh, ucp_mem_advise_params_t *params)
{
    const uint64_t required = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS |
                              UCP_MEM_ADVISE_PARAM_FIELD_LENGTH | UCP_MEM_ADVISE_PARAM_FIELD_ADVICE;

    if ((params->field_mask & required) != required || (unsigned)params->advice > UCP_MADV_WILLNEED)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_mem_advise: `address`, `length` or a valid `advice` is missing");
    uintptr_t address = (uintptr_t)params->address,
              start = ucs_align_down(address, ucs_get_page_size());
    if (!ucs_range_contains((uintptr_t)memh->address, memh->length, address, params->length))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_mem_advise: %zu bytes at %p are not inside the mapping",
                        params->length, params->address);

    if (params->advice == UCP_MADV_WILLNEED && !memh->gpu)
        madvise((void *)start, address + params->length - start, MADV_WILLNEED);
    return UCS_OK;
}
