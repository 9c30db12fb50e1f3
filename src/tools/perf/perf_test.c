/* The test tables, and the functions that all tests share. */
#include <tools/perf/perf_test.h>
#include <tools/perf/ucp_perf_context.h>
#include <tools/perf/uct_perf_context.h>

#include <err.h>
#include <stdio.h>
#include <strings.h>

static const perf_test_t *const tables[] = {
    perf_ucp_tests,
    perf_ucpx_tests,
    perf_uct_tests,
    nullptr,
};

const char *const perf_layout_names[] = {"auto",     "contig", "iov",   "short",
                                         "shortiov", "bcopy",  "zcopy", nullptr};

/* In the order of ucs_memory_type_t. */
const char *const perf_memory_names[] = {"host", "cuda", "cuda-managed", nullptr};

void perf_test_print_list(void)
{
    for (const perf_test_t *const *table = tables; *table; table++) {
        for (const perf_test_t *test = *table; test->name; test++)
            printf("  %-22s %s %s\n", test->name, test->api->name, test->title);
    }
}

const perf_test_t *perf_test_find(const char *name)
{
    for (const perf_test_t *const *table = tables; *table; table++) {
        for (const perf_test_t *test = *table; test->name; test++) {
            if (!strcasecmp(test->name, name))
                return test;
        }
    }
    if (!*name)
        errx(2, "-t is missing; give a test, such as -t tag_lat (-h lists them)");
    errx(2, "there is no test named '%s'; -h lists the tests", name);
}

static void check_sizes(const perf_test_t *test, const perf_params_t *params)
{
    size_t size = perf_get_message_size(params);

    for (size_t i = 0; params->stride && i < params->segment_count; i++) {
        if (params->segments[i] > params->stride)
            errx(2, "a segment of %lu bytes does not fit a stride of %lu; raise -i",
                 params->segments[i], params->stride);
    }
    if ((test->flags & PERF_ATOMIC) && size != 4 && size != 8)
        errx(2, "%s does not support size %zu; give -s 4 or -s 8", test->name, size);
    if ((test->flags & PERF_MARKED) && size == 0)
        errx(2, "%s polls the last byte of a message; give -s 1 or more", test->name);
}

const perf_test_t *perf_test_check(const perf_params_t *params)
{
    const perf_test_t *test = perf_test_find(params->test);
    bool needs_host_memory = params->verify || params->heap || params->copy_in_handler ||
                             (test->flags & (PERF_MARKED | PERF_ATOMIC));

    check_sizes(test, params);
    if (needs_host_memory && (params->memory[PERF_SEND] || params->memory[PERF_RECV]))
        errx(2, "put latency, atomics, --verify, --heap and -y need host memory; leave out -m");
    if (params->idle_responder && test->receive)
        errx(2, "the server of %s must make progress; leave out -o", test->name);
    if (params->sleep && (test->flags & PERF_MARKED))
        errx(2, "a put does not wake the target, so %s cannot sleep; leave out -E sleep",
             test->name);
    test->api->check(test, params);
    return test;
}

void perf_consume_message(perf_context_t *perf_context, size_t message, const void *data)
{
    if (perf_context->params->copy_in_handler || perf_context->params->verify)
        perf_buffer_store(&perf_context->buffers[PERF_RECV],
                          perf_get_slot(perf_context, PERF_RECV, message), data);
    perf_context->arrived_count++;
}

void perf_wait_for_mark(perf_context_t *perf_context)
{
    const char *last_byte = perf_get_slot(perf_context, PERF_RECV, perf_context->received_count) +
                            perf_context->size - 1;
    char expected_mark = (char)perf_get_next_mark(perf_context, PERF_RECV);

    for (unsigned spin_count = 1; __atomic_load_n(last_byte, __ATOMIC_RELAXED) != expected_mark;
         spin_count++) {
        perf_context->test->api->progress(perf_context);
        perf_peer_check_liveness(perf_context->peer, spin_count);
    }
}
