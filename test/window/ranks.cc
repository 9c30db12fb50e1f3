#include <window/ranks.h>

#include <algorithm>

namespace test
{

ucpx_addr_t make_addr(ucpx_window_t window, uint64_t offset, unsigned group)
{
    ucpx_addr_fields_t fields = {.offset = offset, .tiles = 0, .group = group, .window = window};
    ucpx_addr_t address;
    require_ok(ucpx_addr_encode(&fields, &address), "ucpx_addr_encode");
    return address;
}

ucp_request_param_t make_typed_param(ucp_datatype_t local, ucp_datatype_t remote)
{
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = local, .remote_datatype = remote};
    if (remote)
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_REMOTE_DATATYPE;
    return param;
}

ucp_datatype_t make_strided_type(size_t row_size, size_t stride)
{
    ucp_datatype_t datatype;
    require_ok(ucpx_dt_make_strided(row_size, stride, &datatype), "ucpx_dt_make_strided");
    return datatype;
}

Bytes make_strided_bytes(const Bytes &packed, size_t row_size, size_t stride, uint8_t filler)
{
    Bytes rows(packed.size() / row_size * stride, filler);
    for (size_t i = 0; i < packed.size() / row_size; i++)
        memcpy(rows.data() + i * stride, packed.data() + i * row_size, row_size);
    return rows;
}

Rank::Rank(const Options &options, ControlSocket &coordinator, unsigned rank, unsigned rank_count)
    : Node(options), rank(rank), rank_count(rank_count), next((rank + 1) % rank_count),
      previous((rank + rank_count - 1) % rank_count), coordinator(coordinator)
{
}

static ucs_status_t allgather_callback(void *rank, const void *send_data, void *all, size_t length)
{
    const auto *bytes = static_cast<const uint8_t *>(send_data);
    auto *target = static_cast<uint8_t *>(all);
    for (const Bytes &each : static_cast<Rank *>(rank)->allgather(Bytes(bytes, bytes + length)))
        target = std::copy(each.begin(), each.end(), target);
    return UCS_OK;
}

ucpx_group_params_t Rank::make_params(size_t data_size)
{
    return {.field_mask = UCPX_GROUP_PARAM_FIELD_RANK | UCPX_GROUP_PARAM_FIELD_ALLGATHER |
                          UCPX_GROUP_PARAM_FIELD_WINDOW_SIZE | UCPX_GROUP_PARAM_FIELD_MEMORY_TYPE |
                          UCPX_GROUP_PARAM_FIELD_NUMBER | UCPX_GROUP_PARAM_FIELD_FLAGS,
            .rank = rank,
            .ranks = rank_count,
            .allgather = allgather_callback,
            .allgather_arg = this,
            .window_size = {data_size, 4096, 4096}};
}

void Rank::create_group(const ucpx_group_params_t &params)
{
    require_ok(ucpx_group_create(worker, &params, &group), "ucpx_group_create");
}

std::vector<Bytes> Rank::allgather(const Bytes &send_data)
{
    std::vector<Bytes> all;

    if (rank == 0)
        coordinator.send_value(true);
    coordinator.send(send_data);
    for (unsigned i = 0; i < rank_count; i++)
        all.push_back(coordinator.receive([this] {
            if (!ucp_worker_progress(worker))
                coordinator.is_readable(1);
        }));
    return all;
}

ucs_status_t Rank::wait(ucs_status_ptr_t request)
{
    return wait_request(request, [this] { ucp_worker_progress(worker); });
}

ucs_status_t Rank::send_signal(unsigned target, ucpx_addr_t signal_address, ucpx_signal_op_t op,
                               uint64_t value)
{
    return wait(
        ucpx_put_signal_nbx(group, target, nullptr, 0, 0, signal_address, op, value, &NO_ATTRS));
}

ucpx_location_t Rank::resolve_address(unsigned target, ucpx_addr_t address)
{
    ucpx_location_t location;
    require_ok(ucpx_addr_resolve(group, target, address, &location), "ucpx_addr_resolve");
    return location;
}

void run_ranks(unsigned count, const Options &options, const std::function<void(Rank &)> &body,
               int last_exit_code)
{
    std::vector<std::unique_ptr<Process>> children;

    for (unsigned rank = 0; rank < count; rank++) {
        children.push_back(std::make_unique<Process>([&](ControlSocket &coordinator) {
            Rank self(options, coordinator, rank, count);
            body(self);
            if (testing::Test::HasFatalFailure())
                return;
            EXPECT_OK(self.group ? ucpx_group_destroy(self.group) : UCS_OK);
            if (rank == 0)
                coordinator.send_value(false);
        }));
    }
    while (children[0]->receive_value<bool>()) {
        std::vector<Bytes> all;
        for (const auto &child : children)
            all.push_back(child->receive());
        for (const auto &child : children) {
            for (const Bytes &each : all)
                child->send(each);
        }
    }
    for (unsigned rank = 0; rank < count; rank++)
        EXPECT_EQ(rank == count - 1 ? last_exit_code : 0, children[rank]->join())
            << "rank " << rank;
}

std::vector<std::string> get_process_transports()
{
    std::vector<std::string> names = get_transports();
    std::erase(names, "self");
    return names;
}

} // namespace test
