/* A circular, doubly linked list whose links are embedded in its items. */
#pragma once

#include <ucs/sys/base.h>

typedef struct ucs_list {
    struct ucs_list *next, *prev;
} ucs_list_t;

static inline void ucs_list_init(ucs_list_t *head)
{
    head->next = head->prev = head;
}

static inline bool ucs_list_is_empty(const ucs_list_t *head)
{
    return head->next == head;
}

/* Inserts before `position`, which for a list's head means at its end. */
static inline void ucs_list_append(ucs_list_t *position, ucs_list_t *link)
{
    ucs_list_t *prev = position->prev;
    link->next = position;
    prev->next = link;
    link->prev = prev;
    position->prev = link;
}

static inline void ucs_list_prepend(ucs_list_t *head, ucs_list_t *link)
{
    ucs_list_append(head->next, link);
}

static inline void ucs_list_remove(ucs_list_t *link)
{
    ucs_list_t *next = link->next, *prev = link->prev;
    prev->next = next;
    next->prev = prev;
}

/* Removes and reinitialises `link`, so that ucs_list_is_empty(link) tests for membership. */
static inline void ucs_list_detach(ucs_list_t *link)
{
    ucs_list_remove(link);
    ucs_list_init(link);
}

/* Moves all of `source` to the end of `target`. */
static inline void ucs_list_splice(ucs_list_t *target, ucs_list_t *source)
{
    if (ucs_list_is_empty(source))
        return;
    source->next->prev = target->prev;
    target->prev->next = source->next;
    source->prev->next = target;
    target->prev = source->prev;
    ucs_list_init(source);
}

#define ucs_list_first(head, type, member) ucs_container_of((head)->next, type, member)

/* Declares `item` and runs it over the list. The body may remove `item`, but no other.
 * At the end `item` points at no object, so the test must not name a member of it. */
#define ucs_list_for_each(type, item, head, member)                             \
    for (type *item = ucs_list_first(head, type, member), *item##_next;         \
         (const char *)item + offsetof(type, member) != (const char *)(head) && \
         (item##_next = ucs_list_first(&item->member, type, member), true);     \
         item = item##_next)
