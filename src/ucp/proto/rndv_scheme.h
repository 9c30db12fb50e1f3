/* The interface between the rendezvous protocol and the schemes that move its data. */
#pragma once

#include <ucp/proto/recv.h>
#include <ucp/proto/rndv.h>
#include <ucp/proto/send.h>

typedef struct {
    /* Sender, optional: writes the scheme's descriptor of the buffer into the RTS, or returns
     * false. A scheme that has this function is used only if the RTS has its descriptor. */
    bool (*pack_rts)(ucp_request_t *request, void *descriptor);
    size_t descriptor_size, descriptor_offset; /* the offset is in ucp_msg_info_t */
    /* Receiver, optional: whether the lane and the buffer of `request` support the scheme. */
    bool (*is_usable)(const ucp_request_t *request);
    /* Receiver: starts the transfer, or returns false to try the next scheme. */
    bool (*start_recv)(ucp_request_t *request, const ucp_msg_info_t *rts);
    /* Sender, optional: handles an RTR of rtr_size bytes. */
    uct_rx_status_t (*on_rtr)(ucp_request_t *request, const ucp_rtr_t *rtr);
    size_t rtr_size;
} ucp_rndv_scheme_t;

extern const ucp_rndv_scheme_t ucp_rndv_gpu_ipc, ucp_rndv_shm, ucp_rndv_rdma, ucp_rndv_cma,
    ucp_rndv_pipeline;

/* A claim word is a value in shared memory by which the two sides of an RTS resolve races, with no
 * progress call from the other side. It only increases: the side that raises it to a stage has
 * claimed that stage. The id of a later RTS raises it past all stages of the earlier ones. */
typedef enum {
    UCP_CLAIM_DECIDED,     /* claimed by the sender's cancel, or by the receiver's match */
    UCP_CLAIM_SECOND_HALF, /* claimed by the side that copies the second half of the data */
    UCP_CLAIM_REVOKED,     /* the send buffer was returned to the user */
    UCP_CLAIM_STAGE_COUNT = 4
} ucp_claim_stage_t;

/* Whether `words` has a claim word for the RTS `id`. The next two functions require one. */
static inline bool ucp_claim_has_word(const uint64_t *words, uint64_t id)
{
    return words && ucs_id_get_index(id) < UCT_CLAIM_WORD_COUNT;
}

static inline bool ucp_claim_try_stage(uint64_t *words, uint64_t id, ucp_claim_stage_t stage)
{
    return ucs_atomic_store_max(&words[ucs_id_get_index(id)], id * UCP_CLAIM_STAGE_COUNT + stage);
}

static inline bool ucp_claim_has_stage(const uint64_t *words, uint64_t id, ucp_claim_stage_t stage)
{
    return ucs_load_acquire(&words[ucs_id_get_index(id)]) >= id * UCP_CLAIM_STAGE_COUNT + stage;
}

/* Allocates the id of the receive `request`, and sends `rtr` with it. Returns false if that fails,
 * which completes `request`. */
bool ucp_rndv_send_rtr(ucp_request_t *request, ucp_rtr_t *rtr);

/* Completes a receive that has read the sender's mapped buffer. */
void ucp_rndv_complete_mapped(ucp_request_t *request, ucs_status_t status);

/* Releases the `send` state of a request whose RTS was sent. */
void ucp_rndv_cleanup_send(ucp_request_t *request);
