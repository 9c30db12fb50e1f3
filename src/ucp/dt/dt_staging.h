/* Datatype iterators on GPU memory. Data passes through two pinned bounce buffers, so that the GPU
 * fills or drains one while the CPU copies the other. */
#pragma once

#include <ucp/dt/dt_iter.h>

/* Marks the buffer of the new, non-generic `iter` as memory of `gpu`. With `is_region`, the buffer
 * is not accessed after the last unpack, so only an unpack that fills it is certain to arrive. */
[[nodiscard]] ucs_status_t ucp_gpu_adopt(ucp_dt_iter_t *iter, uct_gpu_t *gpu, bool is_region);

/* Calls ucp_gpu_adopt if the buffer of `iter` is on a GPU. */
[[nodiscard]] ucs_status_t ucp_gpu_detect(ucp_dt_iter_t *iter);

/* These implement the ucp_dt_iter_* functions for GPU memory. They do not advance iter->offset. */
ucs_status_t ucp_gpu_pack(const ucp_dt_iter_t *iter, char *target, size_t length);
ucs_status_t ucp_gpu_unpack(const ucp_dt_iter_t *iter, const char *source, size_t length);
ucs_status_t ucp_gpu_finish(const ucp_dt_iter_t *iter);

/* ucp_dt_iter_copy with no bounce buffer. Neither iterator is generic; one may be on the host. */
ucs_status_t ucp_gpu_copy(ucp_dt_iter_t *target, ucp_dt_iter_t *source);

/* Returns false unless the buffer of `iter` is contiguous and another process can map it. */
bool ucp_gpu_export(const ucp_dt_iter_t *iter, uct_gpu_ref_t *ref);

/* Copies the peer's buffer `ref` to the new `iter`. UCS_ERR_UNREACHABLE if it cannot be mapped. */
ucs_status_t ucp_gpu_fetch(ucp_dt_iter_t *iter, const uct_gpu_ref_t *ref, size_t length);
