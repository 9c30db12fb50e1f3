/* Parses a send WQE, and rejects all that an HCA is not required to accept. */
#include "model.h"

constexpr int KNOWN_FLAGS = 0xee;
constexpr int OPMOD_32_BITS = 8;
constexpr int OPMOD_64_BITS = 9;
constexpr int AV_HAS_GRH = 1 << 30;

typedef struct {
    const uint8_t *position, *end;
} reader_t;

/* Copies a fetched WQE out of the ring, and reads the fields that even a flush needs. */
void wqe_load(const qp_t *qp, uint16_t index, wqe_t *wqe)
{
    const sq_t *sq = &qp->sq;
    const struct mlx5_wqe_ctrl_seg *control =
        (const void *)(sq->copy + (size_t)(index % sq->size) * WQEBB_SIZE);

    memset(wqe, 0, offsetof(wqe_t, data));
    wqe->index = index;
    wqe->opcode = be32toh(control->opmod_idx_opcode);
    wqe->segments = be32toh(control->qpn_ds) % MAX_SEGMENTS;
    wqe->flags = control->fm_ce_se;
    wqe->immediate = control->imm;
    wqe->blocks = MIN(howmany(MAX(wqe->segments, 1) * SEGMENT_SIZE, WQEBB_SIZE),
                      (uint16_t)(sq->fetched - index));
    for (size_t i = 0; i < wqe->blocks; i++)
        memcpy(wqe->raw + i * WQEBB_SIZE, sq->copy + (index + i) % sq->size * WQEBB_SIZE,
               WQEBB_SIZE);
}

/* Returns nullptr if fewer than `length` bytes remain in the WQE. */
static const void *read_segments(reader_t *reader, size_t length)
{
    const uint8_t *start = reader->position;

    if (roundup(length, SEGMENT_SIZE) > (size_t)(reader->end - start))
        return nullptr;
    reader->position += roundup(length, SEGMENT_SIZE);
    return start;
}

/* Each parse function returns a description of the error, or nullptr. */
static const char *parse_control(const qp_t *qp, const wqe_t *wqe, reader_t *reader)
{
    const struct mlx5_wqe_ctrl_seg *control = read_segments(reader, sizeof(*control));

    if (!control)
        return "the DS field is zero";
    if ((uint16_t)(be32toh(control->opmod_idx_opcode) >> 8) != wqe->index)
        return "wqe_index differs from the ring position";
    if (be32toh(control->qpn_ds) >> 8 != qp->super.id)
        return "the QP number is of another queue pair";
    if (wqe->segments * SEGMENT_SIZE > wqe->blocks * WQEBB_SIZE)
        return "the WQE extends past the doorbell record";
    if ((uint8_t)be32toh(control->qpn_ds) != wqe->segments || control->signature ||
        control->dci_stream_channel_id || wqe->flags & ~KNOWN_FLAGS)
        return "reserved bits of the control segment are set";
    return nullptr;
}

static const char *parse_address_vector(wqe_t *wqe, reader_t *reader)
{
    const struct mlx5_wqe_av *av = read_segments(reader, sizeof(*av));

    if (!av || !(be32toh(av->dqp_dct) & MLX5_EXTENDED_UD_AV))
        return "missing full address vector";

    uint32_t route = be32toh(av->grh_gid_fl);
    wqe->dest_qp_num = be32toh(av->dqp_dct) & 0xffffff;
    wqe->qkey = be32toh(av->key.qkey.qkey);
    wqe->path = (path_t){.dlid = be16toh(av->rlid),
                         .sl = av->stat_rate_sl & 0xf,
                         .is_global = model.roce || route & AV_HAS_GRH,
                         .sgid_index = route >> 20 & 0xff,
                         .hop_limit = av->hop_limit,
                         .traffic_class = av->tclass};
    memcpy(wqe->path.dgid, av->rgid, sizeof(av->rgid));
    return nullptr;
}

static const char *parse_remote_address(wqe_t *wqe, reader_t *reader)
{
    const struct mlx5_wqe_raddr_seg *segment = read_segments(reader, sizeof(*segment));

    if (!segment)
        return "missing remote address";
    wqe->remote_address = be64toh(segment->raddr);
    wqe->rkey = be32toh(segment->rkey);
    return segment->reserved ? "the reserved word of the remote address is set" : nullptr;
}

static uint64_t read_operand(const void *operands, unsigned size, unsigned index)
{
    return size == 4 ? be32toh(((const uint32_t *)operands)[index])
                     : be64toh(((const uint64_t *)operands)[index]);
}

