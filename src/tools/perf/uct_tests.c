/* The tests of UCT. */
#include <tools/perf/uct_perf_context.h>

/* Tries once to post the current operation. */
typedef ucs_status_t (*attempt_t)(perf_uct_context_t *uct);

/* Always inlined, so that `attempt` becomes a direct call. */
[[gnu::always_inline]] static inline void post_operation(perf_context_t *perf_context,
                                                         attempt_t attempt)
{
    perf_uct_context_t *uct = perf_to_uct(perf_context);
    unsigned spin_count = 1;
    ucs_status_t status;

    while ((uint64_t)uct->in_flight.count > perf_context->params->window)
        perf_uct_wait(uct, spin_count++);
    uct->in_flight.count++;
    while ((status = attempt(uct)) == UCS_ERR_NO_RESOURCE)
        perf_uct_wait(uct, spin_count++);
    if (status != UCS_INPROGRESS) {
        uct->in_flight.count--;
        tool_check_status(status, perf_context->test->name);
    }
}

static inline void *get_current_slot(perf_uct_context_t *uct, perf_direction_t buffer)
{
    return perf_get_slot(&uct->base, buffer, uct->base.sent_count);
}

static inline const uct_iov_t *get_current_iov(perf_uct_context_t *uct, perf_direction_t buffer)
{
    return uct->sides[buffer].iov + (uct->base.sent_count & uct->base.slot_mask) * uct->iov_count;
}

static inline uint64_t get_remote_address(perf_uct_context_t *uct, perf_direction_t buffer)
{
    return uct->sides[buffer].remote_address +
           perf_get_slot_offset(&uct->base, buffer, uct->base.sent_count);
}

static size_t pack_message(void *destination, void *arg)
{
    perf_uct_context_t *uct = arg;

    memcpy(destination, get_current_slot(uct, PERF_SEND), uct->base.size);
    return uct->base.size;
}

static void unpack_message(void *destination, const void *data, size_t length)
{
    memcpy(destination, data, length);
}

static inline ucs_status_t get_bcopy_status(ssize_t packed)
{
    return packed < 0 ? (ucs_status_t)packed : UCS_OK;
}

static inline ucs_status_t try_am(perf_uct_context_t *uct)
{
    const char *data = get_current_slot(uct, PERF_SEND);
    uint64_t header;

    if (uct->layout == PERF_LAYOUT_SHORT && uct->base.size >= sizeof(header)) {
        memcpy(&header, data, sizeof(header));
        return uct_ep_am_short(uct->ep, PERF_UCT_ID_DATA, header, data + sizeof(header),
                               uct->base.size - sizeof(header));
    }
    if (uct->layout == PERF_LAYOUT_BCOPY)
        return get_bcopy_status(uct_ep_am_bcopy(uct->ep, PERF_UCT_ID_DATA, pack_message, uct, 0));
    if (uct->layout == PERF_LAYOUT_ZCOPY)
        return uct_ep_am_zcopy(uct->ep, PERF_UCT_ID_DATA, data, uct->header_size,
                               get_current_iov(uct, PERF_SEND), uct->iov_count, 0, &uct->in_flight);
    return uct_ep_am_short_iov(uct->ep, PERF_UCT_ID_DATA, get_current_iov(uct, PERF_SEND),
                               uct->iov_count);
}

static void am_send(perf_context_t *perf_context)
{
    post_operation(perf_context, try_am);
}

static void am_receive(perf_context_t *perf_context)
{
    for (unsigned spin_count = 1; perf_context->arrived_count <= perf_context->received_count;
         spin_count++)
        perf_uct_wait(perf_to_uct(perf_context), spin_count);
}

static void am_send_windowed(perf_context_t *perf_context)
{
    perf_uct_context_t *uct = perf_to_uct(perf_context);

    for (unsigned spin_count = 1; uct->unacked_count >= perf_context->params->flow_window;
         spin_count++)
        perf_uct_wait(uct, spin_count);
    uct->unacked_count++;
    am_send(perf_context);
}

static void am_receive_windowed(perf_context_t *perf_context)
{
    am_receive(perf_context);
    if (++perf_to_uct(perf_context)->pending_ack_count > perf_context->params->flow_window / 4)
        perf_uct_send_ack(perf_to_uct(perf_context));
}

