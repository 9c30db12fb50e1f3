/* The uverbs commands that libibverbs writes to the device file. On real hardware the kernel
 * handles them. */
#include "control.h"
#include "model.h"

#include <rdma/mlx5-abi.h>

constexpr int PART_SIZE = 512;
constexpr int MAX_RECEIVE_WQE = 512;
constexpr int MAX_SGE = 30;
constexpr int MAX_OBJECTS = 1 << 18;

/* A command in non-extended form. Each part is padded with zeros to PART_SIZE. */
typedef struct {
    client_t *client;
    const mlx5_model_request_t *request;
    uint64_t in[PART_SIZE / 8], driver_in[PART_SIZE / 8];
    uint64_t out[PART_SIZE / 8], driver_out[PART_SIZE / 8];
} call_t;

static void *find_client_object(const call_t *call, uint32_t handle, kind_t kind)
{
    object_t *object = object_find(handle, kind);

    return object && object->client == call->client ? object : nullptr;
}

static uint32_t round_up_to_power_of_two(uint32_t value)
{
    return value <= 1 ? 1 : 2U << (31 - __builtin_clz(value - 1));
}

static int get_context(call_t *call)
{
    const struct mlx5_ib_alloc_ucontext_req_v2 *request = (void *)call->driver_in;
    client_t *client = call->client;

    if (request->flags & MLX5_IB_ALLOC_UCTX_DEVX)
        return EOPNOTSUPP;
    if (client->pages || !client_map_pages(client, call->request->device_fd) ||
        !(client->async = channel_open(client, call->request->event_fd)))
        return EIO;

    *(struct ib_uverbs_get_context_resp *)call->out = (struct ib_uverbs_get_context_resp){
        .async_fd = call->request->event_fd, .num_comp_vectors = 1};
    *(struct mlx5_ib_alloc_ucontext_resp *)call->driver_out = (struct mlx5_ib_alloc_ucontext_resp){
        .qp_tab_size = MAX_OBJECTS,
        .bf_reg_size = 2 * BFREG_HALF_SIZE,
        .tot_bfregs = STATIC_BFREG_COUNT,
        .cache_line_size = 64,
        .max_sq_desc_sz = MAX_SEGMENTS * SEGMENT_SIZE,
        .max_rq_desc_sz = MAX_RECEIVE_WQE,
        .max_send_wqebb = MAX_QUEUE_DEPTH,
        .max_recv_wr = MAX_QUEUE_DEPTH,
        .max_srq_recv_wr = MAX_QUEUE_DEPTH,
        .num_ports = 1,
        .response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp),
        .cqe_version = 1,
        .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
        .log_uar_size = 12,
        .num_uars_per_page = 1,
        .num_dyn_bfregs = DYNAMIC_BFREG_COUNT,
    };
    return 0;
}

static int query_device(call_t *call)
{
    *(struct ib_uverbs_query_device_resp *)call->out = (struct ib_uverbs_query_device_resp){
        .fw_ver = UINT64_C(16) << 32,
        .node_guid = htobe64(NODE_GUID),
        .sys_image_guid = htobe64(NODE_GUID),
        .max_mr_size = UINT64_MAX,
        .page_size_cap = -UINT64_C(4096),
        .vendor_id = 0x2c9,
        .vendor_part_id = 4119,
        .max_qp = MAX_OBJECTS,
        .max_qp_wr = MAX_QUEUE_DEPTH,
        .device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_PORT_ACTIVE_EVENT,
        .max_sge = MAX_SGE,
        .max_sge_rd = MAX_SGE,
        .max_cq = MAX_OBJECTS,
        .max_cqe = (1 << 22) - 1,
        .max_mr = MAX_OBJECTS,
        .max_pd = MAX_OBJECTS,
        .max_qp_rd_atom = MAX_RD_ATOMIC,
        .max_res_rd_atom = MAX_RD_ATOMIC * MAX_OBJECTS,
        .max_qp_init_rd_atom = MAX_RD_ATOMIC,
        .atomic_cap = IBV_ATOMIC_HCA,
        .max_ah = INT32_MAX,
        .max_srq = MAX_OBJECTS,
        .max_srq_wr = MAX_QUEUE_DEPTH - 1,
        .max_srq_sge = MAX_SGE + 1,
        .max_pkeys = 1,
        .local_ca_ack_delay = 16,
        .phys_port_cnt = 1,
    };
    return 0;
}

