#include <tools/perf/perf_options.h>
#include <tools/perf/perf_test.h>
#include <ucs/config/config.h>

#include <err.h>
#include <getopt.h>
#include <stdlib.h>

#define OPTION(field) offsetof(perf_options_t, field)
#define PARAM(field) offsetof(perf_options_t, params.field)

constexpr size_t MAX_ITEM_SIZE = PERF_NAME_SIZE;
constexpr int FIRST_LONG_OPTION = 256;

typedef struct option_row option_t;

struct option_row {
    const char *name;     /* a letter or a word */
    const char *argument; /* NULL if there is none; in brackets if it is optional */
    bool (*parse)(const option_t *option, const char *text, void *value);
    size_t offset;
    const char *help;
    uint64_t min_value, max_value;
    const char *const *choices;
};

/* Copies the next element of `*list` to `item` without surrounding spaces, and advances `*list`
 * past the separator. Returns false if the element is empty or too long. */
static bool read_list_item(const char **list, const char *separators, char item[MAX_ITEM_SIZE])
{
    size_t length = strcspn(*list += strspn(*list, " "), separators), trimmed_length = length;

    while (trimmed_length > 0 && (*list)[trimmed_length - 1] == ' ')
        trimmed_length--;
    snprintf(item, MAX_ITEM_SIZE, "%.*s", (int)trimmed_length, *list);
    *list += length + ((*list)[length] != '\0');
    return trimmed_length > 0 && trimmed_length < MAX_ITEM_SIZE;
}

static bool parse_in_range(const ucs_setting_type_t *type, const char *text, uint64_t min_value,
                           uint64_t max_value, uint64_t *value)
{
    char item[MAX_ITEM_SIZE];
    return read_list_item(&text, "", item) && type->parse(nullptr, item, value) &&
           *value >= min_value && *value <= max_value;
}

static bool parse_switch(const option_t *, const char *, void *value)
{
    *(uint64_t *)value = true;
    return true;
}

static bool ignore_argument(const option_t *, const char *, void *)
{
    return true;
}

static bool parse_number(const option_t *option, const char *text, void *value)
{
    return parse_in_range(&ucs_type_number, text, option->min_value, option->max_value, value);
}

static bool parse_size(const option_t *option, const char *text, void *value)
{
    return parse_in_range(&ucs_type_size, text, option->min_value, option->max_value, value);
}

static bool parse_time(const option_t *, const char *text, void *value)
{
    return parse_in_range(&ucs_type_time, text, 1, INT64_MAX, value);
}

static bool parse_text(const option_t *, const char *text, void *value)
{
    return ucs_type_text.parse(nullptr, text, value);
}

static bool parse_name(const option_t *, const char *text, void *value)
{
    return read_list_item(&text, "", value);
}

static bool parse_choice(const option_t *option, const char *text, void *value)
{
    ucs_setting_t setting = {.choices = option->choices};
    char item[MAX_ITEM_SIZE];
    unsigned index = 0;
    bool valid = read_list_item(&text, "", item) && ucs_type_choice.parse(&setting, item, &index);

    *(uint64_t *)value = index;
    return valid;
}

/* Parses one choice for both buffers, or a "send,receive" pair. */
static bool parse_choices(const option_t *option, const char *text, void *value)
{
    uint64_t *pair = value;
    char item[MAX_ITEM_SIZE];

    return read_list_item(&text, ",", item) && parse_choice(option, item, &pair[PERF_SEND]) &&
           parse_choice(option, *text ? text : item, &pair[PERF_RECV]);
}

static bool parse_segments(const option_t *, const char *text, void *value)
{
    perf_params_t *params = value;
    char item[MAX_ITEM_SIZE], size_text[MAX_ITEM_SIZE];

    for (params->segment_count = 0; *text;) {
        const char *rest = item;
        uint64_t size, count = 1, free_count = PERF_MAX_SEGMENTS - params->segment_count;
        if (!read_list_item(&text, ",", item) || !read_list_item(&rest, ":", size_text) ||
            !parse_in_range(&ucs_type_size, size_text, 0, PERF_MAX_SIZE, &size) ||
            (*rest && !parse_in_range(&ucs_type_number, rest, 1, free_count, &count)) ||
            !free_count)
            return false;
        while (count-- > 0)
            params->segments[params->segment_count++] = size;
    }
    return params->segment_count > 0;
}

