/* The collective steps of ucpx_group_create, on the user's all-gather callback. */
#include <ucp/window/group.h>
#include <ucs/debug/log.h>

#include <stdlib.h>

static ucs_status_t call_allgather(const ucpx_group_params_t *params, const void *send_buffer,
                                   void *recv_buffer, size_t length)
{
    ucs_status_t status =
        params->allgather(params->allgather_arg, send_buffer, recv_buffer, length);

    if (status == UCS_OK)
        return status;
    return ucs_fail(UCS_STATUS_IS_ERR(status) ? status : UCS_ERR_INVALID_PARAM,
                    "ucpx_group_create: `allgather` returned %s", ucs_status_string(status));
}

ucs_status_t ucp_exchange_reduce_status(const ucp_exchange_t *exchange, ucs_status_t status,
                                        uint64_t *value)
{
    ucp_rank_status_t local = {.status = status, .value = value ? *value : 0};
    ucp_rank_status_t *statuses = exchange->rank_statuses;

    status =
        ucs_first_error(status, call_allgather(exchange->params, &local, statuses, sizeof(local)));
    for (unsigned rank = 0; status == UCS_OK && rank < exchange->params->ranks; rank++) {
        if ((status = ucp_wire_read_status(&(int8_t){(int8_t)statuses[rank].status})) != UCS_OK)
            ucs_error("ucpx_group_create: rank %u failed: %s; see the log of that rank", rank,
                      ucs_status_string(status));
        else if (value)
            *value = ucs_max(*value, statuses[rank].value);
    }
    return status;
}

ucs_status_t
ucp_exchange_connect(const ucp_exchange_t *exchange, ucs_status_t status, const void *header,
                     size_t header_length, const void *payload, size_t payload_length,
                     ucs_status_t (*connect_rank)(ucp_group_t *, unsigned, const void *))
{
    size_t rank_count = exchange->params->ranks;
    uint64_t stride = ucs_align_up(header_length + payload_length, sizeof(uint64_t));

    if ((status = ucp_exchange_reduce_status(exchange, status, &stride)) != UCS_OK)
        return status;

    char *buffer = calloc(rank_count + 1, stride); /* the last element is the send buffer */
    status = ucp_exchange_reduce_status(
        exchange, buffer ? UCS_OK : ucs_fail_errno("creating a group"), nullptr);
    if (buffer && status == UCS_OK) {
        char *send_buffer = buffer + rank_count * stride;
        memcpy(mempcpy(send_buffer, header, header_length), payload, payload_length);
        status = call_allgather(exchange->params, send_buffer, buffer, stride);
    }
    bool is_gathered = buffer && status == UCS_OK;
    for (unsigned rank = 0; is_gathered && status == UCS_OK && rank < rank_count; rank++)
        status = connect_rank(exchange->group, rank, buffer + rank * stride);
    free(buffer);
    return is_gathered ? ucp_exchange_reduce_status(exchange, status, nullptr) : status;
}
