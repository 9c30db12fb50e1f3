// Mixed traffic that is interrupted at a random time, and all-to-all traffic.
#include <failure/support.h>

#include <list>
#include <random>
#include <utility>

using namespace test;

// Keeps a few operations of every kind in flight on one endpoint.
class Traffic
{
public:
    Traffic(const Rank &local_rank, unsigned seed) : rank(local_rank), random(seed)
    {
        ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                       .address = in.data(),
                                       .length = in.size()};
        require_ok(ucp_mem_map(rank.context, &params, &memory), "ucp_mem_map");

        ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                        UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                        UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                          .cb = on_message,
                                          .arg = this};
        require_ok(ucp_worker_set_am_recv_handler(rank.worker, &handler), "setting a handler");
    }

    Traffic(const Traffic &) = delete;

    ~Traffic()
    {
        ucp_rkey_destroy(key);
        ucp_mem_unmap(rank.context, memory);
    }

    void exchange_keys(const ControlSocket &control)
    {
        void *packed;
        size_t length;
        require_ok(ucp_rkey_pack(rank.context, memory, &packed, &length), "ucp_rkey_pack");
        control.send(
            Bytes(static_cast<uint8_t *>(packed), static_cast<uint8_t *>(packed) + length));
        control.send_value(in.data());
        ucp_rkey_buffer_release(packed);
        require_ok(ucp_ep_rkey_unpack(ep, control.receive(rank.progress).data(), &key),
                   "unpacking a key");
        remote = control.receive_value<uint64_t>();
    }

    void progress()
    {
        ucp_tag_recv_info_t info;

        if (ep && requests.size() < 24)
            track_request(post_random_operation());
        rank.progress();
        if (ucp_tag_message_h message = ucp_tag_probe_nb(rank.worker, 0, 0, 1, &info))
            track_request(
                ucp_tag_msg_recv_nbx(rank.worker, in.data(), in.size(), message, &NO_ATTRS));
        requests.remove_if([](void *request) {
            bool is_done = is_completed(request);
            if (is_done)
                ucp_request_free(request);
            return is_done;
        });
    }

    void close(uint32_t flags)
    {
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
        if (ep)
            track_request(ucp_ep_close_nbx(std::exchange(ep, nullptr), &param));
    }

    ucp_ep_h ep = nullptr;
    std::list<void *> requests;

private:
    static ucs_status_t on_message(void *arg, const void *, size_t, void *data, size_t length,
                                   const ucp_am_recv_param_t *param)
    {
        auto *self = static_cast<Traffic *>(arg);
        if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
            return UCS_OK;
        self->track_request(
            ucp_am_recv_data_nbx(self->rank.worker, data, self->in.data(), length, &NO_ATTRS));
        return UCS_INPROGRESS;
    }

    void track_request(void *request)
    {
        if (UCS_PTR_IS_PTR(request))
            requests.push_back(request);
    }

    void *post_random_operation()
    {
        size_t length = 1 + random() % (size_t{1} << random() % 21), received;

        switch (random() % 9) {
        case 0:
            return ucp_tag_send_nbx(ep, out.data(), length, 1, &NO_ATTRS);
        case 1:
            return ucp_tag_send_sync_nbx(ep, out.data(), length, 1, &NO_ATTRS);
        case 2:
            return ucp_am_send_nbx(ep, 0, out.data(), length % 100, out.data(), length, &NO_ATTRS);
        case 3:
            return ucp_stream_send_nbx(ep, out.data(), length, &NO_ATTRS);
        case 4:
            return ucp_stream_recv_nbx(ep, in.data(), in.size(), &received, &NO_ATTRS);
        case 5:
            return ucp_put_nbx(ep, out.data(), length, remote, key, &NO_ATTRS);
        case 6:
            return ucp_get_nbx(ep, in.data(), length, remote, key, &NO_ATTRS);
        case 7:
            return length % 2 ? ucp_ep_flush_nbx(ep, &NO_ATTRS)
                              : ucp_worker_flush_nbx(rank.worker, &NO_ATTRS);
        default:
            if (!requests.empty())
                ucp_request_cancel(rank.worker, requests.back());
            return nullptr;
        }
    }

    const Rank &rank;
    std::minstd_rand random;
    Bytes in = Bytes(MIB), out = Bytes(MIB);
    ucp_mem_h memory = nullptr;
    ucp_rkey_h key = nullptr;
    uint64_t remote = 0;
};

