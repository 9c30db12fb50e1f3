/* A server that makes no progress calls while its progress thread receives two clients' messages
 * into one buffer. All three are workers of this process; separate processes would exchange
 * addresses out of band. */
#include <ucp/api/ucpx.h>

#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static sem_t buffer_released;

static void check_status(ucs_status_t status, const char *action)
{
    if (status != UCS_OK) {
        fprintf(stderr, "%s: %s\n", action, ucs_status_string(status));
        exit(1);
    }
}

static void handle_message(void *data, ucs_status_t status, const ucp_tag_recv_info_t *info,
                           const ucpx_origin_t *origin, void *user_data)
{
    (void)user_data;
    check_status(status, "receiving a message");
    printf("client %lu sent %.*s\n", origin->immediate, (int)info->length, (const char *)data);
}

static void handle_buffer_release(void *request, ucs_status_t status,
                                  const ucp_tag_recv_info_t *info, void *user_data)
{
    (void)user_data;
    check_status(status, "the multi-receive");
    printf("the buffer is released, with %zu bytes\n", info->length);
    ucp_request_free(request);
    sem_post(&buffer_released);
}

static void run_client(ucp_context_h context, const ucp_address_t *server, uint64_t client_id,
                       const char *text)
{
    ucpx_send_params_t options = {.field_mask =
                                      UCPX_SEND_PARAM_FIELD_FLAGS | UCPX_SEND_PARAM_FIELD_IMMEDIATE,
                                  .flags = UCPX_SEND_FLAG_DELIVERED,
                                  .immediate = client_id};
    ucp_worker_h worker;
    ucp_ep_h ep;

    check_status(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker),
                 "ucp_worker_create");
    ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                 .address = server};
    check_status(ucp_ep_create(worker, &ep_params, &ep), "ucp_ep_create");

    void *request =
        ucpx_tag_send_nbx(ep, text, strlen(text), 0, &options, &(ucp_request_param_t){0});
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            ucp_worker_progress(worker);
        ucp_request_free(request);
    }
    check_status(status, "ucpx_tag_send_nbx");
    ucp_worker_destroy(worker);
}

int main(void)
{
    ucpx_worker_params_t worker_options = {.field_mask = UCPX_WORKER_PARAM_FIELD_FLAGS,
                                           .flags = UCPX_WORKER_FLAG_AUTO_PROGRESS};
    ucpx_recv_params_t recv_options = {.field_mask = UCPX_RECV_PARAM_FIELD_MESSAGE_CB |
                                                     UCPX_RECV_PARAM_FIELD_MIN_FREE,
                                       .message_cb = handle_message,
                                       .min_free = 8};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK,
                                 .cb.recv = handle_buffer_release};
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucp_context_h context;
    ucp_worker_h server;
    char buffer[16];

    sem_init(&buffer_released, 0, 0);
    ucp_params_t context_params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                   .features = UCP_FEATURE_TAG};
    check_status(ucp_init(&context_params, NULL, &context), "ucp_init");
    check_status(ucpx_worker_create(context, &(ucp_worker_params_t){0}, &worker_options, &server),
                 "ucpx_worker_create");
    check_status(ucp_worker_query(server, &attr), "ucp_worker_query");

    void *request = ucpx_tag_recv_nbx(server, buffer, sizeof(buffer), 0, 0, &recv_options, &param);
    check_status(UCS_PTR_IS_ERR(request) ? UCS_PTR_STATUS(request) : UCS_OK, "ucpx_tag_recv_nbx");
    run_client(context, attr.address, 1, "hello");
    run_client(context, attr.address, 2, "message");
    sem_wait(&buffer_released); /* only the progress thread progresses `server` */

    ucp_worker_release_address(server, attr.address);
    ucp_worker_destroy(server);
    ucp_cleanup(context);
    return 0;
}
