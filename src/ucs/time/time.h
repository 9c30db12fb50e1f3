/* A monotonic clock in nanoseconds. */
#pragma once

#include <ucs/sys/base.h>

#include <time.h>

constexpr uint64_t UCS_USEC = 1000;
constexpr uint64_t UCS_MSEC = 1000 * UCS_USEC;
constexpr uint64_t UCS_SEC = 1000 * UCS_MSEC;
constexpr uint64_t UCS_TIME_NEVER = UINT64_MAX;

static inline uint64_t ucs_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UCS_SEC + now.tv_nsec;
}
