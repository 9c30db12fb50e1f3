/* Waiting on a worker.
 *
 * A thread first spins with the GIL, because most operations complete sooner than it could
 * reacquire the GIL. It then becomes the worker's progress owner: it releases the GIL, spins for up
 * to IDLE_SPIN_NS without work, and then blocks on the descriptor. Other threads become waiters:
 * each blocks on a semaphore until its condition holds or the worker has no progress owner. The
 * owner runs no Python code in that role, so handlers and finalizers may also wait. */
#include "py_binding.h"

#include <poll.h>
#include <semaphore.h>
#include <time.h>

constexpr int SPIN_COUNT = 256;                 /* idle progress calls with the GIL: about 2 us */
constexpr unsigned MAX_BUSY_SPINS = 4;          /* calls that find work, which can be a long copy */
constexpr int CLOCK_STRIDE = 32;                /* progress calls between clock reads */
constexpr uint64_t IDLE_SPIN_NS = 100000;       /* about twice the cost of blocking */
constexpr uint64_t TIME_SLICE_NS = 20000000;    /* the maximum delay of signal handlers */
constexpr uint64_t LOOP_TIME_SLICE_NS = 250000; /* the maximum delay of the asyncio loop */
constexpr uint64_t NS_PER_SECOND = 1000000000;

typedef struct waiter {
    TAILQ_ENTRY(waiter) link;
    sem_t semaphore;
    const unsigned *counter;
    unsigned start;
} waiter_t;

uint64_t get_time_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

static struct timespec make_timespec(uint64_t time)
{
    return (struct timespec){.tv_sec = (time_t)(time / NS_PER_SECOND),
                             .tv_nsec = (long)(time % NS_PER_SECOND)};
}

static inline bool has_posted_events(const worker_t *worker)
{
    return __atomic_load_n(&worker->posted_events, __ATOMIC_RELAXED);
}

static inline bool should_reacquire_gil(const worker_t *worker)
{
    return has_posted_events(worker) || __atomic_load_n(&worker->wake_requested, __ATOMIC_RELAXED);
}

static void drain_posted_events(worker_t *worker)
{
    event_queue_t batch = STAILQ_HEAD_INITIALIZER(batch);
    event_t *event = __atomic_exchange_n(&worker->posted_events, nullptr, __ATOMIC_ACQUIRE);

    while (event) {
        event_t *older = STAILQ_NEXT(event, link);
        STAILQ_INSERT_HEAD(&batch, event, link);
        event = older;
    }
    STAILQ_CONCAT(&worker->events, &batch);
}

void worker_post_event(worker_t *worker, event_t *event)
{
    event_t **next = &STAILQ_NEXT(event, link);

    if (__atomic_load_n(&worker->spinning_thread, __ATOMIC_RELAXED) == __builtin_thread_pointer() &&
        !has_posted_events(worker)) {
        STAILQ_INSERT_TAIL(&worker->events, event, link);
        return;
    }
    *next = __atomic_load_n(&worker->posted_events, __ATOMIC_RELAXED);
    /* Pairs with the exchange in drain_posted_events. */
    while (!__atomic_compare_exchange_n(&worker->posted_events, next, event, true, __ATOMIC_RELEASE,
                                        __ATOMIC_RELAXED))
        ;
}

static inline bool has_events(const worker_t *worker)
{
    return !STAILQ_EMPTY(&worker->events) || has_posted_events(worker);
}

static void wake_waiters(worker_t *worker)
{
    bool needs_owner = !worker->has_progress_owner;
    waiter_t *waiter;

    TAILQ_FOREACH(waiter, &worker->waiters, link) {
        bool is_satisfied = *waiter->counter != waiter->start || !worker->handle;
        if (is_satisfied || needs_owner)
            sem_post(&waiter->semaphore);
        needs_owner &= is_satisfied;
    }
}

void worker_wake_threads(worker_t *worker)
{
    worker->activity_count++;
    if (worker->has_progress_owner && worker_is_open(worker)) {
        __atomic_store_n(&worker->wake_requested, true, __ATOMIC_RELAXED);
        ucp_worker_signal(worker->handle);
    }
    if (!TAILQ_EMPTY(&worker->waiters) && worker->generation == fork_generation)
        wake_waiters(worker);
}