/* A standard atomic is stored as the equivalent masked atomic. */
static const char *parse_atomic(wqe_t *wqe, reader_t *reader, unsigned size)
{
    bool has_masks = wqe->opcode == MLX5_OPCODE_ATOMIC_MASKED_CS;
    const void *operands = read_segments(reader, (size_t)size * (has_masks ? 4 : 2));

    if (!operands)
        return "missing operands";
    wqe->atomic.size = size;
    wqe->atomic.value = read_operand(operands, size, 0);
    if (wqe->opcode == MLX5_OPCODE_ATOMIC_MASKED_FA) {
        wqe->atomic.mask = read_operand(operands, size, 1);
    } else if (wqe->opcode != MLX5_OPCODE_ATOMIC_FA) {
        wqe->atomic.compare = read_operand(operands, size, 1);
        wqe->atomic.mask = has_masks ? read_operand(operands, size, 2) : UINT64_MAX;
        wqe->atomic.compare_mask = has_masks ? read_operand(operands, size, 3) : UINT64_MAX;
    }
    return wqe->remote_address % size ? "the remote address is not aligned" : nullptr;
}

static const char *parse_data(wqe_t *wqe, reader_t *reader, bool may_be_inline)
{
    while (reader->position < reader->end) {
        const struct mlx5_wqe_data_seg *segment = (const void *)reader->position;
        uint32_t length = be32toh(segment->byte_count) & ~MLX5_INLINE_SEG;
        bool is_inline = be32toh(segment->byte_count) & MLX5_INLINE_SEG;
        wqe_data_t *data = &wqe->data[wqe->count++];

        if (is_inline && !may_be_inline)
            return "an inline segment cannot receive a response";
        if (!is_inline && length == 0)
            return "a data segment has length 0, which means 2 GiB";
        if (!read_segments(reader,
                           is_inline ? sizeof(segment->byte_count) + length : sizeof(*segment)))
            return "inline data extends past the WQE size";
        *data = (wqe_data_t){.bytes = is_inline ? (const uint8_t *)&segment->lkey : nullptr,
                             .address = be64toh(segment->addr),
                             .length = length,
                             .lkey = be32toh(segment->lkey)};
        wqe->length += length;
    }
    return nullptr;
}

static const char *parse_atomic_request(wqe_t *wqe, reader_t *reader, unsigned size)
{
    const char *error_text = parse_remote_address(wqe, reader)
                              ?: parse_atomic(wqe, reader, size)
                                     ?: parse_data(wqe, reader, false);

    if (!error_text && (wqe->count != 1 || wqe->length != size))
        return "an atomic needs one response buffer of the operand size";
    return error_text;
}

static const char *parse_request(const qp_t *qp, wqe_t *wqe, reader_t *reader)
{
    uint8_t opmod = wqe->raw[0];
    bool is_send = wqe->opcode == MLX5_OPCODE_SEND || wqe->opcode == MLX5_OPCODE_SEND_IMM;
    bool is_masked =
        wqe->opcode == MLX5_OPCODE_ATOMIC_MASKED_CS || wqe->opcode == MLX5_OPCODE_ATOMIC_MASKED_FA;

    if (is_masked ? opmod != OPMOD_32_BITS && opmod != OPMOD_64_BITS : opmod != 0)
        return "the opcode does not take that modifier";
    if (wqe->opcode == MLX5_OPCODE_NOP)
        return nullptr;
    if (qp->type == IBV_QPT_UD)
        return is_send ? parse_address_vector(wqe, reader) ?: parse_data(wqe, reader, true)
                       : "a datagram queue pair can only send";

    switch (wqe->opcode) {
    case MLX5_OPCODE_SEND:
    case MLX5_OPCODE_SEND_IMM:
        return parse_data(wqe, reader, true);
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_WRITE_IMM:
    case MLX5_OPCODE_RDMA_READ:
        return parse_remote_address(wqe, reader)
                   ?: parse_data(wqe, reader, wqe->opcode != MLX5_OPCODE_RDMA_READ);
    case MLX5_OPCODE_ATOMIC_CS:
    case MLX5_OPCODE_ATOMIC_FA:
    case MLX5_OPCODE_ATOMIC_MASKED_CS:
    case MLX5_OPCODE_ATOMIC_MASKED_FA:
        return parse_atomic_request(wqe, reader, opmod == OPMOD_32_BITS ? 4 : 8);
    default:
        return "the opcode is unknown";
    }
}

bool wqe_parse(const qp_t *qp, wqe_t *wqe)
{
    reader_t reader = {.position = wqe->raw,
                       .end = wqe->raw + (size_t)wqe->segments * SEGMENT_SIZE};
    const char *error_text = parse_control(qp, wqe, &reader) ?: parse_request(qp, wqe, &reader);
    const uint64_t *words = (const uint64_t *)wqe->raw;

    if (!error_text && wqe->length > (qp->type == IBV_QPT_UD ? PORT_MTU : model.max_message))
        error_text = "the message is longer than the port allows";
    if (error_text)
        report_violation(&qp->super, "malformed WQE %u: %s (%016lx %016lx  %016lx %016lx ...)",
                         wqe->index, error_text, be64toh(words[0]), be64toh(words[1]),
                         be64toh(words[2]), be64toh(words[3]));
    return !error_text;
}
