/* A server that sleeps until a client connects, and exposes a counter for the client's atomic add.
 *
 *   counter PORT           serves one client on 127.0.0.1; port 0 selects a free port
 *   counter PORT AMOUNT    adds to that server's counter */
#include <ucp/api/ucp.h>

#include <arpa/inet.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The active message whose header is the counter's address and whose data is the packed key. */
enum {
    RKEY_AM_ID = 0
};

static const ucp_request_param_t default_param;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static ucp_rkey_h rkey;
static uint64_t remote_counter;
static bool is_disconnected;

static void check_status(ucs_status_t status)
{
    if (status != UCS_OK) {
        fprintf(stderr, "counter: %s\n", ucs_status_string(status));
        exit(1);
    }
}

/* Blocks if progress finds no work. */
static void progress_or_wait(void)
{
    if (!ucp_worker_progress(worker))
        check_status(ucp_worker_wait(worker));
}

static void wait_for_request(ucs_status_ptr_t request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            progress_or_wait();
        ucp_request_free(request);
    }
    check_status(status);
}

static void handle_peer_error(void *arg, ucp_ep_h failed_ep, ucs_status_t status)
{
    (void)arg;
    (void)failed_ep;
    (void)status;
    is_disconnected = true;
}

static void create_ep(ucp_ep_params_t params)
{
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_handler.cb = handle_peer_error;
    check_status(ucp_ep_create(worker, &params, &ep));
}

static void handle_conn_request(ucp_conn_request_h request, void *listener)
{
    if (ep)
        ucp_listener_reject(*(ucp_listener_h *)listener, request);
    else
        create_ep((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                                    .conn_request = request});
}

static void run_server(ucs_sock_addr_t address)
{
    ucp_listener_h listener;
    ucp_listener_params_t listener_params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = address,
        .conn_handler = {.cb = handle_conn_request, .arg = &listener}};
    ucp_listener_attr_t listener_attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    check_status(ucp_listener_create(worker, &listener_params, &listener));
    check_status(ucp_listener_query(listener, &listener_attr));
    printf("listening on port %d\n",
           ntohs(((struct sockaddr_in *)&listener_attr.sockaddr)->sin_port));
    fflush(stdout);

    uint64_t counter = 100, counter_address = (uintptr_t)&counter;
    ucp_mem_map_params_t map_params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                       .address = &counter,
                                       .length = sizeof(counter)};
    ucp_mem_h memory;
    void *packed;
    size_t length;
    check_status(ucp_mem_map(context, &map_params, &memory));
    check_status(ucp_memh_pack(memory, &(ucp_memh_pack_params_t){0}, &packed, &length));

    while (!ep)
        progress_or_wait();
    wait_for_request(ucp_am_send_nbx(ep, RKEY_AM_ID, &counter_address, sizeof(counter_address),
                                     packed, length, &default_param));
    while (!is_disconnected) /* progress also executes the client's atomic */
        progress_or_wait();
    printf("the counter is now %lu\n", counter);

    ucp_memh_buffer_release(packed, &(ucp_memh_buffer_release_params_t){0});
    check_status(ucp_mem_unmap(context, memory));
    ucp_listener_destroy(listener);
}

static ucs_status_t handle_rkey_message(void *arg, const void *header, size_t header_length,
                                        void *data, size_t length, const ucp_am_recv_param_t *param)
{
    (void)arg;
    (void)length;
    (void)param;
    check_status(header_length == sizeof(remote_counter) ? UCS_OK : UCS_ERR_IO_ERROR);
    memcpy(&remote_counter, header, sizeof(remote_counter));
    check_status(ucp_ep_rkey_unpack(ep, data, &rkey));
    return UCS_OK;
}

static void run_client(ucs_sock_addr_t address, uint64_t amount)
{
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB,
                                      .id = RKEY_AM_ID,
                                      .cb = handle_rkey_message};
    check_status(ucp_worker_set_am_recv_handler(worker, &handler));
    create_ep(
        (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                          .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                          .sockaddr = address});
    while (!rkey && !is_disconnected)
        progress_or_wait();
    check_status(rkey ? UCS_OK : UCS_ERR_NOT_CONNECTED);

    uint64_t old_value;
    ucp_request_param_t fetch_param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE |
                                                       UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                       .datatype = ucp_dt_make_contig(sizeof(old_value)),
                                       .reply_buffer = &old_value};
    wait_for_request(
        ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &amount, 1, remote_counter, rkey, &fetch_param));
    printf("the counter was %lu\n", old_value);
    ucp_rkey_destroy(rkey);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        fputs("usage: counter PORT [AMOUNT]\n", stderr);
        return 2;
    }
    struct sockaddr_in loopback = {.sin_family = AF_INET,
                                   .sin_port = htons(strtoul(argv[1], NULL, 10)),
                                   .sin_addr = {.s_addr = htonl(INADDR_LOOPBACK)}};
    ucs_sock_addr_t address = {.addr = (struct sockaddr *)&loopback, .addrlen = sizeof(loopback)};
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_AM | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP};

    check_status(ucp_init(&params, NULL, &context));
    check_status(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    if (argc == 2)
        run_server(address);
    else
        run_client(address, strtoul(argv[2], NULL, 10));
    wait_for_request(ucp_ep_close_nbx(ep, &default_param));
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    return 0;
}
