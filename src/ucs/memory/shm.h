/* Memory that processes share through a descriptor. It has no name, so nothing is left behind. */
#pragma once

#include <ucs/sys/base.h>

/* Creates a zeroed memfd that is sealed against shrinking. Returns -1 and sets errno on failure. */
int ucs_shm_create(const char *name, size_t size);

/* Extends `fd` to `size` bytes. Returns false and sets errno on failure. */
bool ucs_shm_grow(int fd, size_t size);

/* Whether a peer's `fd` is sealed and holds `size` bytes, so that a mapping raises no SIGBUS. */
bool ucs_shm_is_valid(int fd, size_t size);

/* Maps `size` bytes with MADV_DONTFORK. Returns nullptr and sets errno on failure. */
void *ucs_shm_map(int fd, size_t size);

/* Asks that the whole pages of a range come from the NUMA node that this thread runs on. */
void ucs_numa_prefer_local(void *address, size_t size);
