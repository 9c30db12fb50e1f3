/* Completion channels and asynchronous events. */
#include "model.h"

#include <stdlib.h>
#include <unistd.h>

channel_t *channel_find(const client_t *client, int client_fd)
{
    channel_t *channel;

    LIST_FOREACH(channel, &client->channels, link)
    {
        if (channel->client_fd == client_fd)
            break;
    }
    return channel;
}

channel_t *channel_open(client_t *client, int client_fd)
{
    int fd = client_open_file(client, client_fd);
    if (fd < 0)
        return nullptr;

    /* No command reports that a channel was closed; reuse of `client_fd` shows it. */
    channel_t *channel = channel_find(client, client_fd);
    if (channel) {
        close(channel->fd);
    } else {
        channel = allocate_zeroed(sizeof(*channel));
        LIST_INSERT_HEAD(&client->channels, channel, link);
    }
    channel->client_fd = client_fd;
    channel->fd = fd;
    return channel;
}

void channel_close(channel_t *channel)
{
    close(channel->fd);
    LIST_REMOVE(channel, link);
    free(channel);
}

static bool write_event(const channel_t *channel, const void *event, size_t size)
{
    return write(channel->fd, event, size) == (ssize_t)size;
}

static bool write_async_event(const client_t *client, uint64_t element, enum ibv_event_type type)
{
    struct ib_uverbs_async_event_desc event = {.element = element, .event_type = type};

    return client->async && write_event(client->async, &event, sizeof(event));
}

void event_post_async(object_t *object, enum ibv_event_type type)
{
    object->async_events += write_async_event(object->client, object->user_handle, type);
}

void event_post_port(client_t *client, enum ibv_event_type type)
{
    write_async_event(client, 1, type);
}

void event_post_completion(cq_t *cq)
{
    cq->events += write_event(cq->channel, &cq->super.user_handle, sizeof(cq->super.user_handle));
}

/* Removes the unread events that start with `handle`, and returns their count. */
static uint32_t discard_events(const channel_t *channel, uint64_t handle, size_t size)
{
    static uint8_t events[1 << 16];
    ssize_t length = read(channel->fd, events, sizeof(events));
    uint32_t count = 0;

    for (ssize_t offset = 0; offset < length; offset += (ssize_t)size) {
        if (memcmp(events + offset, &handle, sizeof(handle)) == 0)
            count++;
        else
            write_event(channel, events + offset, size);
    }
    return count;
}

/* libibverbs waits until as many events were acknowledged as a destroy command reports. */
void event_discard_unread(object_t *object)
{
    cq_t *cq = (cq_t *)object;

    if (object->async_events)
        object->async_events -= discard_events(object->client->async, object->user_handle,
                                               sizeof(struct ib_uverbs_async_event_desc));
    if (object->kind == KIND_CQ && cq->events)
        cq->events -= discard_events(cq->channel, object->user_handle,
                                     sizeof(struct ib_uverbs_comp_event_desc));
}
