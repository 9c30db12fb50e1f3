/* Creates the queues of uct/api/mlx5_queue.h: a queue pair and a completion queue for each rank. */
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <uct/api/mlx5_queue.h>
#include <uct/ib/ib_queues.h>
#include <uct/ib/ib_transports.h>
#include <uct/mem/memtype.h>
#include <uct/tl/device_queues.h>

#include <stdlib.h>
#include <sys/uio.h>

typedef struct {
    uct_ib_address_t address;
    uint32_t psn, read_depth;
    uint32_t qpns[]; /* indexed by destination rank */
} conn_info_t;

typedef struct {
    struct ibv_cq *cq;
    struct ibv_qp *qp;
} rank_queues_t;

typedef struct {
    uct_device_queues_t super;
    uct_ib_port_t port;
    unsigned rank, rank_count;
    struct ibv_mr *memory; /* the uct_mlx5_queue_t of each rank */
    uct_gpu_host_regs_t host_regs;
    conn_info_t *conn_info;
    rank_queues_t by_rank[];
} mlx5_queues_t;

static ucs_status_t log_create_error(const mlx5_queues_t *queues)
{
    return uct_ib_log_errno(queues->port.device, UCS_LOG_LEVEL_ERROR, "creating a device queue");
}

static uct_mlx5_queue_t *get_queue(const mlx5_queues_t *queues, unsigned rank)
{
    return (uct_mlx5_queue_t *)queues->memory->addr + rank;
}

static void close_queues(uct_device_queues_t *super)
{
    mlx5_queues_t *queues = ucs_container_of(super, mlx5_queues_t, super);

    uct_gpu_unregister_host(&queues->host_regs);
    for (unsigned rank = 0; rank < queues->rank_count && queues->by_rank[rank].cq; rank++) {
        if (queues->by_rank[rank].qp)
            uct_ibv.destroy_qp(queues->by_rank[rank].qp);
        uct_ibv.destroy_cq(queues->by_rank[rank].cq);
    }
    uct_ib_free_buffers(queues->memory);
    uct_ib_port_close(&queues->port);
    free(queues->conn_info);
    free(queues);
}

static ucs_status_t register_queue_with_gpu(uct_gpu_host_regs_t *host_regs, uct_mlx5_queue_t *queue)
{
    const struct iovec ranges[] = {
        {.iov_base = queue->ring, .iov_len = (size_t)queue->blocks * UCT_MLX5_BLOCK},
        {.iov_base = queue->completions, .iov_len = (size_t)queue->entries * queue->entry_size},
        {.iov_base = queue->send_dbrec, .iov_len = sizeof(uint32_t)},
        {.iov_base = queue->completion_dbrec, .iov_len = sizeof(uint32_t)}};

    ucs_status_t status = uct_gpu_register_mmio(host_regs, queue->doorbell[0], &queue->doorbell[1]);
    for (size_t i = 0; i < ucs_array_size(ranges) && status == UCS_OK; i++)
        status = uct_gpu_register_host(host_regs, ranges[i].iov_base, ranges[i].iov_len);
    return status;
}

static ucs_status_t create_queue(mlx5_queues_t *queues, unsigned rank)
{
    uct_ib_device_t *device = queues->port.device;
    uct_mlx5_queue_t *queue = get_queue(queues, rank);
    rank_queues_t *rank_queues = &queues->by_rank[rank];
    struct mlx5dv_qp qp = {};
    struct mlx5dv_cq cq = {};

    if (!(rank_queues->cq =
              uct_ibv.create_cq(device->context, 2 * UCT_MLX5_SLOTS - 1, nullptr, nullptr, 0)))
        return log_create_error(queues);
    struct ibv_qp_init_attr init = {.send_cq = rank_queues->cq,
                                    .recv_cq = rank_queues->cq,
                                    .cap = {.max_send_wr = UCT_MLX5_SLOTS,
                                            .max_send_sge = 1,
                                            .max_inline_data = UCT_MLX5_MAX_INLINE},
                                    .qp_type = IBV_QPT_RC};
    if (!(rank_queues->qp = uct_ibv.create_qp(device->pd, &init)) ||
        (errno = uct_ibv.mlx5dv_init_obj(
             &(struct mlx5dv_obj){.qp = {.in = rank_queues->qp, .out = &qp},
                                  .cq = {.in = rank_queues->cq, .out = &cq}},
             MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ)))
        return log_create_error(queues);

    queue->ring = qp.sq.buf;
    queue->blocks = qp.sq.wqe_cnt;
    queue->send_dbrec = &qp.dbrec[MLX5_SND_DBR];
    queue->doorbell[0] = qp.bf.reg;
    queue->qpn = queues->conn_info->qpns[rank] = rank_queues->qp->qp_num;
    queue->completions = cq.buf;
    queue->entries = cq.cqe_cnt;
    queue->entry_size = cq.cqe_size;
    queue->completion_dbrec = cq.dbrec;
    queue->slot_key = queues->memory->lkey;
    return register_queue_with_gpu(&queues->host_regs, queue);
}

