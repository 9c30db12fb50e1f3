/* The syntax of settings' values. */
#include <ucs/config/config.h>
#include <ucs/time/time.h>

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>

typedef struct {
    const char *names;
    uint64_t factor;
} unit_t;

bool ucs_get_next_word(const char **list, const char *separators, char word[UCS_MAX_WORD])
{
    *list += strspn(*list, separators);
    size_t length = strcspn(*list, separators);
    *(char *)mempcpy(word, *list, ucs_min(length, UCS_MAX_WORD - 1)) = '\0';
    *list += length;
    return length > 0;
}

static bool is_one_of(const char *pattern, const char *names, int flags)
{
    char name[UCS_MAX_WORD];
    while (ucs_get_next_word(&names, " ", name)) {
        if (flags ? fnmatch(pattern, name, flags) == 0 : strcasecmp(pattern, name) == 0)
            return true;
    }
    return false;
}

bool ucs_list_setting_allows(const char *list, const char *names)
{
    char item[UCS_MAX_WORD];
    bool inverted = *list == '^';

    for (list += inverted; ucs_get_next_word(&list, ", \t", item);) {
        if (!strcasecmp(item, "all") || is_one_of(item + (*item == '\\'), names, FNM_CASEFOLD))
            return !inverted;
    }
    return inverted;
}

static bool parse_text(const ucs_setting_t *, const char *text, void *value)
{
    *(const char **)value = text;
    return true;
}

static bool parse_list(const ucs_setting_t *setting, const char *text, void *value)
{
    return *text && !strchr(text + 1, '^') && parse_text(setting, text, value);
}

static bool parse_bool(const ucs_setting_t *, const char *text, void *value)
{
    bool is_true = is_one_of(text, "y yes on true 1", 0);
    *(bool *)value = is_true;
    return is_true || is_one_of(text, "n no off false 0", 0);
}

static bool parse_choice(const ucs_setting_t *setting, const char *text, void *value)
{
    for (unsigned i = 0; setting->choices[i]; i++) {
        if (!strcasecmp(text, setting->choices[i])) {
            *(unsigned *)value = i;
            return true;
        }
    }
    return false;
}

/* strtod is unsuitable, because it follows the program's locale. */
static bool parse_quantity(const char *text, const unit_t *units, uint64_t *value)
{
    if (is_one_of(text, "inf auto", 0)) {
        *value = tolower((unsigned char)*text) == 'i' ? UCS_SETTING_INF : UCS_SETTING_AUTO;
        return true;
    }

    long double amount = 0, divisor = 1;
    if (!isdigit((unsigned char)text[*text == '.']))
        return false;
    for (; isdigit((unsigned char)*text); text++)
        amount = 10 * amount + (*text - '0');
    for (text += *text == '.'; isdigit((unsigned char)*text); text++) {
        amount = 10 * amount + (*text - '0');
        divisor *= 10;
    }

    text += strspn(text, " \t");
    while (*text && units->names && !is_one_of(text, units->names, 0))
        units++;
    amount = amount * units->factor / divisor;
    if (!units->names || !(amount < (long double)UCS_BIT(63)))
        return false;
    *value = (uint64_t)amount;
    return true;
}

static bool parse_number(const ucs_setting_t *, const char *text, void *value)
{
    static const unit_t none[] = {{"", 1}, {}};
    char *end;

    if (strncasecmp(text, "0x", 2) != 0)
        return !strchr(text, '.') && parse_quantity(text, none, value);
    errno = 0;
    *(uint64_t *)value = strtoul(text, &end, 16);
    return !*end && !errno;
}

static bool parse_size(const ucs_setting_t *, const char *text, void *value)
{
    static const unit_t units[] = {{"b byte bytes", 1},       {"k kb kib", UCS_BIT(10)},
                                   {"m mb mib", UCS_BIT(20)}, {"g gb gib", UCS_BIT(30)},
                                   {"t tb tib", UCS_BIT(40)}, {}};
    return parse_quantity(text, units, value);
}

static bool parse_time(const ucs_setting_t *, const char *text, void *value)
{
    static const unit_t units[] = {{"s sec", UCS_SEC},
                                   {"ms msec", UCS_MSEC},
                                   {"us usec", UCS_USEC},
                                   {"ns nsec", 1},
                                   {"m min", 60 * UCS_SEC},
                                   {"h", 3600 * UCS_SEC},
                                   {}};
    return parse_quantity(text, units, value);
}

static bool parse_size_pair(const ucs_setting_t *setting, const char *text, void *value)
{
    ucs_size_pair_t *pair = value;
    char item[UCS_MAX_WORD];
    bool has_items = false;

    if (!strchr(text, ':'))
        return parse_size(setting, text, &pair->intra) && parse_size(setting, text, &pair->inter);

    *pair = (ucs_size_pair_t){.intra = UCS_SETTING_AUTO, .inter = UCS_SETTING_AUTO};
    for (; ucs_get_next_word(&text, ",", item); has_items = true) {
        char scope[UCS_MAX_WORD], size[UCS_MAX_WORD];
        if (sscanf(item, " %127[^: ] : %127[^\n]", scope, size) != 2 ||
            !is_one_of(scope, "intra inter", 0))
            return false;
        for (size_t end = strlen(size); end > 0 && isspace((unsigned char)size[end - 1]);)
            size[--end] = '\0';
        if (!parse_size(setting, size, strcasecmp(scope, "intra") ? &pair->inter : &pair->intra))
            return false;
    }
    return has_items;
}

static bool parse_port(const char **text, unsigned *port)
{
    char *end;
    *text += strspn(*text, " ");
    unsigned long number = strtoul(*text, &end, 10);
    bool valid = isdigit((unsigned char)**text) && number <= UINT16_MAX;
    *port = (unsigned)number;
    *text = end + strspn(end, " ");
    return valid;
}

static bool parse_port_range(const ucs_setting_t *, const char *text, void *value)
{
    ucs_port_range_t *range = value;

    if (!parse_port(&text, &range->first))
        return false;
    range->last = range->first;
    if (*text == '-') {
        text++;
        if (!parse_port(&text, &range->last))
            return false;
    }
    return !*text && range->first <= range->last;
}

const ucs_setting_type_t ucs_type_text = {.syntax = "text", .parse = parse_text};
const ucs_setting_type_t ucs_type_list = {
    .syntax = "all, or names separated by commas, with one leading ^ to exclude them",
    .parse = parse_list};
const ucs_setting_type_t ucs_type_bool = {.syntax = "y or n", .parse = parse_bool};
const ucs_setting_type_t ucs_type_choice = {.syntax = "one of", .parse = parse_choice};
const ucs_setting_type_t ucs_type_number = {.syntax = "a whole number, or auto",
                                            .parse = parse_number};
const ucs_setting_type_t ucs_type_size = {
    .syntax = "a size such as 512, 64k, 2m or 1g; or inf or auto", .parse = parse_size};
const ucs_setting_type_t ucs_type_time = {
    .syntax = "a time such as 500ms, 20s or 2m; or inf or auto", .parse = parse_time};
const ucs_setting_type_t ucs_type_size_pair = {
    .syntax = "a size such as 512, 64k or 2m; inf; auto; or intra:SIZE,inter:SIZE",
    .parse = parse_size_pair};
const ucs_setting_type_t ucs_type_port_range = {
    .syntax = "a port, or a range such as 20000-20100; 0 lets the system choose",
    .parse = parse_port_range};
