/* The calls that report an endpoint's attributes, protocols and estimated performance. */
#include <ucp/cm/cm_client.h>
#include <ucs/debug/log.h>

/* conn->device may change until the connection is established. */
static void refresh_device(ucp_lane_t *lane)
{
    if (lane->conn)
        snprintf(lane->device, sizeof(lane->device), "%s", lane->conn->device);
}

static void query_transports(const ucp_lane_t *lane, ucp_transports_t *transports)
{
    ucp_transport_entry_t entry = {.transport_name = lane->transport, .device_name = lane->device};

    transports->num_entries = ucs_min(transports->num_entries, 1);
    if (transports->num_entries) /* the caller's entries may be from an older or a newer header */
        memcpy(transports->entries, &entry,
               ucs_align_down(ucs_min(transports->entry_size, sizeof(entry)), sizeof(char *)));
}

ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr)
{
    const ucp_cm_conn_t *cm_conn = ep->peer->cm_conn;

    if (!cm_conn &&
        (attr->field_mask & (UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR)))
        return UCS_ERR_NOT_CONNECTED;

    UCP_WORKER_LOCK_SCOPE(ep->worker);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR)
        ucs_sockaddr_store(&cm_conn->local, &attr->local_sockaddr);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR)
        ucs_sockaddr_store(&cm_conn->remote, &attr->remote_sockaddr);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_NAME)
        memcpy(attr->name, ep->name, sizeof(attr->name));
    refresh_device(ep->lane);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_TRANSPORTS)
        query_transports(ep->lane, &attr->transports);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_USER_DATA)
        attr->user_data = ep->user_data;
    return UCS_OK;
}

/* Prints a line for the message sizes in [first, end). */
static void print_range(FILE *stream, const ucp_lane_t *lane, const char *operation, size_t first,
                        size_t end, const char *protocol)
{
    char last[24] = "inf";

    if (first >= end)
        return;
    if (end != SIZE_MAX)
        snprintf(last, sizeof(last), "%zu", end - 1);
    fprintf(stream, "# %-16s %10zu..%-10s %s/%s: %s\n", operation, first, last, lane->transport,
            lane->device, protocol);
}

static void print_message_ranges(FILE *stream, const ucp_lane_t *lane, const char *operation,
                                 size_t single_frame_end, size_t eager_end)
{
    single_frame_end = ucs_min(single_frame_end, eager_end);
    print_range(stream, lane, operation, 0, single_frame_end, "eager, one frame");
    print_range(stream, lane, operation, single_frame_end, eager_end, "eager, pipelined");
    print_range(stream, lane, operation, eager_end, SIZE_MAX,
                lane->conn->can_cma_read
                    ? "rendezvous, pipelined, or by CMA if the sender makes no progress"
                : lane->conn->rma_ops ? "rendezvous, by RDMA if registered or long"
                                      : "rendezvous, pipelined");
}

static void print_protocols(FILE *stream, const ucp_lane_t *lane, uint64_t features)
{
    const uct_conn_t *conn = lane->conn;
    size_t fragment_end = conn->sizes.fragment + 1;

    if (features & UCP_FEATURE_TAG)
        print_message_ranges(stream, lane, "tag send", fragment_end, lane->rndv_thresh);
    if (features & UCP_FEATURE_AM)
        print_message_ranges(stream, lane, "active message", conn->sizes.max_frame + 1,
                             lane->in_place_rndv_thresh);
    if (features & UCP_FEATURE_STREAM)
        print_message_ranges(stream, lane, "stream send", fragment_end, SIZE_MAX);
    if (features & (UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64)) {
        print_range(stream, lane, "remote access", 0, SIZE_MAX,
                    conn->same_worker ? "loads and stores"
                    : conn->rma_ops   ? "put and get by RDMA, atomics by the target"
                    : conn->pid ? "loads and stores on allocated memory, otherwise by the target"
                                : "by the target");
    }
}

void ucp_ep_print_info(ucp_ep_h ep, FILE *stream)
{
    const ucp_lane_t *lane = ep->lane;

    UCP_WORKER_LOCK_SCOPE(ep->worker);
    refresh_device(ep->lane);
    fprintf(stream, "#\n# Ferrule %s to %s\n#\n", ep->name, lane->peer->name);
    if (lane->conn)
        print_protocols(stream, lane, ep->worker->context->features);
    else
        fprintf(stream, "# %s\n",
                ucs_status_string(lane->status != UCS_OK ? lane->status : UCS_ERR_NOT_CONNECTED));
    if (ep->worker->is_instrumented)
        ucs_stats_print(&ep->stats, ep->name, stream);
    fputs("#\n", stream);
}

ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr)
{
    if (!(param->field_mask & UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE) ||
        !(attr->field_mask & UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME))
        return ucs_fail(
            UCS_ERR_INVALID_PARAM,
            "ucp_ep_evaluate_perf: MESSAGE_SIZE or ESTIMATED_TIME is not in field_mask");

    UCP_WORKER_LOCK_SCOPE(ep->worker);
    const uct_conn_t *conn = ep->lane->conn;
    if (conn) {
        int trip_count = param->message_size < ep->lane->rndv_thresh ? 1 : 3;
        attr->estimated_time = trip_count * conn->iface->tl->latency +
                               (double)param->message_size / conn->iface->tl->bandwidth;
    }
    return conn ? UCS_OK : UCS_ERR_NOT_CONNECTED;
}