static int query_port(call_t *call)
{
    *(struct ib_uverbs_query_port_resp *)call->out = (struct ib_uverbs_query_port_resp){
        .max_msg_sz = model.max_message,
        .gid_tbl_len = port_get_gid_table_size(),
        .pkey_tbl_len = 1,
        .lid = port_get_lid(),
        .sm_lid = port_get_lid(),
        .state = model.port_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .max_vl_num = 4,
        .active_width = 2,                     /* four lanes */
        .active_speed = 32,                    /* of 25 Gb/s */
        .phys_state = model.port_down ? 2 : 5, /* polling, or link up */
        .link_layer = model.roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = model.roce ? IBV_QPF_GRH_REQUIRED : 0,
    };
    return ((struct ib_uverbs_query_port *)call->in)->port_num == 1 ? 0 : EINVAL;
}

static int alloc_pd(call_t *call)
{
    object_t *pd = object_create(call->client, KIND_PD, sizeof(*pd), nullptr);

    ((struct ib_uverbs_alloc_pd_resp *)call->out)->pd_handle = pd->id;
    ((struct mlx5_ib_alloc_pd_resp *)call->driver_out)->pdn = pd->id;
    return 0;
}

static int reg_mr(call_t *call)
{
    const struct ib_uverbs_reg_mr *in = (void *)call->in;
    object_t *pd = find_client_object(call, in->pd_handle, KIND_PD);

    if (in->access_flags & IBV_ACCESS_ON_DEMAND)
        return EOPNOTSUPP;
    if (!pd || in->length == 0 || (in->start ^ in->hca_va) % UAR_PAGE_SIZE ||
        (in->access_flags & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) &&
         !(in->access_flags & IBV_ACCESS_LOCAL_WRITE)))
        return EINVAL;
    if (!memory_may_pin(call->client, in->length))
        return ENOMEM;

    mr_t *mr = object_create(call->client, KIND_MR, sizeof(*mr), pd);
    *mr = (mr_t){.super = mr->super,
                 .start = in->start,
                 .length = in->length,
                 .iova = in->hca_va,
                 .access = in->access_flags};
    *(struct ib_uverbs_reg_mr_resp *)call->out =
        (struct ib_uverbs_reg_mr_resp){.mr_handle = mr->super.id,
                                       .lkey = memory_get_key(mr, false),
                                       .rkey = memory_get_key(mr, true)};
    return 0;
}

/* Only RoCE sends this command, to resolve the peer's Ethernet address. */
static int create_ah(call_t *call)
{
    const struct ib_uverbs_create_ah *in = (void *)call->in;
    object_t *pd = find_client_object(call, in->pd_handle, KIND_PD);

    if (!pd || !port_is_valid_source(in->attr.is_global, in->attr.grh.sgid_index))
        return EINVAL;

    object_t *ah = object_create(call->client, KIND_AH, sizeof(*ah), pd);
    ((struct ib_uverbs_create_ah_resp *)call->out)->ah_handle = ah->id;
    return 0;
}

static int create_comp_channel(call_t *call)
{
    ((struct ib_uverbs_create_comp_channel_resp *)call->out)->fd = call->request->event_fd;
    return channel_open(call->client, call->request->event_fd) ? 0 : EIO;
}

static int create_cq(call_t *call)
{
    const struct ib_uverbs_ex_create_cq *in = (void *)(call->in + 1);
    const struct mlx5_ib_create_cq *driver = (void *)call->driver_in;
    channel_t *channel = channel_find(call->client, in->comp_channel);

    if ((in->comp_channel >= 0 && !channel) || in->comp_vector != 0 || driver->cqe_comp_en)
        return EINVAL;

    cq_t *cq = object_create(call->client, KIND_CQ, sizeof(*cq), nullptr);
    cq->super.user_handle = in->user_handle;
    cq->buffer = driver->buf_addr;
    cq->dbrec = driver->db_addr;
    cq->size = round_up_to_power_of_two(in->cqe + 1);
    cq->entry_size = driver->cqe_size;
    cq->ignores_overrun = in->flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
    cq->channel = channel;
    /* The first arm may store zero, so the initial value is one that no arm stores. */
    cq->arm = UINT32_MAX;
    memory_publish(call->client, cq->dbrec + 4, &cq->arm, sizeof(cq->arm));

    *(struct ib_uverbs_create_cq_resp *)call->out =
        (struct ib_uverbs_create_cq_resp){.cq_handle = cq->super.id, .cqe = cq->size - 1};
    ((struct mlx5_ib_create_cq_resp *)call->driver_out)->cqn = cq->super.id;
    return 0;
}

