/** @file
 * UCT: one transport at a time, with no matching and no hidden queue.
 *
 * Data moves in three forms: short (copied from a buffer), bcopy (written or read by a callback)
 * and zcopy (from or into an I/O vector). uct_iface_query() returns the limits of each.
 *
 * An **immediate status** is UCS_OK, with the buffer reusable and any result stored;
 * UCS_ERR_NO_RESOURCE, with nothing done (progress and retry, or use uct_ep_pending_add());
 * UCS_ERR_INVALID_PARAM for an id, length or opcode; or a failed endpoint's error. An
 * **operation status** may also be UCS_INPROGRESS: buffers are then in use until `comp` is
 * decremented. Any call that allocates can also fail with UCS_ERR_NO_MEMORY, UCS_ERR_EXCEEDS_LIMIT
 * or UCS_ERR_IO_ERROR. Callbacks run only inside progress calls, unless stated otherwise.
 *
 * A worker, with its interfaces and endpoints, is for one thread at a time unless its mode is
 * UCS_THREAD_MODE_MULTI. Components, memory domains and keys are for any. */
#ifndef UCT_H_
#define UCT_H_

#include <ucs/async/async_fwd.h>
#include <ucs/datastruct/linear_func.h>
#include <ucs/memory/memory_type.h>
#include <ucs/sys/topo/base/topo.h>
#include <ucs/type/cpu_set.h>
#include <ucs/type/thread_mode.h>
#include <uct/api/tl.h>
#include <uct/api/uct_def.h>
#include <uct/api/version.h>

#include <stdio.h>

BEGIN_C_DECLS

/** @defgroup uct_resources Components, memory domains and settings
 * Each transport is a component, which has one memory domain of the same name if it has a device.
 * @{ */

enum uct_component_attr_field {
    UCT_COMPONENT_ATTR_FIELD_NAME = UCS_BIT(0),
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT = UCS_BIT(1),
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES = UCS_BIT(2),
    UCT_COMPONENT_ATTR_FIELD_FLAGS = UCS_BIT(3)
};

enum {
    UCT_COMPONENT_FLAG_CM = UCS_BIT(0),
    UCT_COMPONENT_FLAG_RKEY_PTR = UCS_BIT(1)
};

typedef struct uct_md_resource_desc {
    char md_name[UCT_MD_NAME_MAX];
} uct_md_resource_desc_t;

typedef struct uct_component_attr {
    uint64_t field_mask;
    char name[UCT_COMPONENT_NAME_MAX];
    unsigned md_resource_count;
    uct_md_resource_desc_t *md_resources; /**< The caller's array; query the count first. */
    uint64_t flags;
} uct_component_attr_t;

/** Lists the transports. @param components_p,num_components_p Outputs; free with
 * uct_release_component_list(). @return UCS_OK. */
ucs_status_t uct_query_components(uct_component_h **components_p, unsigned *num_components_p);
/** Frees a list; its handles stay valid. @param components From uct_query_components(). */
void uct_release_component_list(uct_component_h *components);
/** Gets attributes. @param component Component. @param component_attr Output. @return UCS_OK, or
 * UCS_ERR_INVALID_PARAM for an invalid setting. */
ucs_status_t uct_component_query(uct_component_h component, uct_component_attr_t *component_attr);

/** Reads all settings. @param component Component. @param env_prefix,filename As for
 * ucp_config_read(). @param config_p Output; free with uct_config_release(). @return UCS_OK, or
 * UCS_ERR_INVALID_PARAM for an invalid value. */
ucs_status_t uct_md_config_read(uct_component_h component, const char *env_prefix,
                                const char *filename, uct_md_config_t **config_p);
/** Reads all settings. @param md Memory domain. @param tl_name Its transport, or else the result is
 * UCS_ERR_NO_DEVICE. @param env_prefix,filename,config_p As for uct_md_config_read(). @return As
 * that call. */
ucs_status_t uct_md_iface_config_read(uct_md_h md, const char *tl_name, const char *env_prefix,
                                      const char *filename, uct_iface_config_t **config_p);
/** Formats one setting. @param config Settings of either type. @param name Without `UCX_`.
 * @param value,max Output and its size. @return UCS_OK, UCS_ERR_NO_ELEM for an unknown `name`, or
 * UCS_ERR_BUFFER_TOO_SMALL. */
ucs_status_t uct_config_get(void *config, const char *name, char *value, size_t max);
/** Changes one setting. @param config,name As for uct_config_get(). @param value Copied.
 * @return UCS_OK, UCS_ERR_NO_ELEM, or UCS_ERR_INVALID_PARAM for an invalid `value`. */
ucs_status_t uct_config_modify(void *config, const char *name, const char *value);
/** Frees settings; opened objects keep a copy. @param config Settings of either type. */
void uct_config_release(void *config);

enum {
    UCT_MD_FLAG_ALLOC = UCS_BIT(0),
    UCT_MD_FLAG_REG = UCS_BIT(1),
    UCT_MD_FLAG_NEED_MEMH = UCS_BIT(2), /**< A zcopy buffer must be registered. */
    UCT_MD_FLAG_NEED_RKEY = UCS_BIT(3),
    UCT_MD_FLAG_ADVISE = UCS_BIT(4),
    UCT_MD_FLAG_FIXED = UCS_BIT(5),
    UCT_MD_FLAG_RKEY_PTR = UCS_BIT(6),
    UCT_MD_FLAG_SOCKADDR = UCS_BIT(7),
    UCT_MD_FLAG_INVALIDATE = UCS_BIT(8),
    UCT_MD_FLAG_EXPORTED_MKEY = UCS_BIT(9),
    UCT_MD_FLAG_REG_DMABUF = UCS_BIT(10)
};

