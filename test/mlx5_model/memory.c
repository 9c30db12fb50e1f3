/* Memory keys, and the model's access to its clients' memory. */
#include "model.h"

#include <poll.h>
#include <sys/resource.h>

/* The lkey and rkey of a region may differ on an HCA, so they differ here. */
constexpr int LKEY_TAG = 0x4c;
constexpr int RKEY_TAG = 0x52;
constexpr int REMOTE_ACCESS =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

uint32_t memory_get_key(const mr_t *mr, bool remote)
{
    return mr->super.id << 8 | (remote ? RKEY_TAG : LKEY_TAG);
}

static const char *get_access_error(const object_t *user, const mr_t *mr, uint64_t address,
                                    size_t length, unsigned access)
{
    if (mr->super.pd != user->pd)
        return "belongs to another protection domain";
    if (address < mr->iova || length > mr->length || address - mr->iova > mr->length - length)
        return "does not cover that range";
    if (access & ~mr->access)
        return "lacks the access flag";
    return nullptr;
}

/* Appends the range to `span` if `key` gives `user`, a QP or SRQ, the requested `access` to it. */
bool memory_resolve(const object_t *user, uint32_t key, uint64_t address, size_t length,
                    unsigned access, span_t *span)
{
    bool remote = access & REMOTE_ACCESS;
    const mr_t *mr = object_find(key >> 8, KIND_MR);
    bool is_deregistered = object_was_destroyed(key >> 8);
    const char *error_text = is_deregistered ? "was deregistered" : "was never issued";

    /* A requester cannot know when its peer deregisters a key. */
    if (is_deregistered && remote && (key & 0xff) == RKEY_TAG)
        return false;
    if (mr && key == memory_get_key(mr, remote))
        error_text = get_access_error(user, mr, address, length, access);
    if (error_text) {
        report_violation(user, "bad key: %s %#x, used for %zu bytes at %#lx, %s",
                         remote ? "rkey" : "lkey", key, length, address, error_text);
        return false;
    }
    span->client = user->client;
    span->iov[span->count++] =
        (struct iovec){.iov_base = (void *)(address - mr->iova + mr->start), .iov_len = length};
    span->length += length;
    return true;
}

bool memory_may_pin(const client_t *client, size_t length)
{
    struct rlimit limit;
    const client_t *other;
    const object_t *object;

    if (!model.memlock || prlimit(client->pid, RLIMIT_MEMLOCK, nullptr, &limit) != 0)
        return true;
    LIST_FOREACH(other, &model.clients, link)
    {
        LIST_FOREACH(object, &other->objects, link)
        {
            if (other->pid == client->pid && object->kind == KIND_MR)
                length += ((const mr_t *)object)->length;
        }
    }
    return length <= limit.rlim_cur;
}

static bool transfer_span(const span_t *span, void *data, typeof(process_vm_readv) *copy)
{
    client_t *client = span->client;
    struct iovec local = {.iov_base = data, .iov_len = span->length};

    if (span->length == 0)
        return true;
    if (client->is_disconnected)
        return false;

    ssize_t copied_length = copy(client->pid, &local, 1, span->iov, span->count, 0);
    if (copied_length == (ssize_t)span->length)
        return true;

    /* After an exec the process still exists, but its socket closes. */
    int error = copied_length < 0 ? errno : EFAULT;
    struct pollfd hangup = {.fd = client->socket, .events = POLLRDHUP};
    client->is_disconnected = error == ESRCH || poll(&hangup, 1, 20) > 0;
    if (!client->is_disconnected)
        report_violation(nullptr, "process %d: cannot access %zu registered bytes at %p: %s",
                         client->pid, span->length, span->iov[0].iov_base,
                         error == EFAULT ? "they were unmapped or protected" : strerror(error));
    return false;
}

bool span_read(const span_t *span, void *data)
{
    return transfer_span(span, data, process_vm_readv);
}

bool span_write(const span_t *span, const void *data)
{
    return transfer_span(span, (void *)data, process_vm_writev);
}

bool memory_read(client_t *client, uint64_t address, void *data, size_t length)
{
    return span_read(
        &(span_t){
            .client = client, .length = length, .count = 1, .iov = {{(void *)address, length}}},
        data);
}

/* The kernel's copy may tear a word that is being stored, so read until two reads agree. */
bool memory_read_counter(client_t *client, uint64_t address, uint32_t *value)
{
    struct iovec word = {.iov_base = (void *)address, .iov_len = sizeof(*value)};
    span_t double_span = {
        .client = client, .length = 2 * sizeof(*value), .count = 2, .iov = {word, word}};
    uint32_t reads[2];

    do {
        if (!span_read(&double_span, reads))
            return false;
    } while (reads[0] != reads[1]);
    *value = be32toh(reads[0]);
    return true;
}

/* Writes the last byte last. Pairs with the client's barrier after it checks a CQE's owner. */
bool memory_publish(client_t *client, uint64_t address, const void *data, size_t length)
{
    span_t body = {
        .client = client, .length = length - 1, .count = 1, .iov = {{(void *)address, length - 1}}};
    span_t last = {
        .client = client, .length = 1, .count = 1, .iov = {{(void *)(address + length - 1), 1}}};

    if (!span_write(&body, data))
        return false;
    __atomic_thread_fence(__ATOMIC_RELEASE);
    return span_write(&last, (const uint8_t *)data + length - 1);
}
