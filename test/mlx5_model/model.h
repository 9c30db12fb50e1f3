/* A software mlx5 HCA: one single-threaded process that polls its clients' UAR pages, and
 * accesses their queues and buffers with process_vm_readv and process_vm_writev. */
#ifndef MLX5_MODEL_H
#define MLX5_MODEL_H

#include <infiniband/mlx5dv.h>
#include <rdma/ib_user_verbs.h>
#include <stdbool.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <sys/uio.h>

constexpr uint64_t MSEC = 1'000'000;
constexpr uint64_t NODE_GUID = 0x0002c90300000001;

constexpr int PORT_MTU = 4096;
constexpr int MAX_QUEUE_DEPTH = 32768;
constexpr int MAX_RD_ATOMIC = 16;
constexpr int WQEBB_SIZE = MLX5_SEND_WQE_BB;
constexpr int SEGMENT_SIZE = 16;
constexpr int MAX_SEGMENTS = 64;
constexpr int UAR_PAGE_SIZE = 4096;
constexpr int STATIC_BFREG_COUNT = 128;
constexpr int DYNAMIC_BFREG_COUNT = 256;
constexpr int BFREG_HALF_SIZE = 256;

typedef struct client client_t;
typedef struct qp qp_t;
typedef struct ib_uverbs_qp_dest path_t;

typedef struct {
    uint8_t raw[16];
    unsigned roce_version;
} port_gid_t;

/* A pipe that a client reads events from. */
typedef struct channel {
    LIST_ENTRY(channel) link;
    int client_fd, fd;
} channel_t;

typedef enum {
    KIND_PD,
    KIND_MR,
    KIND_AH,
    KIND_CQ, /* this kind and the later ones raise events */
    KIND_SRQ,
    KIND_QP
} kind_t;

typedef struct object {
    LIST_ENTRY(object) link;
    kind_t kind;
    uint32_t id; /* handle and hardware number; never reused */
    client_t *client;
    uint64_t user_handle;
    struct object *pd;
    unsigned refcount;
    uint32_t async_events;
} object_t;

typedef struct {
    object_t super;
    uint64_t start, length, iova;
    uint32_t access;
} mr_t;

typedef struct {
    object_t super;
    uint64_t buffer, dbrec;
    uint32_t size, entry_size;
    uint32_t produced, consumed, solicited; /* solicited: `produced` after the last such entry */
    bool ignores_overrun, overrun;
    channel_t *channel;
    uint32_t arm, events;
} cq_t;

/* A queue pair's own receive queue, or a shared one. */
typedef struct {
    uint64_t buffer, dbrec;
    uint32_t size, stride;
    uint16_t consumed, head;
    bool is_corrupt;
} rq_t;

typedef struct {
    object_t super;
    rq_t queue;
    uint32_t limit;
} srq_t;

/* A BlueFlame register in a UAR page. Each of its two halves receives an 8-byte doorbell or a
 * copy of a WQE. */
typedef struct bfreg {
    LIST_ENTRY(bfreg) link;
    LIST_HEAD(, qp) qps;
    uint8_t *memory;

    /* See check_blueflame. */
    unsigned consecutive_count, last_half, wqe_length;
    uint8_t previous_halves[2][BFREG_HALF_SIZE], wqe[BFREG_HALF_SIZE];
} bfreg_t;

/* The counters are in WQE basic blocks: retired <= executed <= fetched. */
typedef struct {
    uint64_t buffer, dbrec;
    uint32_t size;
    uint8_t *copy; /* the ring as it was fetched */
    uint16_t retired, executed, fetched, doorbell_index;
    bool is_corrupt; /* set by an overrun; the ring is then ignored */
    uint64_t stalled_since, no_doorbell_since;
    unsigned long no_doorbell_ticks; /* the client's CPU time at no_doorbell_since */
    int stall_reason;
} sq_t;

struct qp {
    object_t super;
    LIST_ENTRY(qp) bfreg_link;
    bfreg_t *bfreg;
    enum ibv_qp_type type;
    uint32_t user_index;
    bool scatters_receives, scatters_responses;
    cq_t *send_cq, *recv_cq;
    srq_t *srq;
    uint32_t revoked_access; /* flags that attr.qp_access_flags had earlier */
    sq_t sq;
    rq_t rq;
    struct ib_uverbs_query_qp_resp attr;
};

/* One open device. */
struct client {
    LIST_ENTRY(client) link;
    pid_t pid;
    int socket, pidfd;
    bool is_disconnected;
    uint8_t *pages;
    channel_t *async;
    LIST_HEAD(, channel) channels;
    LIST_HEAD(, object) objects; /* newest first, so an object precedes those that it references */
    LIST_HEAD(, bfreg) bfregs;
    unsigned next_bfreg;
};

/* Ranges of one client's memory, whose keys were checked. */
typedef struct {
    client_t *client;
    size_t length;
    unsigned count;
    struct iovec iov[MAX_SEGMENTS];
} span_t;