static bool parse_sweep(const option_t *, const char *text, void *value)
{
    perf_options_t *options = value;
    char first[MAX_ITEM_SIZE];

    options->sweep = true;
    return !text ||
           (read_list_item(&text, ":-", first) &&
            parse_in_range(&ucs_type_size, first, 1, PERF_MAX_SIZE, &options->sweep_first) &&
            parse_in_range(&ucs_type_size, text, options->sweep_first, PERF_MAX_SIZE,
                           &options->sweep_last));
}

static bool parse_cpus(const option_t *, const char *text, void *value)
{
    char item[MAX_ITEM_SIZE];

    CPU_ZERO((cpu_set_t *)value);
    do {
        ucs_port_range_t range;
        if (!read_list_item(&text, ",", item) ||
            !ucs_type_port_range.parse(nullptr, item, &range) || range.last >= CPU_SETSIZE)
            return false;
        for (unsigned cpu = range.first; cpu <= range.last; cpu++)
            CPU_SET(cpu, (cpu_set_t *)value);
    } while (*text);
    return true;
}

static bool parse_percentile(const option_t *, const char *text, void *value)
{
    char *end;
    double rank = *(double *)value = strtod(text, &end);
    return end > text && !end[strspn(end, " %")] && rank >= 0 && rank <= 100;
}

static bool print_help(const option_t *option, const char *text, void *value);

static const char *const thread_modes[] = {"single", "serialized", "multi", nullptr};
static const char *const receive_modes[] = {"recv", "recv_data", nullptr};
static const char *const wait_modes[] = {"poll", "sleep", nullptr};