struct uct_md_attr {
    struct {
        uint64_t max_alloc;
        size_t max_reg;
        uint64_t flags;
        uint64_t reg_mem_types; /**< This and the next three have a bit for each memory type. */
        uint64_t detect_mem_types;
        uint64_t alloc_mem_types;
        uint64_t access_mem_types;
    } cap;
    ucs_linear_func_t reg_cost; /**< Seconds, by bytes. */
    char component_name[UCT_COMPONENT_NAME_MAX];
    size_t rkey_packed_size;
    ucs_cpu_set_t local_cpus;
};

/** Opens a memory domain. @param component Component. @param md_name One of its `md_resources`.
 * @param config Settings. @param md_p Output; free with uct_md_close(). @return UCS_OK, or
 * UCS_ERR_NO_DEVICE. */
ucs_status_t uct_md_open(uct_component_h component, const char *md_name,
                         const uct_md_config_t *config, uct_md_h *md_p);
/** Closes a memory domain and releases its memory. @param md Must have no interfaces. */
void uct_md_close(uct_md_h md);
/** Gets attributes. @param md Memory domain. @param md_attr Output. @return UCS_OK. */
ucs_status_t uct_md_query(uct_md_h md, uct_md_attr_t *md_attr);

typedef enum {
    UCT_DEVICE_TYPE_NET,
    UCT_DEVICE_TYPE_SHM,
    UCT_DEVICE_TYPE_ACC,
    UCT_DEVICE_TYPE_SELF,
    UCT_DEVICE_TYPE_LAST
} uct_device_type_t;

extern const char *uct_device_type_names[];

typedef struct uct_tl_resource_desc {
    char tl_name[UCT_TL_NAME_MAX];
    char dev_name[UCT_DEVICE_NAME_MAX];
    uct_device_type_t dev_type;
    ucs_sys_device_t sys_device;
} uct_tl_resource_desc_t;

/** A printf format and its arguments, for a pointer to a resource. */
#define UCT_TL_RESOURCE_DESC_FMT "%s/%s"
#define UCT_TL_RESOURCE_DESC_ARG(resource) (resource)->tl_name, (resource)->dev_name

/** Lists the devices that UCX_NET_DEVICES allows. @param md Memory domain.
 * @param resources_p,num_resources_p Outputs; free with uct_release_tl_resource_list().
 * @return UCS_OK. */
ucs_status_t uct_md_query_tl_resources(uct_md_h md, uct_tl_resource_desc_t **resources_p,
                                       unsigned *num_resources_p);
/** Frees a list. @param resources From uct_md_query_tl_resources(). */
void uct_release_tl_resource_list(uct_tl_resource_desc_t *resources);

/** @}
 * @defgroup uct_memory Memory and keys
 * @{ */

enum uct_md_mem_flags {
    UCT_MD_MEM_FLAG_NONBLOCK = UCS_BIT(0),
    UCT_MD_MEM_FLAG_FIXED = UCS_BIT(1), /**< Allocate at `address`, replacing its mapping. */
    UCT_MD_MEM_FLAG_LOCK = UCS_BIT(2),
    UCT_MD_MEM_FLAG_HIDE_ERRORS = UCS_BIT(3),
    UCT_MD_MEM_ACCESS_REMOTE_PUT = UCS_BIT(5),
    UCT_MD_MEM_ACCESS_REMOTE_GET = UCS_BIT(6),
    UCT_MD_MEM_ACCESS_REMOTE_ATOMIC = UCS_BIT(7),
    UCT_MD_MEM_ACCESS_LOCAL_READ = UCS_BIT(8),
    UCT_MD_MEM_ACCESS_LOCAL_WRITE = UCS_BIT(9),
    UCT_MD_MEM_SYMMETRIC_RKEY = UCS_BIT(10),
    UCT_MD_MEM_ACCESS_RMA = UCT_MD_MEM_ACCESS_LOCAL_READ | UCT_MD_MEM_ACCESS_LOCAL_WRITE |
                            UCT_MD_MEM_ACCESS_REMOTE_GET | UCT_MD_MEM_ACCESS_REMOTE_PUT,
    UCT_MD_MEM_ACCESS_ALL = UCT_MD_MEM_ACCESS_RMA | UCT_MD_MEM_ACCESS_REMOTE_ATOMIC
};

/** Registers memory. @param md Memory domain. @param address,length Must stay valid until
 * uct_md_mem_dereg(). @param flags Permitted accesses, from ::uct_md_mem_flags. @param memh_p
 * Output. @return UCS_OK, or UCS_ERR_INVALID_PARAM. */
ucs_status_t uct_md_mem_reg(uct_md_h md, void *address, size_t length, unsigned flags,
                            uct_mem_h *memh_p);
/** Revokes all remote access to a registration. @param md Memory domain. @param memh Freed by the
 * call. @return UCS_OK, or UCS_ERR_INVALID_PARAM if `memh` is not registered with `md`. */
ucs_status_t uct_md_mem_dereg(uct_md_h md, uct_mem_h memh);

typedef enum {
    UCT_ALLOC_METHOD_THP,
    UCT_ALLOC_METHOD_MD, /**< Registered, and peers on the host can map it. */
    UCT_ALLOC_METHOD_HEAP,
    UCT_ALLOC_METHOD_MMAP,
    UCT_ALLOC_METHOD_HUGE,
    UCT_ALLOC_METHOD_LAST,
    UCT_ALLOC_METHOD_DEFAULT = UCT_ALLOC_METHOD_LAST
} uct_alloc_method_t;

typedef enum {
    UCT_MEM_ALLOC_PARAM_FIELD_FLAGS = UCS_BIT(0),
    UCT_MEM_ALLOC_PARAM_FIELD_ADDRESS = UCS_BIT(1),
    UCT_MEM_ALLOC_PARAM_FIELD_MEM_TYPE = UCS_BIT(2),
    UCT_MEM_ALLOC_PARAM_FIELD_MDS = UCS_BIT(3),
    UCT_MEM_ALLOC_PARAM_FIELD_NAME = UCS_BIT(4),
    UCT_MEM_ALLOC_PARAM_FIELD_SYS_DEVICE = UCS_BIT(5)
} uct_mem_alloc_params_field_t;