void worker_collect_events(worker_t *worker)
{
    event_t *event;

    if (has_posted_events(worker))
        drain_posted_events(worker);
    if (STAILQ_EMPTY(&worker->events))
        return;
    while ((event = event_dequeue(&worker->events))) /* a handler can re-enter this function */
        event->handle(worker, event);
    worker_wake_threads(worker);
}

void wait_for_nogil_threads(const unsigned *nogil_count)
{
    while (*nogil_count > 0) {
        PyThreadState *thread = PyEval_SaveThread();
        nanosleep(&(struct timespec){.tv_sec = 0, .tv_nsec = IDLE_SPIN_NS}, nullptr);
        PyEval_RestoreThread(thread);
    }
}

static inline int process_events(worker_t *worker)
{
    worker_collect_events(worker);
    return STAILQ_EMPTY(&worker->messages) ? 0 : messages_dispatch(worker);
}

static inline void spin_with_gil(worker_t *worker, int call_count)
{
    ucp_worker_h handle = worker->handle;
    unsigned work_count = 0;

    __atomic_store_n(&worker->spinning_thread, __builtin_thread_pointer(), __ATOMIC_RELAXED);
    while (call_count-- > 0 && work_count < MAX_BUSY_SPINS && !has_events(worker))
        work_count += ucp_worker_progress(handle) != 0;
    __atomic_store_n(&worker->spinning_thread, nullptr, __ATOMIC_RELAXED);
    worker->activity_count += work_count;
}

typedef struct {
    uint64_t deadline;
    bool ends_on_any_work; /* any progress event ends the wait */
    bool spin_expired;     /* the next time slice starts by blocking */
} time_slice_t;

/* Blocks until the worker has work or `deadline` expires. Returns false if a signal interrupted it.
 * Sets *has_progressed_p if the library's progress thread may have done work, such as receiving an
 * unexpected message, which only ucp_worker_arm reports. */
static bool block_on_fd(const worker_t *worker, ucp_worker_h handle, uint64_t deadline,
                        bool *has_progressed_p)
{
    bool is_armed = ucp_worker_arm(handle) == UCS_OK;

    *has_progressed_p = !is_armed && worker->has_auto_progress;
    if (!is_armed || should_reacquire_gil(worker))
        return true;

    uint64_t now = get_time_ns();
    struct timespec timeout = make_timespec(deadline > now ? deadline - now : 0);
    return ppoll(&(struct pollfd){.fd = worker->fd, .events = POLLIN}, 1,
                 deadline == NO_DEADLINE ? nullptr : &timeout, nullptr) >= 0;
}

/* Makes progress for one time slice. Returns whether any call found work. */
static bool spin_without_gil(const worker_t *worker, ucp_worker_h handle, time_slice_t *slice)
{
    uint64_t now = get_time_ns(), last_work_time = now,
             end = Py_MIN(slice->deadline, now + TIME_SLICE_NS);
    bool has_progressed = false;

    do {
        unsigned work_count = 0;
        for (int i = 0; i < CLOCK_STRIDE; i++) {
            work_count |= ucp_worker_progress(handle);
            if (should_reacquire_gil(worker) || (work_count && slice->ends_on_any_work))
                return has_progressed || work_count;
        }
        now = get_time_ns();
        if (work_count)
            last_work_time = now;
        has_progressed |= work_count != 0;
        slice->spin_expired = now - last_work_time >= IDLE_SPIN_NS;
    } while (!slice->spin_expired && now < end);
    return has_progressed;
}

static void run_as_progress_owner(worker_t *worker, time_slice_t *slice)
{
    ucp_worker_h handle = worker->handle;
    bool should_block = slice->spin_expired;

    slice->spin_expired = false;
    worker->has_progress_owner = true;
    worker->nogil_count++;
    __atomic_store_n(&worker->wake_requested, false, __ATOMIC_RELAXED);
    PyThreadState *thread = PyEval_SaveThread();
    bool has_progressed = false;
    if (!should_block || block_on_fd(worker, handle, slice->deadline, &has_progressed))
        has_progressed |= spin_without_gil(worker, handle, slice);
    PyEval_RestoreThread(thread);
    worker->nogil_count--;
    worker->has_progress_owner = false;
    worker->activity_count += has_progressed;
}

