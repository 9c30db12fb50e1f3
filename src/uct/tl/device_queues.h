/* The optional part of a transport that provides a send queue to each rank, written by user code
 * such as a GPU kernel. */
#pragma once

#include <uct/tl/rma_ops.h>

struct uct_gpu;
struct uct_mlx5_queue;

typedef struct {
    const uct_device_queue_ops_t *ops;
    uct_domain_t *domain;  /* registers the memory that the queues access */
    const void *conn_info; /* for each rank's `connect`; equally long on all ranks */
    size_t conn_info_length;
} uct_device_queues_t;

struct uct_device_queue_ops {
    /* If `gpu` is not nullptr, its kernels get access. UCS_ERR_NO_DEVICE is not logged. */
    ucs_status_t (*open)(const ucs_config_t *config, unsigned rank, unsigned rank_count,
                         struct uct_gpu *gpu, uct_device_queues_t **queues_p);
    /* `conn_info` is aligned to 8 bytes. */
    ucs_status_t (*connect)(uct_device_queues_t *queues, unsigned rank, const void *conn_info,
                            struct uct_mlx5_queue **queue_p);
    /* All memory in queues->domain must be deregistered first. */
    void (*close)(uct_device_queues_t *queues);
};
