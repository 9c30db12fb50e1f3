/* The reports of ucx_info. */
#ifndef INFO_H
#define INFO_H

#include <stdint.h>

/* Prints the devices of `transport`, or all devices if `transport` is NULL. */
void info_print_devices(const char *transport);

typedef enum {
    INFO_PEER_SELF,
    INFO_PEER_INTRA,
    INFO_PEER_INTER
} info_peer_t;

typedef struct {
    bool context, worker, endpoint; /* the objects to print */
    uint64_t features;
    bool error_handling;
    info_peer_t peer;
    const char *transports; /* overrides UCX_TLS unless NULL */
} info_ucp_options_t;

void info_print_ucp(const info_ucp_options_t *options);

#endif
