/* Memory regions. Only a region with remote access needs ucp_mem_map. */
#include "fer_provider.h"

bool fer_mr_allows_write(fer_domain_t *domain, const struct fi_rma_iov *range)
{
    const fer_region_t *region = ucs_map_get(&domain->writable, range->key);
    return region && ucs_range_contains(region->start, region->length, range->addr, range->len);
}

static int close_region(struct fid *fid)
{
    fer_region_t *region = ucs_container_of(fid, fer_region_t, fid.fid);
    fer_domain_t *domain = region->domain;

    if (region->memh) {
        fer_lock_domain(domain);
        ucs_map_remove(&domain->writable, region->fid.key);
        fer_unlock_domain(domain);
        ucp_mem_unmap(domain->context, region->memh);
    }
    domain->refcount--;
    free(region);
    return 0;
}

static struct fi_ops fid_ops = FER_FID_OPS(close_region, FER_UNSUPPORTED, FER_UNSUPPORTED);

static int map_region(fer_region_t *region, uint64_t access)
{
    fer_domain_t *domain = region->domain;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .memory_type = region->on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST,
        .address = (void *)region->start,
        .length = region->length,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ |
                ((access & FI_REMOTE_READ) ? UCP_MEM_MAP_PROT_REMOTE_READ : 0) |
                ((access & FI_REMOTE_WRITE)
                     ? UCP_MEM_MAP_PROT_REMOTE_WRITE | UCP_MEM_MAP_PROT_LOCAL_WRITE
                     : 0)};

    ucs_status_t status = ucp_mem_map(domain->context, &params, &region->memh);
    if (status != UCS_OK)
        return fer_convert_status(status);
    region->fid.key = ucpx_memh_brief_key(region->memh);

    fer_lock_domain(domain);
    bool is_indexed = !(access & FI_REMOTE_WRITE) ||
                      ucs_map_put(&domain->writable, region->fid.key, region) == UCS_OK;
    fer_unlock_domain(domain);
    return is_indexed ? 0 : -FI_ENOMEM;
}

static int register_attr(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags,
                         struct fid_mr **region_p)
{
    fer_domain_t *domain = ucs_container_of(fid, fer_domain_t, fid.fid);

    if (flags & ~(domain->has_gpus ? FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC : 0))
        return fer_fail(FI_EBADFLAGS,
                        "flags 0x%lx are not supported; a domain with FI_HMEM accepts "
                        "FI_HMEM_DEVICE_ONLY and FI_HMEM_HOST_ALLOC\n",
                        flags);
    if (attr->iov_count != 1 || attr->offset)
        return fer_fail(FI_EINVAL, "iov_count is %zu and offset is %lu; expected 1 and 0\n",
                        attr->iov_count, attr->offset);
    enum fi_hmem_iface iface = domain->has_gpus ? attr->iface : FI_HMEM_SYSTEM;
    if (iface != FI_HMEM_SYSTEM && iface != FI_HMEM_CUDA)
        return fer_fail(FI_ENOSYS,
                        "iface %d is not supported; use FI_HMEM_SYSTEM or FI_HMEM_CUDA\n", iface);
    fer_region_t *region = malloc(sizeof(*region));
    if (!region)
        return -FI_ENOMEM;

    *region = (fer_region_t){
        .fid = {.fid = {.fclass = FI_CLASS_MR, .context = attr->context, .ops = &fid_ops},
                .mem_desc = region,
                .key = domain->has_keys ? 0 : attr->requested_key},
        .domain = domain,
        .start = (uintptr_t)attr->mr_iov->iov_base,
        .length = attr->mr_iov->iov_len,
        .on_gpu = iface == FI_HMEM_CUDA && !(flags & FI_HMEM_HOST_ALLOC)};
    domain->refcount++;
    int error = domain->has_keys && (attr->access & (FI_REMOTE_READ | FI_REMOTE_WRITE))
                    ? map_region(region, attr->access)
                    : 0;
    if (error)
        close_region(&region->fid.fid);
    else
        *region_p = &region->fid;
    return error;
}

static int register_vector(struct fid *fid, const struct iovec *iov, size_t count, uint64_t access,
                           uint64_t offset, uint64_t requested_key, uint64_t flags,
                           struct fid_mr **region_p, void *context)
{
    return register_attr(fid,
                         &(struct fi_mr_attr){.mr_iov = iov,
                                              .iov_count = count,
                                              .access = access,
                                              .offset = offset,
                                              .requested_key = requested_key,
                                              .context = context},
                         flags, region_p);
}

static int register_buffer(struct fid *fid, const void *buffer, size_t length, uint64_t access,
                           uint64_t offset, uint64_t requested_key, uint64_t flags,
                           struct fid_mr **region_p, void *context)
{
    return register_vector(fid, &(struct iovec){.iov_base = (void *)buffer, .iov_len = length}, 1,
                           access, offset, requested_key, flags, region_p, context);
}

struct fi_ops_mr fer_mr_ops = {.size = sizeof(fer_mr_ops),
                               .reg = register_buffer,
                               .regv = register_vector,
                               .regattr = register_attr};
