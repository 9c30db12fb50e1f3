/* The shared-memory transport, between processes of one user on one host. */
#pragma once

#include <uct/tl/conn.h>

extern const uct_tl_t uct_sm_tl;
