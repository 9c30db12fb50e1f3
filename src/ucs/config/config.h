/* Typed settings, read from UCX_* variables. Each is declared once, in a group of settings. */
#pragma once

#include <ucs/config/types.h>
#include <ucs/sys/base.h>

#include <stdio.h>

/* The values of `inf` and `auto` in a number, a size or a time. */
constexpr uint64_t UCS_SETTING_INF = UINT64_MAX;
constexpr uint64_t UCS_SETTING_AUTO = UINT64_MAX - 1;

typedef struct ucs_setting ucs_setting_t;

typedef struct {
    const char *syntax; /* completes "expected ..." */
    /* The text is trimmed, and outlives the value. */
    bool (*parse)(const ucs_setting_t *setting, const char *text, void *value);
} ucs_setting_type_t;

struct ucs_setting {
    const char *name; /* without UCX_; nullptr ends a group */
    const ucs_setting_type_t *type;
    size_t offset; /* of the value in the group's struct */
    const char *default_text;
    const char *help;
    const char *const *choices; /* for ucs_type_choice; ends with nullptr */
};

typedef struct {
    const ucs_setting_t *settings;
    size_t size; /* of the struct */
} ucs_setting_group_t;

typedef struct {
    uint64_t intra, inter;
} ucs_size_pair_t;

typedef struct {
    unsigned first, last;
} ucs_port_range_t;

/* Each type, and the C type of its value. */
extern const ucs_setting_type_t ucs_type_text;       /* const char * */
extern const ucs_setting_type_t ucs_type_list;       /* const char *, for ucs_list_setting_allows */
extern const ucs_setting_type_t ucs_type_bool;       /* bool */
extern const ucs_setting_type_t ucs_type_choice;     /* unsigned, an index into the choices */
extern const ucs_setting_type_t ucs_type_number;     /* uint64_t */
extern const ucs_setting_type_t ucs_type_size;       /* uint64_t, in bytes */
extern const ucs_setting_type_t ucs_type_time;       /* uint64_t, in nanoseconds */
extern const ucs_setting_type_t ucs_type_size_pair;  /* ucs_size_pair_t */
extern const ucs_setting_type_t ucs_type_port_range; /* ucs_port_range_t */

/* Whether `list` matches any of the space-separated `names`. `list` is `all`, or comma-separated
 * names with optional wildcards such as `mlx5_[0-3]:1`; a leading ^ inverts the result. */
bool ucs_list_setting_allows(const char *list, const char *names);

constexpr size_t UCS_MAX_WORD = 128;

/* Copies the next item of `*list` to `word` and advances `*list`. Returns false at the end. */
bool ucs_get_next_word(const char **list, const char *separators, char word[UCS_MAX_WORD]);

/* The values of a number of groups. */
typedef struct ucs_config ucs_config_t;

/* Reads each setting from, in order of precedence: UCX_<prefix>_NAME, UCX_NAME, a line
 * `UCX_NAME=value` in `filename`, the default. `prefix` and `filename` may be nullptr. */
ucs_status_t ucs_config_read(const ucs_setting_group_t *const *groups, size_t group_count,
                             const char *prefix, const char *filename, ucs_config_t **config_p);
ucs_status_t ucs_config_clone(const ucs_config_t *config, ucs_config_t **clone_p);
void ucs_config_release(ucs_config_t *config);

/* Returns the struct that holds the values of `group`. */
const void *ucs_config_get_values(const ucs_config_t *config, const ucs_setting_group_t *group);

/* `name` is case-insensitive and may omit UCX_. If unknown: nullptr or UCS_ERR_NO_ELEM. */
const char *ucs_config_get(const ucs_config_t *config, const char *name);
ucs_status_t ucs_config_set(ucs_config_t *config, const char *name, const char *text);

/* Warns if the unknown `name` looks like a misspelt setting. Other names may be UCX's. */
void ucs_config_hint(const ucs_config_t *config, const char *name);

/* Calls ucs_config_hint for each unknown UCX_* variable, once per process. */
void ucs_config_hint_environment(const ucs_config_t *config);

void ucs_config_print(const ucs_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t flags);
