// Blocking on a worker's event descriptor: no wakeup is lost, and an idle worker gets no events.
#include <ucp/support.h>

#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

using namespace test;

namespace
{

const Options WAKEUP_OPTIONS = make_thread_options(UCS_THREAD_MODE_SINGLE, UCP_FEATURE_WAKEUP);

bool poll_event_fd(const Node &node, int timeout_ms)
{
    pollfd event = {.fd = -1, .events = POLLIN};
    require_ok(ucp_worker_get_efd(node.worker, &event.fd), "ucp_worker_get_efd");
    return poll(&event, 1, timeout_ms) > 0;
}

void arm_worker(const Node &node)
{
    spin_until([&] { return ucp_worker_arm(node.worker) == UCS_OK; },
               [&] { ucp_worker_progress(node.worker); });
}

// Blocks whenever ucp_worker_arm succeeds, so a lost wakeup causes a timeout.
void progress_or_wait(const Node &node)
{
    if (!ucp_worker_progress(node.worker) && ucp_worker_arm(node.worker) == UCS_OK)
        spin_until([&] { return poll_event_fd(node, 100); }, [] {});
}

class Wakeup : public UcpTest
{
protected:
    void SetUp() override
    {
        open_nodes(WAKEUP_OPTIONS);
    }

    Options make_options() const
    {
        return {make_settings(GetParam()), WAKEUP_OPTIONS.features};
    }
};

using WakeupBetweenWorkers = Wakeup;

} // namespace

TEST_ON_ALL_TRANSPORTS(Wakeup);
TEST_BETWEEN_WORKERS(WakeupBetweenWorkers);

TEST_P(Wakeup, IdleWorkerGetsNoEvents)
{
    int wakeup_count = 0;

    expect_transfers_work();
    sync_nodes();
    for (arm_worker(*b); poll_event_fd(*b, 30); arm_worker(*b)) {
        ASSERT_LT(++wakeup_count, 50);
        progress();
    }
}

TEST_P(Wakeup, SignalMakesTheNextArmReturnBusyOnce)
{
    sync_nodes();
    ASSERT_OK(ucp_worker_signal(b->worker));
    ASSERT_OK(ucp_worker_signal(b->worker));
    progress_node(*b);
    EXPECT_EQ(UCS_ERR_BUSY, ucp_worker_arm(b->worker));
    arm_worker(*b);
    ASSERT_OK(ucp_worker_signal(b->worker));
    EXPECT_TRUE(poll_event_fd(*b, 0));
    EXPECT_OK(ucp_worker_wait(b->worker));
}

TEST_P(Wakeup, IncomingMessageFailsTheArmOrRaisesAnEvent)
{
    for (size_t length : FEW_SIZES) {
        Buffer received(make_blank(length));
        Op op;
        sync_nodes();
        receive(op, received, 1);
        post_send(make_pattern(length), 1);
        spin_until([&] { return op.is_done(); },
                   [&] {
                       if (a != b && ucp_worker_arm(b->worker) == UCS_OK)
                           spin_until([&] { return poll_event_fd(*b, 0); },
                                      [&] { ucp_worker_progress(a->worker); });
                       progress();
                   });
        EXPECT_TRUE(received.has_content(make_pattern(length)));
    }
}

TEST_P(Wakeup, WorkerReportsToTheUserEpollSet)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD |
                                                UCP_WORKER_PARAM_FIELD_USER_DATA,
                                  .user_data = this,
                                  .event_fd = epoll_create1(0)};
    ucp_worker_h worker;
    epoll_event event;
    int fd;

    ASSERT_OK(ucp_worker_create(b->context, &params, &worker));
    expect_logged_status(UCS_ERR_UNSUPPORTED, ucp_worker_get_efd(worker, &fd), "event_fd");
    ASSERT_OK(ucp_worker_signal(worker));
    ASSERT_EQ(1, epoll_wait(params.event_fd, &event, 1, 0));
    EXPECT_TRUE(event.data.ptr == this);
    ucp_worker_destroy(worker);
    close(params.event_fd);
    params.event_fd = STDIN_FILENO;
    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_worker_create(b->context, &params, &worker),
                         "give an epoll descriptor");
}

TEST_P(Wakeup, NeedsItsFeature)
{
    int fd;

    open_nodes();
    for (auto function : {ucp_worker_arm, ucp_worker_wait, ucp_worker_signal})
        expect_logged_status(UCS_ERR_INVALID_PARAM, function(a->worker), "UCP_FEATURE_WAKEUP");
    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_worker_get_efd(a->worker, &fd),
                         "UCP_FEATURE_WAKEUP");
}

