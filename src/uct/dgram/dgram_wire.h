/* The wire format of the reliability layer. Each datagram starts with a header.
 *
 * HELLO, FRAMES and FIN are packets: they have a sequence number, are retransmitted until
 * acknowledged, and are read in order. Every transmission also has a unique tx_seq, which the peer
 * returns as ack_tx_seq. So a packet is lost if an ACK covers its last tx_seq and omits it. */
#pragma once

#include <uct/cm/hello.h>

constexpr uint32_t DGRAM_WINDOW = 1024; /* how far `sequence` may be ahead of the peer's `next` */
constexpr size_t DGRAM_MIN_SIZE = 256;
constexpr size_t DGRAM_MAX_SIZE = 65472;
constexpr size_t DGRAM_MAX_FRAME = 64 * UCS_KIB + 256;
constexpr size_t DGRAM_MAX_RETURN_ADDRESS = 36;

typedef enum : uint8_t {
    DGRAM_HELLO,  /* the initiator's first packet: a uct_hello_t, and a prefix of its address */
    DGRAM_FRAMES, /* fragments, each padded to UCT_DATA_UNIT */
    DGRAM_FIN,    /* the last packet of a closed connection */
    DGRAM_ACK,    /* a SACK bitmap of 64-bit words: bit i is set if packet `next` + i is queued */
    DGRAM_RESET   /* the connection does not exist at the sender */
} dgram_type_t;

constexpr uint8_t DGRAM_ACK_NOW = 1;
constexpr uint8_t DGRAM_NO_REPLY_YET = 2; /* so the initiator's HELLO may still be in flight */

typedef struct {
    uint64_t conn_id; /* at the receiver; random, and odd at the acceptor */
    uint32_t sequence;
    uint32_t next; /* all earlier packets have been read */
    uint32_t tx_seq;
    uint32_t ack_tx_seq; /* the highest tx_seq received */
    uint16_t rwnd;       /* the receive window in KiB, as dgram_get_packet_cost counts */
    uint16_t max_size;   /* of a datagram on this path, as the sender measures it */
    dgram_type_t type;
    uint8_t flags;
    uint16_t unused;
} dgram_header_t;

/* Followed by `length` bytes of a frame. The frame's other fragments begin the next packets. */
typedef struct {
    uint64_t imm;
    uint32_t frame_length;
    uint16_t length;
    uint8_t type, unused;
} dgram_fragment_t;

static_assert(sizeof(dgram_header_t) == 32 && sizeof(dgram_fragment_t) == UCT_DATA_UNIT);
static_assert(sizeof(dgram_header_t) + DGRAM_WINDOW / 8 <= DGRAM_MIN_SIZE, "an ACK fits any path");

/* For sequence and transmission numbers, which wrap. */
static inline bool dgram_is_before(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b) < 0;
}
