#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <uct/cm/hello.h>

#include <unistd.h>

constexpr uint32_t HELLO_MAGIC = 0x6c654846; /* "FHel" */

uct_identity_t uct_identity_new(bool may_sleep)
{
    uct_identity_t identity = {.id = ucs_random(), .token = ucs_random(), .may_sleep = may_sleep};
    snprintf(identity.name, sizeof(identity.name), "%.36s:%d", ucs_get_host_name(), getpid());
    return identity;
}

uct_hello_t uct_hello_make(const uct_tl_iface_t *iface, const uct_identity_t *peer)
{
    uct_hello_t hello = {
        .magic = HELLO_MAGIC, .version = UCT_WIRE_VERSION, .initiator = iface->params.self};
    hello.initiator.token = peer->token;
    hello.initiator.cm_id = peer->cm_id;
    hello.initiator.epoch = peer->epoch;
    hello.initiator.failed_epoch = peer->failed_epoch;
    return hello;
}

/* Any host can connect, so a rejection is logged at a level that is off by default. */
bool uct_hello_check(const uct_tl_iface_t *iface, const uct_hello_t *hello, uct_identity_t *peer)
{
    if (hello->magic == HELLO_MAGIC && hello->version != UCT_WIRE_VERSION) {
        ucs_diag("%s: dropped a connection with wire version %u, expected %u", iface->tl->name,
                 hello->version, UCT_WIRE_VERSION);
        return false;
    }
    if (hello->magic != HELLO_MAGIC || hello->initiator.token != iface->params.self.token) {
        ucs_diag("%s: dropped a connection that did not present this worker's token",
                 iface->tl->name);
        return false;
    }
    *peer = hello->initiator;
    peer->token = 0;
    peer->name[sizeof(peer->name) - 1] = '\0';
    return true;
}
