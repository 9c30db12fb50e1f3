/* Event queues. The provider generates no events, so a queue contains only those of fi_eq_write. */
#include "fer_provider.h"

#include <sys/eventfd.h>
#include <unistd.h>

typedef struct {
    ucs_list_t link;
    uint32_t type;
    size_t length;
    char data[];
} event_t;

typedef struct {
    struct fid_eq fid;
    fer_fabric_t *fabric;
    pthread_mutex_t lock;
    ucs_list_t events;
    int event_fd; /* readable while `events` is not empty */
} eq_t;

static ssize_t read_event(struct fid_eq *fid, uint32_t *type, void *buffer, size_t length,
                          uint64_t flags)
{
    eq_t *eq = ucs_container_of(fid, eq_t, fid);
    eventfd_t value;

    pthread_mutex_lock(&eq->lock);
    event_t *event = ucs_list_first(&eq->events, event_t, link);
    ssize_t result = ucs_list_is_empty(&eq->events) ? -FI_EAGAIN
                     : length < event->length       ? -FI_ETOOSMALL
                                                    : (ssize_t)event->length;
    if (result >= 0) {
        *type = event->type;
        memcpy(buffer, event->data, event->length);
    }
    if (result >= 0 && !(flags & FI_PEEK)) {
        ucs_list_remove(&event->link);
        eventfd_read(eq->event_fd, &value);
        free(event);
    }
    pthread_mutex_unlock(&eq->lock);
    return result;
}

static ssize_t read_eq_error(struct fid_eq *, struct fi_eq_err_entry *, uint64_t)
{
    return -FI_EAGAIN;
}

static ssize_t write_event(struct fid_eq *fid, uint32_t type, const void *buffer, size_t length,
                           uint64_t)
{
    eq_t *eq = ucs_container_of(fid, eq_t, fid);
    event_t *event = malloc(sizeof(*event) + length);

    if (!event)
        return -FI_ENOMEM;
    *event = (event_t){.type = type, .length = length};
    memcpy(event->data, buffer, length);
    pthread_mutex_lock(&eq->lock);
    ucs_list_append(&eq->events, &event->link);
    eventfd_write(eq->event_fd, 1);
    pthread_mutex_unlock(&eq->lock);
    return (ssize_t)length;
}

static ssize_t wait_for_event(struct fid_eq *fid, uint32_t *type, void *buffer, size_t length,
                              int timeout, uint64_t flags)
{
    struct pollfd poll_fd = {.fd = ucs_container_of(fid, eq_t, fid)->event_fd, .events = POLLIN};
    uint64_t deadline = fer_compute_deadline(timeout);
    ssize_t result;

    while ((result = read_event(fid, type, buffer, length, flags)) == -FI_EAGAIN &&
           poll(&poll_fd, 1, fer_get_remaining_ms(deadline)) > 0) {
    }
    return result;
}

static const char *format_eq_error(struct fid_eq *, int prov_errno, const void *, char *buffer,
                                   size_t length)
{
    return fer_format_error(prov_errno, buffer, length);
}

static int control_eq(struct fid *fid, int command, void *arg)
{
    return fer_report_wait_object(ucs_container_of(fid, eq_t, fid.fid)->event_fd, command, arg);
}

static int close_eq(struct fid *fid)
{
    eq_t *eq = ucs_container_of(fid, eq_t, fid.fid);

    ucs_list_for_each(event_t, event, &eq->events, link)
        free(event);
    close(eq->event_fd);
    eq->fabric->refcount--;
    free(eq);
    return 0;
}

static struct fi_ops fid_ops = FER_FID_OPS(close_eq, FER_UNSUPPORTED, control_eq);

static struct fi_ops_eq eq_ops = {.size = sizeof(eq_ops),
                                  .read = read_event,
                                  .readerr = read_eq_error,
                                  .write = write_event,
                                  .sread = wait_for_event,
                                  .strerror = format_eq_error};

int fer_eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq_p,
                void *context)
{
    int error = attr ? fer_check_wait_object(attr->wait_obj) : 0;
    if (error)
        return error;

    int event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK | EFD_SEMAPHORE);
    if (event_fd < 0)
        return -errno;
    eq_t *eq = malloc(sizeof(*eq));
    if (!eq) {
        close(event_fd);
        return -FI_ENOMEM;
    }
    *eq = (eq_t){.fid = {.fid = {.fclass = FI_CLASS_EQ, .context = context, .ops = &fid_ops},
                         .ops = &eq_ops},
                 .fabric = ucs_container_of(fabric, fer_fabric_t, fid),
                 .lock = PTHREAD_MUTEX_INITIALIZER,
                 .event_fd = event_fd};
    ucs_list_init(&eq->events);
    eq->fabric->refcount++;
    *eq_p = &eq->fid;
    return 0;
}
