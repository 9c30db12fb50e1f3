/* Fault injection for a program that preloads this library: drops, duplicates and reorders the
 * UDP datagrams passed to sendmmsg.
 *
 * LOSSY="SEED LOST DUPLICATED DELAYED" gives the rates in percent. Each process appends a line
 * with its three counts to the file LOSSY_LOG. */
#include <netinet/in.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum {
    LOST,
    DUPLICATED,
    DELAYED,
    FAULT_COUNT,
    MAX_DELAY = 8 /* datagrams */
};

static unsigned seed, percent[FAULT_COUNT];
static unsigned long counts[FAULT_COUNT];

static thread_local struct {
    int fd;
    unsigned delay; /* 0 if no datagram is delayed */
    struct sockaddr_in6 dest;
    socklen_t dest_length;
    size_t length;
    char bytes[65536];
} delayed;

[[gnu::constructor]] static void read_fault_rates(void)
{
    char *text = getenv("LOSSY");

    if (!text)
        return;
    seed = strtoul(text, &text, 10);
    for (int fault = 0; fault < FAULT_COUNT; fault++)
        percent[fault] = strtoul(text, &text, 10);
}

[[gnu::destructor]] static void write_counts(void)
{
    const char *path = getenv("LOSSY_LOG");
    FILE *log = path ? fopen(path, "a") : nullptr;

    if (log) {
        fprintf(log, "%lu %lu %lu\n", counts[LOST], counts[DUPLICATED], counts[DELAYED]);
        fclose(log);
    }
}

static unsigned get_random(unsigned limit)
{
    static thread_local unsigned state;

    if (!state)
        state = seed + 1;
    return (unsigned)rand_r(&state) % limit;
}

static bool should_inject(int fault)
{
    bool is_injected = get_random(100) < percent[fault];
    __atomic_fetch_add(&counts[fault], is_injected, __ATOMIC_RELAXED);
    return is_injected;
}

static bool send_datagram(int fd, const struct msghdr *message, const struct iovec *datagram)
{
    if (should_inject(LOST))
        return true;
    if (!delayed.delay && should_inject(DELAYED)) {
        delayed.fd = fd;
        delayed.delay = 1 + get_random(MAX_DELAY);
        delayed.dest_length = message->msg_namelen;
        delayed.length = datagram->iov_len;
        memcpy(&delayed.dest, message->msg_name, delayed.dest_length);
        memcpy(delayed.bytes, datagram->iov_base, delayed.length);
        return true;
    }

    for (int copies = 1 + should_inject(DUPLICATED); copies > 0; copies--) {
        if (sendto(fd, datagram->iov_base, datagram->iov_len, 0, message->msg_name,
                   message->msg_namelen) < 0)
            return false;
    }
    if (!delayed.delay)
        return true;
    delayed.delay--;
    /* A delayed datagram of another socket is dropped, because that socket may be closed. */
    if (!delayed.delay && delayed.fd == fd)
        return sendto(fd, delayed.bytes, delayed.length, 0, (struct sockaddr *)&delayed.dest,
                      delayed.dest_length) >= 0;
    return true;
}

/* Ferrule puts each datagram in its own iovec entry, also with UDP segmentation offload. */
int sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int)
{
    for (unsigned i = 0; i < count; i++) {
        const struct msghdr *message = &messages[i].msg_hdr;
        for (size_t index = 0; index < message->msg_iovlen; index++) {
            if (!send_datagram(fd, message, &message->msg_iov[index]))
                return i > 0 ? (int)i : -1;
        }
    }
    return (int)count;
}
