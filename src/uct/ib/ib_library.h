/* rdma-core's functions. The library is loaded only on a host that has an RDMA device, so other
 * hosts need not install it. Inline functions, such as ibv_post_send, are called directly. */
#pragma once

#include <ucs/sys/base.h>

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

/* clang-format off */
#define UCT_IBV_FUNCTIONS(each) \
    each(get_device_list) each(free_device_list) each(open_device) each(close_device) \
    each(query_device) each(query_port) each(alloc_pd) each(dealloc_pd) \
    each(reg_mr) each(dereg_mr) each(create_comp_channel) each(destroy_comp_channel) \
    each(create_cq) each(destroy_cq) each(get_cq_event) each(ack_cq_events) \
    each(create_srq) each(destroy_srq) each(create_qp) each(modify_qp) each(destroy_qp) \
    each(create_ah) each(destroy_ah) each(get_async_event) each(ack_async_event) \
    each(wc_status_str) each(event_type_str)
/* clang-format on */

#define UCT_IBV_MEMBER(name) typeof(ibv_##name) *name;

/* uct_ibv.create_qp is ibv_create_qp, and so on. */
typedef struct {
    UCT_IBV_FUNCTIONS(UCT_IBV_MEMBER)
    typeof(_ibv_query_gid_ex) *query_gid_ex;
    typeof(mlx5dv_is_supported) *mlx5dv_is_supported; /* nullptr without libmlx5 */
    typeof(mlx5dv_init_obj) *mlx5dv_init_obj;
} uct_ibv_t;

extern UCS_HIDDEN uct_ibv_t uct_ibv;

/* Returns whether the host has an RDMA device and uct_ibv is initialized. */
bool uct_ibv_load(void);
