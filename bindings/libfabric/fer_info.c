/* fi_getinfo: the provider's attributes, and matching them against hints. */
#include "fer_provider.h"

#include <strings.h>

constexpr uint64_t RMA_CAPS = FI_RMA | FI_ATOMIC;
constexpr uint64_t FAMILY_CAPS = FI_MSG | FI_TAGGED | RMA_CAPS;
constexpr uint64_t MESSAGE_MODIFIERS = FI_SEND | FI_RECV;
constexpr uint64_t RMA_MODIFIERS = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr uint64_t DOMAIN_CAPS = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr uint64_t TX_CAPS = FAMILY_CAPS | FI_HMEM | FI_SEND | FI_READ | FI_WRITE;
constexpr uint64_t RX_CAPS = FAMILY_CAPS | FI_HMEM | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE |
                             FI_DIRECTED_RECV | FI_SOURCE | FI_MULTI_RECV;
constexpr uint64_t ALL_CAPS = TX_CAPS | RX_CAPS | DOMAIN_CAPS;

constexpr uint64_t MESSAGE_ORDER = FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW |
                                   FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
constexpr int MR_MODE = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;
constexpr uint64_t MAX_MESSAGE_SIZE = (1ULL << 48) - 1;
constexpr uint64_t TAG_FORMAT = 0x5555555555555555ULL; /* 1-bit fields */

constexpr size_t MAX_OBJECT_COUNT = 1 << 20;
constexpr size_t MAX_ORDERED_SIZE = FER_MAX_ATOMIC_COUNT * sizeof(uint64_t);

/* Returns `condition`. If it is false, logs `attribute` at FI_LOG_LEVEL=info. */
static bool check_hint(bool condition, const char *attribute)
{
    if (!condition)
        FI_INFO(&fer_provider, FI_LOG_CORE, "unsupported hint: %s\n", attribute);
    return condition;
}

static bool matches_provider_name(const char *name)
{
    return !name || strcasecmp(name, fer_provider.name) == 0;
}

static bool match_tx_hints(const struct fi_tx_attr *hint, const struct fi_tx_attr *supported)
{
    return check_hint(!(hint->caps & ~ALL_CAPS) && !(hint->op_flags & ~FER_TX_FLAGS), "tx flags") &&
           check_hint(!(hint->msg_order & ~MESSAGE_ORDER) && !hint->comp_order, "tx order") &&
           check_hint(hint->inject_size <= supported->inject_size &&
                          hint->size <= supported->size &&
                          hint->iov_limit <= supported->iov_limit &&
                          hint->rma_iov_limit <= supported->rma_iov_limit,
                      "tx sizes");
}

static bool match_rx_hints(const struct fi_rx_attr *hint, const struct fi_rx_attr *supported)
{
    return check_hint(!(hint->caps & ~ALL_CAPS) && !(hint->op_flags & ~FER_RX_FLAGS), "rx flags") &&
           check_hint(!(hint->msg_order & ~MESSAGE_ORDER) && !hint->comp_order, "rx order") &&
           check_hint(hint->size <= supported->size && hint->iov_limit <= supported->iov_limit,
                      "rx sizes");
}

static bool match_ep_hints(const struct fi_ep_attr *hint, const struct fi_ep_attr *supported)
{
    return check_hint(hint->type == FI_EP_UNSPEC || hint->type == FI_EP_RDM, "ep_attr->type") &&
           check_hint(!hint->protocol || hint->protocol == supported->protocol,
                      "ep_attr->protocol") &&
           check_hint(hint->max_msg_size <= supported->max_msg_size &&
                          hint->max_order_raw_size <= MAX_ORDERED_SIZE &&
                          hint->max_order_war_size <= MAX_ORDERED_SIZE &&
                          hint->max_order_waw_size <= MAX_ORDERED_SIZE,
                      "endpoint sizes") &&
           check_hint(!(hint->mem_tag_format & FER_UNTAGGED),
                      "mem_tag_format; tags have 63 bits") &&
           check_hint(hint->tx_ctx_cnt <= 1 && hint->rx_ctx_cnt <= 1, "context counts") &&
           check_hint(!hint->auth_key_size, "auth_key");
}

