/* The transport from a worker to itself. */
#pragma once

#include <uct/tl/conn.h>

extern const uct_tl_t uct_self_tl;
