#include <ucs/debug/log.h>
#include <ucs/profile/profile.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/sys.h>

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

constexpr size_t MAX_SCOPES = 32;
constexpr size_t MAX_EVENTS = 1 << 20; /* a trace keeps the newest events */

typedef struct {
    const char *name;
    uint64_t count, time, bytes;
} scope_t;

typedef struct {
    const char *name;
    uint64_t start, time, bytes;
    pid_t thread;
} event_t;

unsigned ucs_profile_modes;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static scope_t scopes[MAX_SCOPES];
static event_t *events;
static uint64_t event_count;
static FILE *output;
static unsigned generation;

ucs_status_t ucs_profile_configure(unsigned modes, const char *file_pattern)
{
    if (!modes || (ucs_profile_modes && generation == ucs_get_fork_generation()))
        return UCS_OK;

    if (!*file_pattern)
        file_pattern = (modes & UCS_PROFILE_TRACE) ? "ferrule_%h_%p.json" : "stderr";
    if ((modes & UCS_PROFILE_TRACE) && !events && !(events = calloc(MAX_EVENTS, sizeof(*events))))
        return ucs_fail_errno("starting a trace");
    if (!(output = ucs_output_open(file_pattern, "we")))
        return ucs_fail(UCS_ERR_INVALID_PARAM, "UCX_PROFILE_FILE=%s cannot be opened: %m",
                        file_pattern);

    memset(scopes, 0, sizeof(scopes));
    event_count = 0;
    generation = ucs_get_fork_generation();
    ucs_profile_modes = modes;
    return UCS_OK;
}

void ucs_profile_record(const char *name, uint64_t start, size_t bytes)
{
    uint64_t time = ucs_now() - start;
    scope_t *scope = scopes;

    pthread_mutex_lock(&lock);
    while (scope < scopes + MAX_SCOPES - 1 && scope->name && strcmp(scope->name, name) != 0)
        scope++;
    scope->name = name;
    scope->count++;
    scope->time += time;
    scope->bytes += bytes;
    if (events)
        events[event_count++ % MAX_EVENTS] = (event_t){
            .name = name, .start = start, .time = time, .bytes = bytes, .thread = gettid()};
    pthread_mutex_unlock(&lock);
}

static void write_summary(FILE *stream)
{
    fprintf(stream, "# Ferrule profile of %s:%d\n%-20s %12s %14s %10s %16s\n", ucs_get_host_name(),
            getpid(), "scope", "count", "total us", "mean ns", "bytes");
    for (const scope_t *scope = scopes; scope < scopes + MAX_SCOPES && scope->name; scope++) {
        fprintf(stream, "%-20s %12lu %14lu %10lu %16lu\n", scope->name, scope->count,
                scope->time / UCS_USEC, scope->time / scope->count, scope->bytes);
    }
}

static void write_trace(FILE *stream)
{
    uint64_t first = event_count - ucs_min(event_count, MAX_EVENTS);
    pid_t pid = getpid();

    fputs("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[", stream);
    for (uint64_t i = first; i < event_count; i++) {
        const event_t *event = &events[i % MAX_EVENTS];
        fprintf(stream,
                "%s\n{\"name\":\"%s\",\"ph\":\"X\",\"pid\":%d,\"tid\":%d,\"ts\":%lu.%03lu,\"dur\":%"
                "lu.%03lu,\"args\":{\"bytes\":%lu}}",
                i == first ? "" : ",", event->name, pid, event->thread, event->start / UCS_USEC,
                event->start % UCS_USEC, event->time / UCS_USEC, event->time % UCS_USEC,
                event->bytes);
    }
    fputs("\n]}\n", stream);
}

__attribute__((destructor)) void ucs_profile_write(void)
{
    if (!ucs_profile_modes || generation != ucs_get_fork_generation())
        return;

    pthread_mutex_lock(&lock);
    if (ucs_profile_modes & UCS_PROFILE_TRACE)
        write_trace(output);
    if (ucs_profile_modes & UCS_PROFILE_SUMMARY)
        write_summary((ucs_profile_modes & UCS_PROFILE_TRACE) ? stderr : output);
    ucs_output_close(output);
    free(events);
    events = nullptr;
    ucs_profile_modes = 0;
    pthread_mutex_unlock(&lock);
}