typedef struct {
    uint64_t field_mask;
    unsigned flags; /**< With no access flag, all accesses are permitted. */
    void *address;
    ucs_memory_type_t mem_type;
    struct {
        const uct_md_h *mds;
        unsigned count;
    } mds;
    const char *name;
    ucs_sys_device_t sys_device;
} uct_mem_alloc_params_t;

typedef struct uct_allocated_memory {
    void *address;
    size_t length; /**< Rounded up to whole pages. */
    uct_alloc_method_t method;
    ucs_memory_type_t mem_type;
    uct_md_h md; /**< This and `memh` are set only by UCT_ALLOC_METHOD_MD. */
    uct_mem_h memh;
    ucs_sys_device_t sys_device;
} uct_allocated_memory_t;

/** Allocates zeroed host memory. @param length Byte count. @param methods,num_methods Tried in
 * order. @param params Options. @param mem Output; free with uct_mem_free(). @return UCS_OK,
 * UCS_ERR_INVALID_PARAM, UCS_ERR_UNSUPPORTED for another memory type, or UCS_ERR_NO_MEMORY. */
ucs_status_t uct_mem_alloc(size_t length, const uct_alloc_method_t *methods, unsigned num_methods,
                           const uct_mem_alloc_params_t *params, uct_allocated_memory_t *mem);
/** Frees memory. @param mem From uct_mem_alloc(). @return UCS_OK, or UCS_ERR_INVALID_PARAM. */
ucs_status_t uct_mem_free(const uct_allocated_memory_t *mem);

/** Allocates registered memory. @param iface Selects the memory domain. @param flags Bits of
 * ::uct_md_mem_flags. @param name Unused. @param length,mem As for uct_mem_alloc(). @return As that
 * call. */
ucs_status_t uct_iface_mem_alloc(uct_iface_h iface, size_t length, unsigned flags, const char *name,
                                 uct_allocated_memory_t *mem);
/** Frees memory. @param mem From uct_iface_mem_alloc(). */
void uct_iface_mem_free(const uct_allocated_memory_t *mem);

/** Operations need only `rkey`. */
typedef struct uct_rkey_bundle {
    uct_rkey_t rkey;
    void *handle;
    void *type;
} uct_rkey_bundle_t;

/** Serializes a remote key. @param md Memory domain. @param memh Registration. @param rkey_buffer
 * Output: `rkey_packed_size` bytes, at any alignment. @return UCS_OK, or UCS_ERR_INVALID_PARAM. */
ucs_status_t uct_md_mkey_pack(uct_md_h md, uct_mem_h memh, void *rkey_buffer);
/** Creates a remote key. @param component Component. @param rkey_buffer From uct_md_mkey_pack().
 * @param rkey_ob Output; free with uct_rkey_release(). @return UCS_OK, UCS_ERR_INVALID_PARAM for a
 * corrupt key, or UCS_ERR_UNSUPPORTED for another wire version. */
ucs_status_t uct_rkey_unpack(uct_component_h component, const void *rkey_buffer,
                             uct_rkey_bundle_t *rkey_ob);
/** Translates a remote address to a local pointer. @param component Unused. @param rkey_ob Key.
 * @param remote_addr In the key's range. @param addr_p Output, valid until uct_rkey_release().
 * @return UCS_OK, UCS_ERR_INVALID_ADDR, or UCS_ERR_UNREACHABLE unless the memory is this process's,
 * or a memory domain on this host allocated it. */
ucs_status_t uct_rkey_ptr(uct_component_h component, uct_rkey_bundle_t *rkey_ob,
                          uint64_t remote_addr, void **addr_p);
/** Releases a key. @param component Unused. @param rkey_ob Key. @return UCS_OK. */
ucs_status_t uct_rkey_release(uct_component_h component, const uct_rkey_bundle_t *rkey_ob);

/** @}
 * @defgroup uct_iface Workers and interfaces
 * @{ */

/** Creates a worker. @param async From ucs_async_context_create(). @param thread_mode With MULTI
 * each call holds one recursive lock, also during callbacks. @param worker_p Output; free with
 * uct_worker_destroy(). @return UCS_OK, or UCS_ERR_INVALID_PARAM. */
ucs_status_t uct_worker_create(ucs_async_context_t *async, ucs_thread_mode_t thread_mode,
                               uct_worker_h *worker_p);
/** Destroys a worker. @param worker Must have no interfaces. */
void uct_worker_destroy(uct_worker_h worker);

/** Progresses the enabled interfaces. @param worker Worker. @return Nonzero after any event. */
static inline unsigned uct_worker_progress(uct_worker_h worker)
{
    return ucs_callbackq_dispatch(&worker->progress_q);
}

enum uct_iface_params_field {
    UCT_IFACE_PARAM_FIELD_CPU_MASK = UCS_BIT(0),
    UCT_IFACE_PARAM_FIELD_OPEN_MODE = UCS_BIT(1),
    UCT_IFACE_PARAM_FIELD_DEVICE = UCS_BIT(2),
    UCT_IFACE_PARAM_FIELD_SOCKADDR = UCS_BIT(3),
    UCT_IFACE_PARAM_FIELD_STATS_ROOT = UCS_BIT(4),
    UCT_IFACE_PARAM_FIELD_RX_HEADROOM = UCS_BIT(5),
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG = UCS_BIT(6),
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER = UCS_BIT(7),
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER_FLAGS = UCS_BIT(8),
    UCT_IFACE_PARAM_FIELD_HW_TM_EAGER_ARG = UCS_BIT(9),
    UCT_IFACE_PARAM_FIELD_HW_TM_EAGER_CB = UCS_BIT(10),
    UCT_IFACE_PARAM_FIELD_HW_TM_RNDV_ARG = UCS_BIT(11),
    UCT_IFACE_PARAM_FIELD_HW_TM_RNDV_CB = UCS_BIT(12),
    UCT_IFACE_PARAM_FIELD_ASYNC_EVENT_ARG = UCS_BIT(13),
    UCT_IFACE_PARAM_FIELD_ASYNC_EVENT_CB = UCS_BIT(14),
    UCT_IFACE_PARAM_FIELD_KEEPALIVE_INTERVAL = UCS_BIT(15),
    UCT_IFACE_PARAM_FIELD_AM_ALIGNMENT = UCS_BIT(16),
    UCT_IFACE_PARAM_FIELD_AM_ALIGN_OFFSET = UCS_BIT(17),
    UCT_IFACE_PARAM_FIELD_FEATURES = UCS_BIT(18)
};

