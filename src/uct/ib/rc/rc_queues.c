/* The buffers and queues that all connections of an interface share. */
#include <ucs/debug/log.h>
#include <uct/ib/rc/rc_private.h>

#include <sys/resource.h>

constexpr unsigned MIN_RECEIVE_BUFFERS = 16;
constexpr unsigned MAX_RECEIVE_BUFFERS = 16384;
constexpr unsigned MAX_SEND_BUFFERS = 128;
constexpr unsigned MAX_WINDOW = 512;
constexpr unsigned MIN_CQ_SIZE = 512;
constexpr unsigned MAX_CQ_SIZE = 4096;
constexpr int CQ_SLACK = 64; /* rc_reserve checks cq_space, but only rc_commit consumes it */

static unsigned get_tx_buffer_count(unsigned rx_depth)
{
    return ucs_min(rx_depth / 2, MAX_SEND_BUFFERS);
}

/* rx_depth becomes a power of two, as an SRQ's size is, of at most `max_count`. */
static bool alloc_buffers(rc_iface_t *iface, uint64_t max_count)
{
    unsigned count = MIN_RECEIVE_BUFFERS;

    max_count =
        ucs_min(ucs_min(max_count, MAX_RECEIVE_BUFFERS), iface->port.device->attr.max_srq_wr);
    while (2UL * count <= max_count)
        count *= 2;
    iface->rx_depth = count;
    iface->window = ucs_min(count / 2, MAX_WINDOW);
    iface->buffers = uct_ib_alloc_buffers(
        iface->port.device, (size_t)(count + get_tx_buffer_count(count)) * RC_BUFFER_SIZE);
    return iface->buffers;
}

/* A low `ulimit -l` is mostly left to queue pairs and to the user's memory. */
static bool alloc_buffers_within_limit(rc_iface_t *iface)
{
    struct rlimit limit;

    if (alloc_buffers(iface, iface->port.settings.rx_queue_length))
        return true;
    uct_ib_log_errno(iface->port.device, UCS_LOG_LEVEL_DIAG, "registering a full set of buffers");
    return getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
           alloc_buffers(iface, ucs_min(limit.rlim_cur / 4 / RC_BUFFER_SIZE, iface->rx_depth / 2));
}

/* A thread domain gives the interface's queue pairs a private doorbell, which needs no lock. */
static void create_thread_domain(rc_iface_t *iface)
{
    uct_ib_device_t *device = iface->port.device;
    struct ibv_td *domain = ibv_alloc_td(device->context, &(struct ibv_td_init_attr){});
    struct ibv_parent_domain_init_attr parent = {.pd = device->pd, .td = domain};

    iface->pd =
        (domain ? ibv_alloc_parent_domain(device->context, &parent) : nullptr) ?: device->pd;
    if (iface->pd != device->pd)
        iface->thread_domain = domain;
    else if (domain)
        ibv_dealloc_td(domain);
}

void rc_destroy_queues(rc_iface_t *iface)
{
    if (iface->srq)
        uct_ibv.destroy_srq(iface->srq);
    if (iface->recv_cq)
        uct_ibv.destroy_cq(iface->recv_cq);
    if (iface->send_cq)
        uct_ibv.destroy_cq(iface->send_cq);
    if (iface->thread_domain) {
        uct_ibv.dealloc_pd(iface->pd);
        ibv_dealloc_td(iface->thread_domain);
    }
    uct_ib_free_buffers(iface->buffers);
    iface->srq = nullptr;
    iface->send_cq = iface->recv_cq = nullptr;
    iface->thread_domain = nullptr;
    iface->buffers = nullptr;
}

static bool create_queues(rc_iface_t *iface)
{
    struct ibv_context *context = iface->port.device->context;
    struct ibv_comp_channel *channel = iface->cm_qp.ud.channel;
    int count = (int)iface->rx_depth;
    int cq_size = (int)ucs_min(ucs_max(4UL * count, MIN_CQ_SIZE), MAX_CQ_SIZE);
    struct ibv_srq_init_attr srq = {.attr = {.max_wr = count - 1, .max_sge = 1}};

    /* Providers add one entry to each queue, and round up to a power of two. */
    iface->cq_space = iface->cq_size = cq_size - CQ_SLACK;
    iface->max_inline = RC_MAX_INLINE;
    create_thread_domain(iface);
    return (iface->send_cq = uct_ibv.create_cq(context, cq_size - 1, nullptr, channel, 0)) &&
           (iface->recv_cq = uct_ibv.create_cq(context, count, nullptr, channel, 0)) &&
           (iface->srq = uct_ibv.create_srq(iface->port.device->pd, &srq)) &&
           iface->driver->init_queues(iface);
}

bool rc_create_queues(rc_iface_t *iface)
{
    if (iface->srq)
        return true;
    if (!alloc_buffers_within_limit(iface) || !create_queues(iface)) {
        uct_ib_log_errno(iface->port.device,
                         iface->has_warned ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_WARN,
                         "creating a worker's queues");
        iface->has_warned = true;
        rc_destroy_queues(iface);
        return false;
    }
    for (unsigned i = 0; i < get_tx_buffer_count(iface->rx_depth); i++)
        rc_free_buffer(iface, rc_get_buffer(iface, iface->rx_depth + i));
    return true;
}
