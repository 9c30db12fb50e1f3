#include <ib/ep_qp.h>
#include <uct/ib/rc/rc_private.h>
#include <uct/iface/iface_ep.h>

struct ibv_qp *get_ep_qp(uct_ep_h ep)
{
    return rc_get_conn(uct_get_base_ep(ep)->conn)->qp;
}
