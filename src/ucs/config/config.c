/* Reading, changing and printing a set of settings. */
#include <ucs/arch/atomic.h>
#include <ucs/config/config.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

constexpr size_t MAX_NAME = 128;
constexpr size_t MAX_VALUE_SIZE = 16;
constexpr size_t MAX_SYNTAX = 256;

typedef struct {
    const ucs_setting_group_t *group;
    const ucs_setting_t *setting;
    char *values; /* the group's struct; its first entry owns it */
    char *text;
} entry_t;

struct ucs_config {
    size_t count;
    entry_t entries[];
};

static const char *skip_ucx_prefix(const char *name)
{
    return strncasecmp(name, "UCX_", 4) ? name : name + 4;
}

static entry_t *find_entry(const ucs_config_t *config, const char *name)
{
    for (size_t i = 0; i < config->count; i++) {
        if (!strcasecmp(config->entries[i].setting->name, skip_ucx_prefix(name)))
            return (entry_t *)&config->entries[i];
    }
    return nullptr;
}

/* Returns a copy of `text` without surrounding white space and quotes. */
static char *copy_trimmed(const char *text, size_t length)
{
    while (length > 0 && isspace((unsigned char)*text))
        text++, length--;
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    if (length >= 2 && strchr("\"'", text[0]) && text[length - 1] == text[0])
        return copy_trimmed(text + 1, length - 2);
    return strndup(text, length);
}

static const char *describe_syntax(const ucs_setting_t *setting, char syntax[MAX_SYNTAX])
{
    size_t used = snprintf(syntax, MAX_SYNTAX, "%s", setting->type->syntax);
    for (size_t i = 0; setting->choices && setting->choices[i] && used < MAX_SYNTAX; i++)
        used +=
            snprintf(syntax + used, MAX_SYNTAX - used, "%s %s", i ? "," : "", setting->choices[i]);
    return syntax;
}

/* `variable` names the setting in errors. An invalid `raw_text` leaves `entry` unchanged. */
static ucs_status_t assign_value(entry_t *entry, const char *variable, const char *raw_text)
{
    const ucs_setting_t *setting = entry->setting;
    alignas(uint64_t) char parsed_value[MAX_VALUE_SIZE];
    char syntax[MAX_SYNTAX], *text = copy_trimmed(raw_text, strlen(raw_text));

    if (text && !*text) { /* an empty value, as from an unset shell variable, is the default */
        free(text);
        text = strdup(setting->default_text);
    }
    if (!text)
        return ucs_fail_errno("reading settings");
    if (!setting->type->parse(setting, text, parsed_value)) {
        free(text);
        return ucs_fail(UCS_ERR_INVALID_PARAM, "UCX_%s=%.200s is not valid: expected %s",
                        skip_ucx_prefix(variable), raw_text, describe_syntax(setting, syntax));
    }
    setting->type->parse(setting, text, entry->values + setting->offset);
    free(entry->text);
    entry->text = text;
    return UCS_OK;
}

static ucs_config_t *allocate_config(size_t count)
{
    return calloc(1, sizeof(ucs_config_t) + count * sizeof(entry_t));
}

static ucs_status_t add_entry(ucs_config_t *config, const ucs_setting_group_t *group,
                              const ucs_setting_t *setting, const char *text)
{
    entry_t *entry = &config->entries[config->count];
    char *values = setting == group->settings ? calloc(1, group->size) : entry[-1].values;
    if (!values)
        return ucs_fail_errno("reading settings");

    *entry = (entry_t){.group = group, .setting = setting, .values = values};
    config->count++;
    return assign_value(entry, setting->name, text);
}

static ucs_status_t read_line(ucs_config_t *config, const char *filename, unsigned line_number,
                              const char *line)
{
    char name[MAX_NAME];
    int value_start = 0;

    line += strspn(line, " \t\r\n");
    if (!*line || strchr("#;[", *line))
        return UCS_OK;
    if (sscanf(line, "%127[^= \t] =%n", name, &value_start) != 1 || !value_start)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "%s, line %u: expected UCX_NAME=value", filename,
                        line_number);

    ucs_status_t status = ucs_config_set(config, name, line + value_start);
    if (status != UCS_ERR_NO_ELEM)
        return status;
    ucs_config_hint(config, name);
    return UCS_OK;
}

static ucs_status_t report_unreadable(const char *filename)
{
    return ucs_fail(UCS_ERR_IO_ERROR, "cannot read settings from %s: %m", filename);
}

/* As in UCX, a file that does not exist holds no settings. */
static ucs_status_t read_file(ucs_config_t *config, const char *filename)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    FILE *file = fopen(filename, "re");
    if (!file)
        return errno == ENOENT ? UCS_OK : report_unreadable(filename);

    ucs_status_t status = UCS_OK;
    char *line = nullptr;
    size_t capacity;
    for (unsigned line_number = 1; status == UCS_OK && getline(&line, &capacity, file) >= 0;
         line_number++)
        status = read_line(config, filename, line_number,
                           line + (strncmp(line, byte_order_mark, 3) ? 0 : 3));
    if (ferror(file))
        status = report_unreadable(filename);
    free(line);
    fclose(file);
    return status;
}

static ucs_status_t read_variable(entry_t *entry, const char *prefix)
{
    char name[2 * MAX_NAME];
    const char *text = nullptr;

    if (prefix && *prefix) {
        snprintf(name, sizeof(name), "UCX_%s_%s", prefix, entry->setting->name);
        text = getenv(name);
    }
    if (!text) {
        stpcpy(stpcpy(name, "UCX_"), entry->setting->name);
        text = getenv(name);
    }
    return text ? assign_value(entry, name, text) : UCS_OK;
}

