/* Doorbell registers. As on an HCA, a WQE is fetched only after a register was written. */
#include "model.h"

#include <stdlib.h>

constexpr uint64_t DOORBELL_TIMEOUT = 2000 * MSEC;

constexpr int MIN_CPU_TICKS = 10;
constexpr int BFREG_OFFSET = 0x800;
constexpr int DYNAMIC_FIRST_PAGE = 6 << 8; /* where libmlx5 maps the registers of thread domains */
constexpr int DOORBELL_SIZE = sizeof(uint64_t);

/* libmlx5 numbers four registers a page and uses the first two. Number 0 has no BlueFlame. */
uint32_t bfreg_select(client_t *client)
{
    unsigned ordinal = 1 + client->next_bfreg++ % (STATIC_BFREG_COUNT - 1);

    return model.no_blueflame ? 0 : ordinal / 2 * 4 + ordinal % 2;
}

void bfreg_attach(qp_t *qp, uint32_t index, bool dynamic)
{
    client_t *client = qp->super.client;
    size_t page = dynamic ? DYNAMIC_FIRST_PAGE + index / 2 : index / 4;
    uint8_t *memory =
        client->pages + page * UAR_PAGE_SIZE + BFREG_OFFSET + index % 2 * 2UL * BFREG_HALF_SIZE;
    bfreg_t *bfreg;

    LIST_FOREACH(bfreg, &client->bfregs, link)
    {
        if (bfreg->memory == memory)
            break;
    }
    if (!bfreg) {
        bfreg = allocate_zeroed(sizeof(*bfreg));
        bfreg->memory = memory;
        LIST_INSERT_HEAD(&client->bfregs, bfreg, link);
    }
    LIST_INSERT_HEAD(&bfreg->qps, qp, bfreg_link);
    qp->bfreg = bfreg;
}

void bfreg_detach(qp_t *qp)
{
    LIST_REMOVE(qp, bfreg_link);
    if (LIST_EMPTY(&qp->bfreg->qps)) {
        LIST_REMOVE(qp->bfreg, link);
        free(qp->bfreg);
    }
}

/* The acquire pairs with the client's barrier before its write to the register. */
static uint64_t consume_doorbell(uint8_t *memory)
{
    uint64_t *doorbell = (uint64_t *)memory;

    return __atomic_load_n(doorbell, __ATOMIC_RELAXED)
               ? __atomic_exchange_n(doorbell, 0, __ATOMIC_ACQUIRE)
               : 0;
}

static bool read_dbrec(qp_t *qp, uint16_t *posted)
{
    uint32_t dbrec;

    if (qp->attr.qp_state == IBV_QPS_RESET || qp->sq.is_corrupt ||
        !memory_read_counter(qp->super.client, qp->sq.dbrec, &dbrec))
        return false;
    *posted = dbrec;
    return true;
}

/* Copies all WQEs that the doorbell record covers, as an HCA may. Returns the number of new
 * blocks. */
static unsigned fetch_wqes(qp_t *qp)
{
    sq_t *sq = &qp->sq;
    uint16_t posted;

    if (!read_dbrec(qp, &posted))
        return 0;

    uint16_t new_block_count = posted - sq->fetched;
    unsigned in_use = (uint16_t)(sq->fetched - sq->retired) + new_block_count;
    if (in_use > sq->size) {
        report_violation(
            &qp->super,
            "send queue overrun: the doorbell record went from %u to %u, but completions "
            "have freed the ring of %u blocks only up to %u",
            sq->fetched, posted, sq->size, sq->retired);
        sq->is_corrupt = true;
        event_post_async(&qp->super, IBV_EVENT_QP_FATAL);
        qp_fail(qp);
        return 0;
    }
    while (sq->fetched != posted) {
        size_t index = sq->fetched % sq->size;
        size_t run_length = MIN((uint16_t)(posted - sq->fetched), sq->size - index);

        if (!memory_read(qp->super.client, sq->buffer + index * WQEBB_SIZE,
                         sq->copy + index * WQEBB_SIZE, run_length * WQEBB_SIZE))
            return 0;
        sq->fetched += run_length;
    }
    return new_block_count;
}