class Chaos : public TransportTest
{
protected:
    void run_round(unsigned seed);

    LogCapture log;
    Rank rank{settings};
    Server server{rank};
};

TEST_ON_SM_AND_TCP(Chaos);

// The low bits of `seed` select the connection method, how the peer terminates, and the close mode.
void Chaos::run_round(unsigned seed)
{
    bool uses_listener = seed & 1, is_killed = seed & 2;
    Bytes address = rank.get_address();
    Process peer([&](ControlSocket &parent) {
        Rank other(settings);
        Traffic traffic(other, ~seed);
        traffic.ep =
            uses_listener ? connect_to_listener(other, server.address) : other.connect(address);
        parent.send(other.get_address());
        traffic.exchange_keys(parent);
        while (!parent.is_readable())
            traffic.progress();
        traffic.close(UCP_EP_CLOSE_FLAG_FORCE);
    });

    struct State {
        Traffic traffic;
        unsigned close_mode;
        int error_count;
    } state = {{rank, seed}, seed >> 2 & 3, 0};
    Traffic &traffic = state.traffic;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER};
    params.err_handler = {[](void *arg, ucp_ep_h, ucs_status_t) {
                              auto *current = static_cast<State *>(arg);
                              current->error_count++;
                              current->traffic.close(current->close_mode & UCP_EP_CLOSE_FLAG_FORCE);
                          },
                          &state};
    Bytes peer_address = peer.receive();
    traffic.ep = uses_listener ? server.accept(params) : rank.connect(peer_address, params);
    traffic.exchange_keys(peer);

    for (unsigned i = 0; i < seed * 37 % 300; i++) {
        traffic.progress();
        if (i % 16 == 0)
            usleep(50);
    }
    bool closes_first = state.close_mode & 2;
    if (closes_first)
        traffic.close(state.close_mode & UCP_EP_CLOSE_FLAG_FORCE);
    if (is_killed)
        peer.send_signal();
    else
        peer.send();
    spin_until([&] { return !traffic.ep && traffic.requests.empty(); },
               [&] { traffic.progress(); });
    EXPECT_EQ(!closes_first, state.error_count);
    EXPECT_EQ(is_killed ? 128 + SIGKILL : 0, peer.join([&] { traffic.progress(); }));
    for (int i = 0; i < 50; i++) // receives the peer's remaining messages
        traffic.progress();
    spin_until([&] { return traffic.requests.empty(); }, [&] { traffic.progress(); });
}

TEST_P(Chaos, EveryRequestCompletesAfterADisconnectAtAnyTime)
{
    const char *round_count = getenv("FERRULE_TEST_ROUNDS");
    size_t descriptors = count_open_fds();

    for (unsigned seed = 0; seed < (round_count ? std::stoul(round_count) : 32) && !HasFailure();
         seed++) {
        SCOPED_TRACE(seed);
        run_round(seed);
    }
    // The worker may keep one descriptor for its doorbell.
    EXPECT_TRUE(rank.wait_until(1000, [&] { return count_open_fds() <= descriptors + 1; }));
}

TEST_P(Chaos, AllToAllTransfersComplete)
{
    constexpr size_t COUNT = 16;
    std::deque<Rank> ranks;
    std::vector<Rank *> rank_pointers;
    std::vector<void *> requests;
    std::vector<Bytes> data, received(COUNT * COUNT);

    for (size_t i = 0; i < COUNT; i++) {
        rank_pointers.push_back(&ranks.emplace_back(settings));
        data.push_back(make_pattern(1 + i * i * 1500, i));
    }
    share_progress(rank_pointers);
    for (size_t from = 0; from < COUNT; from++) {
        for (size_t to = 0; to < COUNT; to++) {
            received[from * COUNT + to].resize(data[from].size());
            requests.push_back(ranks[to].receive(received[from * COUNT + to], from));
            requests.push_back(
                ranks[from].send(ranks[from].connect(ranks[to].get_address()), data[from], from));
        }
    }
    for (void *request : requests)
        ASSERT_OK(ranks[0].wait(request));
    for (size_t i = 0; i < received.size(); i++)
        EXPECT_TRUE(received[i] == data[i / COUNT]) << i;
}
