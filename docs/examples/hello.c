/* Two processes exchange a tagged message.
 *
 *   cc hello.c $(pkg-config --cflags --libs ucx) -o hello && ./hello */
#include <ucp/api/ucp.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static void check_status(ucs_status_t status)
{
    if (status != UCS_OK) {
        fprintf(stderr, "hello: %s\n", ucs_status_string(status));
        exit(1);
    }
}

/* `request` is NULL if the operation has completed, an error, or a request to wait for. */
static void wait_for_request(ucp_worker_h worker, ucs_status_ptr_t request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            ucp_worker_progress(worker);
        ucp_request_free(request);
    }
    check_status(status);
}

int main(void)
{
    const ucp_request_param_t default_param = {0};
    const ucp_tag_t tag = 7;
    ucp_context_h context;
    ucp_worker_h worker;
    char buffer[4096] = "";
    int sockets[2], status = 0;

    check_status(socketpair(AF_UNIX, SOCK_DGRAM, 0, sockets) == 0 ? UCS_OK : UCS_ERR_IO_ERROR);
    pid_t child = fork();
    check_status(child >= 0 ? UCS_OK : UCS_ERR_IO_ERROR);
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    check_status(ucp_init(&params, NULL, &context));
    check_status(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));

    if (child == 0) { /* the receiver sends its address out of band */
        ucp_worker_attr_t worker_attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
        check_status(ucp_worker_query(worker, &worker_attr));
        send(sockets[0], worker_attr.address, worker_attr.address_length, 0);
        ucp_worker_release_address(worker, worker_attr.address);

        wait_for_request(worker, ucp_tag_recv_nbx(worker, buffer, sizeof(buffer) - 1, tag, ~0UL,
                                                  &default_param));
        printf("received \"%s\"\n", buffer);
    } else {
        ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                     .address = (ucp_address_t *)buffer};
        ucp_ep_h ep;
        recv(sockets[1], buffer, sizeof(buffer), 0);
        check_status(ucp_ep_create(worker, &ep_params, &ep));

        wait_for_request(worker, ucp_tag_send_nbx(ep, "hello", 5, tag, &default_param));
        wait_for_request(worker, ucp_ep_close_nbx(ep, &default_param));
        waitpid(child, &status, 0);
    }
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    return status != 0;
}