static inline ucs_status_t try_put(perf_uct_context_t *uct)
{
    uint64_t address = get_remote_address(uct, PERF_RECV);
    uct_rkey_t key = uct->sides[PERF_RECV].key.rkey;

    if (uct->layout == PERF_LAYOUT_SHORT)
        return uct_ep_put_short(uct->ep, get_current_slot(uct, PERF_SEND), uct->base.size, address,
                                key);
    if (uct->layout == PERF_LAYOUT_BCOPY)
        return get_bcopy_status(uct_ep_put_bcopy(uct->ep, pack_message, uct, address, key));
    return uct_ep_put_zcopy(uct->ep, get_current_iov(uct, PERF_SEND), uct->iov_count, address, key,
                            &uct->in_flight);
}

static void post_put(perf_context_t *perf_context)
{
    post_operation(perf_context, try_put);
}

/* The peer has replied to the previous put, so its last byte can be overwritten. */
static void post_marked_put(perf_context_t *perf_context)
{
    perf_write_mark(perf_context);
    post_put(perf_context);
}

static inline ucs_status_t try_get(perf_uct_context_t *uct)
{
    uint64_t address = get_remote_address(uct, PERF_SEND);
    uct_rkey_t key = uct->sides[PERF_SEND].key.rkey;

    if (uct->layout == PERF_LAYOUT_SHORT)
        return uct_ep_get_short(uct->ep, get_current_slot(uct, PERF_RECV), uct->base.size, address,
                                key);
    if (uct->layout == PERF_LAYOUT_BCOPY)
        return uct_ep_get_bcopy(uct->ep, unpack_message, get_current_slot(uct, PERF_RECV),
                                uct->base.size, address, key, &uct->in_flight);
    return uct_ep_get_zcopy(uct->ep, get_current_iov(uct, PERF_RECV), uct->iov_count, address, key,
                            &uct->in_flight);
}

static void post_get(perf_context_t *perf_context)
{
    post_operation(perf_context, try_get);
}

static inline bool is_32bit(const perf_uct_context_t *uct)
{
    return uct->base.size == sizeof(uint32_t);
}

static inline uint64_t get_operand(perf_uct_context_t *uct)
{
    return is_32bit(uct) ? *(uint32_t *)get_current_slot(uct, PERF_SEND)
                         : *(uint64_t *)get_current_slot(uct, PERF_SEND);
}

static inline ucs_status_t try_add(perf_uct_context_t *uct)
{
    uint64_t address = get_remote_address(uct, PERF_RECV);
    uct_rkey_t key = uct->sides[PERF_RECV].key.rkey;

    return is_32bit(uct)
               ? uct_ep_atomic32_post(uct->ep, UCT_ATOMIC_OP_ADD, get_operand(uct), address, key)
               : uct_ep_atomic64_post(uct->ep, UCT_ATOMIC_OP_ADD, get_operand(uct), address, key);
}

static void post_add(perf_context_t *perf_context)
{
    post_operation(perf_context, try_add);
}

/* The peer polls the first byte of the target word, which each add increments. With --verify, that
 * byte changes from 0 to the operand's first byte. */
static void post_marked_add(perf_context_t *perf_context)
{
    if (!perf_context->params->verify)
        *(char *)get_current_slot(perf_to_uct(perf_context), PERF_SEND) = 1;
    post_add(perf_context);
}

static void wait_for_add(perf_context_t *perf_context)
{
    const uint8_t *first_byte =
        (uint8_t *)perf_get_slot(perf_context, PERF_RECV, perf_context->received_count);
    uint8_t previous_value = perf_context->params->verify ? 0 : perf_context->marks[PERF_RECV]++;

    for (unsigned spin_count = 1; __atomic_load_n(first_byte, __ATOMIC_RELAXED) == previous_value;
         spin_count++)
        perf_uct_wait(perf_to_uct(perf_context), spin_count);
}

