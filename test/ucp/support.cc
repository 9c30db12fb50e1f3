#include <ucp/support.h>

#include <algorithm>
#include <chrono>

namespace test
{

constexpr uint8_t BLANK = 0xa5;
constexpr size_t GUARD = 32;
constexpr unsigned SYNC_AM_ID = 65001, FILLER_AM_ID = 65002;

Mapping::Mapping(const Node &node, size_t length, void *address, unsigned prot)
    : context(node.context)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .address = address,
                                   .length = length,
                                   .flags = address ? 0 : unsigned{UCP_MEM_MAP_ALLOCATE},
                                   .prot = prot};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};

    if (prot != ~0U)
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
    require_ok(ucp_mem_map(context, &params, &handle), "ucp_mem_map");
    require_ok(ucp_mem_query(handle, &attr), "ucp_mem_query");
    data = static_cast<uint8_t *>(attr.address);
}

Mapping::~Mapping()
{
    unmap();
}

void Mapping::unmap()
{
    if (handle) {
        EXPECT_OK(ucp_mem_unmap(context, handle));
    }
    handle = nullptr;
}

Bytes Mapping::pack_key() const
{
    void *packed;
    size_t size;
    require_ok(ucp_memh_pack(handle, nullptr, &packed, &size), "ucp_memh_pack");
    Bytes bytes(static_cast<uint8_t *>(packed), static_cast<uint8_t *>(packed) + size);
    ucp_memh_buffer_release(packed, nullptr);
    return bytes;
}

uint64_t Mapping::get_address(size_t offset) const
{
    return reinterpret_cast<uintptr_t>(data) + offset;
}

Key unpack_key(ucp_ep_h ep, const Bytes &packed)
{
    ucp_rkey_h key;
    require_ok(ucp_ep_rkey_unpack(ep, packed.data(), &key), "ucp_ep_rkey_unpack");
    return {key, ucp_rkey_destroy};
}

Bytes make_blank(size_t length)
{
    Bytes bytes(length, BLANK);
    return bytes;
}

Buffer::Buffer(const Bytes &content, BufferKind kind, const Node *node)
    : count(content.size()), length(content.size())
{
    size_t size = length + 2 * GUARD + 1;
    if (kind == ALLOCATED)
        mapping = std::make_unique<Mapping>(*node, size);
    else
        storage.resize(size);
    data = mapping ? mapping->data : storage.data();
    memset(data, BLANK, size);
    pointer = data += GUARD + 1; // not aligned
    std::copy(content.begin(), content.end(), data);

    if (kind == IOV) { // of growing lengths, with empty ones in between and at both ends
        for (size_t offset = 0, part_length = 1; offset < length;
             offset += part_length, part_length = 3 * part_length + 2) {
            segments.push_back({nullptr, 0});
            segments.push_back({data + offset, std::min(part_length, length - offset)});
        }
        segments.push_back({nullptr, 0});
        pointer = segments.data();
        count = segments.size();
        datatype = ucp_dt_make_iov();
    } else if (kind == GENERIC) {
        ucp_generic_dt_ops_t ops = {
            .start_pack =
                [](void *self, const void *buffer, size_t elements) {
                    return start(self, const_cast<void *>(buffer), elements);
                },
            .start_unpack = start,
            .packed_size = [](void *state) { return static_cast<Buffer *>(state)->length; },
            .pack = pack,
            .unpack = unpack,
            .finish = [](void *state) { static_cast<Buffer *>(state)->finish_count++; }};
        require_ok(ucp_dt_create_generic(&ops, this, &datatype), "ucp_dt_create_generic");
    }
}

Buffer::~Buffer()
{
    Bytes guard = make_blank(GUARD);
    EXPECT_TRUE(!memcmp(data - GUARD, guard.data(), GUARD) &&
                !memcmp(data + length, guard.data(), GUARD))
        << "a buffer was overrun";
    EXPECT_EQ(start_count, finish_count);
    ucp_dt_destroy(datatype);
}

void *Buffer::start(void *context, void *buffer, size_t count)
{
    auto *self = static_cast<Buffer *>(context);
    EXPECT_TRUE(buffer == self->pointer && count == self->count);
    self->start_count++;
    self->position = 0;
    return self;
}

size_t Buffer::pack(void *state, size_t offset, void *target, size_t max_length)
{
    auto *self = static_cast<Buffer *>(state);
    size_t part_length = std::min({max_length, self->pack_limit, self->length - offset});

    EXPECT_TRUE(offset == self->position && self->start_count > self->finish_count) << offset;
    if (offset + part_length > self->fail_offset)
        return 0;
    memcpy(target, self->data + offset, part_length);
    self->position += part_length;
    return part_length;
}

