/* The rendezvous scheme between two GPU buffers on a host: the receiver maps the sender's. */
#include <ucp/dt/dt_staging.h>
#include <ucp/proto/rndv_scheme.h>

static bool pack_rts(ucp_request_t *request, void *descriptor)
{
    return ucp_dt_iter_is_on_gpu(&request->dt_iter) &&
           ucp_claim_has_word(request->lane->conn->claim_words_out, request->id) &&
           ucp_gpu_export(&request->dt_iter, descriptor);
}

static bool is_usable(const ucp_request_t *request)
{
    return ucp_dt_iter_is_on_gpu(&request->dt_iter) &&
           ucp_claim_has_word(request->lane->conn->claim_words_in, request->remote_id);
}

static bool start_recv(ucp_request_t *request, const ucp_msg_info_t *rts)
{
    ucs_status_t status =
        ucp_claim_has_stage(request->lane->conn->claim_words_in, rts->hdr.id, UCP_CLAIM_REVOKED)
            ? UCS_ERR_CANCELED
            : ucp_gpu_fetch(&request->dt_iter, &rts->gpu_ref, request->info.length);
    if (status == UCS_ERR_UNREACHABLE)
        return false;
    ucp_rndv_complete_mapped(request, status);
    return true;
}

const ucp_rndv_scheme_t ucp_rndv_gpu_ipc = {.pack_rts = pack_rts,
                                            .descriptor_size = sizeof(uct_gpu_ref_t),
                                            .descriptor_offset = offsetof(ucp_msg_info_t, gpu_ref),
                                            .is_usable = is_usable,
                                            .start_recv = start_recv};
