/* Completion queues. A queue is a list of completed operations, so it has no size limit. */
#include "fer_op.h"

#include <ucs/arch/copy.h>

static_assert(sizeof(struct fi_cq_tagged_entry) <= 2 * sizeof(struct fi_cq_msg_entry),
              "ucs_copy_ends must cover the largest entry");

static inline fer_cq_t *fid_to_cq(struct fid_cq *fid)
{
    return ucs_container_of(fid, fer_cq_t, fid);
}

static inline fer_op_t *get_first_entry(const fer_cq_t *cq)
{
    return ucs_list_is_empty(&cq->entries) ? nullptr : ucs_list_first(&cq->entries, fer_op_t, link);
}

static inline void discard_entry(fer_cq_t *cq, fer_op_t *op)
{
    ucs_list_remove(&op->link);
    ucs_pool_put(&cq->wait_set.domain->ops, op);
    ucs_store_relaxed(&cq->is_readable, get_first_entry(cq) || cq->overrun);
}

/* Returns the result of a read that returned no entry. */
static ssize_t get_empty_read_status(const fer_cq_t *cq)
{
    const fer_op_t *op = get_first_entry(cq);

    if (!op)
        return cq->overrun ? -FI_EOVERRUN : -FI_EAGAIN;
    return op->status != UCS_OK ? -FI_EAVAIL : 0;
}

static UCS_F_ALWAYS_INLINE ssize_t dequeue_entries(fer_cq_t *cq, char *entries, size_t count,
                                                   fi_addr_t *sources)
{
    fer_domain_t *domain = cq->wait_set.domain;
    size_t entry_count = 0;
    fer_op_t *op;

    fer_lock_domain(domain);
    for (; entry_count < count && (op = get_first_entry(cq)) && op->status == UCS_OK;
         entry_count++) {
        /* Each entry format is a prefix of fi_cq_tagged_entry. */
        if (cq->entry_size == sizeof(struct fi_cq_entry))
            memcpy(entries, &op->entry, sizeof(struct fi_cq_entry));
        else
            ucs_copy_ends(entries, &op->entry, cq->entry_size, sizeof(struct fi_cq_msg_entry));
        entries += cq->entry_size;
        if (sources)
            sources[entry_count] = op->source;
        discard_entry(cq, op);
    }
    ssize_t result = ucs_likely(entry_count > 0) ? (ssize_t)entry_count : get_empty_read_status(cq);
    fer_unlock_domain(domain);
    return result;
}

static UCS_F_ALWAYS_INLINE ssize_t read_entries_from(struct fid_cq *fid, void *entries,
                                                     size_t count, fi_addr_t *sources)
{
    fer_cq_t *cq = fid_to_cq(fid);

    if (count == 0 || !ucs_load_relaxed(&cq->is_readable))
        fer_wait_set_progress(&cq->wait_set);
    return ucs_load_relaxed(&cq->is_readable) ? dequeue_entries(cq, entries, count, sources)
                                              : -FI_EAGAIN;
}

static ssize_t read_entries(struct fid_cq *fid, void *entries, size_t count)
{
    return read_entries_from(fid, entries, count, nullptr);
}

static ssize_t read_cq_error(struct fid_cq *fid, struct fi_cq_err_entry *error, uint64_t)
{
    fer_cq_t *cq = fid_to_cq(fid);
    fer_domain_t *domain = cq->wait_set.domain;
    uint32_t api_version = domain->fabric->fid.api_version;

    fer_lock_domain(domain);
    fer_op_t *op = get_first_entry(cq);
    bool failed = op && op->status != UCS_OK;
    if (failed) {
        memcpy(error, &op->entry, sizeof(op->entry));
        error->olen = op->overflow;
        error->err = -fer_convert_status(op->status);
        error->prov_errno = op->status;
        if (FI_VERSION_GE(api_version, FI_VERSION(1, 20)))
            ((fer_cq_err_entry_1_20_t *)error)->src_addr = op->source;
        discard_entry(cq, op);
    }
    fer_unlock_domain(domain);
    if (!failed)
        return -FI_EAGAIN;

    /* Before API 1.5 the struct ends at `err_data`; since 1.5, `err_data` can be the user's buffer.
     */
    if (FI_VERSION_LT(api_version, FI_VERSION(1, 5)) || !error->err_data_size)
        error->err_data = nullptr;
    else
        error->err_data_size = 0;
    return 1;
}

