/* Clients and the lifetime of their verbs objects. */
#include "control.h"
#include "model.h"

#include <err.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <unistd.h>

/* Ids start above the special queue pairs, and make no key equal MLX5_INVALID_LKEY. */
constexpr int FIRST_ID = 0x100;
constexpr int ID_LIMIT = 1 << 24;

model_t model = {.max_message = 1 << 30};

static object_t *objects[ID_LIMIT];
static uint32_t next_id = FIRST_ID;

void *allocate_zeroed(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        err(EXIT_FAILURE, "cannot allocate %zu bytes", size);
    return memory;
}

void *object_create(client_t *client, kind_t kind, size_t size, object_t *pd)
{
    if (next_id == ID_LIMIT)
        errx(EXIT_FAILURE, "one run can create at most %d objects", ID_LIMIT - FIRST_ID);

    object_t *object = allocate_zeroed(size);
    *object = (object_t){.kind = kind, .id = next_id++, .client = client, .pd = pd};
    if (pd)
        pd->refcount++;
    LIST_INSERT_HEAD(&client->objects, object, link);
    return objects[object->id] = object;
}

void *object_find(uint32_t id, kind_t kind)
{
    return id < next_id && objects[id] && objects[id]->kind == kind ? objects[id] : nullptr;
}

bool object_was_destroyed(uint32_t id)
{
    return id >= FIRST_ID && id < next_id && !objects[id];
}

static void release_qp(qp_t *qp)
{
    bfreg_detach(qp);
    qp->send_cq->super.refcount--;
    qp->recv_cq->super.refcount--;
    if (qp->srq)
        qp->srq->super.refcount--;
    free(qp->sq.copy);
}

void object_destroy(object_t *object)
{
    if (object->kind == KIND_QP)
        release_qp((qp_t *)object);
    if (object->pd)
        object->pd->refcount--;
    LIST_REMOVE(object, link);
    objects[object->id] = nullptr;
    free(object);
}

client_t *client_create(int socket)
{
    struct ucred peer;
    socklen_t length = sizeof(peer);

    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0)
        err(EXIT_FAILURE, "cannot identify a client");

    client_t *client = allocate_zeroed(sizeof(*client));
    client->pid = peer.pid;
    client->socket = socket;
    client->pidfd = pidfd_open(peer.pid, 0);
    client->is_disconnected = client->pidfd < 0;
    LIST_INSERT_HEAD(&model.clients, client, link);
    return client;
}

void client_destroy(client_t *client)
{
    for (object_t *object = LIST_FIRST(&client->objects), *next; object; object = next) {
        next = LIST_NEXT(object, link);
        object_destroy(object);
    }
    while (!LIST_EMPTY(&client->channels))
        channel_close(LIST_FIRST(&client->channels));
    if (client->pages)
        munmap(client->pages, MLX5_MODEL_FILE_SIZE);
    close(client->pidfd);
    close(client->socket);
    LIST_REMOVE(client, link);
    free(client);
}

/* Reopening the file, unlike passing the descriptor, keeps O_NONBLOCK separate from the
 * client's. */
int client_open_file(const client_t *client, int client_fd)
{
    char path[64];

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", client->pid, client_fd);
    return open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
}

bool client_map_pages(client_t *client, int client_fd)
{
    int fd = client_open_file(client, client_fd);
    void *pages = mmap(nullptr, MLX5_MODEL_FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    close(fd);
    client->pages = pages == MAP_FAILED ? nullptr : pages;
    return client->pages;
}

void report_violation(const object_t *object, const char *format, ...)
{
    static const char *const kinds[] = {"PD", "MR", "AH", "CQ", "SRQ", "QP"};
    char text[sizeof(model.first_violation)];
    va_list arguments;
    int length = 0;

    if (object && object->client->is_disconnected)
        return;
    if (object)
        length = snprintf(text, sizeof(text), "process %d, %s %#x: ", object->client->pid,
                          kinds[object->kind], object->id);
    va_start(arguments, format);
    vsnprintf(text + length, sizeof(text) - length, format, arguments);
    va_end(arguments);

    warnx("violation: %s", text);
    if (model.violations++ == 0)
        memcpy(model.first_violation, text, sizeof(text));
}