static void mark_all_doorbells_seen(sq_t *sq)
{
    sq->doorbell_index = sq->fetched;
    sq->no_doorbell_since = 0;
}

/* A doorbell is the first 8 bytes of a WQE. Returns its queue pair if that WQE is the newest. */
static qp_t *accept_doorbell(bfreg_t *bfreg, uint64_t doorbell, wqe_t *wqe)
{
    uint64_t fields = be64toh(doorbell);
    uint16_t index = fields >> 40;
    qp_t *qp = object_find(fields >> 8 & 0xffffff, KIND_QP);

    if (!qp || qp->bfreg != bfreg) {
        report_violation(&LIST_FIRST(&bfreg->qps)->super,
                         "bad doorbell: %016lx names no queue pair of this register", fields);
        return nullptr;
    }

    sq_t *sq = &qp->sq;
    uint16_t age = sq->fetched - index;
    if (sq->is_corrupt)
        return nullptr;
    /* An index slightly ahead of the doorbell record wraps to a very large `age`. */
    if (age == 0 || age > MAX_QUEUE_DEPTH + MAX_QUEUE_DEPTH / 2) {
        report_violation(&qp->super,
                         "bad doorbell: its WQE index is %u, but the doorbell record holds %u",
                         index, sq->fetched);
        return nullptr;
    }
    if (age > sq->size)
        return nullptr; /* the ring has wrapped since */

    wqe_load(qp, index, wqe);
    if (memcmp(wqe->raw, &doorbell, DOORBELL_SIZE) != 0)
        report_violation(&qp->super, "bad doorbell: %016lx is not the start of WQE %u", fields,
                         index);
    if (age <= (uint16_t)(sq->fetched - sq->doorbell_index))
        sq->doorbell_index = index + wqe->blocks;
    sq->no_doorbell_since = 0;
    return age == wqe->blocks ? qp : nullptr;
}

/* An HCA executes the BlueFlame copy instead of the WQE in the ring, so the two must be equal. A
 * half is known to be idle only while the newest doorbell is in the other half. So only WQEs
 * that arrive one at a time are checked: `idle_half` must be unchanged or hold the whole WQE. */
static void check_blueflame(bfreg_t *bfreg, const qp_t *qp, unsigned half, const uint8_t *idle_half,
                            const wqe_t *wqe)
{
    uint8_t *previous_halves = bfreg->previous_halves[!half];

    if (half == bfreg->last_half)
        bfreg->consecutive_count = 0;
    if (bfreg->consecutive_count >= 2 &&
        memcmp(idle_half + DOORBELL_SIZE, previous_halves + DOORBELL_SIZE,
               BFREG_HALF_SIZE - DOORBELL_SIZE) != 0 &&
        (bfreg->wqe_length > BFREG_HALF_SIZE ||
         memcmp(idle_half + DOORBELL_SIZE, bfreg->wqe + DOORBELL_SIZE,
                bfreg->wqe_length - DOORBELL_SIZE) != 0))
        report_violation(&qp->super,
                         "the BlueFlame copy before WQE %u differs from the WQE in the ring",
                         wqe->index);

    memcpy(previous_halves, idle_half, BFREG_HALF_SIZE);
    memcpy(bfreg->wqe, wqe->raw, BFREG_HALF_SIZE);
    bfreg->wqe_length = MAX(wqe->segments, 1) * SEGMENT_SIZE;
    bfreg->last_half = half;
    bfreg->consecutive_count++;
}

