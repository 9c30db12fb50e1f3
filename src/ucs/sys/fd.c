#include <ucs/sys/fd.h>

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct {
    bool owned;
    uint8_t disconnect_byte;
} fd_entry_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static fd_entry_t *entries; /* by descriptor */
static size_t entry_count;
static unsigned generation;

static void lock_entries(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_entries(void)
{
    pthread_mutex_unlock(&lock);
}

/* Only close: shutdown or epoll_ctl would act on the parent's sockets too. */
static void close_all_in_child(void)
{
    for (size_t fd = 0; fd < entry_count; fd++) {
        if (entries[fd].owned)
            close((int)fd);
        entries[fd] = (fd_entry_t){};
    }
    generation++;
    unlock_entries();
}

__attribute__((constructor)) static void register_fork_handlers(void)
{
    pthread_atfork(lock_entries, unlock_entries, close_all_in_child);
}

void ucs_fd_for_each(void (*visit)(int fd, uint8_t disconnect_byte, void *arg), void *arg)
{
    lock_entries();
    for (size_t fd = 0; fd < entry_count; fd++) {
        fd_entry_t entry = entries[fd];
        if (!entry.owned)
            continue;
        unlock_entries();
        visit((int)fd, entry.disconnect_byte, arg);
        lock_entries();
    }
    unlock_entries();
}

/* Priority 101 runs this destructor after the transports' destructors. */
__attribute__((destructor(101))) static void send_disconnect_bytes(void)
{
    lock_entries();
    for (size_t fd = 0; fd < entry_count; fd++) {
        if (entries[fd].disconnect_byte)
            send((int)fd, &entries[fd].disconnect_byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
    free(entries);
    entries = nullptr;
    entry_count = 0;
    unlock_entries();
}

static bool grow_entries(size_t fd)
{
    if (fd < entry_count)
        return true;

    size_t count = ucs_max(256, 2 * fd);
    fd_entry_t *grown = realloc(entries, count * sizeof(*grown));
    if (!grown)
        return false;
    memset(grown + entry_count, 0, (count - entry_count) * sizeof(*grown));
    entries = grown;
    entry_count = count;
    return true;
}

int ucs_fd_own(int fd)
{
    if (fd < 0)
        return -1;

    lock_entries();
    bool is_registered = grow_entries(fd);
    if (is_registered)
        entries[fd] = (fd_entry_t){.owned = true};
    unlock_entries();
    if (is_registered)
        return fd;
    close(fd);
    errno = ENOMEM;
    return -1;
}

void ucs_fd_close(int fd)
{
    if (fd < 0)
        return;

    int saved_errno = errno;
    lock_entries();
    if ((size_t)fd < entry_count)
        entries[fd] = (fd_entry_t){};
    close(fd);
    unlock_entries();
    errno = saved_errno;
}

void ucs_fd_disown(int fd)
{
    lock_entries();
    if ((size_t)fd < entry_count)
        entries[fd] = (fd_entry_t){};
    unlock_entries();
}

void ucs_fd_set_disconnect_byte(int fd, uint8_t byte)
{
    lock_entries();
    if ((size_t)fd < entry_count)
        entries[fd].disconnect_byte = byte;
    unlock_entries();
}

unsigned ucs_get_fork_generation(void)
{
    return generation;
}