static bool match_domain_hints(uint32_t version, const struct fi_domain_attr *hint,
                               const struct fi_domain_attr *supported)
{
    return check_hint(FI_VERSION_LT(version, FI_VERSION(2, 0)) ||
                          !((const fer_domain_attr_2_0_t *)hint)->max_group_id,
                      "max_group_id") &&
           check_hint(matches_provider_name(hint->name), "domain_attr->name") &&
           check_hint(!(hint->caps & ~DOMAIN_CAPS), "domain caps") &&
           check_hint(hint->cq_data_size <= supported->cq_data_size &&
                          hint->mr_iov_limit <= supported->mr_iov_limit &&
                          hint->cq_cnt <= MAX_OBJECT_COUNT && hint->ep_cnt <= MAX_OBJECT_COUNT &&
                          hint->cntr_cnt <= MAX_OBJECT_COUNT && hint->mr_cnt <= MAX_OBJECT_COUNT,
                      "domain sizes") &&
           check_hint(hint->max_ep_tx_ctx <= 1 && hint->max_ep_rx_ctx <= 1 &&
                          !hint->max_ep_stx_ctx && !hint->max_ep_srx_ctx,
                      "context counts") &&
           check_hint(!hint->auth_key_size, "auth_key");
}

static bool match_hints(uint32_t version, const struct fi_info *hints,
                        const struct fi_info *supported)
{
    return check_hint(!(hints->caps & ~ALL_CAPS), "caps") &&
           check_hint(!(hints->caps & FI_HMEM) || !hints->domain_attr ||
                          (hints->domain_attr->mr_mode & FI_MR_HMEM),
                      "mr_mode; GPU memory needs FI_MR_HMEM") &&
           check_hint(hints->addr_format == FI_FORMAT_UNSPEC, "addr_format") &&
           (!hints->tx_attr || match_tx_hints(hints->tx_attr, supported->tx_attr)) &&
           (!hints->rx_attr || match_rx_hints(hints->rx_attr, supported->rx_attr)) &&
           (!hints->ep_attr || match_ep_hints(hints->ep_attr, supported->ep_attr)) &&
           (!hints->domain_attr ||
            match_domain_hints(version, hints->domain_attr, supported->domain_attr)) &&
           (!hints->fabric_attr ||
            check_hint(matches_provider_name(hints->fabric_attr->name), "fabric_attr->name"));
}

/* Returns the mr_mode for remote access that `hints` permit, or 0 if there is none. */
static int select_mr_mode(uint32_t version, const struct fi_info *hints)
{
    bool is_before_1_5 = FI_VERSION_LT(version, FI_VERSION(1, 5));

    if (!hints || !hints->domain_attr)
        return is_before_1_5 ? FER_MR_BASIC : MR_MODE;
    int mode = hints->domain_attr->mr_mode;
    if (mode == FER_MR_BASIC || (is_before_1_5 && mode == 0))
        return FER_MR_BASIC;
    return !is_before_1_5 && (mode & MR_MODE) == MR_MODE ? MR_MODE : 0;
}

/* Returns only the `requested` primary capabilities, with all modifiers unless `requested` has
 * some. */
static uint64_t select_caps(uint64_t requested, bool allows_rma)
{
    uint64_t caps = requested | DOMAIN_CAPS;

    if (!(caps & FAMILY_CAPS))
        caps |= FI_MSG | FI_TAGGED | (allows_rma ? RMA_CAPS : 0);
    if ((caps & (FI_MSG | FI_TAGGED)) && !(caps & MESSAGE_MODIFIERS))
        caps |= MESSAGE_MODIFIERS;
    if ((caps & RMA_CAPS) && !(caps & RMA_MODIFIERS))
        caps |= RMA_MODIFIERS;
    return caps | ((caps & FI_RECV) ? FI_MULTI_RECV : 0);
}

static void apply_hints(struct fi_info *info, const struct fi_info *hints)
{
    const struct fi_domain_attr *domain = hints->domain_attr;

    if (hints->tx_attr)
        info->tx_attr->op_flags = hints->tx_attr->op_flags;
    if (hints->rx_attr)
        info->rx_attr->op_flags = hints->rx_attr->op_flags;
    if (hints->ep_attr && hints->ep_attr->mem_tag_format)
        info->ep_attr->mem_tag_format = hints->ep_attr->mem_tag_format;
    if (hints->dest_addr && hints->dest_addrlen == info->src_addrlen) {
        info->dest_addr = hints->dest_addr;
        info->dest_addrlen = hints->dest_addrlen;
    }
    if (domain && domain->threading)
        info->domain_attr->threading = domain->threading;
    if (domain && domain->control_progress)
        info->domain_attr->control_progress = domain->control_progress;
    if (domain && domain->data_progress)
        info->domain_attr->data_progress = domain->data_progress;
    if (domain && domain->av_type)
        info->domain_attr->av_type = domain->av_type;
}

