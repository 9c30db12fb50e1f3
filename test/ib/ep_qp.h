/* Access to transport state below the public API. */
#ifndef TEST_IB_EP_QP_H
#define TEST_IB_EP_QP_H

#include <uct/api/uct.h>

BEGIN_C_DECLS

/* The queue pair of an endpoint on rc_verbs or rc_mlx5. */
struct ibv_qp *get_ep_qp(uct_ep_h ep);

END_C_DECLS

#endif