ucs_status_t Buffer::unpack(void *state, size_t offset, const void *source, size_t length)
{
    auto *self = static_cast<Buffer *>(state);

    EXPECT_TRUE(offset == self->position && self->start_count > self->finish_count) << offset;
    EXPECT_TRUE(self->allows_unaligned_fragments || offset % 16 == 0) << offset;
    if (offset + length > std::min(self->fail_offset, self->length))
        return UCS_ERR_IO_ERROR;
    memcpy(self->data + offset, source, length);
    self->position += length;
    return UCS_OK;
}

Bytes Buffer::get_bytes() const
{
    return {data, data + length};
}

bool Buffer::has_content(const Bytes &expected) const
{
    Bytes padded = expected;
    padded.resize(std::max(length, expected.size()), BLANK);
    return get_bytes() == padded;
}

void Buffer::overwrite()
{
    memset(data, 0xee, length);
}

Op::~Op()
{
    if (request)
        ucp_request_free(request);
}

ucp_request_param_t *Op::make_send_param(const Buffer *buffer, uint32_t flags)
{
    param = make_flags_param(flags);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    param.user_data = this;
    param.cb.send = [](void *completed_request, ucs_status_t result, void *self) {
        static_cast<Op *>(self)->complete(completed_request, result);
    };
    if (buffer && buffer->datatype != ucp_dt_make_contig(1)) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        param.datatype = buffer->datatype;
    }
    status = UCS_INPROGRESS;
    return &param;
}

ucp_request_param_t *Op::make_tag_param(const Buffer *buffer)
{
    make_send_param(buffer)->op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    param.recv_info.tag_info = &info;
    param.cb.recv = [](void *completed_request, ucs_status_t result,
                       const ucp_tag_recv_info_t *found, void *self) {
        static_cast<Op *>(self)->info = *found;
        static_cast<Op *>(self)->complete(completed_request, result);
    };
    return &param;
}

ucp_request_param_t *Op::make_length_param(const Buffer *buffer, uint32_t flags)
{
    make_send_param(buffer, flags)->op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    param.recv_info.length = &info.length;
    param.cb.recv_stream = [](void *completed_request, ucs_status_t result, size_t length,
                              void *self) {
        static_cast<Op *>(self)->info.length = length;
        static_cast<Op *>(self)->complete(completed_request, result);
    };
    return &param;
}

Op &Op::operator=(ucs_status_ptr_t result)
{
    if (UCS_PTR_IS_PTR(result))
        request = result;
    else
        status = UCS_PTR_STATUS(result);
    return *this;
}

void Op::complete(void *completed_request, ucs_status_t result)
{
    ASSERT_EQ(request, completed_request)
        << "a callback ran twice, or before its call returned a request";
    EXPECT_TRUE(result != UCS_INPROGRESS && result == ucp_request_check_status(completed_request));
    ucp_request_free(completed_request);
    request = nullptr;
    status = result;
    if (on_complete)
        on_complete();
}

bool Op::is_done() const
{
    return status != UCS_INPROGRESS;
}

void Op::cancel(const Node &node) const
{
    if (request)
        ucp_request_cancel(node.worker, request);
}

ucp_request_param_t make_attr_param(uint32_t attrs)
{
    return {.op_attr_mask = attrs};
}

ucp_request_param_t make_flags_param(uint32_t flags)
{
    return {.op_attr_mask = flags ? uint32_t{UCP_OP_ATTR_FIELD_FLAGS} : 0, .flags = flags};
}

ucp_request_param_t make_datatype_param(ucp_datatype_t datatype)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
    return param;
}

Options make_rndv_options(const char *size)
{
    return {.settings = {{"RNDV_THRESH", size}}};
}

Options make_thread_options(ucs_thread_mode_t mode, uint64_t extra_features)
{
    return {.features = ALL_FEATURES | extra_features, .thread_mode = mode};
}

std::vector<std::string> filter_transports(bool is_equal, const char *name)
{
    std::vector<std::string> names;
    for (const std::string &each : get_transports()) {
        if ((each == name) == is_equal)
            names.push_back(each);
    }
    return names;
}

std::string format_values(const char *names, std::initializer_list<size_t> values)
{
    std::string text = std::string(names) + " =";
    for (size_t value : values)
        text += " " + std::to_string(value);
    return text;
}

void UcpTest::TearDown()
{
    a = b = nullptr;
    EXPECT_EQ("", log.take_text());
}

ucs_status_t UcpTest::wait(const Op &op)
{
    progress_until([&] { return op.is_done(); });
    return op.status;
}

static void detach_request(ucs_status_ptr_t result)
{
    if (UCS_PTR_IS_PTR(result))
        ucp_request_free(result);
    else
        require_ok(UCS_PTR_STATUS(result), "send");
}