int fer_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                const struct fi_info *hints, struct fi_info **info_p)
{
    int mr_mode = select_mr_mode(version, hints);
    uint64_t caps = hints ? select_caps(hints->caps, mr_mode != 0) : ALL_CAPS & ~FI_HMEM;
    ucpx_lib_attr_t lib_attr = {.field_mask = UCPX_LIB_ATTR_FIELD_MAX_INJECT};

    ucpx_lib_query(&lib_attr);
    struct fi_info info = {
        .caps = caps,
        .src_addrlen = fer_get_name_size(),
        .src_addr = (char[FER_MAX_NAME_SIZE]){}, /* wildcard: each endpoint generates its name */
        .tx_attr = &(struct fi_tx_attr){.caps = caps & TX_CAPS,
                                        .msg_order = MESSAGE_ORDER,
                                        .inject_size = lib_attr.max_inject,
                                        .size = FER_QUEUE_SIZE,
                                        .iov_limit = FER_IOV_LIMIT,
                                        .rma_iov_limit = 1},
        .rx_attr = &(struct fi_rx_attr){.caps = caps & RX_CAPS,
                                        .msg_order = MESSAGE_ORDER,
                                        .size = FER_QUEUE_SIZE,
                                        .iov_limit = FER_IOV_LIMIT},
        .ep_attr = &(struct fi_ep_attr){.type = FI_EP_RDM,
                                        .protocol = FER_PROV_SPECIFIC | 0x466572, /* "Fer" */
                                        .protocol_version = 1,
                                        .max_msg_size = MAX_MESSAGE_SIZE,
                                        .max_order_raw_size = MAX_ORDERED_SIZE,
                                        .max_order_war_size = MAX_ORDERED_SIZE,
                                        .max_order_waw_size = MAX_ORDERED_SIZE,
                                        .mem_tag_format = TAG_FORMAT,
                                        .tx_ctx_cnt = 1,
                                        .rx_ctx_cnt = 1},
        .domain_attr = &(struct fi_domain_attr){.name = (char *)fer_provider.name,
                                                .threading = FI_THREAD_SAFE,
                                                .control_progress = FI_PROGRESS_AUTO,
                                                .data_progress = FI_PROGRESS_MANUAL,
                                                .resource_mgmt = FI_RM_ENABLED,
                                                .av_type = FI_AV_TABLE,
                                                .mr_mode = ((caps & RMA_CAPS) ? mr_mode : 0) |
                                                           ((caps & FI_HMEM) ? FI_MR_HMEM : 0),
                                                .mr_key_size = sizeof(uint64_t),
                                                .cq_data_size = sizeof(uint64_t),
                                                .cq_cnt = MAX_OBJECT_COUNT,
                                                .ep_cnt = MAX_OBJECT_COUNT,
                                                .tx_ctx_cnt = MAX_OBJECT_COUNT,
                                                .rx_ctx_cnt = MAX_OBJECT_COUNT,
                                                .max_ep_tx_ctx = 1,
                                                .max_ep_rx_ctx = 1,
                                                .cntr_cnt = MAX_OBJECT_COUNT,
                                                .mr_iov_limit = 1,
                                                .caps = DOMAIN_CAPS,
                                                .mr_cnt = MAX_OBJECT_COUNT},
        .fabric_attr = &(struct fi_fabric_attr){.name = (char *)fer_provider.name}};

    if (!info.src_addrlen)
        return -FI_EINVAL;
    if (!check_hint(!(node || service) || (flags & FI_SOURCE),
                    "node and service; peers are named by fi_getname") ||
        !check_hint(mr_mode || !(caps & RMA_CAPS),
                    "mr_mode; remote access needs FI_MR_VIRT_ADDR and FI_MR_PROV_KEY") ||
        (hints && !match_hints(version, hints, &info)))
        return -FI_ENODATA;
    if (hints)
        apply_hints(&info, hints);
    if (mr_mode == FER_MR_BASIC) /* FI_MR_BASIC cannot express that no registration is needed */
        info.domain_attr->mr_mode = FER_MR_BASIC;
    return (*info_p = fi_dupinfo(&info)) ? 0 : -FI_ENOMEM;
}