/** Only DEVICE is supported. */
enum uct_iface_open_mode {
    UCT_IFACE_OPEN_MODE_DEVICE = UCS_BIT(0),
    UCT_IFACE_OPEN_MODE_SOCKADDR_SERVER = UCS_BIT(1),
    UCT_IFACE_OPEN_MODE_SOCKADDR_CLIENT = UCS_BIT(2)
};

/** `open_mode` and `mode.device` are required, and the error handler is optional. The other
 * fields have no effect. */
struct uct_iface_params {
    uint64_t field_mask;
    ucs_cpu_set_t cpu_mask;
    uint64_t open_mode;
    union {
        struct {
            const char *tl_name; /**< The transport's name, or one of UCX's aliases for it. */
            const char *dev_name;
        } device;
        struct {
            ucs_sock_addr_t listen_sockaddr;
            void *conn_request_arg;
            void (*conn_request_cb)(uct_iface_h, void *, uct_conn_request_h, const void *, size_t);
            uint32_t cb_flags;
        } sockaddr;
    } mode;
    struct ucs_stats_node *stats_root;
    size_t rx_headroom;
    void *err_handler_arg;
    uct_error_handler_t err_handler;
    uint32_t err_handler_flags;
    void *eager_arg;
    ucs_status_t (*eager_cb)(void *, void *, size_t, unsigned, uct_tag_t, uint64_t, void **);
    void *rndv_arg;
    ucs_status_t (*rndv_cb)(void *, unsigned, uint64_t, const void *, unsigned, uint64_t, size_t,
                            const void *);
    void *async_event_arg;
    void (*async_event_cb)(void *, unsigned);
    unsigned long keepalive_interval;
    size_t am_alignment;
    size_t am_align_offset;
    uint64_t features;
};

/** Opens an interface, with progress disabled. @param md,worker Must outlive it. @param params
 * Transport and device. @param config Settings. @param iface_p Output; free with uct_iface_close().
 * @return UCS_OK, UCS_ERR_INVALID_PARAM, or UCS_ERR_NO_DEVICE. */
ucs_status_t uct_iface_open(uct_md_h md, uct_worker_h worker, const uct_iface_params_t *params,
                            const uct_iface_config_t *config, uct_iface_h *iface_p);
/** Destroys an interface and its endpoints; not from a callback. @param iface Flush it first. */
void uct_iface_close(uct_iface_h iface);

/** @name Bits of `cap.flags`
 * @{ */
#define UCT_IFACE_FLAG_AM_SHORT UCS_BIT(0)
#define UCT_IFACE_FLAG_AM_BCOPY UCS_BIT(1)
#define UCT_IFACE_FLAG_AM_ZCOPY UCS_BIT(2)
#define UCT_IFACE_FLAG_PENDING UCS_BIT(3)
#define UCT_IFACE_FLAG_PUT_SHORT UCS_BIT(4)
#define UCT_IFACE_FLAG_PUT_BCOPY UCS_BIT(5)
#define UCT_IFACE_FLAG_PUT_ZCOPY UCS_BIT(6)
#define UCT_IFACE_FLAG_GET_SHORT UCS_BIT(8)
#define UCT_IFACE_FLAG_GET_BCOPY UCS_BIT(9)
#define UCT_IFACE_FLAG_GET_ZCOPY UCS_BIT(10)
#define UCT_IFACE_FLAG_ATOMIC_CPU UCS_BIT(30)    /**< Atomic with the target's CPUs. */
#define UCT_IFACE_FLAG_ATOMIC_DEVICE UCS_BIT(31) /**< Atomic only among the device's own. */
#define UCT_IFACE_FLAG_ERRHANDLE_SHORT_BUF UCS_BIT(32)
#define UCT_IFACE_FLAG_ERRHANDLE_BCOPY_BUF UCS_BIT(33)
#define UCT_IFACE_FLAG_ERRHANDLE_ZCOPY_BUF UCS_BIT(34)
#define UCT_IFACE_FLAG_ERRHANDLE_AM_ID UCS_BIT(35)
#define UCT_IFACE_FLAG_ERRHANDLE_REMOTE_MEM UCS_BIT(36)
#define UCT_IFACE_FLAG_ERRHANDLE_BCOPY_LEN UCS_BIT(37)
#define UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE UCS_BIT(38)
#define UCT_IFACE_FLAG_EP_CHECK UCS_BIT(39)
#define UCT_IFACE_FLAG_CONNECT_TO_IFACE UCS_BIT(40)
#define UCT_IFACE_FLAG_CONNECT_TO_EP UCS_BIT(41)
#define UCT_IFACE_FLAG_CONNECT_TO_SOCKADDR UCS_BIT(42)
#define UCT_IFACE_FLAG_AM_DUP UCS_BIT(43)
#define UCT_IFACE_FLAG_CB_SYNC UCS_BIT(44)
#define UCT_IFACE_FLAG_CB_ASYNC UCS_BIT(45)
#define UCT_IFACE_FLAG_EP_KEEPALIVE UCS_BIT(46)
#define UCT_IFACE_FLAG_PUT_AM_ORDER UCS_BIT(47) /**< A handler sees earlier puts. */
#define UCT_IFACE_FLAG_TAG_EAGER_SHORT UCS_BIT(50)
#define UCT_IFACE_FLAG_TAG_EAGER_BCOPY UCS_BIT(51)
#define UCT_IFACE_FLAG_TAG_EAGER_ZCOPY UCS_BIT(52)
#define UCT_IFACE_FLAG_TAG_RNDV_ZCOPY UCS_BIT(53)
#define UCT_IFACE_FLAG_INTER_NODE UCS_BIT(54)
/** @}
 * @name Bits of `cap.event_flags`
 * @{ */
