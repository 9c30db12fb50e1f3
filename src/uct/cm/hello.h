/* The first bytes on a connection, which prove that the initiator has the acceptor's address. */
#pragma once

#include <ucs/sys/socket.h>
#include <uct/tl/conn.h>

/* An accepted connection is dropped if its hello is incomplete after this time. */
constexpr uint64_t UCT_HELLO_TIMEOUT = 5 * UCS_SEC;

typedef struct {
    uint32_t magic, version;
    uct_identity_t initiator; /* initiator.token is the acceptor's token */
} uct_hello_t;

static_assert(sizeof(uct_hello_t) == 88, "wire format");

/* Has a random id and token, and this process's name. */
uct_identity_t uct_identity_new(bool may_sleep);

uct_hello_t uct_hello_make(const uct_tl_iface_t *iface, const uct_identity_t *peer);

/* Returns whether `hello` is valid for `iface`, and if so sets *peer. */
bool uct_hello_check(const uct_tl_iface_t *iface, const uct_hello_t *hello, uct_identity_t *peer);
