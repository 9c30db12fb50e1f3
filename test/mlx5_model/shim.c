/* Preloaded into every client process. Emulates the uverbs device file and forwards each command
 * to the model's process. Posting and polling do not pass through here. */
#undef _FORTIFY_SOURCE
#include "control.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <stdarg.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

/* The definition of `name` that this library interposes. */
#define NEXT(name)                                          \
    ({                                                      \
        static typeof(name) *next;                          \
        if (!next)                                          \
            next = (typeof(name) *)dlsym(RTLD_NEXT, #name); \
        next;                                               \
    })

constexpr int MAX_FD = 16384;

/* An open device is a memfd, so mmap of its UAR pages needs no interposition. */
typedef struct {
    ino_t inode; /* detects reuse of the descriptor number */
    pid_t owner_pid;
    int socket;
    pthread_mutex_t lock;
} device_t;

static device_t devices[MAX_FD];

/* Programs built against glibc before 2.33 call these. */
int __xstat(int version, const char *path, struct stat *status);
int __fxstat(int version, int fd, struct stat *status);

static int fail_with_errno(int error)
{
    errno = error;
    return -1;
}

static bool is_device_path(const char *path)
{
    return strcmp(path, "/dev/infiniband/uverbs0") == 0;
}

static device_t *find_device(int fd)
{
    struct stat status;

    if (fd < 0 || fd >= MAX_FD || !devices[fd].inode)
        return nullptr;
    return NEXT(fstat)(fd, &status) == 0 && status.st_ino == devices[fd].inode ? &devices[fd]
                                                                               : nullptr;
}

static int open_device(void)
{
    struct stat status;
    int fd = memfd_create("mlx5-model", MFD_CLOEXEC);
    int socket = mlx5_model_connect();

    if (fd < 0 || fd >= MAX_FD || socket < 0 || ftruncate(fd, MLX5_MODEL_FILE_SIZE) != 0 ||
        NEXT(fstat)(fd, &status) != 0) {
        close(socket);
        close(fd);
        return fail_with_errno(ENODEV);
    }
    devices[fd] = (device_t){.inode = status.st_ino,
                             .owner_pid = getpid(),
                             .socket = socket,
                             .lock = PTHREAD_MUTEX_INITIALIZER};
    return fd;
}

static int describe_device(struct stat *status)
{
    *status = (struct stat){.st_mode = S_IFCHR | 0666, .st_rdev = makedev(231, 192)};
    return 0;
}

/* Faults the pages in, as pinning does. Fails on an unmapped page or a missing permission. */
static bool populate_pages(const struct ib_uverbs_reg_mr *region)
{
    uint64_t start = region->start & -(uint64_t)getpagesize();
    bool is_writable = region->access_flags & IB_UVERBS_ACCESS_LOCAL_WRITE;

    return madvise((void *)start, region->start + region->length - start,
                   is_writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0;
}

static struct iovec get_response_buffer(const struct ib_uverbs_cmd_hdr *header)
{
    const struct ib_uverbs_ex_cmd_hdr *extended_header = (const void *)(header + 1);

    if (header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED)
        return (struct iovec){.iov_base = (void *)extended_header->response,
                              .iov_len =
                                  8UL * (header->out_words + extended_header->provider_out_words)};
    return (struct iovec){.iov_base =
                              header->out_words ? (void *)extended_header->response : nullptr,
                          .iov_len = 4UL * header->out_words};
}

/* Returns an errno value. */
static int run_command(device_t *device, const struct ib_uverbs_cmd_hdr *header, size_t length)
{
    int events[2] = {-1, -1};
    int32_t error = EIO;

    if (device->owner_pid != getpid())
        return EACCES;
    if (header->command == IB_USER_VERBS_CMD_REG_MR && !populate_pages((const void *)(header + 1)))
        return EFAULT;
    if ((header->command == IB_USER_VERBS_CMD_GET_CONTEXT ||
         header->command == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL) &&
        pipe2(events, O_CLOEXEC) != 0)
        return errno;

    mlx5_model_request_t request = {.device_fd = (int32_t)(device - devices),
                                    .event_fd = events[0]};
    struct iovec out[] = {{&request, sizeof(request)}, {(void *)header, length}};
    struct iovec in[] = {{&error, sizeof(error)}, get_response_buffer(header)};
    struct msghdr request_message = {.msg_iov = out, .msg_iovlen = 2};
    struct msghdr response_message = {.msg_iov = in, .msg_iovlen = 2};

    pthread_mutex_lock(&device->lock);
    if (TEMP_FAILURE_RETRY(sendmsg(device->socket, &request_message, MSG_NOSIGNAL)) > 0)
        TEMP_FAILURE_RETRY(recvmsg(device->socket, &response_message, 0));
    pthread_mutex_unlock(&device->lock);

    if (events[0] >= 0) {
        close(events[1]);
        if (error)
            close(events[0]);
    }
    return error;
}

ssize_t write(int fd, const void *data, size_t length)
{
    device_t *device = find_device(fd);
    if (!device)
        return NEXT(write)(fd, data, length);

    int error = run_command(device, data, length);
    return error ? fail_with_errno(error) : (ssize_t)length;
}

int open(const char *path, int flags, ...)
{
    va_list arguments;

    va_start(arguments, flags);
    mode_t mode = va_arg(arguments, mode_t);
    va_end(arguments);
    return is_device_path(path) ? open_device() : NEXT(open)(path, flags, mode);
}

int close(int fd)
{
    device_t *device = find_device(fd);
    char byte;

    /* The model closes its end of the socket after its last access to this process's memory. */
    if (device && device->owner_pid == getpid()) {
        device->inode = 0;
        shutdown(device->socket, SHUT_WR);
        TEMP_FAILURE_RETRY(recv(device->socket, &byte, 1, 0));
    }
    if (device)
        NEXT(close)(device->socket);
    return NEXT(close)(fd);
}

/* Netlink would list the kernel's devices instead of those under SYSFS_PATH. */
int socket(int domain, int type, int protocol)
{
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA)
        return fail_with_errno(EPROTONOSUPPORT);
    return NEXT(socket)(domain, type, protocol);
}

int access(const char *path, int mode)
{
    return is_device_path(path) ? 0 : NEXT(access)(path, mode);
}

int stat(const char *path, struct stat *status)
{
    return is_device_path(path) ? describe_device(status) : NEXT(stat)(path, status);
}

int fstat(int fd, struct stat *status)
{
    return find_device(fd) ? describe_device(status) : NEXT(fstat)(fd, status);
}

int __xstat(int, const char *path, struct stat *status)
{
    return stat(path, status);
}

int __fxstat(int, int fd, struct stat *status)
{
    return fstat(fd, status);
}

/* On a 64-bit system these are other names for the same calls. */
#define DEFINE_ALIAS(name, other) __asm__(".globl " #other "\n.set " #other ", " #name)
DEFINE_ALIAS(open, open64);
DEFINE_ALIAS(stat, stat64);
DEFINE_ALIAS(fstat, fstat64);
DEFINE_ALIAS(__xstat, __xstat64);
DEFINE_ALIAS(__fxstat, __fxstat64);
