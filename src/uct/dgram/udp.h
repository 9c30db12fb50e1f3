/* Datagrams over one UDP socket, for IPv4 and IPv6. */
#pragma once

#include <uct/tl/conn.h>

extern const uct_tl_t uct_udp_tl;
