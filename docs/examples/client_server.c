/* A server that replies to one client, and its client.
 *
 *     client_server              prints the port on which it listens
 *     client_server HOST PORT    sends a line, and prints the reply */
#include <ucp/api/ucp.h>

#include <ctype.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    LINE_SIZE = 64
};

static ucp_worker_h worker;

static void check_status(ucs_status_t status, const char *action)
{
    if (status == UCS_OK)
        return;
    fprintf(stderr, "%s: %s\n", action, ucs_status_string(status));
    exit(1);
}

static void wait_for_request(ucs_status_ptr_t request, const char *action)
{
    if (!UCS_PTR_IS_PTR(request)) {
        check_status(UCS_PTR_STATUS(request), action);
        return;
    }
    while (ucp_request_check_status(request) == UCS_INPROGRESS) {
        if (!ucp_worker_progress(worker))
            ucp_worker_wait(worker);
    }
    check_status(ucp_request_check_status(request), action);
    ucp_request_free(request);
}

static void send_line(ucp_ep_h ep, const char line[LINE_SIZE])
{
    wait_for_request(ucp_stream_send_nbx(ep, line, LINE_SIZE, &(ucp_request_param_t){0}),
                     "sending");
}

/* Exits with an error if the peer fails. */
static void receive_line(ucp_ep_h ep, char line[LINE_SIZE])
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    size_t length;

    wait_for_request(ucp_stream_recv_nbx(ep, line, LINE_SIZE, &length, &param), "receiving");
    line[LINE_SIZE - 1] = '\0';
}

static void store_conn_request(ucp_conn_request_h request, void *request_p)
{
    *(ucp_conn_request_h *)request_p = request;
}

static ucp_ep_h run_server(void)
{
    struct sockaddr_in any_address = {.sin_family = AF_INET};
    ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST};
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {.addr = (struct sockaddr *)&any_address, .addrlen = sizeof(any_address)},
        .conn_handler = {.cb = store_conn_request, .arg = &ep_params.conn_request}};
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_h listener;
    ucp_ep_h ep;
    char line[LINE_SIZE];

    check_status(ucp_listener_create(worker, &params, &listener), "listening");
    check_status(ucp_listener_query(listener, &attr), "querying the port");
    printf("%u\n", ntohs(((struct sockaddr_in *)&attr.sockaddr)->sin_port));
    fflush(stdout);
    while (!ep_params.conn_request) {
        if (!ucp_worker_progress(worker))
            ucp_worker_wait(worker);
    }
    check_status(ucp_ep_create(worker, &ep_params, &ep), "accepting");
    ucp_listener_destroy(listener);

    receive_line(ep, line);
    for (char *character = line; *character; character++)
        *character = (char)toupper((unsigned char)*character);
    send_line(ep, line);
    return ep;
}

static ucp_ep_h run_client(const char *host, const char *port)
{
    struct addrinfo *server;
    ucp_ep_h ep;
    char line[LINE_SIZE] = "hello";

    if (getaddrinfo(host, port, &(struct addrinfo){.ai_family = AF_INET}, &server) != 0)
        check_status(UCS_ERR_INVALID_ADDR, host);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                              .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                              .sockaddr = {.addr = server->ai_addr, .addrlen = server->ai_addrlen}};
    check_status(ucp_ep_create(worker, &params, &ep), "connecting");
    freeaddrinfo(server);

    send_line(ep, line);
    receive_line(ep, line);
    puts(line);
    return ep;
}

int main(int argc, char **argv)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_STREAM | UCP_FEATURE_WAKEUP};
    ucp_context_h context;

    if (argc != 1 && argc != 3) {
        fputs("usage: client_server [HOST PORT]\n", stderr);
        return 2;
    }
    check_status(ucp_init(&params, NULL, &context), "ucp_init");
    check_status(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker),
                 "ucp_worker_create");

    ucp_ep_h ep = argc == 1 ? run_server() : run_client(argv[1], argv[2]);
    wait_for_request(ucp_ep_close_nbx(ep, &(ucp_request_param_t){0}), "closing");
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    return 0;
}