static int create_srq(call_t *call)
{
    const struct ib_uverbs_create_srq *in = (void *)call->in;
    const struct mlx5_ib_create_srq *driver = (void *)call->driver_in;
    object_t *pd = find_client_object(call, in->pd_handle, KIND_PD);
    uint32_t stride = round_up_to_power_of_two(SEGMENT_SIZE * (1 + MAX(in->max_sge, 1)));

    if (!pd || driver->flags || stride > MAX_RECEIVE_WQE || in->max_wr >= MAX_QUEUE_DEPTH)
        return EINVAL;

    srq_t *srq = object_create(call->client, KIND_SRQ, sizeof(*srq), pd);
    srq->super.user_handle = in->user_handle;
    srq->queue = (rq_t){.buffer = driver->buf_addr,
                        .dbrec = driver->db_addr,
                        .size = round_up_to_power_of_two(in->max_wr + 1),
                        .stride = stride};
    *(struct ib_uverbs_create_srq_resp *)call->out =
        (struct ib_uverbs_create_srq_resp){.srq_handle = srq->super.id,
                                           .max_wr = srq->queue.size - 1,
                                           .max_sge = stride / SEGMENT_SIZE - 1,
                                           .srqn = srq->super.id};
    ((struct mlx5_ib_create_srq_resp *)call->driver_out)->srqn = srq->super.id;
    return 0;
}

static int modify_srq(call_t *call)
{
    const struct ib_uverbs_modify_srq *in = (void *)call->in;
    srq_t *srq = find_client_object(call, in->srq_handle, KIND_SRQ);

    if (!srq || in->attr_mask != IBV_SRQ_LIMIT || in->srq_limit >= srq->queue.size)
        return EINVAL;
    srq->limit = in->srq_limit;
    return 0;
}

/* One buffer holds the receive ring and then the send ring. */
static void lay_out_queues(qp_t *qp, const struct mlx5_ib_create_qp *driver)
{
    qp->rq = (rq_t){.buffer = driver->buf_addr,
                    .dbrec = driver->db_addr + 4UL * MLX5_RCV_DBR,
                    .size = driver->rq_wqe_count,
                    .stride = 1U << driver->rq_wqe_shift};
    qp->sq = (sq_t){.buffer = driver->buf_addr + (uint64_t)qp->rq.size * qp->rq.stride,
                    .dbrec = driver->db_addr + 4UL * MLX5_SND_DBR,
                    .size = driver->sq_wqe_count,
                    .copy = allocate_zeroed((driver->sq_wqe_count + 1UL) * WQEBB_SIZE)};
}

