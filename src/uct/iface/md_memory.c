/* UCT's calls for allocation, memory handles and remote keys. */
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <uct/iface/iface.h>

#include <sys/mman.h>

constexpr size_t HUGE_PAGE_SIZE = 2UL * UCS_MIB;

uct_region_table_t *uct_md_get_region_table(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static uct_region_table_t table;
    static int64_t fork_generation = -1;

    pthread_mutex_lock(&lock);
    if (fork_generation != ucs_get_fork_generation()) /* a child drops its parent's regions */
        uct_region_table_init(&table);
    fork_generation = ucs_get_fork_generation();
    pthread_mutex_unlock(&lock);
    return &table;
}

/* Converts the UCT_MD_MEM_ACCESS_* bits in `flags` to UCT_ACCESS_* flags. */
static unsigned convert_access_flags(unsigned flags)
{
    constexpr unsigned writes = UCT_MD_MEM_ACCESS_LOCAL_WRITE | UCT_MD_MEM_ACCESS_REMOTE_PUT |
                                UCT_MD_MEM_ACCESS_REMOTE_ATOMIC;

    return ((flags & writes) ? UCT_ACCESS_LOCAL_WRITE : 0) |
           ((flags & UCT_MD_MEM_ACCESS_REMOTE_GET) ? UCT_ACCESS_REMOTE_READ : 0) |
           ((flags & UCT_MD_MEM_ACCESS_REMOTE_PUT) ? UCT_ACCESS_REMOTE_WRITE : 0) |
           ((flags & UCT_MD_MEM_ACCESS_REMOTE_ATOMIC) ? UCT_ACCESS_REMOTE_ATOMIC : 0);
}

/* Sets *region_p to a registered region of `md` for `length` bytes at `address`, with the
 * UCT_MD_MEM_ACCESS_* bits in `flags`. With `allocate`, `address` is fixed, or nullptr for any. */
static ucs_status_t create_region(uct_md_t *md, void *address, size_t length, unsigned flags,
                                  bool allocate, uct_region_t **region_p)
{
    const uct_region_params_t params = {
        .address = address,
        .length = allocate ? ucs_align_up(length, ucs_get_page_size()) : length,
        .access = convert_access_flags(flags),
        .memory_type = UCS_MEMORY_TYPE_HOST,
        .allocate = allocate};
    uct_region_t *region;

    if (uct_md_is_inherited(md))
        return uct_md_reject_inherited();
    ucs_status_t status = uct_region_create(&md->region_set, &params, &region);
    if (status != UCS_OK)
        return status;
    if (md->domain)
        status = uct_region_register(region, md->domain, params.access, UCS_LOG_LEVEL_ERROR);
    if (status == UCS_OK)
        *region_p = region;
    else
        uct_region_destroy(&md->region_set, region);
    return status;
}

ucs_status_t uct_md_mem_reg(uct_md_h md, void *address, size_t length, unsigned flags,
                            uct_mem_h *memh_p)
{
    if (length > 0 && (!address || length > UCT_MAX_LENGTH || length > -(uintptr_t)address))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "uct_md_mem_reg: invalid range: address %p, length %zu", address, length);
    return create_region(md, address, length, flags, false, (uct_region_t **)memh_p);
}

ucs_status_t uct_md_mem_dereg(uct_md_h md, uct_mem_h memh)
{
    if (uct_md_is_inherited(md) || uct_region_destroy(&md->region_set, memh))
        return UCS_OK;
    return ucs_fail(UCS_ERR_INVALID_PARAM, "uct_md_mem_dereg: memh %p is not registered with md",
                    memh);
}

static bool allocate_from_md(uct_md_t *md, void *fixed_address, size_t length, unsigned flags,
                             uct_allocated_memory_t *mem)
{
    uct_region_t *region;

    if (!(flags & UCT_MD_MEM_ACCESS_ALL))
        flags = UCT_MD_MEM_ACCESS_ALL;
    if (create_region(md, fixed_address, length, flags, true, &region) != UCS_OK)
        return false;
    *mem = (uct_allocated_memory_t){
        .address = region->address, .length = region->length, .md = md, .memh = region};
    return true;
}

