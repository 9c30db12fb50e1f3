#pragma once

#include <uct/tl/conn.h>

extern const uct_tl_t uct_rc_verbs_tl, uct_rc_mlx5_tl, uct_ud_verbs_tl;
extern const uct_device_queue_ops_t uct_mlx5_device_queue_ops;
