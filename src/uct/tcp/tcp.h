/* Frames over TCP, for IPv4 and IPv6. */
#pragma once

#include <uct/tl/conn.h>

extern const uct_tl_t uct_tcp_tl;
