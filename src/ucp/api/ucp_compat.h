/** @file
 * Legacy calls, which wrap those of ucp.h and follow its conventions.
 *
 * `datatype`, `cb` and `flags` stand for those fields of ::ucp_request_param_t, and `length` is in
 * bytes. An **implicit result** is UCS_OK, an error, or UCS_INPROGRESS, after which `buffer` is in
 * use until a flush completes. A blocking call progresses the worker, and fails with UCS_ERR_BUSY
 * if it would have to wait inside a callback. */
#ifndef UCP_COMPAT_H_
#define UCP_COMPAT_H_

#include <ucp/api/ucp_def.h>

BEGIN_C_DECLS

enum ucp_ep_close_mode {
    UCP_EP_CLOSE_MODE_FORCE = 0,
    UCP_EP_CLOSE_MODE_FLUSH = 1
};

typedef enum {
    UCP_ATOMIC_POST_OP_ADD,
    UCP_ATOMIC_POST_OP_AND,
    UCP_ATOMIC_POST_OP_OR,
    UCP_ATOMIC_POST_OP_XOR,
    UCP_ATOMIC_POST_OP_LAST
} ucp_atomic_post_op_t;

typedef enum {
    UCP_ATOMIC_FETCH_OP_FADD,
    UCP_ATOMIC_FETCH_OP_SWAP,
    UCP_ATOMIC_FETCH_OP_CSWAP,
    UCP_ATOMIC_FETCH_OP_FAND,
    UCP_ATOMIC_FETCH_OP_FOR,
    UCP_ATOMIC_FETCH_OP_FXOR,
    UCP_ATOMIC_FETCH_OP_LAST
} ucp_atomic_fetch_op_t;

/** Tests a request. @param request Request. @return 0 while it is in progress. */
int ucp_request_is_completed(void *request);
/** Tests a tag receive. @param request,info As for ucp_tag_recv_request_test(). @return As that
 * call. */
ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info);
/** Like ucp_request_free(), but the callback still runs. @param request Invalid afterwards. */
void ucp_request_release(void *request);

/** Gets an address. @param worker Worker. @param address_p,length_p Outputs; free with
 * ucp_worker_release_address(). @return UCS_OK. */
ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address_p,
                                    size_t *length_p);
/** Calls ucp_worker_flush_nbx(). @param worker Worker. @param flags Unused. @param cb Callback.
 * @return An operation result. */
ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned flags, ucp_send_callback_t cb);
/** Blocks in ucp_worker_flush_nbx(). @param worker Worker. @return The final status. */
ucs_status_t ucp_worker_flush(ucp_worker_h worker);

/** Calls ucp_ep_flush_nbx(). @param ep Endpoint. @param flags Unused. @param cb Callback.
 * @return An operation result. */
ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned flags, ucp_send_callback_t cb);
/** Blocks in ucp_ep_flush_nbx(). @param ep Endpoint. @return The final status. */
ucs_status_t ucp_ep_flush(ucp_ep_h ep);
/** Calls ucp_ep_close_nbx(). @param ep Invalid afterwards. @param mode A ::ucp_ep_close_mode.
 * @return An operation result. */
ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned mode);
/** Calls ucp_ep_close_nbx(). @param ep Invalid afterwards. @return An operation result. */
ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep);
/** Blocks in ucp_ep_close_nbx(), and discards its status. @param ep Invalid afterwards. */
void ucp_ep_destroy(ucp_ep_h ep);

/** Sends a tagged message. @param ep,buffer,count,datatype,tag,cb As for ucp_tag_send_nbx().
 * @return As that call. */
ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_send_callback_t cb);
/** Sends synchronously. @param ep,buffer,count,datatype,tag,cb As for ucp_tag_send_sync_nbx().
 * @return As that call. */
ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                      ucp_datatype_t datatype, ucp_tag_t tag,
                                      ucp_send_callback_t cb);
/** Receives a tagged message. @param worker,buffer,count,datatype,tag,tag_mask,cb As for
 * ucp_tag_recv_nbx(). @return A request or an error, never NULL. */
ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t tag_mask,
                                 ucp_tag_recv_callback_t cb);
/** Receives a probed message. @param worker,buffer,count,datatype,message,cb As for
 * ucp_tag_msg_recv_nbx(). @return A request or an error, never NULL. */
ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                     ucp_datatype_t datatype, ucp_tag_message_h message,
                                     ucp_tag_recv_callback_t cb);

/** Sets a handler that always gets the whole message; rendezvous data is fetched first, so later
 * messages may overtake it. @param worker,id,cb,arg,flags As for ucp_worker_set_am_recv_handler().
 * @return UCS_OK. */
ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t cb,
                                       void *arg, uint32_t flags);
/** Sends an eager active message with no header. @param ep,id,buffer,count,datatype,cb As for
 * ucp_am_send_nbx(). @param flags 0 or UCP_AM_SEND_FLAG_REPLY. @return An operation result. */
ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep, uint16_t id, const void *buffer, size_t count,
                                ucp_datatype_t datatype, ucp_send_callback_t cb, unsigned flags);

/** Reads a stream. @param ep,buffer,count,datatype,cb,length,flags As for ucp_stream_recv_nbx().
 * @return As that call. */
ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep, void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_stream_recv_callback_t cb,
                                    size_t *length, unsigned flags);

/** Serializes a key. @param context Unused. @param memh,buffer_p,size_p As for ucp_memh_pack().
 * @return As that call. */
ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **buffer_p, size_t *size_p);
/** Frees a packed key. @param buffer From ucp_rkey_pack(). */
void ucp_rkey_buffer_release(void *buffer);

/** Blocks in ucp_put_nbx() until `buffer` is reusable. @param ep,buffer,length,remote_addr,rkey As
 * for that call. @return The final status. */
ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                     ucp_rkey_h rkey);
/** Writes remote memory. @param ep,buffer,length,remote_addr,rkey,cb As for ucp_put_nbx().
 * @return As that call. */
ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                            ucp_rkey_h rkey, ucp_send_callback_t cb);
/** Writes remote memory. @param ep,buffer,length,remote_addr,rkey As for ucp_put_nbx(). @return An
 * implicit result. */
ucs_status_t ucp_put_nbi(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                         ucp_rkey_h rkey);
/** Reads remote memory. @param ep,buffer,length,remote_addr,rkey,cb As for ucp_get_nbx().
 * @return As that call. */
ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr,
                            ucp_rkey_h rkey, ucp_send_callback_t cb);
/** Reads remote memory. @param ep,buffer,length,remote_addr,rkey As for ucp_get_nbx(). @return An
 * implicit result. */
ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr,
                         ucp_rkey_h rkey);

/** Updates a remote word. @param ep,opcode,remote_addr,rkey As for ucp_atomic_op_nbx().
 * @param value Operand. @param op_size 4 or 8. @return UCS_OK, or an error of that call. */
ucs_status_t ucp_atomic_post(ucp_ep_h ep, ucp_atomic_post_op_t opcode, uint64_t value,
                             size_t op_size, uint64_t remote_addr, ucp_rkey_h rkey);
/** Updates and fetches a remote word. @param ep,opcode,value,op_size,remote_addr,rkey As for
 * ucp_atomic_post(). @param result The `reply_buffer`. @param cb Callback. @return An operation
 * result. */
ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep, ucp_atomic_fetch_op_t opcode, uint64_t value,
                                     void *result, size_t op_size, uint64_t remote_addr,
                                     ucp_rkey_h rkey, ucp_send_callback_t cb);

END_C_DECLS

#endif
