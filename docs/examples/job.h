/* A small launcher for the window examples: it forks the ranks on this host, and gives each a
 * worker and a group. A real program has MPI or PMIx for this, and passes their all-gather. */
#ifndef JOB_H
#define JOB_H

#include <ucp/api/ucpx.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MAX_RANKS = 64
};

typedef struct {
    unsigned rank, rank_count;
    int sockets[MAX_RANKS]; /* rank 0 is connected to every other rank */
    ucp_context_h context;
    ucp_worker_h worker;
    ucpx_group_h group;
} job_t;

static inline void check_status(ucs_status_t status, const char *action)
{
    if (status != UCS_OK) {
        fprintf(stderr, "%s: %s\n", action, ucs_status_string(status));
        exit(1);
    }
}

static inline ucs_status_t job_allgather(void *arg, const void *sendbuf, void *recvbuf,
                                         size_t length)
{
    const job_t *job = (const job_t *)arg;
    ssize_t send_length = (ssize_t)length, total_length = send_length * job->rank_count;
    int ok = 1;

    if (job->rank > 0) {
        ok = send(job->sockets[0], sendbuf, send_length, MSG_NOSIGNAL) == send_length &&
             recv(job->sockets[0], recvbuf, total_length, MSG_WAITALL) == total_length;
    } else {
        memcpy(recvbuf, sendbuf, length);
        for (unsigned rank = 1; ok && rank < job->rank_count; rank++)
            ok = recv(job->sockets[rank], (char *)recvbuf + rank * length, send_length,
                      MSG_WAITALL) == send_length;
        for (unsigned rank = 1; ok && rank < job->rank_count; rank++)
            ok = send(job->sockets[rank], recvbuf, total_length, MSG_NOSIGNAL) == total_length;
    }
    return ok ? UCS_OK : UCS_ERR_IO_ERROR;
}

/* Forks argv[1] ranks, 4 by default, and returns in each of them. */
static inline job_t job_start(int argc, char **argv)
{
    job_t job = {0};

    job.rank_count = argc > 1 ? (unsigned)strtoul(argv[1], NULL, 10) : 4;
    if (job.rank_count < 1 || job.rank_count > MAX_RANKS) {
        fprintf(stderr, "usage: %s [RANKS], from 1 to %d\n", argv[0], MAX_RANKS);
        exit(2);
    }
    for (unsigned rank = 1; rank < job.rank_count && job.rank == 0; rank++) {
        int socket_pair[2];
        pid_t child = socketpair(AF_UNIX, SOCK_STREAM, 0, socket_pair) == 0 ? fork() : -1;
        check_status(child < 0 ? UCS_ERR_IO_ERROR : UCS_OK, "starting a rank");
        job.rank = child ? 0 : rank;
        job.sockets[child ? rank : 0] = socket_pair[child ? 0 : 1];
        close(socket_pair[child ? 1 : 0]);
    }
    return job;
}

/* Creates the worker and the group. `params` specifies the windows. */
static inline void job_create_group(job_t *job, ucpx_group_params_t params)
{
    ucp_params_t context_params = {0};
    ucp_worker_params_t worker_params = {0};

    context_params.field_mask = UCP_PARAM_FIELD_FEATURES;
    context_params.features = UCP_FEATURE_RMA;
    params.field_mask |= UCPX_GROUP_PARAM_FIELD_RANK | UCPX_GROUP_PARAM_FIELD_ALLGATHER;
    params.rank = job->rank;
    params.ranks = job->rank_count;
    params.allgather = job_allgather;
    params.allgather_arg = job;
    check_status(ucp_init(&context_params, NULL, &job->context), "ucp_init");
    check_status(ucp_worker_create(job->context, &worker_params, &job->worker),
                 "ucp_worker_create");
    check_status(ucpx_group_create(job->worker, &params, &job->group), "ucpx_group_create");
}

static inline ucpx_addr_t get_window_start(ucpx_window_t window)
{
    ucpx_addr_fields_t fields = {0};
    ucpx_addr_t address;

    fields.window = window;
    check_status(ucpx_addr_encode(&fields, &address), "ucpx_addr_encode");
    return address;
}

/* Returns the local pointer to `address` in this rank's windows. */
static inline void *job_get_local_pointer(const job_t *job, ucpx_addr_t address)
{
    ucpx_location_t location;

    check_status(ucpx_addr_resolve(job->group, job->rank, address, &location), "ucpx_addr_resolve");
    return location.pointer;
}

/* Waits for `request`, the result of a ucp or ucpx call. */
static inline void job_wait_for_request(const job_t *job, ucs_status_ptr_t request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            ucp_worker_progress(job->worker);
        ucp_request_free(request);
    }
    check_status(status, "waiting for a put");
}

/* Returns the exit status, which on rank 0 is nonzero if any rank failed. */
static inline int job_end(const job_t *job)
{
    int failed = 0;

    check_status(ucpx_group_destroy(job->group), "ucpx_group_destroy");
    ucp_worker_destroy(job->worker);
    ucp_cleanup(job->context);
    for (int status; wait(&status) > 0;)
        failed |= status != 0;
    return failed;
}

#endif