#define UCT_IFACE_FLAG_EVENT_SEND_COMP UCS_BIT(0)
#define UCT_IFACE_FLAG_EVENT_RECV UCS_BIT(1)
#define UCT_IFACE_FLAG_EVENT_RECV_SIG UCS_BIT(2)
#define UCT_IFACE_FLAG_EVENT_FD UCS_BIT(3)
#define UCT_IFACE_FLAG_EVENT_ASYNC_CB UCS_BIT(4)
/** @} */

/** Bytes per second: per process, and shared by the processes of a host. */
typedef struct uct_ppn_bandwidth {
    double dedicated;
    double shared;
} uct_ppn_bandwidth_t;

/** The limits of messages include their headers. */
struct uct_iface_attr {
    struct {
        struct {
            size_t max_short, max_bcopy, min_zcopy, max_zcopy, opt_zcopy_align, align_mtu, max_iov;
        } put;
        struct {
            size_t max_short, max_bcopy, min_zcopy, max_zcopy, opt_zcopy_align, align_mtu, max_iov;
        } get;
        struct {
            size_t max_short, max_bcopy, min_zcopy, max_zcopy, opt_zcopy_align, align_mtu, max_hdr,
                max_iov;
        } am;
        struct {
            struct {
                size_t min_recv, max_zcopy, max_iov, max_outstanding;
            } recv;
            struct {
                size_t max_short, max_bcopy, max_zcopy, max_iov;
            } eager;
            struct {
                size_t max_zcopy, max_hdr, max_iov;
            } rndv;
        } tag; /**< All zero. */
        struct {
            uint64_t op_flags;  /**< A bit for each uct_atomic_op_t that can be posted. */
            uint64_t fop_flags; /**< A bit for each one that can fetch. */
        } atomic32, atomic64;
        uint64_t flags;
        uint64_t event_flags;
    } cap;
    size_t device_addr_len; /**< It may differ between hosts. */
    size_t iface_addr_len;
    size_t ep_addr_len;
    size_t max_conn_priv;
    struct sockaddr_storage listen_sockaddr;
    double overhead;
    uct_ppn_bandwidth_t bandwidth; /**< This and the latency, in seconds, are typical values. */
    ucs_linear_func_t latency;
    uint8_t priority;
    size_t max_num_eps;
    unsigned dev_num_paths;
    ucs_sys_device_t ctl_device;
};

/** Gets attributes. @param iface Interface. @param iface_attr Output. @return UCS_OK. */
ucs_status_t uct_iface_query(uct_iface_h iface, uct_iface_attr_t *iface_attr);

/** Gets the first of the two addresses that let any holder connect. @param iface Interface.
 * @param addr Output: `device_addr_len` bytes. @return UCS_OK. */
ucs_status_t uct_iface_get_device_address(uct_iface_h iface, uct_device_addr_t *addr);
/** Gets the second. @param iface Interface. @param addr Output: `iface_addr_len` bytes.
 * @return UCS_OK. */
ucs_status_t uct_iface_get_address(uct_iface_h iface, uct_iface_addr_t *addr);
/** Checks a peer's addresses. @param iface Interface. @param dev_addr,iface_addr The peer's;
 * `iface_addr` may be NULL. @return Nonzero if they are valid and `iface` can reach them. */
int uct_iface_is_reachable(uct_iface_h iface, const uct_device_addr_t *dev_addr,
                           const uct_iface_addr_t *iface_addr);

enum uct_progress_types {
    UCT_PROGRESS_SEND = UCS_BIT(0),
    UCT_PROGRESS_RECV = UCS_BIT(1),
    UCT_PROGRESS_THREAD_SAFE = UCS_BIT(7) /**< Always implied. */
};

/** Adds an interface to uct_worker_progress(), which both sends and receives while either direction
 * is enabled. @param iface Interface. @param flags Bits of ::uct_progress_types. */
static inline void uct_iface_progress_enable(uct_iface_h iface, unsigned flags)
{
    iface->ops.iface_progress_enable(iface, flags);
}

/** Disables directions of progress. @param iface,flags As for uct_iface_progress_enable(). */
static inline void uct_iface_progress_disable(uct_iface_h iface, unsigned flags)
{
    iface->ops.iface_progress_disable(iface, flags);
}

/** Progresses one interface, even if disabled. @param iface Interface. @return Nonzero after any
 * event; 0 inside one of its callbacks. */
static inline unsigned uct_iface_progress(uct_iface_h iface)
{
    return iface->ops.iface_progress(iface);
}

enum uct_iface_event_types {
    UCT_EVENT_SEND_COMP = UCS_BIT(0),
    UCT_EVENT_RECV = UCS_BIT(1),
    UCT_EVENT_RECV_SIG = UCS_BIT(2)
};

/** Gets the event descriptor. On shared memory, call it before publishing an address or creating an
 * endpoint, to avoid periodic wakeups. @param iface Interface. @param fd_p Output; `iface` owns it.
 * @return UCS_OK. */
ucs_status_t uct_iface_event_fd_get(uct_iface_h iface, int *fd_p);
/** Makes the next event signal the descriptor. @param iface Interface. @param events Bits of
 * ::uct_iface_event_types; other events signal it too. @return UCS_OK, or UCS_ERR_BUSY: progress,
 * and arm again. */
ucs_status_t uct_iface_event_arm(uct_iface_h iface, unsigned events);

/** @}
 * @defgroup uct_ep Endpoints and order
 * @{ */

