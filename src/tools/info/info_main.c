/* ucx_info: the library's version, devices, settings and protocols. */
#include <tools/common/check.h>
#include <tools/info/info.h>
#include <ucp/api/ucp.h>

#include <ctype.h>
#include <dlfcn.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "Usage: ucx_info OPTION...\n"
    "  -v           the version, and which library is loaded\n"
    "  -d           transports and devices, with their capabilities\n"
    "  -t NAME      only the devices of this transport\n"
    "  -c           the current settings\n"
    "  -f           the settings, each with its help and syntax\n"
    "  -C           the settings, with default values commented out\n"
    "  -F TEXT      only the settings whose name contains TEXT\n"
    "  -e           which transport and protocol serve each size on an endpoint\n"
    "  -P LOCATION  of the peer: self, intra (this host; the default) or inter (another host)\n"
    "  -p, -w       a context, a worker\n"
    "  -u LETTERS   their features (atrsm): a atomics, t tags, r puts and gets, s streams,\n"
    "               m active messages, w wake-up, e error handling\n"
    "  -D KIND      their transports: all, shm, net or self\n"
    "  -h           this help\n"
    "-a, -n COUNT and -N COUNT are accepted, and change nothing.\n";

typedef struct {
    bool version, devices;
    const char *transport, *filter;
    ucs_config_print_flags_t settings;
    info_ucp_options_t ucp;
} options_t;

static void print_version(void)
{
    Dl_info library = {.dli_fname = ""};

    dladdr(ucp_init_version, &library);
    printf("# Ferrule " PACKAGE_VERSION "\n# Library version: %s\n# Library path: %s\n"
           "# API headers version: %d.%d.0\n",
           ucp_get_version_string(), library.dli_fname, UCP_API_MAJOR, UCP_API_MINOR);
}

/* Prints each setting in `text` whose name contains `filter`, with the comment lines before it. */
static void print_matching_settings(char *text, const char *filter)
{
    for (char *line = text, *end; (end = strchr(line, '\n')); line = end + 1) {
        const char *name = line + (strncmp(line, "# ", 2) ? 0 : 2);
        char *equals = memchr(line, '=', end - line);
        if (!equals || strncmp(name, "UCX_", 4) != 0 || memchr(name, ' ', equals - name))
            continue;
        *equals = '\0';
        bool matches = strcasestr(name, filter);
        *equals = '=';
        if (matches)
            fwrite(text, 1, end + 1 - text, stdout);
        text = end + 1;
    }
}

static void print_settings(const options_t *options)
{
    ucp_config_t *config;
    char *text;
    size_t length;

    tool_check_status(ucp_config_read(nullptr, nullptr, &config), "reading the settings");
    FILE *stream = open_memstream(&text, &length);
    if (!stream)
        err(1, "cannot list the settings");
    ucp_config_print(config, stream, "", options->settings);
    ucp_config_release(config);
    fclose(stream);
    print_matching_settings(text, options->filter);
    free(text);
}

static void parse_features(const char *letters, info_ucp_options_t *ucp)
{
    static const char valid_letters[] = "atrsmwe";
    static const uint64_t features[] = {UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64,
                                        UCP_FEATURE_TAG,
                                        UCP_FEATURE_RMA,
                                        UCP_FEATURE_STREAM,
                                        UCP_FEATURE_AM,
                                        UCP_FEATURE_WAKEUP,
                                        0};

    for (ucp->features = 0; *letters; letters++) {
        const char *found = strchr(valid_letters, tolower((unsigned char)*letters));
        if (!found)
            errx(2, "'%c' is not valid for -u: expected letters among %s", *letters, valid_letters);
        ucp->features |= features[found - valid_letters];
        ucp->error_handling |= *found == 'e';
    }
}

/* Returns the index of `optarg` in `choices`, a list separated by ", ". */
static int parse_choice(int option, const char *choices)
{
    const char *choice = choices;

    for (int index = 0; *choice; index++) {
        size_t length = strcspn(choice, ",");
        if (length == strlen(optarg) && !strncasecmp(choice, optarg, length))
            return index;
        choice += length + strspn(choice + length, ", ");
    }
    errx(2, "'%s' is not valid for -%c: expected one of %s", optarg, option, choices);
}

static void apply_option(options_t *options, int option)
{
    static const char *const transports[] = {nullptr, "sm", "^sm,self", "self"};

    options->version |= option == 'v';
    options->devices |= option == 'd' || option == 't';
    options->ucp.context |= option == 'p';
    options->ucp.worker |= option == 'w';
    options->ucp.endpoint |= option == 'e';
    if (strchr("cfCF", option))
        options->settings |= UCS_CONFIG_PRINT_CONFIG | (option == 'f' ? UCS_CONFIG_PRINT_DOC : 0) |
                             (option == 'C' ? UCS_CONFIG_PRINT_COMMENT_DEFAULT : 0);

    switch (option) {
    case 't':
        options->transport = optarg;
        break;
    case 'F':
        options->filter = optarg;
        break;
    case 'u':
        parse_features(optarg, &options->ucp);
        break;
    case 'P':
        options->ucp.peer = parse_choice(option, "self, intra, inter");
        break;
    case 'D':
        options->ucp.transports = transports[parse_choice(option, "all, shm, net, self")];
        break;
    case 'h':
        fputs(usage, stdout);
        exit(0);
    case '?':
        errx(2, "-h lists the options");
    default:
        break;
    }
}

int main(int argc, char **argv)
{
    static const struct option long_options[] = {
        {.name = "help", .val = 'h'}, {.name = "version", .val = 'v'}, {}};
    options_t options = {.filter = "", .ucp.peer = INFO_PEER_INTRA};

    parse_features("atrsm", &options.ucp);
    for (int option;
         (option = getopt_long(argc, argv, "vdt:cfCF:eP:pwu:D:han:N:", long_options, nullptr)) > 0;)
        apply_option(&options, option);

    bool prints_ucp = options.ucp.context || options.ucp.worker || options.ucp.endpoint;
    if (optind < argc || !(options.version || options.devices || options.settings || prints_ucp)) {
        fputs(usage, stderr);
        return 2;
    }
    if (options.version)
        print_version();
    if (options.devices)
        info_print_devices(options.transport);
    if (options.settings)
        print_settings(&options);
    if (prints_ucp)
        info_print_ucp(&options.ucp);
    if (fflush(stdout) || ferror(stdout))
        err(1, "cannot write the report");
    return 0;
}
