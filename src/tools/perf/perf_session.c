#include <tools/perf/perf_options.h>
#include <tools/perf/perf_session.h>
#include <ucs/time/time.h>

#include <err.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

constexpr size_t MAX_SAMPLES = 16384;
constexpr uint64_t SAMPLE_NS = 4000; /* keeps clock reads under 1% of a streaming test */
constexpr size_t VERIFY_MAX_BYTES = 32 * UCS_MIB;
constexpr size_t VERIFY_MAX_SLOTS = 4096;
constexpr int IDLE_RESPONDER_TIMEOUT_MS = 2000;

/* The client sends `hello_message` before each measurement, and `disconnect_message` at the end. */
static const char hello_message[32] = "Ferrule " PACKAGE_VERSION " measures";
static const char disconnect_message[32] = "Ferrule " PACKAGE_VERSION " is done";

typedef struct {
    perf_session_t *session;
    perf_context_t *perf_context;
    pthread_t thread_id;
    uint64_t start, end;
} perf_thread_t;

struct perf_session {
    const perf_params_t *params;
    const perf_test_t *test;
    perf_peer_t *peer;
    uint64_t iterations;           /* in the current slice */
    uint64_t completed_iterations; /* in all previous slices */
    unsigned running_count;        /* threads that have not finished the slice */
    bool is_slice_complete;        /* both processes have finished the slice */
    perf_thread_t threads[PERF_MAX_THREADS];
    /* The first thread's latest samples, each the mean of `sample_stride` iterations. */
    uint64_t sample_stride, sample_count;
    float samples[MAX_SAMPLES];
};

const perf_context_t *perf_session_get_context(const perf_session_t *session)
{
    return session->threads[0].perf_context;
}

/* With --verify, each message of a slice needs its own slot. */
static void init_buffer_layouts(perf_context_t *perf_context)
{
    const perf_params_t *params = perf_context->params;
    size_t slot_count = params->verify ? VERIFY_MAX_SLOTS : 1, bytes;

    for (;; slot_count /= 2) {
        bytes = 0;
        for (int i = 0; i < PERF_BUFFER_COUNT; i++) {
            perf_buffer_init_layout(&perf_context->buffers[i], params, i, slot_count);
            bytes += perf_buffer_get_length(&perf_context->buffers[i]);
        }
        if (slot_count == 1 || bytes <= VERIFY_MAX_BYTES)
            break;
    }
    perf_context->slot_mask = slot_count - 1;

    bytes *= params->threads * (perf_context->peer->shared_page ? 2 : 1);
    if (bytes / sysconf(_SC_PAGESIZE) > (size_t)sysconf(_SC_PHYS_PAGES))
        errx(1, "the buffers need %zu MiB, more than this host has; lower -s", bytes / UCS_MIB);
}

perf_session_t *perf_session_open(const perf_params_t *params, perf_peer_t *peer)
{
    perf_session_t *session = perf_allocate_zeroed(sizeof(*session));
    const perf_test_t *test = perf_test_check(params);

    session->params = params;
    session->test = test;
    session->peer = peer;
    session->sample_stride = 1;
    for (size_t i = 0; i < params->threads; i++) {
        perf_context_t *perf_context = perf_allocate_zeroed(test->api->context_size);
        *perf_context = (perf_context_t){.test = test,
                                         .params = params,
                                         .peer = peer,
                                         .size = perf_get_message_size(params),
                                         .max_size = SIZE_MAX};
        init_buffer_layouts(perf_context);
        test->api->open(perf_context, perf_session_get_context(session));
        session->threads[i] = (perf_thread_t){.session = session, .perf_context = perf_context};
    }
    return session;
}

void perf_session_close(perf_session_t *session)
{
    for (size_t i = session->params->threads; i-- > 0;) {
        session->test->api->close(session->threads[i].perf_context);
        free(session->threads[i].perf_context);
    }
    free(session);
}

static unsigned progress_all_threads(void *arg)
{
    perf_session_t *session = arg;
    unsigned events = 0;

    for (size_t i = 0; i < session->params->threads; i++)
        events += session->test->api->progress(session->threads[i].perf_context);
    return events;
}

static void for_each_perf_context(perf_session_t *session,
                                  void (*step)(perf_context_t *perf_context))
{
    for (size_t i = 0; i < session->params->threads; i++) {
        step(session->threads[i].perf_context);
        perf_peer_barrier(session->peer, progress_all_threads, session);
    }
}

static void record_sample(perf_session_t *session, uint64_t *last_time)
{
    uint64_t now = ucs_now();

    if (*last_time)
        session->samples[session->sample_count++ % MAX_SAMPLES] =
            (float)(now - *last_time) / (float)session->sample_stride;
    *last_time = now;
}