enum uct_ep_params_field {
    UCT_EP_PARAM_FIELD_IFACE = UCS_BIT(0),
    UCT_EP_PARAM_FIELD_USER_DATA = UCS_BIT(1),
    UCT_EP_PARAM_FIELD_DEV_ADDR = UCS_BIT(2),
    UCT_EP_PARAM_FIELD_IFACE_ADDR = UCS_BIT(3),
    UCT_EP_PARAM_FIELD_SOCKADDR = UCS_BIT(4),
    UCT_EP_PARAM_FIELD_CM = UCS_BIT(7),
    UCT_EP_PARAM_FIELD_PATH_INDEX = UCS_BIT(12),
    UCT_EP_PARAM_FIELD_DEV_ADDR_LENGTH = UCS_BIT(17),
    UCT_EP_PARAM_FIELD_IFACE_ADDR_LENGTH = UCS_BIT(18)
};

/** `iface` is required. Set both addresses, or neither and call uct_ep_connect_to_ep(). The other
 * fields have no effect. */
struct uct_ep_params {
    uint64_t field_mask;
    uct_iface_h iface;
    void *user_data;
    const uct_device_addr_t *dev_addr;
    const uct_iface_addr_t *iface_addr;
    const ucs_sock_addr_t *sockaddr;
    uint32_t sockaddr_cb_flags;
    ssize_t (*sockaddr_pack_cb)(void *, const struct uct_cm_ep_priv_data_pack_args *, void *);
    uct_cm_h cm;
    uct_conn_request_h conn_request;
    void (*sockaddr_cb_client)(uct_ep_h, void *, const struct uct_cm_ep_client_connect_args *);
    void (*sockaddr_cb_server)(uct_ep_h, void *, const struct uct_cm_ep_server_conn_notify_args *);
    void (*disconnect_cb)(uct_ep_h, void *);
    unsigned path_index;
    ucs_status_t (*cm_resolve_cb)(void *, const struct uct_cm_ep_resolve_args *);
    const void *private_data;
    size_t private_data_length;
    const ucs_sock_addr_t *local_sockaddr;
    size_t dev_addr_length;
    size_t iface_addr_length;
};

/** Creates an endpoint without waiting; operations may return UCS_ERR_NO_RESOURCE until the peer
 * has progressed. @param params Interface and peer. @param ep_p Output; free with uct_ep_destroy().
 * @return UCS_OK, UCS_ERR_UNSUPPORTED for a socket address, or as uct_ep_connect_to_ep(). */
ucs_status_t uct_ep_create(const uct_ep_params_t *params, uct_ep_h *ep_p);
/** Gets an address. @param ep Endpoint. @param addr Output: `ep_addr_len` bytes. @return UCS_OK. */
ucs_status_t uct_ep_get_address(uct_ep_h ep, uct_ep_addr_t *addr);
/** Connects an endpoint. @param ep Created without addresses. @param dev_addr,ep_addr The peer's.
 * @return UCS_OK, UCS_ERR_ALREADY_EXISTS, UCS_ERR_INVALID_PARAM, UCS_ERR_INVALID_ADDR,
 * UCS_ERR_UNSUPPORTED for another wire version, UCS_ERR_UNREACHABLE or UCS_ERR_NOT_CONNECTED. */
ucs_status_t uct_ep_connect_to_ep(uct_ep_h ep, const uct_device_addr_t *dev_addr,
                                  const uct_ep_addr_t *ep_addr);
/** Completes outstanding operations with UCS_ERR_CANCELED inside the call, and drops pending
 * requests. Data sent with UCS_OK still arrives while the interface progresses. @param ep Freed by
 * the call. */
void uct_ep_destroy(uct_ep_h ep);
/** Sends a probe, to detect a failed peer. @param ep Endpoint. @param flags,comp Unused.
 * @return UCS_OK, or the endpoint's error. */
ucs_status_t uct_ep_check(uct_ep_h ep, unsigned flags, uct_completion_t *comp);

/** Each operation that returned UCS_INPROGRESS decrements `count` at completion, and at zero `func`
 * is called. Initialize `status` to UCS_OK; it keeps the first error. `comp` may always be NULL,
 * and a flush then reports the operation's completion. */
struct uct_completion {
    uct_completion_callback_t func;
    int count;
    ucs_status_t status;
};

/** Records the first error. @param comp Completion. @param status Stored if `comp` has none. */
static inline void uct_completion_update_status(uct_completion_t *comp, ucs_status_t status)
{
    if (comp->status == UCS_OK)
        comp->status = status;
}

struct uct_pending_req {
    uct_pending_callback_t func;
    char priv[UCT_PENDING_REQ_PRIV_LEN]; /**< The library's, while the request is queued. */
};

/** Queues a callback for later progress calls. Until the queue is empty, other operations return
 * UCS_ERR_NO_RESOURCE. @param ep Endpoint. @param req In use until it returns UCS_OK or is purged.
 * @param flags Unused. @return UCS_OK, never UCS_ERR_BUSY. */
static inline ucs_status_t uct_ep_pending_add(uct_ep_h ep, uct_pending_req_t *req, unsigned flags)
{
    return ep->iface->ops.ep_pending_add(ep, req, flags);
}

/** Empties the pending queue. @param ep Endpoint. @param cb,arg Called for each request; `cb` may
 * be NULL. */
static inline void uct_ep_pending_purge(uct_ep_h ep, uct_pending_purge_callback_t cb, void *arg)
{
    ep->iface->ops.ep_pending_purge(ep, cb, arg);
}

enum uct_flush_flags {
    UCT_FLUSH_FLAG_LOCAL = 0,
    UCT_FLUSH_FLAG_CANCEL = UCS_BIT(0), /**< Cancel all operations and fail the endpoint. */
    UCT_FLUSH_FLAG_REMOTE = UCS_BIT(1) /**< No effect: every flush waits for the target's memory. */
};

