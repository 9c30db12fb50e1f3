/* Domains. Each is a UCP context. */
#include "fer_provider.h"

static int close_domain(struct fid *fid)
{
    fer_domain_t *domain = ucs_container_of(fid, fer_domain_t, fid.fid);

    if (domain->refcount > 0)
        return fer_fail(FI_EBUSY, "the domain has %zu open objects; close them first\n",
                        (size_t)domain->refcount);
    ucp_cleanup(domain->context);
    ucs_map_cleanup(&domain->writable);
    ucs_pool_cleanup(&domain->ops);
    ucs_lock_cleanup(&domain->lock);
    domain->fabric->refcount--;
    free(domain);
    return 0;
}

/* All control operations are synchronous, so a bound event queue receives no event. */
static int bind_domain(struct fid *, struct fid *other, uint64_t flags)
{
    return other->fclass != FI_CLASS_EQ ? -FI_EINVAL : (flags & FER_REG_MR) ? -FI_ENOSYS : 0;
}

static struct fi_ops domain_fid_ops = FER_FID_OPS(close_domain, bind_domain, FER_UNSUPPORTED);

static struct fi_ops_domain domain_ops = {
    .size = sizeof(domain_ops),
    .av_open = fer_av_open,
    .cq_open = fer_cq_open,
    .endpoint = fer_ep_open,
    .scalable_ep = FER_UNSUPPORTED,
    .cntr_open = fer_counter_open,
    .poll_open = FER_UNSUPPORTED,
    .stx_ctx = FER_UNSUPPORTED,
    .srx_ctx = FER_UNSUPPORTED,
    .query_atomic = fer_query_atomic,
    .query_collective = FER_UNSUPPORTED,
};

int fer_domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain_p,
                    void *context)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA |
                                       UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64};
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucpx_lib_attr_t lib_attr = {.field_mask = UCPX_LIB_ATTR_FIELD_MAX_INJECT};
    size_t name_size = fer_get_name_size();

    if (!info || !info->domain_attr || name_size == 0)
        return -FI_EINVAL;
    fer_domain_t *domain = malloc(sizeof(*domain));
    if (!domain)
        return -FI_ENOMEM;

    bool has_auto_progress = info->domain_attr->data_progress == FI_PROGRESS_AUTO;
    *domain = (fer_domain_t){
        .fid = {.fid = {.fclass = FI_CLASS_DOMAIN, .context = context, .ops = &domain_fid_ops},
                .ops = &domain_ops,
                .mr = &fer_mr_ops},
        .fabric = ucs_container_of(fabric, fer_fabric_t, fid),
        .name_size = name_size,
        .is_multithreaded = has_auto_progress || info->domain_attr->threading != FI_THREAD_DOMAIN,
        .has_auto_progress = has_auto_progress,
        .has_gpus = info->caps & FI_HMEM,
        .has_keys = info->domain_attr->mr_mode & (FER_MR_BASIC | FI_MR_PROV_KEY),
        .setup_lock = PTHREAD_MUTEX_INITIALIZER};
    ucs_status_t status = ucp_init(&params, nullptr, &domain->context);
    if (status != UCS_OK) {
        free(domain);
        return fer_convert_status(status);
    }
    ucp_context_query(domain->context, &attr);
    ucpx_lib_query(&lib_attr);
    domain->request_size = attr.request_size;
    ucs_lock_init(&domain->lock);
    ucs_pool_init(&domain->ops,
                  &(ucs_pool_params_t){.object_size = sizeof(fer_op_t) + attr.request_size,
                                       .scratch_size = sizeof(fer_op_t)});
    domain->max_inject = lib_attr.max_inject;
    domain->fabric->refcount++;
    *domain_p = &domain->fid;
    return 0;
}