/* Returns `status`. On success `*config_p` takes `config`; otherwise `config` is released. */
static ucs_status_t return_config(ucs_config_t *config, ucs_status_t status,
                                  ucs_config_t **config_p)
{
    if (status == UCS_OK)
        *config_p = config;
    else
        ucs_config_release(config);
    return status;
}

ucs_status_t ucs_config_read(const ucs_setting_group_t *const *groups, size_t group_count,
                             const char *prefix, const char *filename, ucs_config_t **config_p)
{
    size_t count = 0;
    for (size_t g = 0; g < group_count; g++) {
        for (const ucs_setting_t *setting = groups[g]->settings; setting->name; setting++)
            count++;
    }

    ucs_config_t *config = allocate_config(count);
    if (!config)
        return ucs_fail_errno("reading settings");

    ucs_status_t status = UCS_OK;
    for (size_t g = 0; g < group_count; g++) {
        for (const ucs_setting_t *setting = groups[g]->settings; setting->name && status == UCS_OK;
             setting++)
            status = add_entry(config, groups[g], setting, setting->default_text);
    }
    if (status == UCS_OK && filename && *filename)
        status = read_file(config, filename);
    for (size_t i = 0; i < config->count && status == UCS_OK; i++)
        status = read_variable(&config->entries[i], prefix);
    return return_config(config, status, config_p);
}

ucs_status_t ucs_config_clone(const ucs_config_t *config, ucs_config_t **clone_p)
{
    ucs_config_t *clone = allocate_config(config->count);
    if (!clone)
        return ucs_fail_errno("copying settings");

    ucs_status_t status = UCS_OK;
    for (const entry_t *entry = config->entries; clone->count < config->count && status == UCS_OK;
         entry++)
        status = add_entry(clone, entry->group, entry->setting, entry->text);
    return return_config(clone, status, clone_p);
}

void ucs_config_release(ucs_config_t *config)
{
    for (size_t i = 0; config && i < config->count; i++) {
        entry_t *entry = &config->entries[i];
        if (entry->setting == entry->group->settings)
            free(entry->values);
        free(entry->text);
    }
    free(config);
}

const void *ucs_config_get_values(const ucs_config_t *config, const ucs_setting_group_t *group)
{
    for (size_t i = 0; i < config->count; i++) {
        if (config->entries[i].group == group)
            return config->entries[i].values;
    }
    return nullptr;
}

const char *ucs_config_get(const ucs_config_t *config, const char *name)
{
    const entry_t *entry = find_entry(config, name);
    return entry ? entry->text : nullptr;
}

ucs_status_t ucs_config_set(ucs_config_t *config, const char *name, const char *text)
{
    entry_t *entry = find_entry(config, name);
    return entry ? assign_value(entry, name, text) : UCS_ERR_NO_ELEM;
}

/* Whether at most `max_edits` insertions, deletions, changes or swaps turn one name into the
 * other. */
static bool is_within_edits(const char *a, const char *b, unsigned max_edits)
{
    while (*a && toupper((unsigned char)*a) == *b)
        a++, b++;
    if (!*a || !*b)
        return strlen(a) + strlen(b) <= max_edits;
    if (max_edits-- == 0)
        return false;
    return is_within_edits(a + 1, b, max_edits) || is_within_edits(a, b + 1, max_edits) ||
           is_within_edits(a + 1, b + 1, max_edits) ||
           (a[1] && b[1] && a[0] == b[1] && a[1] == b[0] &&
            is_within_edits(a + 2, b + 2, max_edits));
}

void ucs_config_hint(const ucs_config_t *config, const char *name)
{
    for (size_t i = 0; i < config->count; i++) {
        const char *known_name = config->entries[i].setting->name;
        if (is_within_edits(skip_ucx_prefix(name), known_name, strlen(known_name) < 10 ? 1 : 2)) {
            ucs_warn("%s is not a setting and is ignored; did you mean UCX_%s?", name, known_name);
            return;
        }
    }
}

void ucs_config_hint_environment(const ucs_config_t *config)
{
    static bool done;
    if (ucs_exchange(&done, true))
        return;

    for (char **variable = environ; variable && *variable; variable++) {
        char name[MAX_NAME];
        if (skip_ucx_prefix(*variable) == *variable || sscanf(*variable, "%127[^=]", name) != 1)
            continue;
        const entry_t *entry = find_entry(config, name);
        if (!entry || strncmp(name, "UCX_", 4) != 0 || strcmp(name + 4, entry->setting->name) != 0)
            ucs_config_hint(config, name);
    }
}

void ucs_config_print(const ucs_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t flags)
{
    if ((flags & UCS_CONFIG_PRINT_HEADER) && title)
        fprintf(stream, "#\n# %s\n#\n", title);

    for (size_t i = 0; (flags & UCS_CONFIG_PRINT_CONFIG) && i < config->count; i++) {
        const entry_t *entry = &config->entries[i];
        char syntax[MAX_SYNTAX];
        if (flags & UCS_CONFIG_PRINT_DOC)
            fprintf(stream, "\n# %s\n# Syntax: %s\n", entry->setting->help,
                    describe_syntax(entry->setting, syntax));

        bool commented = (flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT) &&
                         !strcmp(entry->text, entry->setting->default_text);
        fprintf(stream, "%sUCX_%s=", commented ? "# " : "", entry->setting->name);
        for (const char *position = entry->text; *position; position++)
            fputc(iscntrl((unsigned char)*position) ? '?' : *position, stream);
        fputc('\n', stream);
    }
}
