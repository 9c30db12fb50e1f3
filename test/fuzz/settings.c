/* Setting values, names and files. No setting takes effect, so no file that one names is opened. */
#include "fuzz.h"

#include <ucs/config/config.h>

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    uint64_t words[2];
} value_t;

static const char *const choices[] = {"one", "two", nullptr};
static const ucs_setting_t settings[] = {
    {.name = "A", .type = &ucs_type_list, .offset = 0, .default_text = "all", .help = ""},
    {.name = "B",
     .type = &ucs_type_bool,
     .offset = 1 * sizeof(value_t),
     .default_text = "y",
     .help = ""},
    {.name = "C",
     .type = &ucs_type_choice,
     .offset = 2 * sizeof(value_t),
     .default_text = "one",
     .help = "",
     .choices = choices},
    {.name = "D",
     .type = &ucs_type_number,
     .offset = 3 * sizeof(value_t),
     .default_text = "0",
     .help = ""},
    {.name = "E",
     .type = &ucs_type_size,
     .offset = 4 * sizeof(value_t),
     .default_text = "0",
     .help = ""},
    {.name = "F",
     .type = &ucs_type_time,
     .offset = 5 * sizeof(value_t),
     .default_text = "0",
     .help = ""},
    {.name = "G",
     .type = &ucs_type_size_pair,
     .offset = 6 * sizeof(value_t),
     .default_text = "0",
     .help = ""},
    {.name = "A_LONGER_NAME",
     .type = &ucs_type_port_range,
     .offset = 7 * sizeof(value_t),
     .default_text = "0",
     .help = ""},
    {}};
static const ucs_setting_group_t group = {.settings = settings,
                                          .size = ucs_array_size(settings) * sizeof(value_t)};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const ucs_setting_group_t *groups[] = {&group};
    char *text = strndup((const char *)data, size), path[32];
    int fd = memfd_create("settings", 0);
    ucs_config_t *config, *clone;

    fuzz_discard_log();
    REQUIRE(write(fd, data, size) == (ssize_t)size);
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    if (ucs_config_read(groups, 1, nullptr, path, &config) != UCS_OK)
        REQUIRE(ucs_config_read(groups, 1, nullptr, nullptr, &config) == UCS_OK);

    for (const ucs_setting_t *setting = settings; setting->name; setting++)
        ucs_config_set(config, setting->name, text);
    ucs_list_setting_allows(ucs_config_get(config, "A"), "eth0 mlx5_0:1");
    ucs_config_hint(config, text);
    REQUIRE(ucs_config_clone(config, &clone) == UCS_OK);

    ucs_config_release(clone);
    ucs_config_release(config);
    close(fd);
    free(text);
    return 0;
}
