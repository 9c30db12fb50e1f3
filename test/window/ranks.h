// Runs a test on several ranks. Each rank is a child process. The test process only relays their
// all-gathers, so it holds no state that a fork invalidates, such as a CUDA context.
#ifndef TEST_RANKS_H
#define TEST_RANKS_H

#include <common/harness.h>
#include <ucp/api/ucpx.h>

namespace test
{

ucpx_addr_t make_addr(ucpx_window_t window, uint64_t offset, unsigned group = 0);

// Returns parameters with the datatype `local`, and the remote datatype `remote` unless that is 0.
ucp_request_param_t make_typed_param(ucp_datatype_t local, ucp_datatype_t remote = 0);
ucp_datatype_t make_strided_type(size_t row_size, size_t stride);

// Returns `packed` laid out in rows, with `filler` in the gaps.
Bytes make_strided_bytes(const Bytes &packed, size_t row_size, size_t stride, uint8_t filler = 0);

class Rank : public Node
{
public:
    Rank(const Options &options, ControlSocket &coordinator, unsigned rank, unsigned rank_count);

    // Returns parameters for a group of all ranks, with status and debug windows of 4 KiB.
    ucpx_group_params_t make_params(size_t data_size = 4096);
    // Creates `group`, which run_ranks destroys after the test body.
    void create_group(const ucpx_group_params_t &params);

    // allgather and wait progress the worker while they block.
    std::vector<Bytes> allgather(const Bytes &send_data = {});
    ucs_status_t wait(ucs_status_ptr_t request);

    ucs_status_t send_signal(unsigned target, ucpx_addr_t signal_address, ucpx_signal_op_t op,
                             uint64_t value);
    ucpx_location_t resolve_address(unsigned target, ucpx_addr_t address);
    template <typename T = uint8_t> T *get_local_pointer(ucpx_addr_t address)
    {
        return static_cast<T *>(resolve_address(rank, address).pointer);
    }

    const unsigned rank, rank_count, next, previous;
    ucpx_group_h group = nullptr;

private:
    ControlSocket &coordinator;
};

// Runs `body` on `count` ranks. Process::join must return `last_exit_code` for the last rank, and 0
// for the others. No all-gather may follow the exit of the last rank.
void run_ranks(unsigned count, const Options &options, const std::function<void(Rank &)> &body,
               int last_exit_code = 0);

// Returns the transports under test that connect separate processes.
std::vector<std::string> get_process_transports();

inline bool supports_kernels(const std::string &transport)
{
    return transport == "sm" || transport == "rc_mlx5";
}

class MultiRankTest : public testing::TestWithParam<std::string>
{
protected:
    void run(unsigned count, const std::function<void(Rank &)> &body, int last_exit_code = 0)
    {
        options.settings.merge(make_settings(GetParam()));
        run_ranks(count, options, body, last_exit_code);
    }

    Options options;
};

#define TEST_BETWEEN_PROCESSES(suite)                                                    \
    INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(test::get_process_transports()), \
                             [](const auto &each) { return each.param; })

} // namespace test

#endif
