/* mlx5-model PRELOAD COMMAND...: runs COMMAND and acts as its HCA until it exits. */
#include "control.h"
#include "model.h"

#include <err.h>
#include <ftw.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <sysexits.h>
#include <time.h>

/* A doorbell raises no event, so it is polled. The interval grows with the idle time. */
constexpr uint64_t MIN_POLL_INTERVAL = MSEC / 50;
constexpr uint64_t MAX_POLL_INTERVAL = 2 * MSEC;
constexpr uint64_t CHECK_INTERVAL = 100 * MSEC;

static char directory[] = "/tmp/mlx5-model-XXXXXX";
static int epoll_fd, listen_fd, signal_fd;
static pid_t command_pid;
static int command_status = -1;

static int check_result(int result, const char *operation)
{
    if (result < 0)
        err(EX_OSERR, "%s", operation);
    return result;
}

static void add_to_epoll(int fd, void *source)
{
    struct epoll_event event = {.events = EPOLLIN, .data = {.ptr = source}};

    check_result(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *)
{
    return remove(path);
}

static void remove_directory(void)
{
    nftw(directory, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

/* Clients find the socket and the sysfs tree through their environment. */
static void create_device(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};

    check_result(mkdtemp(directory) ? 0 : -1, directory);
    atexit(remove_directory);
    sysfs_create(directory);
    snprintf(address.sun_path, sizeof(address.sun_path), "%s/socket", directory);
    setenv("SYSFS_PATH", directory, 1);
    setenv(MLX5_MODEL_SOCKET, address.sun_path, 1);

    listen_fd =
        check_result(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket");
    check_result(bind(listen_fd, (struct sockaddr *)&address, sizeof(address)), address.sun_path);
    check_result(listen(listen_fd, SOMAXCONN), "listen");
    add_to_epoll(listen_fd, &listen_fd);
}

/* The clients remain descendants of this process, so Yama permits access to their memory. */
static void start_command(const char *preload, char **arguments)
{
    sigset_t handled, original;

    sigemptyset(&handled);
    sigaddset(&handled, SIGCHLD);
    sigaddset(&handled, SIGHUP);
    sigaddset(&handled, SIGINT);
    sigaddset(&handled, SIGTERM);
    sigprocmask(SIG_BLOCK, &handled, &original);
    signal_fd = check_result(signalfd(-1, &handled, SFD_CLOEXEC), "signalfd");
    add_to_epoll(signal_fd, &signal_fd);
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    command_pid = check_result(fork(), "fork");
    if (command_pid > 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, &original, nullptr);
    setenv("LD_PRELOAD", preload, 1);
    execvp(arguments[0], arguments);
    warn("%s", arguments[0]);
    _exit(127);
}

/* Clients busy-poll for completions, so SCHED_FIFO helps. Without that privilege the model is
 * only slower. */
static void prepare_to_serve(void)
{
    struct rlimit files;

    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    signal(SIGPIPE, SIG_IGN);
    prctl(PR_SET_TIMERSLACK, 1000);
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1});
}

static void handle_signal(void)
{
    struct signalfd_siginfo signal;
    int status;

    if (read(signal_fd, &signal, sizeof(signal)) > 0 && signal.ssi_signo != SIGCHLD)
        kill(command_pid, (int)signal.ssi_signo);
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (pid == command_pid)
            command_status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
}

static void accept_client(void)
{
    int socket = accept4(listen_fd, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0)
        return;

    /* A child may hold the socket open after the process has died. */
    client_t *client = client_create(socket);
    add_to_epoll(socket, client);
    if (!client->is_disconnected)
        add_to_epoll(client->pidfd, client);
}

static void handle_request(client_t *client)
{
    uint64_t buffer[256] = {0};
    const mlx5_model_request_t *request = (void *)buffer;
    struct {
        int32_t error;
        uint8_t response[1024];
    } reply;
    char text[512];
    size_t size = 0;

    ssize_t length = recv(client->socket, buffer, sizeof(buffer) - 1, 0);
    if (length <= 0) {
        client->is_disconnected = true;
    } else if (request->device_fd < 0) {
        control_run_commands((const char *)(request + 1), text, sizeof(text));
        send(client->socket, text, strlen(text) + 1, 0);
    } else {
        client_poll_doorbells(client); /* earlier doorbells take effect before the command */
        reply.error = uverbs_run_command(client, buffer, length, reply.response, &size);
        send(client->socket, &reply, sizeof(reply.error) + size, 0);
    }
}

static bool run_queues(client_t *client, bool should_check)
{
    bool has_progressed = client_poll_doorbells(client);
    bfreg_t *bfreg;
    qp_t *qp;

    LIST_FOREACH(bfreg, &client->bfregs, link)
    {
        LIST_FOREACH(qp, &bfreg->qps, bfreg_link)
        {
            if (should_check)
                qp_check_doorbell(qp, false);
            if (should_check && qp->attr.qp_state == IBV_QPS_ERR)
                receive_flush(qp);
            has_progressed |= qp_execute(qp);
        }
    }
    return has_progressed;
}

static bool run_clients(void)
{
    static uint64_t last_check;
    bool should_check = model.now - last_check >= CHECK_INTERVAL;
    bool has_progressed = false;

    if (should_check)
        last_check = model.now;
    for (client_t *client = LIST_FIRST(&model.clients), *next; client; client = next) {
        next = LIST_NEXT(client, link);
        if (client->is_disconnected)
            client_destroy(client);
        else
            has_progressed |= run_queues(client, should_check);
    }
    return has_progressed;
}

static bool wait_for_events(uint64_t timeout)
{
    struct epoll_event events[16];
    int count = epoll_pwait2(epoll_fd, events, 16,
                             LIST_EMPTY(&model.clients)
                                 ? nullptr
                                 : &(struct timespec){.tv_sec = 0, .tv_nsec = (long)timeout},
                             nullptr);
    struct timespec now;

    check_result(errno == EINTR ? 0 : count, "epoll_pwait2");
    clock_gettime(CLOCK_MONOTONIC, &now);
    model.now = now.tv_sec * 1000 * MSEC + now.tv_nsec;
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr == &listen_fd)
            accept_client();
        else if (events[i].data.ptr == &signal_fd)
            handle_signal();
        else
            handle_request(events[i].data.ptr);
    }
    return count > 0;
}

int main(int argc, char **argv)
{
    char text[512];

    if (argc < 3)
        errx(EX_USAGE, "run this through contrib/with-mlx5-model");
    control_run_commands(getenv("MLX5_MODEL") ?: "", text, sizeof(text));
    if (model.violations)
        return EX_USAGE;

    epoll_fd = check_result(epoll_create1(EPOLL_CLOEXEC), "epoll_create1");
    create_device();
    start_command(argv[1], argv + 2);
    prepare_to_serve();

    for (uint64_t last_work = 0; command_status < 0;) {
        uint64_t timeout = MIN(MIN_POLL_INTERVAL + (model.now - last_work) / 4, MAX_POLL_INTERVAL);
        bool has_events = wait_for_events(timeout);

        if (run_clients() || has_events)
            last_work = model.now;
    }
    if (model.violations == 0)
        return command_status;
    warnx("%u violations, the first in %s", model.violations, model.first_violation);
    return command_status ?: EX_SOFTWARE;
}