/* The clock is read after the send, so in a ping-pong the read overlaps with the transfer. */
static void run_client_loop(perf_thread_t *thread)
{
    perf_session_t *session = thread->session;
    perf_context_t *perf_context = thread->perf_context;
    const perf_test_t test = *session->test;
    bool receives =
        test.receive && (test.pattern == PERF_PING_PONG || perf_context->peer->is_server);
    uint64_t last_time = 0, countdown = thread == session->threads ? 1 : UINT64_MAX;

    for (uint64_t remaining = session->iterations; remaining > 0; remaining--) {
        test.send(perf_context);
        perf_context->sent_count++;
        if (--countdown == 0) {
            record_sample(session, &last_time);
            countdown = session->sample_stride;
        }
        if (receives) {
            test.receive(perf_context);
            perf_context->received_count++;
        }
    }
}

static void run_server_loop(perf_thread_t *thread)
{
    perf_context_t *perf_context = thread->perf_context;
    const perf_test_t test = *perf_context->test;

    for (uint64_t remaining = test.receive ? thread->session->iterations : 0; remaining > 0;
         remaining--) {
        test.receive(perf_context);
        perf_context->received_count++;
        if (test.pattern == PERF_PING_PONG) {
            test.send(perf_context);
            perf_context->sent_count++;
        }
    }
}

static bool is_idle_responder(const perf_session_t *session)
{
    return session->params->idle_responder && !session->peer->is_client;
}

/* `running_count` and `is_slice_complete` publish no data: pthread_join orders the results. */
static void run_thread_slice(perf_thread_t *thread)
{
    perf_session_t *session = thread->session;
    const perf_api_t *api = session->test->api;

    thread->start = ucs_now();
    if (session->peer->is_client)
        run_client_loop(thread);
    else
        run_server_loop(thread);
    api->finish(thread->perf_context);
    thread->end = ucs_now();
    __atomic_sub_fetch(&session->running_count, 1, __ATOMIC_RELAXED);
    while (__atomic_load_n(&session->running_count, __ATOMIC_RELAXED))
        api->progress(thread->perf_context);
}

static void *run_secondary_thread(void *arg)
{
    perf_thread_t *thread = arg;

    run_thread_slice(thread);
    while (!__atomic_load_n(&thread->session->is_slice_complete, __ATOMIC_RELAXED))
        thread->session->test->api->progress(thread->perf_context);
    return nullptr;
}

static uint64_t run_all_threads(perf_session_t *session)
{
    perf_thread_t *first = session->threads, *end = first + session->params->threads;

    session->running_count = end - first;
    session->is_slice_complete = false;
    for (perf_thread_t *thread = first + 1; thread < end; thread++) {
        if (pthread_create(&thread->thread_id, nullptr, run_secondary_thread, thread))
            errx(1, "cannot start a thread; lower -T");
    }
    run_thread_slice(first);
    perf_peer_barrier(session->peer, session->test->api->progress, first->perf_context);
    __atomic_store_n(&session->is_slice_complete, true, __ATOMIC_RELAXED);
    for (perf_thread_t *thread = first + 1; thread < end; thread++) {
        pthread_join(thread->thread_id, nullptr);
        first->start = ucs_min(first->start, thread->start);
        first->end = ucs_max(first->end, thread->end);
    }
    return ucs_max(first->end - first->start, 1);
}

static void wait_without_progress(perf_session_t *session)
{
    static bool needs_progress;

    if (!needs_progress && !perf_peer_is_readable(session->peer, IDLE_RESPONDER_TIMEOUT_MS)) {
        warnx("these operations need the server's progress, so -o has no effect");
        needs_progress = true;
    }
    perf_peer_barrier(session->peer, progress_all_threads, session);
}

static void reset_buffers(const perf_session_t *session, perf_context_t *perf_context)
{
    const perf_buffer_t *recv_buffer = &perf_context->buffers[PERF_RECV];

    perf_context->sent_count = perf_context->received_count = perf_context->arrived_count = 0;
    for (size_t slot = 0; session->params->verify && slot < session->iterations; slot++) {
        perf_buffer_fill(&perf_context->buffers[PERF_SEND], slot,
                         session->completed_iterations + slot);
        memset(perf_get_slot(perf_context, PERF_RECV, slot), 0, recv_buffer->extent);
    }
}

static void verify_buffers(const perf_session_t *session, const perf_context_t *perf_context)
{
    const perf_test_t *test = session->test;
    bool client_reads = test->pattern == PERF_READ || test->pattern == PERF_FETCH;
    bool has_received_data =
        test->pattern == PERF_PING_PONG ||
        (client_reads ? perf_context->peer->is_client : perf_context->peer->is_server);
    bool is_atomic_target = test->pattern == PERF_FETCH && perf_context->peer->is_server;
    size_t checked_length = perf_context->size - !!(test->flags & PERF_MARKED);

    for (size_t slot = 0; slot < session->iterations; slot++) {
        uint64_t message = session->completed_iterations + slot;
        size_t mismatch_offset =
            has_received_data
                ? perf_buffer_compare(&perf_context->buffers[PERF_RECV], slot, message)
                : SIZE_MAX;
        if (mismatch_offset < checked_length)
            errx(1, "wrong data in %s: byte %zu of message %lu", test->name, mismatch_offset,
                 message);
        if (is_atomic_target &&
            perf_buffer_compare(&perf_context->buffers[PERF_SEND], slot, message) == SIZE_MAX)
            errx(1, "wrong data in %s: operation %lu had no effect", test->name, message);
    }
}