static int create_qp(call_t *call)
{
    const struct ib_uverbs_ex_create_qp *in = (void *)(call->in + 1);
    const struct mlx5_ib_create_qp *driver = (void *)call->driver_in;
    object_t *pd = find_client_object(call, in->pd_handle, KIND_PD);
    cq_t *send_cq = find_client_object(call, in->send_cq_handle, KIND_CQ);
    cq_t *recv_cq = find_client_object(call, in->recv_cq_handle, KIND_CQ);
    srq_t *srq = in->is_srq ? find_client_object(call, in->srq_handle, KIND_SRQ) : nullptr;
    bool dynamic = driver->flags & MLX5_QP_FLAG_BFREG_INDEX;

    if ((in->qp_type != IBV_QPT_RC && in->qp_type != IBV_QPT_UD) || in->create_flags ||
        driver->flags &
            ~(MLX5_QP_FLAG_SCATTER_CQE | MLX5_QP_FLAG_ALLOW_SCATTER_CQE | MLX5_QP_FLAG_BFREG_INDEX))
        return EOPNOTSUPP;
    if (!pd || !send_cq || !recv_cq || (in->is_srq && !srq) ||
        (dynamic && driver->bfreg_index >= DYNAMIC_BFREG_COUNT))
        return EINVAL;

    qp_t *qp = object_create(call->client, KIND_QP, sizeof(*qp), pd);
    qp->super.user_handle = in->user_handle;
    qp->type = in->qp_type;
    qp->user_index = driver->uidx;
    qp->scatters_receives = qp->type == IBV_QPT_RC && driver->flags & MLX5_QP_FLAG_SCATTER_CQE;
    qp->scatters_responses =
        qp->scatters_receives && (in->sq_sig_all || driver->flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE);
    qp->send_cq = send_cq;
    qp->recv_cq = recv_cq;
    qp->srq = srq;
    qp->attr.sq_sig_all = in->sq_sig_all;
    send_cq->super.refcount++;
    recv_cq->super.refcount++;
    if (srq)
        srq->super.refcount++;
    lay_out_queues(qp, driver);

    uint32_t bfreg = dynamic ? driver->bfreg_index : bfreg_select(call->client);
    bfreg_attach(qp, bfreg, dynamic);
    ((struct mlx5_ib_create_qp_resp *)call->driver_out)->bfreg_index = bfreg;
    *(struct ib_uverbs_create_qp_resp *)call->out =
        (struct ib_uverbs_create_qp_resp){.qp_handle = qp->super.id,
                                          .qpn = qp->super.id,
                                          .max_send_wr = in->max_send_wr,
                                          .max_recv_wr = in->max_recv_wr,
                                          .max_send_sge = in->max_send_sge,
                                          .max_recv_sge = in->max_recv_sge,
                                          .max_inline_data = in->max_inline_data};
    return 0;
}

static int query_qp(call_t *call)
{
    qp_t *qp =
        find_client_object(call, ((struct ib_uverbs_query_qp *)call->in)->qp_handle, KIND_QP);

    if (!qp)
        return EINVAL;
    qp->attr.cur_qp_state = qp->attr.qp_state;
    memcpy(call->out, &qp->attr, sizeof(qp->attr));
    return 0;
}

static int modify_qp(call_t *call)
{
    const struct ib_uverbs_modify_qp *in = (void *)call->in;
    qp_t *qp = find_client_object(call, in->qp_handle, KIND_QP);

    return qp ? qp_modify(qp, in) : EINVAL;
}

/* A destroy command holds only the handle, preceded by the response address if the object has
 * events. */
static int destroy_object(call_t *call, kind_t kind)
{
    object_t *object = find_client_object(call, (uint32_t)call->in[kind >= KIND_CQ], kind);
    uint32_t *events = (uint32_t *)call->out;

    if (!object || object->refcount)
        return object ? EBUSY : EINVAL;
    if (kind == KIND_QP)
        qp_check_doorbell((qp_t *)object, true);
    event_discard_unread(object);
    if (kind == KIND_CQ)
        *events++ = ((cq_t *)object)->events;
    *events = object->async_events;
    object_destroy(object);
    return 0;
}

typedef struct {
    size_t in, out; /* sizes of the non-extended form */
    int (*run)(call_t *call);
    kind_t destroyed_kind; /* used if `run` is null */
} command_t;

