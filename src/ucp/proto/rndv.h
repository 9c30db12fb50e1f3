/* Rendezvous: the sender sends an RTS and waits. The receiver that matches it selects a scheme to
 * move the data (rndv_scheme.h), and replies with an RTR, or with an ACK once it has the data. */
#pragma once

#include <ucp/core/lane.h>
#include <uct/mem/memtype.h>

/* A parsed UCP_FRAME_BEGIN or UCP_FRAME_RTS. Its pointers point into the frame. */
typedef struct {
    uint64_t imm;
    ucp_msg_hdr_t hdr;
    uct_remote_buffer_t cma_source;
    union {
        ucp_shm_ref_t shm_ref;
        uct_gpu_ref_t gpu_ref;
    };
    const void *header;
    size_t header_length;
    const void *data; /* with UCP_RTS_INLINE */
} ucp_msg_info_t;

/* Returns false if the frame is malformed. */
[[nodiscard]] bool ucp_msg_info_parse(unsigned type, uint64_t imm, const void *payload,
                                      size_t length, ucp_msg_info_t *msg_info);

/* A progress function for a message that has sent nothing. */
ucs_status_t ucp_rndv_send_rts(ucp_request_t *request);

/* Must precede ucp_rndv_start_recv. Returns false if the sender has cancelled the RTS `id`. */
[[nodiscard]] bool ucp_rndv_claim(const ucp_lane_t *lane, uint64_t id);
bool ucp_rndv_is_cancelled(const ucp_lane_t *lane, uint64_t id);
void ucp_rndv_start_recv(ucp_request_t *request, ucp_lane_t *lane, const ucp_msg_info_t *rts);

uct_rx_status_t ucp_rndv_on_rtr(ucp_lane_t *lane, uint64_t id, void *payload, size_t length);
/* Handles every UCP_FRAME_ACK, also those for gets and eager messages. */
uct_rx_status_t ucp_rndv_on_ack(ucp_lane_t *lane, uint64_t id, void *payload, size_t length);