typedef struct {
    const uint8_t *bytes; /* when inline */
    uint64_t address;
    uint32_t length, lkey;
} wqe_data_t;

/* A parsed send WQE. */
typedef struct {
    uint16_t index, blocks;
    uint8_t opcode, flags, segments;
    uint32_t immediate; /* big-endian */
    path_t path;        /* UD only, as are dest_qp_num and qkey */
    uint32_t dest_qp_num, qkey;
    uint64_t remote_address;
    uint32_t rkey;
    struct {
        unsigned size;
        uint64_t value, compare, mask, compare_mask; /* an add's mask marks its fields' top bits */
    } atomic;
    size_t length;
    unsigned count;
    wqe_data_t data[MAX_SEGMENTS];
    uint8_t raw[MAX_SEGMENTS * SEGMENT_SIZE];
} wqe_t;

typedef struct {
    LIST_HEAD(, client) clients;
    uint64_t now;
    unsigned violations;
    char first_violation[400];

    /* Set by control commands. */
    unsigned long trace, paused, roce, port_down, no_blueflame, memlock, max_message;
    unsigned long drop_percent, drop_next, fail_syndrome, fail_after;
} model_t;

extern model_t model;

/* objects.c */
void *allocate_zeroed(size_t size);
void *object_create(client_t *client, kind_t kind, size_t size, object_t *pd);
void *object_find(uint32_t id, kind_t kind);
bool object_was_destroyed(uint32_t id);
void object_destroy(object_t *object);
client_t *client_create(int socket);
void client_destroy(client_t *client);
int client_open_file(const client_t *client, int client_fd);
bool client_map_pages(client_t *client, int client_fd);
[[gnu::format(printf, 2, 3)]] void report_violation(const object_t *object, const char *format,
                                                    ...);

/* memory.c. A transfer fails if the client has disconnected, or else reports a violation. */
uint32_t memory_get_key(const mr_t *mr, bool remote);
bool memory_resolve(const object_t *user, uint32_t key, uint64_t address, size_t length,
                    unsigned access, span_t *span);
bool memory_may_pin(const client_t *client, size_t length);
bool span_read(const span_t *span, void *data);
bool span_write(const span_t *span, const void *data);
bool memory_read(client_t *client, uint64_t address, void *data, size_t length);
bool memory_read_counter(client_t *client, uint64_t address, uint32_t *value);
bool memory_publish(client_t *client, uint64_t address, const void *data, size_t length);

/* port.c */
unsigned port_get_gid_table_size(void);
const port_gid_t *port_get_gid(unsigned index);
uint16_t port_get_lid(void);
bool port_is_valid_source(bool global, unsigned gid_index);
bool port_is_reachable(const path_t *path);
void port_write_grh(const path_t *path, size_t length, struct ibv_grh *grh);

/* events.c */
channel_t *channel_open(client_t *client, int client_fd);
channel_t *channel_find(const client_t *client, int client_fd);
void channel_close(channel_t *channel);
void event_post_async(object_t *object, enum ibv_event_type type);
void event_post_port(client_t *client, enum ibv_event_type type);
void event_post_completion(cq_t *cq);
void event_discard_unread(object_t *object);

/* completion.c */
void cq_read_arm(cq_t *cq);
bool cq_can_scatter(const cq_t *cq, size_t length);
void complete_send(qp_t *qp, const wqe_t *wqe, const void *scattered);
void complete_receive(qp_t *qp, uint16_t slot, const qp_t *sender, const wqe_t *wqe, size_t length,
                      const void *scattered);
void complete_send_error(qp_t *qp, const wqe_t *wqe, uint8_t syndrome);
void complete_receive_error(qp_t *qp, uint16_t slot, uint8_t syndrome);

/* receive.c */
bool receive_is_posted(qp_t *qp);
uint8_t receive_consume(qp_t *qp, size_t length, uint16_t *slot, span_t *span);
void receive_flush(qp_t *qp);

/* doorbell.c */
uint32_t bfreg_select(client_t *client);
void bfreg_attach(qp_t *qp, uint32_t index, bool dynamic);
void bfreg_detach(qp_t *qp);
bool client_poll_doorbells(client_t *client);
void qp_check_doorbell(qp_t *qp, bool final);

/* wqe.c */
void wqe_load(const qp_t *qp, uint16_t index, wqe_t *wqe);
bool wqe_parse(const qp_t *qp, wqe_t *wqe);

/* execute.c */
bool qp_execute(qp_t *qp);

/* qp_state.c */
int qp_modify(qp_t *qp, const struct ib_uverbs_modify_qp *request);
void qp_fail(qp_t *qp);

/* commands.c: returns an errno value. */
int uverbs_run_command(client_t *client, const void *request, size_t length, uint8_t *response,
                       size_t *response_length);

/* fault_injection.c */
void control_run_commands(const char *commands_text, char *response, size_t size);

/* sysfs.c */
void sysfs_create(const char *root);

#endif
