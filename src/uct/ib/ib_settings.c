#include <uct/ib/ib_device.h>

static bool parse_up_to(const ucs_setting_t *setting, const char *text, void *value, uint64_t limit)
{
    const uint64_t *number = value;
    return ucs_type_number.parse(setting, text, value) &&
           (*number <= limit || *number == UCS_SETTING_AUTO);
}

static bool parse_nibble(const ucs_setting_t *setting, const char *text, void *value)
{
    return parse_up_to(setting, text, value, 15);
}

static bool parse_byte(const ucs_setting_t *setting, const char *text, void *value)
{
    return parse_up_to(setting, text, value, UINT8_MAX);
}

static const ucs_setting_type_t nibble = {.syntax = "a number from 0 to 15, or auto",
                                          .parse = parse_nibble};
static const ucs_setting_type_t byte = {.syntax = "a number from 0 to 255, or auto",
                                        .parse = parse_byte};

static const ucs_setting_t settings[] = {
    {.name = "IB_GID_INDEX",
     .type = &byte,
     .offset = offsetof(uct_ib_settings_t, gid_index),
     .default_text = "auto",
     .help =
         "The entry of the port's GID table to use. auto is 0 on InfiniBand; on RoCE it prefers "
         "version 2, and then IPv4."},
    {.name = "IB_SL",
     .type = &nibble,
     .offset = offsetof(uct_ib_settings_t, service_level),
     .default_text = "auto",
     .help = "The InfiniBand service level, or the RoCE priority. auto is 0."},
    {.name = "IB_TRAFFIC_CLASS",
     .type = &byte,
     .offset = offsetof(uct_ib_settings_t, traffic_class),
     .default_text = "auto",
     .help =
         "The traffic class of routed packets; on RoCE v2, their DSCP and ECN byte. auto is 106 on "
         "RoCE v2, and otherwise 0."},
    {.name = "IB_RX_QUEUE_LEN",
     .type = &ucs_type_number,
     .offset = offsetof(uct_ib_settings_t, rx_queue_length),
     .default_text = "1024",
     .help = "The number of 8 KiB receive buffers that all RC peers of a worker share. The device "
             "and `ulimit -l` may lower it."},
    {.name = "RC_TIMEOUT",
     .type = &ucs_type_time,
     .offset = offsetof(uct_ib_settings_t, ack_timeout),
     .default_text = "1s",
     .help = "How long the NIC waits for an ACK. After seven attempts, the peer is dead."},
    {.name = "RC_CONNECT_TIMEOUT",
     .type = &ucs_type_time,
     .offset = offsetof(uct_ib_settings_t, connect_timeout),
     .default_text = "inf",
     .help = "How long a peer may take to reply to an RC connection request. A reply needs a "
             "progress call, so a peer that makes none for longer is considered dead."},
    {.name = "RC_MLX5_MASKED_ATOMICS",
     .type = &ucs_type_bool,
     .offset = offsetof(uct_ib_settings_t, has_masked_atomics),
     .default_text = "n",
     .help = "Enables 32-bit atomics, and AND, OR, XOR and swap, in UCT on rc_mlx5. They are "
             "untested on hardware."},
    {}};

const ucs_setting_group_t uct_ib_settings = {.settings = settings,
                                             .size = sizeof(uct_ib_settings_t)};