static ucs_status_t create_queues(mlx5_queues_t *queues)
{
    uct_ib_device_t *device = queues->port.device;
    size_t conn_info_length = sizeof(conn_info_t) + queues->rank_count * sizeof(uint32_t);

    if (device->attr.atomic_cap == IBV_ATOMIC_NONE)
        return ucs_fail(
            UCS_ERR_UNSUPPORTED,
            "%s has no atomics, which kernels need; choose another with UCX_NET_DEVICES",
            queues->port.name);
    if (!(queues->conn_info = calloc(1, conn_info_length)) ||
        !(queues->memory =
              uct_ib_alloc_buffers(device, queues->rank_count * sizeof(uct_mlx5_queue_t))))
        return log_create_error(queues);
    *queues->conn_info = (conn_info_t){.address = queues->port.address,
                                       .psn = ucs_random(),
                                       .read_depth = uct_ib_get_read_depth(device)};
    queues->super = (uct_device_queues_t){.ops = &uct_mlx5_device_queue_ops,
                                          .domain = &device->domain,
                                          .conn_info = queues->conn_info,
                                          .conn_info_length = conn_info_length};

    ucs_status_t status =
        uct_gpu_register_host(&queues->host_regs, queues->memory->addr, queues->memory->length);
    for (unsigned rank = 0; rank < queues->rank_count && status == UCS_OK; rank++)
        status = create_queue(queues, rank);
    return status;
}

static ucs_status_t open_queues(const ucs_config_t *config, unsigned rank, unsigned rank_count,
                                uct_gpu_t *gpu, uct_device_queues_t **queues_p)
{
    mlx5_queues_t *queues = calloc(1, sizeof(*queues) + rank_count * sizeof(rank_queues_t));
    if (!queues)
        return ucs_fail_errno("allocating device queues");

    *queues = (mlx5_queues_t){.rank = rank, .rank_count = rank_count, .host_regs.gpu = gpu};
    ucs_status_t status = uct_ib_port_open(config, nullptr, true, &queues->port);
    if (status != UCS_OK)
        free(queues);
    else if ((status = create_queues(queues)) != UCS_OK)
        close_queues(&queues->super);
    else
        *queues_p = &queues->super;
    return status;
}

static ucs_status_t connect_queue(uct_device_queues_t *super, unsigned rank,
                                  const void *packed_info, uct_mlx5_queue_t **queue_p)
{
    mlx5_queues_t *queues = ucs_container_of(super, mlx5_queues_t, super);
    const conn_info_t *conn_info = packed_info;

    if (!uct_ib_is_reachable(&queues->port, &conn_info->address))
        return ucs_fail(UCS_ERR_UNREACHABLE,
                        "%s is not on the network of rank %u; choose a port with UCX_NET_DEVICES",
                        queues->port.name, rank);
    if (!uct_ib_connect_rc_qp(&queues->port, queues->by_rank[rank].qp, &conn_info->address,
                              conn_info->qpns[queues->rank],
                              (conn_info->psn + queues->conn_info->psn) & UCS_MASK(24),
                              ucs_min(conn_info->read_depth, UINT8_MAX)))
        return log_create_error(queues);
    *queue_p = get_queue(queues, rank);
    return UCS_OK;
}

const uct_device_queue_ops_t uct_mlx5_device_queue_ops = {
    .open = open_queues, .connect = connect_queue, .close = close_queues};