/** Completes when earlier puts and atomics are in the target's memory, gets have their data, and
 * messages need no further local call. @param ep Endpoint. @param flags Bits of ::uct_flush_flags.
 * @param comp Completion. @return An operation status, which reports rejected writes and failed
 * operations that had no completion. */
static inline ucs_status_t uct_ep_flush(uct_ep_h ep, unsigned flags, uct_completion_t *comp)
{
    return ep->iface->ops.ep_flush(ep, flags, comp);
}

/** Flushes all endpoints, but not their pending requests. @param iface Interface. @param flags Must
 * not include UCT_FLUSH_FLAG_CANCEL (UCS_ERR_UNSUPPORTED). @param comp As for uct_ep_flush().
 * @return As that call. */
static inline ucs_status_t uct_iface_flush(uct_iface_h iface, unsigned flags,
                                           uct_completion_t *comp)
{
    return iface->ops.iface_flush(iface, flags, comp);
}

/** Orders later operations after earlier ones. @param ep Endpoint. @param flags Unused.
 * @return UCS_OK. */
static inline ucs_status_t uct_ep_fence(uct_ep_h ep, unsigned flags)
{
    return ep->iface->ops.ep_fence(ep, flags);
}

/** Fences each endpoint. @param iface Interface. @param flags Unused. @return UCS_OK. */
static inline ucs_status_t uct_iface_fence(uct_iface_h iface, unsigned flags)
{
    return iface->ops.iface_fence(iface, flags);
}

/** @}
 * @defgroup uct_am Active messages
 * An endpoint's messages arrive whole, once, and in order.
 * @{ */

enum uct_cb_flags {
    UCT_CB_FLAG_ASYNC = UCS_BIT(2) /**< No effect. */
};

/** No effect: every message wakes a blocked receiver, and every failure is reported. */
enum uct_msg_flags {
    UCT_SEND_FLAG_SIGNALED = UCS_BIT(0),
    UCT_SEND_FLAG_PEER_CHECK = UCS_BIT(1)
};

/** Sets the handler of one id. @param iface Interface. @param id Below UCT_AM_ID_MAX. @param cb,arg
 * Handler; with NULL, messages are dropped with a warning. @param flags Unused. @return UCS_OK, or
 * UCS_ERR_INVALID_PARAM. */
ucs_status_t uct_iface_set_am_handler(uct_iface_h iface, uint8_t id, uct_am_callback_t cb,
                                      void *arg, uint32_t flags);
/** Sets the formatter of messages for log level `data`. @param iface Interface. @param tracer,arg
 * Callback. @return UCS_OK. */
ucs_status_t uct_iface_set_am_tracer(uct_iface_h iface, uct_am_tracer_t tracer, void *arg);

/** Frees a kept message. @param desc Data that came with UCT_CB_PARAM_FLAG_DESC. */
static inline void uct_iface_release_desc(void *desc)
{
    uct_recv_desc_t *owner = ((uct_recv_desc_t **)desc)[-1];
    owner->cb(owner, desc);
}

/** Sends a header and a payload as one message. @param ep Destination. @param id Handler id.
 * @param header The first 8 bytes. @param payload,length The other bytes. @return An immediate
 * status. */
static inline ucs_status_t uct_ep_am_short(uct_ep_h ep, uint8_t id, uint64_t header,
                                           const void *payload, unsigned length)
{
    return ep->iface->ops.ep_am_short(ep, id, header, payload, length);
}

/** Sends a gathered message. @param iov,iovcnt Data. @param ep,id As for uct_ep_am_short().
 * @return As that call. */
static inline ucs_status_t uct_ep_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov,
                                               size_t iovcnt)
{
    return ep->iface->ops.ep_am_short_iov(ep, id, iov, iovcnt);
}

/** Sends a packed message. @param ep Destination. @param id Handler id. @param pack_cb,arg Runs
 * inside the call. @param flags Unused. @return The packed length, or an immediate error. */
static inline ssize_t uct_ep_am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack_cb,
                                      void *arg, unsigned flags)
{
    return ep->iface->ops.ep_am_bcopy(ep, id, pack_cb, arg, flags);
}

/** Sends a message. @param ep Destination. @param id Handler id. @param header,header_length
 * Copied. @param iov,iovcnt Payload. @param flags Unused. @param comp Completion. @return An
 * operation status. */
static inline ucs_status_t uct_ep_am_zcopy(uct_ep_h ep, uint8_t id, const void *header,
                                           unsigned header_length, const uct_iov_t *iov,
                                           size_t iovcnt, unsigned flags, uct_completion_t *comp)
{
    return ep->iface->ops.ep_am_zcopy(ep, id, header, header_length, iov, iovcnt, flags, comp);
}

/** @}
 * @defgroup uct_rma Puts, gets and atomics
 * An invalid access changes nothing, and fails with UCS_ERR_OUT_OF_RANGE outside the key's range,
 * UCS_ERR_INVALID_PARAM if its access flags forbid it, or UCS_ERR_INVALID_ADDR after
 * deregistration. A length of zero succeeds with any address and key. Where uct_rkey_ptr()
 * succeeds, each call completes immediately, without the target's progress.
 * @{ */

/** Writes remote memory. @param ep Target. @param buffer,length Local bytes.
 * @param remote_addr,rkey Target address and its key. @return An immediate status. */
static inline ucs_status_t uct_ep_put_short(uct_ep_h ep, const void *buffer, unsigned length,
                                            uint64_t remote_addr, uct_rkey_t rkey)
{
    return ep->iface->ops.ep_put_short(ep, buffer, length, remote_addr, rkey);
}

/** Writes packed data. @param ep,remote_addr,rkey As for uct_ep_put_short(). @param pack_cb,arg
 * Runs inside the call. @return The packed length, or an immediate error. */
static inline ssize_t uct_ep_put_bcopy(uct_ep_h ep, uct_pack_callback_t pack_cb, void *arg,
                                       uint64_t remote_addr, uct_rkey_t rkey)
{
    return ep->iface->ops.ep_put_bcopy(ep, pack_cb, arg, remote_addr, rkey);
}

