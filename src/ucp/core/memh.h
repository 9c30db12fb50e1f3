/* UCP's calls for memory handles, on the region table of a context. */
#pragma once

#include <ucp/core/wire.h>
#include <ucp/core/worker.h>

/* Sets *shm_ref and returns true if the buffer is in shared memory from UCP_MEM_MAP_ALLOCATE. */
bool ucp_region_get_shm_ref(ucp_context_t *context, const void *buffer, size_t length,
                            ucp_shm_ref_t *shm_ref);
