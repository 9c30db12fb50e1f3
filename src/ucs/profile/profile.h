/* Named timing scopes. While profiling is on, operations take their instrumented slow paths. */
#pragma once

#include <ucs/time/time.h>

constexpr unsigned UCS_PROFILE_SUMMARY = 1;
constexpr unsigned UCS_PROFILE_TRACE = 2;

extern UCS_HIDDEN unsigned ucs_profile_modes;

/* The first call that names a mode turns profiling on for the life of the process. */
ucs_status_t ucs_profile_configure(unsigned modes, const char *file_pattern);
void ucs_profile_record(const char *name, uint64_t start, size_t bytes);

/* Writes what was recorded and turns profiling off. It runs at exit. */
void ucs_profile_write(void);

static inline uint64_t ucs_profile_begin(void)
{
    return ucs_unlikely(ucs_profile_modes) ? ucs_now() : 0;
}

/* `name` is a string literal that needs no escaping in JSON. */
static inline void ucs_profile_end(const char *name, uint64_t start, size_t bytes)
{
    if (ucs_unlikely(start))
        ucs_profile_record(name, start, bytes);
}