/* Fetching atomics target the peer's send buffer. */
static inline ucs_status_t try_fetch(perf_uct_context_t *uct, uct_atomic_op_t op, uint64_t value)
{
    uint64_t address = get_remote_address(uct, PERF_SEND);
    uct_rkey_t key = uct->sides[PERF_SEND].key.rkey;
    uct_completion_t *completion = &uct->in_flight;
    void *result = get_current_slot(uct, PERF_RECV);

    if (op == UCT_ATOMIC_OP_CSWAP)
        return is_32bit(uct)
                   ? uct_ep_atomic_cswap32(uct->ep, value, 0, address, key, result, completion)
                   : uct_ep_atomic_cswap64(uct->ep, value, 0, address, key, result, completion);
    return is_32bit(uct)
               ? uct_ep_atomic32_fetch(uct->ep, op, value, result, address, key, completion)
               : uct_ep_atomic64_fetch(uct->ep, op, value, result, address, key, completion);
}

static inline ucs_status_t try_fetch_add(perf_uct_context_t *uct)
{
    return try_fetch(uct, UCT_ATOMIC_OP_ADD, 1);
}

static inline ucs_status_t try_swap(perf_uct_context_t *uct)
{
    return try_fetch(uct, UCT_ATOMIC_OP_SWAP, 0);
}

static inline ucs_status_t try_compare_swap(perf_uct_context_t *uct)
{
    return try_fetch(uct, UCT_ATOMIC_OP_CSWAP, get_operand(uct));
}

static void post_fetch_add(perf_context_t *perf_context)
{
    post_operation(perf_context, try_fetch_add);
}

static void post_swap(perf_context_t *perf_context)
{
    post_operation(perf_context, try_swap);
}

static void post_compare_swap(perf_context_t *perf_context)
{
    post_operation(perf_context, try_compare_swap);
}

#define UCT &perf_uct_api

const perf_test_t perf_uct_tests[] = {
    {.name = "am_lat",
     .title = "active message latency",
     .api = UCT,
     .pattern = PERF_PING_PONG,
     .window = 1,
     .send = am_send,
     .receive = am_receive,
     .required_features = PERF_UCT_AM},
    {.name = "am_bw",
     .title = "active message bandwidth",
     .api = UCT,
     .pattern = PERF_STREAM,
     .window = 1,
     .send = am_send_windowed,
     .receive = am_receive_windowed,
     .required_features = PERF_UCT_AM},
    {.name = "put_lat",
     .title = "put latency",
     .api = UCT,
     .pattern = PERF_PING_PONG,
     .window = 1,
     .send = post_marked_put,
     .receive = perf_wait_for_mark,
     .required_features = PERF_UCT_PUT,
     .flags = PERF_MARKED},
    {.name = "put_bw",
     .title = "put bandwidth",
     .api = UCT,
     .pattern = PERF_WRITE,
     .window = 32,
     .send = post_put,
     .required_features = PERF_UCT_PUT},
    {.name = "get",
     .title = "get latency",
     .api = UCT,
     .pattern = PERF_READ,
     .window = 1,
     .send = post_get,
     .required_features = PERF_UCT_GET},
    {.name = "get_bw",
     .title = "get bandwidth",
     .api = UCT,
     .pattern = PERF_READ,
     .window = 32,
     .send = post_get,
     .required_features = PERF_UCT_GET},
    {.name = "add_lat",
     .title = "atomic add latency",
     .api = UCT,
     .pattern = PERF_PING_PONG,
     .window = 1,
     .send = post_marked_add,
     .receive = wait_for_add,
     .required_features = PERF_UCT_ATOMIC,
     .flags = PERF_ATOMIC},
    {.name = "add_mr",
     .title = "atomic add rate",
     .api = UCT,
     .pattern = PERF_WRITE,
     .window = 1,
     .send = post_add,
     .required_features = PERF_UCT_ATOMIC,
     .flags = PERF_ATOMIC},
    {.name = "fadd",
     .title = "fetch-and-add latency",
     .api = UCT,
     .pattern = PERF_FETCH,
     .window = 1,
     .send = post_fetch_add,
     .required_features = PERF_UCT_ATOMIC,
     .flags = PERF_ATOMIC},
    {.name = "swap",
     .title = "atomic swap latency",
     .api = UCT,
     .pattern = PERF_FETCH,
     .window = 1,
     .send = post_swap,
     .required_features = PERF_UCT_ATOMIC,
     .flags = PERF_ATOMIC},
    {.name = "cswap",
     .title = "compare-and-swap latency",
     .api = UCT,
     .pattern = PERF_FETCH,
     .window = 1,
     .send = post_compare_swap,
     .required_features = PERF_UCT_ATOMIC,
     .flags = PERF_ATOMIC},
    {},
};
