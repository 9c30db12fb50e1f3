/* Counters of successes and of errors. */
#include "fer_provider.h"

typedef struct {
    const fer_counter_t *counter;
    uint64_t threshold, errors; /* `errors` is the error count when the wait began */
    int result;
} counter_wait_t;

static inline fer_counter_t *fid_to_counter(struct fid_cntr *fid)
{
    return ucs_container_of(fid, fer_counter_t, fid);
}

static uint64_t read_counter_field(fer_counter_t *counter, const uint64_t *field)
{
    fer_wait_set_progress(&counter->wait_set);
    fer_lock_domain(counter->wait_set.domain);
    uint64_t value = *field;
    fer_unlock_domain(counter->wait_set.domain);
    return value;
}

static int update_counter_field(fer_counter_t *counter, uint64_t *field, bool is_increment,
                                uint64_t value)
{
    fer_lock_domain(counter->wait_set.domain);
    *field = is_increment ? *field + value : value;
    counter->changed = true;
    fer_wait_set_notify(&counter->wait_set);
    fer_unlock_domain(counter->wait_set.domain);
    return 0;
}

static uint64_t read_value(struct fid_cntr *fid)
{
    return read_counter_field(fid_to_counter(fid), &fid_to_counter(fid)->value);
}

static uint64_t read_errors(struct fid_cntr *fid)
{
    return read_counter_field(fid_to_counter(fid), &fid_to_counter(fid)->errors);
}

static int add_value(struct fid_cntr *fid, uint64_t value)
{
    return update_counter_field(fid_to_counter(fid), &fid_to_counter(fid)->value, true, value);
}

static int set_value(struct fid_cntr *fid, uint64_t value)
{
    return update_counter_field(fid_to_counter(fid), &fid_to_counter(fid)->value, false, value);
}

static int add_errors(struct fid_cntr *fid, uint64_t value)
{
    return update_counter_field(fid_to_counter(fid), &fid_to_counter(fid)->errors, true, value);
}

static int set_errors(struct fid_cntr *fid, uint64_t value)
{
    return update_counter_field(fid_to_counter(fid), &fid_to_counter(fid)->errors, false, value);
}

static bool is_wait_complete(void *arg)
{
    counter_wait_t *wait = arg;

    wait->result = wait->counter->value >= wait->threshold ? 0
                   : wait->counter->errors != wait->errors ? -FI_EAVAIL
                                                           : -FI_ETIMEDOUT;
    return wait->result != -FI_ETIMEDOUT;
}

static int wait_for_threshold(struct fid_cntr *fid, uint64_t threshold, int timeout)
{
    fer_counter_t *counter = fid_to_counter(fid);
    uint64_t deadline = fer_compute_deadline(timeout);

    fer_lock_domain(counter->wait_set.domain);
    counter_wait_t wait = {.counter = counter, .threshold = threshold, .errors = counter->errors};
    fer_unlock_domain(counter->wait_set.domain);
    /* Unlike fi_cq_sread, fi_cntr_wait does not return on a signal. */
    while (!fer_wait_set_wait(&counter->wait_set, is_wait_complete, &wait, deadline) &&
           fer_get_remaining_ms(deadline) != 0) {
    }
    return wait.result;
}

static bool test_and_clear_changed(void *arg)
{
    fer_counter_t *counter = arg;
    bool changed = counter->changed;

    counter->changed = false;
    return changed;
}

bool fer_counter_try_arm(fer_counter_t *counter)
{
    return fer_wait_set_arm(&counter->wait_set, test_and_clear_changed, counter);
}

static int control_counter(struct fid *fid, int command, void *arg)
{
    return fer_report_wait_object(ucs_container_of(fid, fer_counter_t, fid.fid)->wait_set.epoll_fd,
                                  command, arg);
}

static int close_counter(struct fid *fid)
{
    fer_counter_t *counter = ucs_container_of(fid, fer_counter_t, fid.fid);
    int error = fer_wait_set_cleanup(&counter->wait_set);

    if (!error)
        free(counter);
    return error;
}

static struct fi_ops fid_ops = FER_FID_OPS(close_counter, FER_UNSUPPORTED, control_counter);

static struct fi_ops_cntr counter_ops = {.size = sizeof(counter_ops),
                                         .read = read_value,
                                         .readerr = read_errors,
                                         .add = add_value,
                                         .set = set_value,
                                         .wait = wait_for_threshold,
                                         .adderr = add_errors,
                                         .seterr = set_errors};

int fer_counter_open(struct fid_domain *domain, struct fi_cntr_attr *attr,
                     struct fid_cntr **counter_p, void *context)
{
    if (attr && (attr->events != FI_CNTR_EVENTS_COMP || attr->flags))
        return -FI_EINVAL;

    fer_counter_t *counter = calloc(1, sizeof(*counter));
    int error =
        counter ? fer_wait_set_init(&counter->wait_set, ucs_container_of(domain, fer_domain_t, fid),
                                    attr ? attr->wait_obj : FI_WAIT_NONE)
                : -FI_ENOMEM;
    if (error) {
        free(counter);
        return error;
    }
    counter->fid = (struct fid_cntr){
        .fid = {.fclass = FI_CLASS_CNTR, .context = context, .ops = &fid_ops}, .ops = &counter_ops};
    *counter_p = &counter->fid;
    return 0;
}