#define SIZES_WITHOUT_RESPONSE(name) .in = sizeof(struct ib_uverbs_##name)
#define SIZES_WITH_RESPONSE(name) \
    .in = sizeof(struct ib_uverbs_##name), .out = sizeof(struct ib_uverbs_##name##_resp)

static const command_t commands[IB_USER_VERBS_CMD_COMMAND_MASK + 1] = {
    [IB_USER_VERBS_CMD_GET_CONTEXT] = {SIZES_WITH_RESPONSE(get_context), .run = get_context},
    [IB_USER_VERBS_CMD_QUERY_DEVICE] = {SIZES_WITH_RESPONSE(query_device), .run = query_device},
    [IB_USER_VERBS_CMD_QUERY_PORT] = {SIZES_WITH_RESPONSE(query_port), .run = query_port},
    [IB_USER_VERBS_CMD_ALLOC_PD] = {SIZES_WITH_RESPONSE(alloc_pd), .run = alloc_pd},
    [IB_USER_VERBS_CMD_REG_MR] = {SIZES_WITH_RESPONSE(reg_mr), .run = reg_mr},
    [IB_USER_VERBS_CMD_CREATE_AH] = {SIZES_WITH_RESPONSE(create_ah), .run = create_ah},
    [IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL] = {SIZES_WITH_RESPONSE(create_comp_channel),
                                               .run = create_comp_channel},
    [IB_USER_VERBS_CMD_CREATE_CQ] = {SIZES_WITH_RESPONSE(create_cq), .run = create_cq},
    [IB_USER_VERBS_CMD_CREATE_SRQ] = {SIZES_WITH_RESPONSE(create_srq), .run = create_srq},
    [IB_USER_VERBS_CMD_MODIFY_SRQ] = {SIZES_WITHOUT_RESPONSE(modify_srq), .run = modify_srq},
    [IB_USER_VERBS_CMD_CREATE_QP] = {SIZES_WITH_RESPONSE(create_qp), .run = create_qp},
    [IB_USER_VERBS_CMD_QUERY_QP] = {SIZES_WITH_RESPONSE(query_qp), .run = query_qp},
    [IB_USER_VERBS_CMD_MODIFY_QP] = {SIZES_WITHOUT_RESPONSE(modify_qp), .run = modify_qp},
    [IB_USER_VERBS_CMD_DEALLOC_PD] = {SIZES_WITHOUT_RESPONSE(dealloc_pd),
                                      .destroyed_kind = KIND_PD},
    [IB_USER_VERBS_CMD_DEREG_MR] = {SIZES_WITHOUT_RESPONSE(dereg_mr), .destroyed_kind = KIND_MR},
    [IB_USER_VERBS_CMD_DESTROY_AH] = {SIZES_WITHOUT_RESPONSE(destroy_ah),
                                      .destroyed_kind = KIND_AH},
    [IB_USER_VERBS_CMD_DESTROY_CQ] = {SIZES_WITH_RESPONSE(destroy_cq), .destroyed_kind = KIND_CQ},
    [IB_USER_VERBS_CMD_DESTROY_SRQ] = {SIZES_WITH_RESPONSE(destroy_srq),
                                       .destroyed_kind = KIND_SRQ},
    [IB_USER_VERBS_CMD_DESTROY_QP] = {SIZES_WITH_RESPONSE(destroy_qp), .destroyed_kind = KIND_QP},
};

int uverbs_run_command(client_t *client, const void *request, size_t length, uint8_t *response,
                       size_t *response_length)
{
    call_t call = {.client = client, .request = request};
    const struct ib_uverbs_cmd_hdr *header = (const void *)(call.request + 1);
    const command_t *command = &commands[header->command & IB_USER_VERBS_CMD_COMMAND_MASK];
    const uint8_t *body = (const uint8_t *)(header + 1);
    uint8_t *in = (uint8_t *)call.in;
    size_t in_size = command->in, out_size = command->out;
    size_t total_out = 4UL * header->out_words;

    /* An extended command states its sizes, and keeps the response's address in its header. */
    if (header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED) {
        const struct ib_uverbs_ex_cmd_hdr *extended_header = (const void *)body;

        body += sizeof(*extended_header);
        in += command->out ? sizeof(extended_header->response) : 0;
        in_size = 8UL * header->in_words;
        out_size = 8UL * header->out_words;
        total_out = out_size + 8UL * extended_header->provider_out_words;
        ((uint32_t *)call.out)[command->out / 4 + 1] = out_size; /* response_length */
    }
    if (command->in == 0)
        return EOPNOTSUPP;

    size_t driver_size = (const uint8_t *)request + length - (body + in_size);
    if (in_size >= PART_SIZE || driver_size > PART_SIZE || out_size > PART_SIZE ||
        total_out - out_size > PART_SIZE)
        return EINVAL;
    memcpy(in, body, in_size);
    memcpy(call.driver_in, body + in_size, driver_size);

    int error = command->run ? command->run(&call) : destroy_object(&call, command->destroyed_kind);
    memcpy(response, call.out, out_size);
    memcpy(response + out_size, call.driver_out, total_out - out_size);
    *response_length = error ? 0 : total_out;
    return error;
}