/* A row without `name` is a heading in the help text, and a row without `help` is not listed. */
static const option_t option_table[] = {
    {.help = "What to measure"},
    {.name = "t",
     .argument = "TEST",
     .parse = parse_name,
     .offset = PARAM(test),
     .help = "the test"},
    {.name = "s",
     .argument = "SIZES",
     .parse = parse_segments,
     .offset = OPTION(params),
     .help = "a size such as 64k, or up to 1024 segments as A,B,C or SIZE:COUNT (8)"},
    {.name = "sweep",
     .argument = "[=FIRST:LAST]",
     .parse = parse_sweep,
     .help = "all sizes, doubling from FIRST to LAST (1:4m)"},
    {.name = "n",
     .argument = "COUNT",
     .parse = parse_number,
     .offset = OPTION(iterations),
     .help = "the number of iterations, instead of --time",
     .min_value = 1,
     .max_value = INT64_MAX},
    {.name = "time",
     .argument = "TIME",
     .parse = parse_time,
     .offset = OPTION(duration_ns),
     .help = "how long to measure, such as 200ms (1s; in a sweep 100ms a size)"},
    {.name = "w",
     .argument = "COUNT",
     .parse = parse_number,
     .offset = OPTION(warmup),
     .help = "warm-up iterations (a tenth of the run)",
     .max_value = INT64_MAX},
    {.name = "O",
     .argument = "COUNT",
     .parse = parse_number,
     .offset = PARAM(window),
     .help = "operations in flight; 0 selects the test's default",
     .max_value = PERF_MAX_WINDOW},
    {.name = "D",
     .argument = "LAYOUT[,LAYOUT]",
     .parse = parse_choices,
     .offset = PARAM(layout),
     .help = "data layout",
     .choices = perf_layout_names},
    {.name = "i",
     .argument = "SIZE",
     .parse = parse_size,
     .offset = PARAM(stride),
     .help = "the stride between the starts of consecutive segments",
     .max_value = PERF_MAX_SIZE},
    {.name = "H",
     .argument = "SIZE",
     .parse = parse_size,
     .offset = PARAM(header_size),
     .help = "the size of an active message's header",
     .max_value = UCS_MIB},
    {.name = "y",
     .parse = parse_switch,
     .offset = PARAM(copy_in_handler),
     .help = "copy out an active message's data"},
    {.name = "m",
     .argument = "TYPE[,TYPE]",
     .parse = parse_choices,
     .offset = PARAM(memory),
     .help = "memory of sender and receiver",
     .choices = perf_memory_names},
    {.name = "heap",
     .parse = parse_switch,
     .offset = PARAM(heap),
     .help = "buffers come from malloc, not from the library"},
    {.name = "B",
     .parse = parse_switch,
     .offset = PARAM(nonblock),
     .help = "map buffers with the NONBLOCK flag"},
    {.name = "o",
     .parse = parse_switch,
     .offset = PARAM(idle_responder),
     .help = "a one-sided test's server makes no progress"},
    {.name = "verify",
     .parse = parse_switch,
     .offset = PARAM(verify),
     .help = "check every byte of every message, with the clock stopped"},
    {.name = "b",
     .argument = "FILE",
     .parse = parse_text,
     .offset = OPTION(batch_file),
     .help = "run each line of a file: a name, then options"},

    {.help = "Where"},
    {.name = "local",
     .parse = parse_switch,
     .offset = OPTION(local),
     .help = "start a server on this host"},
    {.name = "l",
     .parse = parse_switch,
     .offset = OPTION(loopback),
     .help = "loopback within one process"},
    {.name = "p",
     .argument = "PORT",
     .parse = parse_number,
     .offset = OPTION(port),
     .help = "the server's port (13337)",
     .max_value = UINT16_MAX},
    {.name = "bind",
     .argument = "ADDRESS",
     .parse = parse_text,
     .offset = OPTION(bind_address),
     .help = "the server's address (all of the host's)"},
    {.name = "6",
     .parse = parse_switch,
     .offset = OPTION(ipv6),
     .help = "reach the server over IPv6"},
    {.name = "c",
     .argument = "CPUS",
     .parse = parse_cpus,
     .offset = OPTION(cpus),
     .help = "CPUs to run on, such as 0,2-3; --local assigns them alternately"},

    {.help = "Output"},
    {.name = "f",
     .parse = parse_switch,
     .offset = OPTION(final_only),
     .help = "only the final results"},
    {.name = "v", .parse = parse_switch, .offset = OPTION(csv), .help = "as CSV"},
    {.name = "json", .parse = parse_switch, .offset = OPTION(json), .help = "as JSON"},
    {.name = "N",
     .parse = parse_switch,
     .offset = OPTION(group_digits),
     .help = "group digits as the locale does"},
    {.name = "R",
     .argument = "RANK",
     .parse = parse_percentile,
     .offset = OPTION(percentile),
     .help = "the percentile, from 0 to 100 (50)"},
    {.name = "probe-cores",
     .parse = parse_switch,
     .offset = PARAM(probe_cores),
     .help = "with --local --json: measure core-to-core latency around each slice"},
    {.name = "q",
     .parse = parse_switch,
     .offset = OPTION(quiet),
     .help = "no messages on standard error"},
    {.name = "h", .parse = print_help, .help = "this help"},
    {.name = "help", .parse = print_help},

    {.help = "UCP only (UCX_TLS and UCX_NET_DEVICES choose the transport)"},
    {.name = "T",
     .argument = "COUNT",
     .parse = parse_number,
     .offset = PARAM(threads),
     .help = "threads, each with its own worker (1)",
     .min_value = 1,
     .max_value = PERF_MAX_THREADS},
    {.name = "M",
     .argument = "MODE",
     .parse = parse_choice,
     .offset = PARAM(thread_mode),
     .help = "thread mode",
     .choices = thread_modes},
    {.name = "C",
     .parse = parse_switch,
     .offset = PARAM(wildcard),
     .help = "receive with a wildcard tag"},
    {.name = "U",
     .parse = parse_switch,
     .offset = PARAM(unexpected),
     .help = "probe for each message before receiving it"},
    {.name = "r",
     .argument = "MODE",
     .parse = parse_choice,
     .offset = PARAM(recv_data),
     .help = "how a stream is read",
     .choices = receive_modes},
    {.name = "z",
     .parse = parse_switch,
     .offset = PARAM(pass_memh),
     .help = "pass the buffers' memory handles"},
    {.name = "I",
     .parse = parse_switch,
     .offset = PARAM(wakeup),
     .help = "request the wake-up feature"},
    {.name = "E",
     .argument = "MODE",
     .parse = parse_choice,
     .offset = PARAM(sleep),
     .help = "how to wait",
     .choices = wait_modes},
    {.name = "e",
     .parse = parse_switch,
     .offset = PARAM(error_handling),
     .help = "endpoints handle a peer's failure"},

    {.help = "UCT only"},
    {.name = "x",
     .argument = "NAME",
     .parse = parse_name,
     .offset = PARAM(transport),
     .help = "the transport, as `ucx_info -d` names it"},
    {.name = "d",
     .argument = "NAME",
     .parse = parse_name,
     .offset = PARAM(device),
     .help = "the device (the transport's first)"},
    {.name = "W",
     .argument = "COUNT",
     .parse = parse_number,
     .offset = PARAM(flow_window),
     .help = "active messages that may be unacknowledged (4096)",
     .min_value = 1,
     .max_value = PERF_MAX_WINDOW},
    {.name = "A",
     .argument = "MODE",
     .parse = ignore_argument,
     .help = "accepted and ignored: there is no progress thread"},
};

static void print_description(const option_t *option, FILE *stream)
{
    fputs(option->help, stream);
    for (size_t i = 0; option->choices && option->choices[i]; i++)
        fprintf(stream, "%s%s", i ? "|" : ": ", option->choices[i]);
}