/* The barrier ensures that the server is ready before the client starts its clock. */
static perf_slice_t run_slice(perf_session_t *session, uint64_t iterations)
{
    const perf_params_t *params = session->params;
    perf_peer_t *peer = session->peer;
    perf_slice_t slice = {.iterations = iterations};

    session->iterations = iterations;
    for (size_t i = 0; i < params->threads; i++)
        reset_buffers(session, session->threads[i].perf_context);
    if (peer->is_client)
        perf_peer_send(peer, &iterations, sizeof(iterations));
    perf_peer_barrier(peer, progress_all_threads, session);

    if (params->probe_cores)
        slice.core_latency_ns[0] = perf_peer_measure_core_latency(peer);
    if (is_idle_responder(session))
        wait_without_progress(session);
    else
        slice.nanoseconds = run_all_threads(session);
    if (params->probe_cores)
        slice.core_latency_ns[1] = perf_peer_measure_core_latency(peer);

    for (size_t i = 0; params->verify && i < params->threads; i++)
        verify_buffers(session, session->threads[i].perf_context);
    session->completed_iterations += iterations;
    return slice;
}

static uint64_t get_max_slice_iterations(const perf_session_t *session)
{
    return session->params->verify ? perf_session_get_context(session)->slot_mask + 1 : UINT64_MAX;
}

void perf_session_start(perf_session_t *session)
{
    perf_peer_send(session->peer, hello_message, sizeof(hello_message));
    perf_peer_send(session->peer, session->params, sizeof(*session->params));
    for_each_perf_context(session, session->test->api->connect);
}

perf_slice_t perf_session_run(perf_session_t *session, uint64_t iterations)
{
    perf_slice_t slice = run_slice(session, ucs_min(iterations, get_max_slice_iterations(session)));
    uint64_t window = session->params->window;

    /* Operations complete in bursts, so a sample spans a multiple of `window` iterations. */
    if (session->test->pattern != PERF_PING_PONG)
        session->sample_stride =
            (SAMPLE_NS * slice.iterations / slice.nanoseconds / window + 1) * window;
    return slice;
}

/* The barriers also confirm to the client that the server has verified the last slice. */
void perf_session_stop(perf_session_t *session)
{
    uint64_t iterations = 0; /* ends the measurement */

    perf_peer_send(session->peer, &iterations, sizeof(iterations));
    for_each_perf_context(session, session->test->api->disconnect);
}

static int compare_samples(const void *a, const void *b)
{
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

double perf_session_get_percentile(perf_session_t *session, double rank)
{
    size_t count = ucs_min(session->sample_count, MAX_SAMPLES);

    qsort(session->samples, count, sizeof(*session->samples), compare_samples);
    return count ? session->samples[(size_t)(rank / 100 * (double)(count - 1))] : 0;
}

void perf_session_reset_samples(perf_session_t *session)
{
    session->sample_count = 0;
}

void perf_send_disconnect(perf_peer_t *peer)
{
    perf_peer_send(peer, disconnect_message, sizeof(disconnect_message));
}

static void serve_measurement(perf_peer_t *peer, const perf_params_t *params)
{
    perf_session_t *session = perf_session_open(params, peer);

    for_each_perf_context(session, session->test->api->connect);
    for (uint64_t iterations;;
         run_slice(session, ucs_min(iterations, get_max_slice_iterations(session)))) {
        perf_peer_wait_readable(peer, progress_all_threads, session);
        perf_peer_receive(peer, &iterations, sizeof(iterations));
        if (!iterations)
            break;
    }
    for_each_perf_context(session, session->test->api->disconnect);
    perf_session_close(session);
}

void perf_serve_client(perf_peer_t *peer)
{
    for (perf_params_t params;; serve_measurement(peer, &params)) {
        char control_message[sizeof(hello_message)];

        perf_peer_receive(peer, control_message, sizeof(control_message));
        if (!memcmp(control_message, disconnect_message, sizeof(control_message)))
            return;
        if (memcmp(control_message, hello_message, sizeof(control_message)) != 0)
            errx(1, "the client is not Ferrule " PACKAGE_VERSION
                    "'s ucx_perftest; run the same program at both ends");
        perf_peer_receive(peer, &params, sizeof(params));
        if (!perf_params_are_in_range(&params) || !params.window ||
            (params.probe_cores && !peer->shared_page))
            errx(1, "the client sent test parameters that are out of range");
    }
}
