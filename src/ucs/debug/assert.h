/* Checks of the library's own invariants. Input from a user or a peer gets an error instead. */
#pragma once

#include <ucs/sys/base.h>

#include <assert.h>

/* Evaluates `condition` only in a build with --enable-debug, and aborts if it is false. */
#define ucs_assert(condition) (UCS_DEBUG_BUILD ? assert(condition) : (void)0)