static bool poll_bfreg(bfreg_t *bfreg)
{
    uint64_t doorbells[2] = {consume_doorbell(bfreg->memory),
                             consume_doorbell(bfreg->memory + BFREG_HALF_SIZE)};
    uint8_t halves[2][BFREG_HALF_SIZE];
    bool is_shared = LIST_NEXT(LIST_FIRST(&bfreg->qps), bfreg_link);
    bool is_single_wqe = false;
    unsigned new_block_count = 0;
    qp_t *qp;

    if (!doorbells[0] && !doorbells[1])
        return false;

    /* Copy before reading the doorbell records: an unchanged record proves that the copy is
     * stable. */
    memcpy(halves, bfreg->memory, sizeof(halves));
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    LIST_FOREACH(qp, &bfreg->qps, bfreg_link)
    {
        new_block_count += fetch_wqes(qp);
        /* In memory, unlike on a bus, another QP's doorbell can overwrite this QP's. */
        if (is_shared)
            mark_all_doorbells_seen(&qp->sq);
    }
    for (unsigned half = 0; half < 2; half++) {
        wqe_t wqe;

        qp = doorbells[half] ? accept_doorbell(bfreg, doorbells[half], &wqe) : nullptr;
        if (qp && !doorbells[!half] && new_block_count == wqe.blocks) {
            check_blueflame(bfreg, qp, half, halves[!half], &wqe);
            is_single_wqe = true;
        }
    }
    if (!is_single_wqe)
        bfreg->consecutive_count = 0;
    return true;
}

bool client_poll_doorbells(client_t *client)
{
    bool has_doorbell = false;
    object_t *object;
    bfreg_t *bfreg;

    LIST_FOREACH(bfreg, &client->bfregs, link)
    has_doorbell |= poll_bfreg(bfreg);
    if (!client->pages || !consume_doorbell(client->pages + MLX5_CQ_DOORBELL))
        return has_doorbell;

    /* All completion queues share one register. */
    LIST_FOREACH(object, &client->objects, link)
    {
        if (object->kind == KIND_CQ)
            cq_read_arm((cq_t *)object);
    }
    return true;
}

/* Returns whether process `pid` is in state S, and stores its user CPU time in *cpu_ticks. */
static bool is_process_sleeping(pid_t pid, unsigned long *cpu_ticks)
{
    char path[32];
    char state = 0, ticks_text[24] = "";

    snprintf(path, sizeof(path), "/proc/%d/stat", pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool is_sleeping = fscanf(file, "%*[^)]) %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %23s",
                              &state, ticks_text) == 2 &&
                       state == 'S';
    fclose(file);
    if (ticks_text[0])
        *cpu_ticks = strtoul(ticks_text, nullptr, 10);
    return is_sleeping;
}

/* A process that was stopped or starved just before its doorbell write commits no violation. */
static bool is_doorbell_overdue(qp_t *qp)
{
    sq_t *sq = &qp->sq;
    unsigned long ticks = sq->no_doorbell_ticks;
    bool is_sleeping = is_process_sleeping(qp->super.client->pid, &ticks);

    if (!sq->no_doorbell_since) {
        sq->no_doorbell_since = model.now;
        sq->no_doorbell_ticks = ticks;
    }
    return model.now - sq->no_doorbell_since >= DOORBELL_TIMEOUT &&
           (is_sleeping || ticks - sq->no_doorbell_ticks >= MIN_CPU_TICKS);
}

/* Reports WQEs that have no doorbell. Unless `is_final`, allows DOORBELL_TIMEOUT for the
 * doorbell to arrive. */
void qp_check_doorbell(qp_t *qp, bool is_final)
{
    sq_t *sq = &qp->sq;
    uint16_t posted;

    if (!read_dbrec(qp, &posted) || posted == sq->doorbell_index ||
        !(is_final || is_doorbell_overdue(qp)))
        return;
    report_violation(
        &qp->super,
        "missing doorbell: the doorbell record holds %u, but the last doorbell covered %u", posted,
        sq->doorbell_index);
    fetch_wqes(qp);
    mark_all_doorbells_seen(sq);
}