TEST_P(WakeupBetweenWorkers, NoWakeupIsLostInAnyOperation)
{
    constexpr size_t ROUNDS = 400;
    auto get_length = [](size_t round) { return round % 20 ? round % 30 : SIZES[round / 20 % 14]; };

    Process peer([&](ControlSocket &parent) {
        Node node(make_options());
        Bytes memory(LONG_SIZE), buffer(LONG_SIZE);
        Mapping mapping(node, LONG_SIZE, memory.data());
        auto step = [&] { progress_or_wait(node); };

        parent.send(node.get_address());
        parent.send(mapping.pack_key());
        parent.send_value(mapping.get_address());
        ucp_ep_h ep = node.connect(parent.receive());
        for (size_t round = 0; round < ROUNDS; round++) {
            ASSERT_OK(wait_request(
                ucp_tag_recv_nbx(node.worker, buffer.data(), LONG_SIZE, 1, FULL_MASK, &NO_ATTRS),
                step));
            ASSERT_OK(wait_request(
                ucp_tag_send_nbx(ep, buffer.data(), get_length(round), 2, &NO_ATTRS), step));
        }
        parent.receive([&] { ucp_worker_progress(node.worker); });
    });
    ucp_ep_h ep = a->connect(peer.receive());
    Key key = unpack_key(ep, peer.receive());
    auto address = peer.receive_value<uint64_t>();
    auto step = [&] { progress_or_wait(*a); };
    peer.send(a->get_address());

    for (size_t round = 0; round < ROUNDS; round++) {
        size_t length = get_length(round);
        Bytes sent = make_pattern(length, round), fetched(length), echo(length);
        if (round % 10 == 0) {
            ASSERT_OK(wait_request(
                ucp_put_nbx(ep, sent.data(), length, address, key.get(), &NO_ATTRS), step));
            ASSERT_OK(wait_request(ucp_ep_flush_nbx(ep, &NO_ATTRS), step));
            ASSERT_OK(wait_request(
                ucp_get_nbx(ep, fetched.data(), length, address, key.get(), &NO_ATTRS), step));
            ASSERT_TRUE(fetched == sent) << round;
        }
        auto function = round % 3 ? ucp_tag_send_nbx : ucp_tag_send_sync_nbx;
        ASSERT_OK(wait_request(function(ep, sent.data(), length, 1, &NO_ATTRS), step));
        ASSERT_OK(wait_request(
            ucp_tag_recv_nbx(a->worker, echo.data(), length, 2, FULL_MASK, &NO_ATTRS), step));
        ASSERT_TRUE(echo == sent) << round;
    }
    peer.send();
    EXPECT_EQ(0, peer.join([&] { progress(); }));
}

TEST_P(WakeupBetweenWorkers, SenderWakesWhenTheSendQueueHasSpace)
{
    Buffer sent(make_pattern(9));
    Op op;

    sync_nodes();
    for (int i = 0; i < 8; i++)
        fill_send_queue();
    send(op, sent, 1);
    spin_until([&] { return op.is_done(); },
               [&] {
                   if (!ucp_worker_progress(a->worker) && ucp_worker_arm(a->worker) == UCS_OK)
                       spin_until([&] { return poll_event_fd(*a, 0); },
                                  [&] { ucp_worker_progress(b->worker); });
               });
}

TEST_P(WakeupBetweenWorkers, AnyOfManyIdlePeersWakesTheWorker)
{
    std::deque<Node> peers;
    std::vector<ucp_ep_h> eps;

    for (int i = 0; i < 12; i++)
        eps.push_back(peers.emplace_back(make_options()).connect(b->get_address()));
    for (size_t round = 0; round < 2 * peers.size(); round++) {
        size_t i = round % peers.size();
        Op sending, receiving;
        receiving =
            ucp_tag_recv_nbx(b->worker, nullptr, 0, 1, FULL_MASK, receiving.make_tag_param());
        progress_node(*b); // long enough for the connections to become idle
        arm_worker(*b);
        sending = ucp_tag_send_nbx(eps[i], nullptr, 0, 1, sending.make_send_param());
        spin_until([&] { return poll_event_fd(*b, 0); },
                   [&] { ucp_worker_progress(peers[i].worker); });
        progress_until([&] {
            ucp_worker_progress(peers[i].worker);
            return sending.is_done() && receiving.is_done();
        });
    }
}

TEST_P(WakeupBetweenWorkers, DisconnectWakesTheWorkerWhichCanThenBeArmed)
{
    Buffer sent(make_pattern(9));
    Op op;

    sync_nodes();
    fill_send_queue();
    arm_worker(*a);
    send_sync(op, sent, 1);
    b = nullptr;
    spin_until([&] { return op.is_done(); }, [&] { progress_or_wait(*a); });
    EXPECT_TRUE(UCS_STATUS_IS_ERR(op.status));
    arm_worker(*a);
}