static void block_as_waiter(worker_t *worker, const unsigned *counter, uint64_t deadline)
{
    waiter_t waiter = {.counter = counter, .start = *counter};
    struct timespec end = make_timespec(deadline);

    sem_init(&waiter.semaphore, 0, 0);
    TAILQ_INSERT_TAIL(&worker->waiters, &waiter, link);
    PyThreadState *thread = PyEval_SaveThread();
    sem_clockwait(&waiter.semaphore, CLOCK_MONOTONIC, &end);
    PyEval_RestoreThread(thread);
    TAILQ_REMOVE(&worker->waiters, &waiter, link);
    sem_destroy(&waiter.semaphore);
}

static int wait_without_gil(worker_t *worker, const unsigned *counter, unsigned start,
                            uint64_t deadline)
{
    time_slice_t slice = {.deadline = deadline,
                          .ends_on_any_work = counter == &worker->activity_count};

    while (*counter == start) {
        if (!worker_is_open(worker)) {
            raise_closed(worker, "worker");
            return -1;
        }
        if (deadline != NO_DEADLINE && get_time_ns() >= deadline)
            return 0;
        if (worker->has_progress_owner)
            block_as_waiter(worker, counter, deadline);
        else
            run_as_progress_owner(worker, &slice);
        worker_collect_events(worker);
        wake_waiters(worker);
        if (process_events(worker) < 0 || (*counter == start && PyErr_CheckSignals() < 0))
            return -1;
    }
    return 1;
}

bool worker_spin_for_event(worker_t *worker, const event_t *event)
{
    if (worker->has_progress_owner || !worker_is_open(worker))
        return false;
    spin_with_gil(worker, SPIN_COUNT);
    if (STAILQ_FIRST(&worker->events) != event || STAILQ_NEXT(event, link) ||
        has_posted_events(worker) || !STAILQ_EMPTY(&worker->messages) ||
        !TAILQ_EMPTY(&worker->waiters))
        return false;
    STAILQ_INIT(&worker->events);
    return true;
}

int worker_wait_for_change(worker_t *worker, const unsigned *counter, unsigned start,
                           uint64_t deadline)
{
    if (process_events(worker) < 0)
        return -1;
    if (*counter != start)
        return 1;
    if (!deadline && worker_is_open(worker))
        return 0;

    int return_value = wait_without_gil(worker, counter, start, deadline);
    /* This thread may have consumed a wake-up that asyncio was waiting for. */
    worker->is_loop_waiting = worker->attachment;
    worker_wake_loop(worker);
    return return_value;
}

int worker_wait(worker_t *worker, const unsigned *counter, uint64_t deadline)
{
    unsigned start = *counter;

    worker_wake_loop(worker);
    if (!worker->has_progress_owner && worker_is_open(worker))
        spin_with_gil(worker, deadline ? SPIN_COUNT : 1);
    return worker_wait_for_change(worker, counter, start, deadline);
}

PyObject *worker_poll(PyObject *self, PyObject *)
{
    worker_t *worker = (worker_t *)self;
    uint64_t end = get_time_ns() + LOOP_TIME_SLICE_NS;
    unsigned start = worker->activity_count, previous_count;

    if (!worker_is_open(worker) || worker->has_progress_owner)
        Py_RETURN_FALSE; /* the progress owner signals the loop when it finishes */

    worker->is_loop_waiting = false;
    do {
        previous_count = worker->activity_count;
        spin_with_gil(worker, SPIN_COUNT);
    } while (worker->activity_count != previous_count && !has_events(worker) &&
             get_time_ns() < end);
    if (process_events(worker) < 0)
        return nullptr;

    /* Tasks that were just woken will post more operations, so arm only after an idle poll. */
    if (worker->activity_count != start || !worker_is_open(worker) || worker->has_progress_owner)
        Py_RETURN_TRUE;
    if (ucp_worker_arm(worker->handle) != UCS_OK || has_posted_events(worker)) {
        worker->activity_count += worker->has_auto_progress; /* see block_on_fd */
        Py_RETURN_TRUE;
    }
    worker->is_loop_waiting = true;
    Py_RETURN_FALSE;
}