/** Writes remote memory. @param ep,remote_addr,rkey As for uct_ep_put_short(). @param iov,iovcnt
 * Local buffers. @param comp Completion. @return An operation status. */
static inline ucs_status_t uct_ep_put_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t iovcnt,
                                            uint64_t remote_addr, uct_rkey_t rkey,
                                            uct_completion_t *comp)
{
    return ep->iface->ops.ep_put_zcopy(ep, iov, iovcnt, remote_addr, rkey, comp);
}

/** Reads remote memory inside the call. @param ep,buffer,length,remote_addr,rkey As for
 * uct_ep_put_short(). @return An immediate status; UCS_ERR_UNSUPPORTED if the memory is neither
 * mapped nor readable through the kernel. */
static inline ucs_status_t uct_ep_get_short(uct_ep_h ep, void *buffer, unsigned length,
                                            uint64_t remote_addr, uct_rkey_t rkey)
{
    return ep->iface->ops.ep_get_short(ep, buffer, length, remote_addr, rkey);
}

/** Reads remote memory. @param unpack_cb,arg Runs once before completion, unless `length` is 0.
 * @param length Byte count. @param ep,remote_addr,rkey,comp As for uct_ep_put_zcopy(). @return As
 * that call. */
static inline ucs_status_t uct_ep_get_bcopy(uct_ep_h ep, uct_unpack_callback_t unpack_cb, void *arg,
                                            size_t length, uint64_t remote_addr, uct_rkey_t rkey,
                                            uct_completion_t *comp)
{
    return ep->iface->ops.ep_get_bcopy(ep, unpack_cb, arg, length, remote_addr, rkey, comp);
}

/** Reads remote memory. @param ep,iov,iovcnt,remote_addr,rkey,comp As for uct_ep_put_zcopy().
 * @return As that call. */
static inline ucs_status_t uct_ep_get_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t iovcnt,
                                            uint64_t remote_addr, uct_rkey_t rkey,
                                            uct_completion_t *comp)
{
    return ep->iface->ops.ep_get_zcopy(ep, iov, iovcnt, remote_addr, rkey, comp);
}

/** The first four can be posted, and the first five can fetch. The word must be aligned. */
typedef enum uct_atomic_op {
    UCT_ATOMIC_OP_ADD,
    UCT_ATOMIC_OP_AND,
    UCT_ATOMIC_OP_OR,
    UCT_ATOMIC_OP_XOR,
    UCT_ATOMIC_OP_SWAP,
    UCT_ATOMIC_OP_CSWAP,
    UCT_ATOMIC_OP_LAST
} uct_atomic_op_t;

/** Updates a remote word. @param opcode,value Operation and operand. @param ep,remote_addr,rkey As
 * for uct_ep_put_short(). @return As that call. */
static inline ucs_status_t uct_ep_atomic32_post(uct_ep_h ep, uct_atomic_op_t opcode, uint32_t value,
                                                uint64_t remote_addr, uct_rkey_t rkey)
{
    return ep->iface->ops.ep_atomic32_post(ep, opcode, value, remote_addr, rkey);
}

/** The 64-bit form. @param ep,opcode,value,remote_addr,rkey As for uct_ep_atomic32_post().
 * @return As that call. */
static inline ucs_status_t uct_ep_atomic64_post(uct_ep_h ep, uct_atomic_op_t opcode, uint64_t value,
                                                uint64_t remote_addr, uct_rkey_t rkey)
{
    return ep->iface->ops.ep_atomic64_post(ep, opcode, value, remote_addr, rkey);
}

/** Updates and fetches a remote word. @param ep,opcode,value,remote_addr,rkey As for
 * uct_ep_atomic32_post(). @param result Output: the old value, at completion. @param comp
 * Completion. @return An operation status. */
static inline ucs_status_t uct_ep_atomic32_fetch(uct_ep_h ep, uct_atomic_op_t opcode,
                                                 uint32_t value, uint32_t *result,
                                                 uint64_t remote_addr, uct_rkey_t rkey,
                                                 uct_completion_t *comp)
{
    return ep->iface->ops.ep_atomic32_fetch(ep, opcode, value, result, remote_addr, rkey, comp);
}

/** The 64-bit form. @param ep,opcode,value,result,remote_addr,rkey,comp As for
 * uct_ep_atomic32_fetch(). @return As that call. */
static inline ucs_status_t uct_ep_atomic64_fetch(uct_ep_h ep, uct_atomic_op_t opcode,
                                                 uint64_t value, uint64_t *result,
                                                 uint64_t remote_addr, uct_rkey_t rkey,
                                                 uct_completion_t *comp)
{
    return ep->iface->ops.ep_atomic64_fetch(ep, opcode, value, result, remote_addr, rkey, comp);
}

/** Replaces a remote word conditionally. @param compare Expected value. @param swap New value.
 * @param ep,remote_addr,rkey,result,comp As for uct_ep_atomic32_fetch(). @return As that call. */
static inline ucs_status_t uct_ep_atomic_cswap32(uct_ep_h ep, uint32_t compare, uint32_t swap,
                                                 uint64_t remote_addr, uct_rkey_t rkey,
                                                 uint32_t *result, uct_completion_t *comp)
{
    return ep->iface->ops.ep_atomic_cswap32(ep, compare, swap, remote_addr, rkey, result, comp);
}

/** The 64-bit form. @param ep,compare,swap,remote_addr,rkey,result,comp As for
 * uct_ep_atomic_cswap32(). @return As that call. */
static inline ucs_status_t uct_ep_atomic_cswap64(uct_ep_h ep, uint64_t compare, uint64_t swap,
                                                 uint64_t remote_addr, uct_rkey_t rkey,
                                                 uint64_t *result, uct_completion_t *comp)
{
    return ep->iface->ops.ep_atomic_cswap64(ep, compare, swap, remote_addr, rkey, result, comp);
}

/** @} */

END_C_DECLS

#endif