static bool allocate_by_mmap(uct_alloc_method_t method, void *fixed_address, size_t length,
                             uct_allocated_memory_t *mem)
{
    bool is_huge = method == UCT_ALLOC_METHOD_HUGE;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (fixed_address ? MAP_FIXED : 0) |
                (is_huge ? MAP_HUGETLB | __builtin_ctzl(HUGE_PAGE_SIZE) << MAP_HUGE_SHIFT : 0);

    if (is_huge && fixed_address && length % HUGE_PAGE_SIZE) /* would unmap beyond `length` */
        return false;
    length = ucs_align_up(length, is_huge ? HUGE_PAGE_SIZE : ucs_get_page_size());
    void *address = mmap(fixed_address, length, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (address == MAP_FAILED)
        return false;
    if (method == UCT_ALLOC_METHOD_THP)
        madvise(address, length, MADV_HUGEPAGE);
    *mem = (uct_allocated_memory_t){.address = address, .length = length};
    return true;
}

ucs_status_t uct_mem_alloc(size_t length, const uct_alloc_method_t *methods, unsigned num_methods,
                           const uct_mem_alloc_params_t *params, uct_allocated_memory_t *mem)
{
    unsigned flags = UCS_FIELD_OR(params, UCT_MEM_ALLOC_PARAM_FIELD_FLAGS, flags, 0);
    bool is_fixed = flags & UCT_MD_MEM_FLAG_FIXED;
    void *fixed_address =
        is_fixed ? UCS_FIELD_OR(params, UCT_MEM_ALLOC_PARAM_FIELD_ADDRESS, address, nullptr)
                 : nullptr;
    bool has_domain = UCS_FIELD_OR(params, UCT_MEM_ALLOC_PARAM_FIELD_MDS, mds.count, 0) > 0;

    if (length == 0 ||
        (is_fixed && (!fixed_address || (uintptr_t)fixed_address % ucs_get_page_size())))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "uct_mem_alloc: length %zu is 0, or fixed address %p is not a page start",
                        length, fixed_address);
    if (UCS_FIELD_OR(params, UCT_MEM_ALLOC_PARAM_FIELD_MEM_TYPE, mem_type, UCS_MEMORY_TYPE_HOST) !=
        UCS_MEMORY_TYPE_HOST)
        return ucs_fail(UCS_ERR_UNSUPPORTED, "uct_mem_alloc: only host memory can be allocated");
    if (length > ((flags & UCT_MD_MEM_FLAG_NONBLOCK) ? UCT_MAX_LENGTH : ucs_get_memory_size()))
        return ucs_fail(UCS_ERR_NO_MEMORY, "uct_mem_alloc: length %zu exceeds the memory size",
                        length);

    for (unsigned i = 0; i < num_methods; i++) {
        if (methods[i] == UCT_ALLOC_METHOD_MD
                ? has_domain &&
                      allocate_from_md(params->mds.mds[0], fixed_address, length, flags, mem)
                : allocate_by_mmap(methods[i], fixed_address, length, mem)) {
            mem->method = methods[i];
            mem->sys_device = UCS_SYS_DEVICE_ID_UNKNOWN;
            return UCS_OK;
        }
    }
    return ucs_fail(UCS_ERR_NO_MEMORY, "uct_mem_alloc: none of the %u methods allocated %zu bytes",
                    num_methods, length);
}

ucs_status_t uct_mem_free(const uct_allocated_memory_t *mem)
{
    if (mem->method == UCT_ALLOC_METHOD_MD)
        return uct_md_mem_dereg(mem->md, mem->memh);
    return munmap(mem->address, mem->length) == 0 ? UCS_OK : ucs_fail_errno("freeing memory");
}

ucs_status_t uct_iface_mem_alloc(uct_iface_h iface, size_t length, unsigned flags, const char *,
                                 uct_allocated_memory_t *mem)
{
    const uct_alloc_method_t method = UCT_ALLOC_METHOD_MD;
    uct_mem_alloc_params_t params = {.field_mask = UCT_MEM_ALLOC_PARAM_FIELD_FLAGS |
                                                   UCT_MEM_ALLOC_PARAM_FIELD_MDS,
                                     .flags = flags,
                                     .mds = {.mds = &uct_get_base_iface(iface)->md, .count = 1}};
    return uct_mem_alloc(length, &method, 1, &params, mem);
}

void uct_iface_mem_free(const uct_allocated_memory_t *mem)
{
    uct_mem_free(mem);
}

ucs_status_t uct_md_mkey_pack(uct_md_h md, uct_mem_h memh, void *rkey_buffer)
{
    const uct_region_t *region = memh;

    if (!region || region->set != &md->region_set)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "uct_md_mkey_pack: memh %p is not registered with md", memh);
    uct_key_pack(region, UCT_MAGIC_MD_KEY, UCT_MD_PACKED_KEY_SIZE, rkey_buffer);
    return UCS_OK;
}

ucs_status_t uct_rkey_unpack(uct_component_h component, const void *rkey_buffer,
                             uct_rkey_bundle_t *rkey_ob)
{
    bool is_local = uct_component_get_tl(component)->reach != UCT_REACH_NETWORK;
    uct_key_t *key;

    ucs_status_t status = uct_key_unpack(rkey_buffer, UCT_MAGIC_MD_KEY,
                                         is_local ? uct_md_get_region_table() : nullptr,
                                         is_local ? UCT_KEY_PACKED_PID : 0, &key);
    if (status == UCS_OK)
        *rkey_ob = (uct_rkey_bundle_t){.rkey = (uct_rkey_t)key};
    return status;
}

ucs_status_t uct_rkey_release(uct_component_h, const uct_rkey_bundle_t *rkey_ob)
{
    if (uct_key_is_given(rkey_ob->rkey))
        uct_key_release(uct_get_key(rkey_ob->rkey));
    return UCS_OK;
}

ucs_status_t uct_rkey_ptr(uct_component_h, uct_rkey_bundle_t *rkey_ob, uint64_t remote_addr,
                          void **addr_p)
{
    if (!uct_key_is_given(rkey_ob->rkey))
        return UCS_ERR_INVALID_ADDR;
    return uct_key_get_pointer(uct_get_key(rkey_ob->rkey), remote_addr, addr_p);
}