static bool has_event(void *arg)
{
    const fer_cq_t *cq = arg;
    return get_first_entry(cq) || cq->signalled || cq->overrun;
}

static bool test_and_clear_signal(fer_cq_t *cq)
{
    fer_lock_domain(cq->wait_set.domain);
    bool signalled = cq->signalled;
    cq->signalled = false;
    fer_unlock_domain(cq->wait_set.domain);
    return signalled;
}

bool fer_cq_try_arm(fer_cq_t *cq)
{
    return !test_and_clear_signal(cq) && fer_wait_set_arm(&cq->wait_set, has_event, cq);
}

static ssize_t wait_for_entries_from(struct fid_cq *fid, void *entries, size_t count,
                                     fi_addr_t *sources, const void *, int timeout)
{
    fer_cq_t *cq = fid_to_cq(fid);
    uint64_t deadline = fer_compute_deadline(timeout);
    ssize_t result = -FI_EAGAIN;

    while (fer_wait_set_wait(&cq->wait_set, has_event, cq, deadline) &&
           (result = dequeue_entries(cq, entries, count, sources)) == -FI_EAGAIN &&
           !test_and_clear_signal(cq)) {
    }
    return result;
}

static ssize_t wait_for_entries(struct fid_cq *fid, void *entries, size_t count,
                                const void *condition, int timeout)
{
    return wait_for_entries_from(fid, entries, count, nullptr, condition, timeout);
}

static int signal_cq(struct fid_cq *fid)
{
    fer_cq_t *cq = fid_to_cq(fid);

    fer_lock_domain(cq->wait_set.domain);
    cq->signalled = true;
    fer_wait_set_notify(&cq->wait_set);
    fer_unlock_domain(cq->wait_set.domain);
    return 0;
}

static const char *format_cq_error(struct fid_cq *, int prov_errno, const void *, char *buffer,
                                   size_t length)
{
    return fer_format_error(prov_errno, buffer, length);
}

static int control_cq(struct fid *fid, int command, void *arg)
{
    return fer_report_wait_object(ucs_container_of(fid, fer_cq_t, fid.fid)->wait_set.epoll_fd,
                                  command, arg);
}

static int close_cq(struct fid *fid)
{
    fer_cq_t *cq = ucs_container_of(fid, fer_cq_t, fid.fid);
    int error = fer_wait_set_cleanup(&cq->wait_set);

    if (error)
        return error;
    fer_ops_free(cq->wait_set.domain, &cq->entries);
    free(cq);
    return 0;
}

static struct fi_ops fid_ops = FER_FID_OPS(close_cq, FER_UNSUPPORTED, control_cq);

static struct fi_ops_cq cq_ops = {.size = sizeof(cq_ops),
                                  .read = read_entries,
                                  .readfrom = read_entries_from,
                                  .readerr = read_cq_error,
                                  .sread = wait_for_entries,
                                  .sreadfrom = wait_for_entries_from,
                                  .signal = signal_cq,
                                  .strerror = format_cq_error};

int fer_cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq_p,
                void *context)
{
    static const size_t entry_sizes[] = {[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
                                         [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
                                         [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
                                         [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry)};

    if (!attr || attr->format > FI_CQ_FORMAT_TAGGED)
        return -FI_EINVAL;
    if (attr->flags & ~FI_AFFINITY)
        return -FI_EBADFLAGS;
    if (attr->format == FI_CQ_FORMAT_UNSPEC)
        attr->format = FI_CQ_FORMAT_CONTEXT;

    fer_cq_t *cq = calloc(1, sizeof(*cq));
    int error = cq ? fer_wait_set_init(&cq->wait_set, ucs_container_of(domain, fer_domain_t, fid),
                                       attr->wait_obj)
                   : -FI_ENOMEM;
    if (error) {
        free(cq);
        return error;
    }
    cq->fid = (struct fid_cq){.fid = {.fclass = FI_CLASS_CQ, .context = context, .ops = &fid_ops},
                              .ops = &cq_ops};
    cq->entry_size = entry_sizes[attr->format];
    ucs_list_init(&cq->entries);
    *cq_p = &cq->fid;
    return 0;
}
