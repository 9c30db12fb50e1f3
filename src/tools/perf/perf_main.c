/* ucx_perftest: latency, bandwidth and message rate between two processes. */
#include <tools/perf/perf_measure.h>
#include <tools/perf/perf_session.h>

#include <err.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

constexpr int MAX_BATCH_WORDS = 128;

typedef struct job {
    struct job *next;
    perf_options_t options;
    const char *label;
    char *line; /* owns the strings that `label` and `options` point to */
} job_t;

static job_t *jobs;

static job_t **add_job(job_t **tail, const perf_options_t *options, char *line)
{
    char *words[MAX_BATCH_WORDS + 1] = {}, *rest = line;
    int count = 0;

    while (rest && (words[count] = strtok_r(rest, " \t\r\n", &rest)) && *words[count] != '#') {
        if (++count == MAX_BATCH_WORDS)
            errx(2, "the batch line '%s' has %d words or more", words[0], MAX_BATCH_WORDS);
    }
    if (line && !count) {
        free(line);
        return tail;
    }

    job_t *job = *tail = perf_allocate_zeroed(sizeof(*job));
    *job = (job_t){.next = nullptr, .options = *options, .label = words[0], .line = line};
    if (line)
        perf_options_parse(&job->options, count, words);
    perf_measure_check(&job->options);
    return &job->next;
}

/* Builds `jobs`. Every job is validated before the first one runs. */
static void create_jobs(const perf_options_t *options)
{
    if (!options->batch_file) {
        add_job(&jobs, options, nullptr);
        return;
    }

    FILE *file = fopen(options->batch_file, "re");
    char *line = nullptr;
    size_t capacity;
    if (!file)
        err(2, "cannot read %s", options->batch_file);
    for (job_t **tail = &jobs; getline(&line, &capacity, file) >= 0; line = nullptr)
        tail = add_job(tail, options, line);
    free(line);
    fclose(file);
    if (!jobs)
        errx(2,
             "the batch file %s contains no test; a line is a name and options, such as: small -t "
             "tag_lat -s 8",
             options->batch_file);
}

/* With --local, assigns the available CPUs to the two processes alternately, one per thread. */
static void assign_cpus(const perf_peer_t *peer)
{
    cpu_set_t available_cpus, assigned_cpus = {};
    size_t thread_count = 1;

    for (const job_t *job = jobs; job; job = job->next)
        thread_count = ucs_max(thread_count, job->options.params.threads);
    if (sched_getaffinity(0, sizeof(available_cpus), &available_cpus) ||
        (size_t)CPU_COUNT(&available_cpus) < 2 * thread_count)
        return;
    for (size_t cpu = 0, available_index = 0; available_index < 2 * thread_count; cpu++) {
        if (CPU_ISSET(cpu, &available_cpus) && available_index++ % 2 == peer->is_server)
            CPU_SET(cpu, &assigned_cpus);
    }
    sched_setaffinity(0, sizeof(assigned_cpus), &assigned_cpus);
}

static void connect_peer(const perf_options_t *options, perf_peer_t *peer)
{
    if (CPU_COUNT(&options->cpus) && sched_setaffinity(0, sizeof(options->cpus), &options->cpus))
        errx(2, "no CPU in -c is available; `taskset -cp $$` lists the available CPUs");

    if (options->local) {
        perf_peer_fork(peer);
        assign_cpus(peer);
    } else if (options->loopback) {
        perf_peer_init_loopback(peer);
    } else if (options->host) {
        perf_peer_connect(peer, options->host, options->port, options->ipv6);
    } else {
        if (*options->params.test)
            warnx("with no host this is a server, whose client chooses the test; --local runs it "
                  "here");
        perf_peer_accept(peer, options->bind_address, options->port, options->ipv6);
    }
}

int main(int argc, char **argv)
{
    perf_options_t options;
    perf_peer_t peer;

    perf_options_init(&options);
    perf_options_parse(&options, argc, argv);
    uint64_t peer_option_count = options.local + options.loopback + (options.host != nullptr);
    if (peer_option_count > 1)
        errx(2, "give only one of --local, -l and a host such as '%s'",
             options.host ? options.host : "node2");
    if (peer_option_count)
        create_jobs(&options);
    if (options.group_digits && !options.csv && !options.json)
        setlocale(LC_NUMERIC, "");
    if (options.quiet && !freopen("/dev/null", "w", stderr))
        return 1;

    connect_peer(&options, &peer);
    if (peer.is_client) {
        for (const job_t *job = jobs; job; job = job->next)
            perf_measure_run(&job->options, job->label, &peer);
        perf_send_disconnect(&peer);
    } else {
        perf_serve_client(&peer);
    }
    if (fflush(stdout) || ferror(stdout))
        err(1, "cannot write the results");
    return perf_peer_close(&peer);
}