static const char *get_dash_prefix(const option_t *option)
{
    return option->name[1] ? "--" : "-";
}

static bool print_help(const option_t *, const char *, void *)
{
    puts("Usage: ucx_perftest --local -t TEST [OPTION...]   between two processes on this host\n"
         "       ucx_perftest [-p PORT] [-c CPUS]           as a server\n"
         "       ucx_perftest HOST -t TEST [OPTION...]      as its client\n\nTests");
    perf_test_print_list();
    for (const option_t *option = option_table;
         option < option_table + ucs_array_size(option_table); option++) {
        const char *argument = option->argument ? option->argument : "";
        if (!option->name) {
            printf("\n%s\n", option->help);
        } else if (option->help) {
            int width = printf("  %s%s%s%s", get_dash_prefix(option), option->name,
                               *argument == '[' ? "" : " ", argument);
            printf("%*s", 25 - width, "");
            print_description(option, stdout);
            putchar('\n');
        }
    }
    exit(0);
}

void perf_options_init(perf_options_t *options)
{
    *options = (perf_options_t){
        .params = {.segment_count = 1, .segments = {8}, .threads = 1, .flow_window = 4096},
        .port = 13337,
        .iterations = PERF_UNSET,
        .warmup = PERF_UNSET,
        .duration_ns = PERF_UNSET,
        .sweep_first = 1,
        .sweep_last = 4UL * UCS_MIB,
        .percentile = 50};
}

static int get_getopt_code(const option_t *option)
{
    return option->name[1] ? FIRST_LONG_OPTION + (int)(option - option_table) : *option->name;
}

static void apply_option(perf_options_t *options, int code)
{
    const option_t *option = option_table;

    if (code == '?')
        errx(2, "-h lists the options");
    while (!option->name || get_getopt_code(option) != code)
        option++;
    if (option->parse(option, optarg, (char *)options + option->offset))
        return;

    fprintf(stderr, "ucx_perftest: '%s' is not valid for %s%s: ", optarg, get_dash_prefix(option),
            option->name);
    print_description(option, stderr);
    if (option->max_value && option->max_value < INT64_MAX)
        fprintf(stderr, "; from %lu to %lu", option->min_value, option->max_value);
    fputc('\n', stderr);
    exit(2);
}

void perf_options_parse(perf_options_t *options, int argc, char **argv)
{
    struct option long_options[ucs_array_size(option_table)] = {}, *long_option = long_options;
    char short_options[2 * ucs_array_size(option_table)] = "", *short_option = short_options;

    for (const option_t *option = option_table;
         option < option_table + ucs_array_size(option_table); option++) {
        int has_arg = !option->argument          ? no_argument
                      : *option->argument == '[' ? optional_argument
                                                 : required_argument;
        if (option->name && option->name[1])
            *long_option++ = (struct option){.name = option->name,
                                             .has_arg = has_arg,
                                             .flag = nullptr,
                                             .val = get_getopt_code(option)};
        else if (option->name)
            short_option += sprintf(short_option, "%s%s", option->name, has_arg ? ":" : "");
    }

    optind = 0; /* resets getopt for each line of a batch file */
    for (int code; (code = getopt_long(argc, argv, short_options, long_options, nullptr)) != -1;)
        apply_option(options, code);
    if (optind < argc && !options->host)
        options->host = argv[optind++];
    if (optind < argc)
        errx(2, "'%s' is a second host; give one", argv[optind]);
}

static bool is_in_range(const option_t *option, const void *field)
{
    const uint64_t *value = field;
    size_t choices = 0;

    if (option->parse == parse_name)
        return memchr(field, '\0', PERF_NAME_SIZE);
    if (!option->choices)
        return !option->max_value || (*value >= option->min_value && *value <= option->max_value);
    while (option->choices[choices])
        choices++;
    return value[0] < choices && (option->parse == parse_choice || value[1] < choices);
}

bool perf_params_are_in_range(const perf_params_t *params)
{
    static_assert(OPTION(params) == 0, "option offsets are also offsets in perf_params_t");
    bool valid = params->segment_count - 1 < PERF_MAX_SEGMENTS;

    for (size_t i = 0; valid && i < params->segment_count; i++)
        valid = params->segments[i] <= PERF_MAX_SIZE;
    for (const option_t *option = option_table;
         valid && option < option_table + ucs_array_size(option_table); option++)
        valid = option->offset >= sizeof(*params) ||
                is_in_range(option, (const char *)params + option->offset);
    return valid;
}