void UcpTest::sync_nodes()
{
    ucp_request_param_t param = make_flags_param(UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY);
    ucp_ep_h ep = a_to_b;

    for (const Node *node : {b.get(), a.get()}) {
        bool arrived = false;
        set_handler(*node, SYNC_AM_ID, [&](auto &, void *, size_t, auto &received) {
            arrived = true;
            ep = received.reply_ep;
            return UCS_OK;
        });
        detach_request(ucp_am_send_nbx(ep, SYNC_AM_ID, nullptr, 0, nullptr, 0, &param));
        progress_until([&] { return arrived; });
    }
}

void UcpTest::progress_node(const Node &node)
{
    auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(3);
    for (int calls = 0; calls < 100 || std::chrono::steady_clock::now() < end; calls++)
        ucp_worker_progress(node.worker);
}

void UcpTest::fill_send_queue()
{
    static const Bytes filler(2 << 20);
    ucp_request_param_t param = make_flags_param(UCP_AM_SEND_FLAG_EAGER);

    set_handler(*b, FILLER_AM_ID, [](auto &, void *, size_t, auto &) { return UCS_OK; });
    detach_request(
        ucp_am_send_nbx(a_to_b, FILLER_AM_ID, nullptr, 0, filler.data(), filler.size(), &param));
}

void UcpTest::send(Op &op, const Buffer &buffer, ucp_tag_t tag)
{
    op = ucp_tag_send_nbx(a_to_b, buffer.pointer, buffer.count, tag, op.make_send_param(&buffer));
}

void UcpTest::send_sync(Op &op, const Buffer &buffer, ucp_tag_t tag)
{
    op = ucp_tag_send_sync_nbx(a_to_b, buffer.pointer, buffer.count, tag,
                               op.make_send_param(&buffer));
}

void UcpTest::receive(Op &op, const Buffer &buffer, ucp_tag_t tag, ucp_tag_t mask)
{
    op = ucp_tag_recv_nbx(b->worker, buffer.pointer, buffer.count, tag, mask,
                          op.make_tag_param(&buffer));
}

void UcpTest::post_send(const Bytes &bytes, ucp_tag_t tag)
{
    posted_buffers.push_back(bytes);
    detach_request(
        ucp_tag_send_nbx(a_to_b, posted_buffers.back().data(), bytes.size(), tag, &NO_ATTRS));
}

Bytes UcpTest::receive_message(ucp_tag_t tag, ucp_tag_t mask)
{
    ucp_tag_recv_info_t info;
    progress_until([&] { return ucp_tag_probe_nb(b->worker, tag, mask, 0, &info); });
    Bytes bytes(info.length);
    require_ok(wait(ucp_tag_recv_nbx(b->worker, bytes.data(), bytes.size(), tag, mask, &NO_ATTRS)),
               "ucp_tag_recv_nbx");
    return bytes;
}

bool UcpTest::has_unexpected(ucp_tag_t tag)
{
    ucp_tag_recv_info_t info;
    return ucp_tag_probe_nb(b->worker, tag, FULL_MASK, 0, &info);
}

void UcpTest::expect_transfers_work()
{
    constexpr ucp_tag_t TAG = 0xf10;
    for (size_t length : {size_t{9}, size_t{50001}, size_t{100001}}) {
        post_send(make_pattern(length, 77), TAG);
        EXPECT_TRUE(receive_message(TAG) == make_pattern(length, 77)) << length;
    }
}

void UcpTest::set_handler(const Node &node, unsigned id, AmHandler handler, uint32_t flags)
{
    handlers.push_back(std::move(handler));
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .flags = flags,
        .cb =
            [](void *arg, const void *header, size_t header_length, void *data, size_t length,
               const ucp_am_recv_param_t *received) {
                const auto *bytes = static_cast<const uint8_t *>(header);
                return (*static_cast<AmHandler *>(arg))(Bytes(bytes, bytes + header_length), data,
                                                        length, *received);
            },
        .arg = &handlers.back()};
    require_ok(ucp_worker_set_am_recv_handler(node.worker, &param),
               "ucp_worker_set_am_recv_handler");
}

void UcpTest::expect_logged_status(ucs_status_t expected, ucs_status_t status,
                                   const char *substring)
{
    EXPECT_EQ(expected, status) << substring;
    EXPECT_TRUE(log.count_lines() == 1 && log.count_lines(substring) == 1)
        << "expected one line with \"" << substring << "\", not:\n"
        << log.get_text();
    log.take_text();
}

void UcpTest::expect_logged_status(ucs_status_t expected, ucs_status_ptr_t result,
                                   const char *substring)
{
    expect_logged_status(expected, UCS_PTR_STATUS(result), substring);
}

} // namespace test
