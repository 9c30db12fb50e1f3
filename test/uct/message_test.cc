// Interfaces, endpoints and active messages.
#include <uct/fixture.h>

#include <algorithm>
#include <poll.h>
#include <thread>

using namespace test;

namespace
{

using UctMessages = UctPair;
TEST_ON_ALL_TRANSPORTS(UctMessages);

// A pending request that sends one numbered message.
struct PendingSend : uct_pending_req_t {
    PendingSend(uct_ep_h endpoint, uint64_t header)
        : uct_pending_req_t{send_message, {}}, ep(endpoint), number(header)
    {
    }

    static ucs_status_t send_message(uct_pending_req_t *base)
    {
        auto *self = static_cast<PendingSend *>(base);
        self->status = uct_ep_am_short(self->ep, AM_ID, self->number, nullptr, 0);
        return self->status == UCS_ERR_NO_RESOURCE ? UCS_ERR_NO_RESOURCE : UCS_OK;
    }

    uct_ep_h ep;
    uint64_t number;
    ucs_status_t status = UCS_ERR_NO_RESOURCE;
};

// Progresses `iface`, and blocks until its next event if it was idle.
void progress_or_wait(const Iface &iface)
{
    pollfd event = {.fd = -1, .events = POLLIN};

    require_ok(uct_iface_event_fd_get(iface.iface, &event.fd), "uct_iface_event_fd_get");
    if (!iface.progress() &&
        uct_iface_event_arm(iface.iface, UCT_EVENT_RECV | UCT_EVENT_SEND_COMP) == UCS_OK)
        require_ok(poll(&event, 1, 30000) == 1 ? UCS_OK : UCS_ERR_TIMED_OUT, "poll");
}

TEST_P(UctMessages, EveryFormTransfersEverySize)
{
    Memory source(*a, a->attr.cap.am.max_zcopy);
    std::vector<Bytes> sent;

    for (size_t size :
         {8UL, 9UL, 24UL, 25UL, 300UL, 520UL, 521UL, 4096UL, a->attr.cap.am.max_short}) {
        Bytes message = make_pattern(size, size);
        uint64_t header;
        memcpy(&header, message.data(), sizeof(header));
        source.write(0, message);
        uct_iov_t iov[] = {source.make_iov(0, 3), source.make_iov(3, 0),
                           source.make_iov(3, size - 3)};

        EXPECT_EQ(0, retry_until_posted([&] {
                      return uct_ep_am_short(ep, AM_ID, header, source.data + 8, size - 8);
                  }));
        EXPECT_EQ(0, retry_until_posted([&] { return uct_ep_am_short_iov(ep, AM_ID, iov, 3); }));
        EXPECT_EQ(ssize_t(size), retry_until_posted([&] {
                      return uct_ep_am_bcopy(ep, AM_ID, pack_bytes, &message, 0);
                  }));
        EXPECT_OK(run_to_completion([&](uct_completion_t *comp) {
            return uct_ep_am_zcopy(ep, AM_ID, &header, 3, iov + 1, 2, 0, comp);
        }));
        sent.insert(sent.end(), 4, message);
    }
    sent.emplace_back();
    EXPECT_EQ(0, retry_until_posted(
                     [&] { return uct_ep_am_bcopy(ep, AM_ID, pack_bytes, &sent.back(), 0); }));
    progress_until([&] { return b->messages.size() == sent.size(); });
    EXPECT_TRUE(sent == b->messages);
}

TEST_P(UctMessages, VectorsMayBeStrided)
{
    Bytes text = {'a', 'b', '-', 'c', 'd', '-', 'e', 'f'};
    uct_iov_t iov[] = {{text.data(), 2, nullptr, 3, 3}, {text.data(), 1, nullptr, 0, 2}};

    EXPECT_EQ(0, retry_until_posted([&] { return uct_ep_am_short_iov(ep, AM_ID, iov, 2); }));
    progress_until([&] { return !b->messages.empty(); });
    EXPECT_EQ("abcdefab", std::string(b->messages[0].begin(), b->messages[0].end()));
}

TEST_P(UctMessages, InvalidInputIsRejectedWithOneLogLine)
{
    LogCapture log;
    Bytes oversized(a->attr.cap.am.max_short);
    std::vector<uct_iov_t> iov(a->attr.cap.am.max_iov + 1);

    EXPECT_EQ(UCS_ERR_INVALID_PARAM, uct_ep_am_short(ep, UCT_AM_ID_MAX, 0, nullptr, 0));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, uct_ep_am_bcopy(ep, UCT_AM_ID_MAX, pack_bytes, &oversized, 0));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM,
              uct_ep_am_short(ep, AM_ID, 0, oversized.data(), oversized.size() - 7));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, uct_ep_am_short_iov(ep, AM_ID, iov.data(), iov.size()));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM,
              uct_iface_set_am_handler(b->iface, UCT_AM_ID_MAX, nullptr, nullptr, 0));
    EXPECT_EQ(UCS_ERR_UNSUPPORTED, a->iface->ops.ep_tag_eager_short(ep, 0, nullptr, 0));
    EXPECT_EQ(6U, log.count_lines());

    EXPECT_EQ(0, retry_until_posted([&] { return uct_ep_am_short(ep, AM_ID + 1, 0, nullptr, 0); }));
    send(0);
    expect_numbered_messages(1);
    EXPECT_EQ(1U, log.count_lines("id 8 has no handler"));
}

TEST_P(UctMessages, CorruptedAndMixedAddressesAreRejected)
{
    LogCapture log;
    Bytes valid = b->get_address();
    uct_ep_h other;

    for (size_t i = 0; i < valid.size(); i++) {
        Bytes corrupted = valid;
        corrupted[i] ^= 0x10;
        EXPECT_NE(UCS_OK, a->connect(corrupted, &other)) << "byte " << i;
    }
    Bytes mixed = Iface(GetParam()).get_address();
    std::copy_n(valid.begin(), a->attr.iface_addr_len, mixed.begin());
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, a->connect(mixed, &other));

    Bytes foreign = Iface(GetParam() == "sm" ? "self" : "sm").get_address();
    EXPECT_EQ(UCS_ERR_UNREACHABLE, a->connect(foreign, &other));
    EXPECT_EQ(valid.size() + 2, log.count_lines());

    auto is_reachable = [&](const Bytes &address) {
        const void *device = &address[a->attr.iface_addr_len];
        return uct_iface_is_reachable(a->iface, static_cast<const uct_device_addr_t *>(device),
                                      nullptr);
    };
    EXPECT_TRUE(is_reachable(valid));
    EXPECT_FALSE(is_reachable(foreign));
}

TEST_P(UctMessages, EndpointsConnectToEndpoints)
{
    uct_ep_params_t local_params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = a->iface},
                    remote_params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = b->iface};
    uct_ep_h peer;
    Bytes address = b->get_address(), peer_address(b->attr.ep_addr_len);
    auto *ep_address = reinterpret_cast<uct_ep_addr_t *>(peer_address.data());

    ASSERT_OK(uct_ep_create(&local_params, &ep));
    ASSERT_OK(uct_ep_create(&remote_params, &peer));
    EXPECT_EQ(UCS_ERR_NOT_CONNECTED, uct_ep_am_short(ep, AM_ID, 0, nullptr, 0));
    ASSERT_OK(uct_ep_get_address(peer, ep_address));
    ASSERT_OK(uct_ep_connect_to_ep(
        ep, reinterpret_cast<uct_device_addr_t *>(&address[b->attr.iface_addr_len]), ep_address));
    send(0);
    expect_numbered_messages(1);
    uct_ep_destroy(peer);
}

TEST_P(UctMessages, PendingRequestsKeepTheirOrder)
{
    uint64_t count = fill_send_queue();
    std::vector<PendingSend> requests;

    requests.reserve(3000);
    while (requests.size() < requests.capacity())
        ASSERT_OK(uct_ep_pending_add(ep, &requests.emplace_back(ep, count++), 0));
    EXPECT_EQ(UCS_ERR_NO_RESOURCE, uct_ep_flush(ep, 0, nullptr));
    send(count++);
    expect_numbered_messages(count);
}

TEST_P(UctMessages, PurgedRequestsNeverRun)
{
    PendingSend first(ep, 8), second(ep, 9);
    Bytes purged;

    ASSERT_OK(uct_ep_pending_add(ep, &first, 0));
    ASSERT_OK(uct_ep_pending_add(ep, &second, 0));
    uct_ep_pending_purge(
        ep,
        [](uct_pending_req_t *request, void *arg) {
            static_cast<Bytes *>(arg)->push_back(static_cast<PendingSend *>(request)->number);
        },
        &purged);
    EXPECT_EQ((Bytes{8, 9}), purged);
    send(0);
    expect_numbered_messages(1);
}

TEST_P(UctMessages, DestroyedEndpointDoesNotPreventArming)
{
    PendingSend request(ep, 0);

    ASSERT_OK(uct_ep_pending_add(ep, &request, 0));
    uct_ep_destroy(ep);
    progress_until([&] { return uct_iface_event_arm(a->iface, UCT_EVENT_RECV) == UCS_OK; });
    EXPECT_EQ(UCS_ERR_NO_RESOURCE, request.status);
}

TEST_P(UctMessages, SentMessagesOutliveTheirEndpoint)
{
    uint64_t count = fill_send_queue();
    uct_ep_destroy(ep);
    expect_numbered_messages(count);
}

TEST_P(UctMessages, FlushSucceedsWhenThePeerCancelsAGet)
{
    const size_t length = 32 << 20; // more than the transport buffers
    Memory source(*b, length), target(*a, length);
    Key key(*a, source.pack_remote_info());
    uct_iov_t iov = target.make_iov(0, length);
    Completion flushed;

    source.write(0, {1});
    ASSERT_GE(retry_until_posted(
                  [&] { return uct_ep_get_zcopy(ep, &iov, 1, key.address, key.rkey, nullptr); }),
              0);
    progress_until([&] { return target.data[0] == 1; });
    ucs_status_t status = uct_iface_flush(b->iface, 0, &flushed);
    uct_ep_flush(ep, UCT_FLUSH_FLAG_CANCEL, nullptr);
    progress_until([&] { return status != UCS_INPROGRESS || flushed.call_count > 0; });
    EXPECT_OK(status == UCS_INPROGRESS ? flushed.status : status);
}

TEST_P(UctMessages, HandlerMayReplyProgressAndDestroy)
{
    uct_ep_h reverse_ep = b->connect(a->get_address());
    ASSERT_EQ(
        0, retry_until_posted([&] { return uct_ep_am_short(reverse_ep, AM_ID, 1, nullptr, 0); }));
    progress_until([&] { return !a->messages.empty(); });
    a->messages.clear();

    b->on_message = [&] {
        EXPECT_EQ(0U, b->progress());
        if (!reverse_ep)
            return;
        EXPECT_OK(uct_ep_am_short(reverse_ep, AM_ID, 42, nullptr, 0));
        uct_ep_destroy(reverse_ep);
        reverse_ep = nullptr;
    };
    send(0);
    progress_until([&] { return !a->messages.empty() && a->messages.back()[0] == 42; });
}

TEST_P(UctMessages, OnlyEnabledInterfacesProgressWithTheWorker)
{
    send(0);
    expect_numbered_messages(1);
    send(1);
    uct_iface_progress_disable(b->iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    for (int i = 0; i < 100; i++)
        progress();
    EXPECT_EQ(1U, b->messages.size());
    progress_until([&] { return uct_iface_progress(b->iface) && b->messages.size() == 2; });
}

TEST_P(UctMessages, OtherThreadsMayEnableAndDisableProgress)
{
    constexpr unsigned FLAGS = UCT_PROGRESS_SEND | UCT_PROGRESS_RECV | UCT_PROGRESS_THREAD_SAFE;
    constexpr uint64_t MESSAGE_COUNT = 200;
    auto toggle_progress = [&](const std::stop_token &stop) {
        while (!stop.stop_requested()) {
            uct_iface_progress_disable(b->iface, FLAGS);
            uct_iface_progress_enable(b->iface, FLAGS);
            std::this_thread::yield();
        }
    };
    {
        std::jthread first(toggle_progress), second(toggle_progress);
        for (uint64_t number = 0; number < MESSAGE_COUNT; number++)
            send(number);
        progress_until([&] { return b->messages.size() == MESSAGE_COUNT; });
    }
    send(MESSAGE_COUNT);
    expect_numbered_messages(MESSAGE_COUNT + 1);
}

TEST_P(UctMessages, OperationsAreTracedAndCounted)
{
    LogCapture log;
    {
        ScopedEnv level("UCX_LOG_LEVEL", "data"), stats("UCX_STATS_DEST", "stderr");
        Process child([&](ControlSocket &) {
            SetUp();
            Memory memory(*b, 8);
            Key key(*a, memory.pack_remote_info());
            uct_iface_set_am_tracer(
                b->iface,
                [](void *, uct_am_trace_type_t type, uint8_t, const void *data, size_t, char *text,
                   size_t max) {
                    snprintf(text, max, "kind %d with %d", type, *static_cast<const char *>(data));
                },
                nullptr);
            send(0);
            expect_numbered_messages(1);
            retry_until_posted(
                [&] { return uct_ep_put_short(ep, "abc", 3, key.address, key.rkey); });
            retry_until_posted([&] {
                return uct_ep_atomic64_post(ep, UCT_ATOMIC_OP_ADD, 1, key.address, key.rkey);
            });
            EXPECT_OK(flush());
            uct_ep_destroy(ep);
        });
        EXPECT_EQ(0, child.join());
    }
    EXPECT_EQ(1U, log.count_lines("put of 3 bytes"));
    EXPECT_EQ(1U, log.count_lines("message 7: kind 1 with 0"));
    EXPECT_EQ(1U,
              log.count_lines("am_send=1 (8 bytes) put=1 (3 bytes) atomic=1 (8 bytes) flush=1"));
}

// The peer is in another process.
class UctPeer : public UctPair
{
protected:
    void SetUp() override
    {
        if (GetParam() == "self")
            GTEST_SKIP() << "self reaches no other process";
        a = std::make_shared<Iface>(GetParam());
    }

    // Each side blocks whenever it is idle, so a lost wakeup causes a timeout.
    void stream_with_blocking_waits(bool gets_event_fd_early)
    {
        const size_t count = 600;
        const Bytes payload(8000);
        int fd;

        Process peer([&](ControlSocket &parent) {
            Iface iface(GetParam());
            if (gets_event_fd_early) {
                ASSERT_OK(uct_iface_event_fd_get(iface.iface, &fd));
            }
            parent.send(iface.get_address());
            spin_until([&] { return iface.messages.size() == count; },
                       [&] { progress_or_wait(iface); });
            parent.receive(iface.get_progress_fn());
        });
        if (gets_event_fd_early) {
            ASSERT_OK(uct_iface_event_fd_get(a->iface, &fd));
        }
        ep = a->connect(peer.receive());
        for (size_t i = 0; i < count; i++) {
            spin_until(
                [&] {
                    return uct_ep_am_short(ep, AM_ID, i, payload.data(), payload.size()) == UCS_OK;
                },
                [&] { progress_or_wait(*a); });
        }
        EXPECT_OK(flush());
        peer.send();
        EXPECT_EQ(0, peer.join(a->get_progress_fn()));
    }
};
TEST_ON_ALL_TRANSPORTS(UctPeer);

TEST_P(UctPeer, BlockedPeersAreWoken)
{
    stream_with_blocking_waits(true);
}

TEST_P(UctPeer, BlockedPeersAreWokenWithALateEventFd)
{
    stream_with_blocking_waits(false);
}

TEST_P(UctPeer, PeerFailureCompletesEveryOperation)
{
    Process peer([&](ControlSocket &parent) {
        Iface iface(GetParam());
        parent.send(iface.get_address());
        spin_until([&] { return !iface.messages.empty(); }, iface.get_progress_fn());
        parent.send();
        parent.receive();
    });
    ep = a->connect(peer.receive());
    send(0);
    peer.receive(a->get_progress_fn());

    PendingSend request(ep, 0);
    Completion comp;
    fill_send_queue();
    ucs_status_t flushing = uct_ep_flush(ep, 0, &comp);
    peer.send_signal();
    progress_until([&] { return uct_ep_check(ep, 0, nullptr) != UCS_OK; });
    ASSERT_EQ(1U, a->errors.size());
    EXPECT_EQ(flushing == UCS_INPROGRESS, comp.call_count);
    EXPECT_EQ(a->errors[0], uct_ep_am_short(ep, AM_ID, 0, nullptr, 0));

    ASSERT_OK(uct_ep_pending_add(ep, &request, 0));
    progress();
    EXPECT_EQ(a->errors[0], request.status);
    uct_ep_destroy(ep);
}

TEST(UctSetup, NamesAndSettingsAreChecked)
{
    Iface sm("sm");
    LogCapture log;
    uct_iface_config_t *config;
    uct_iface_h iface;
    uct_worker_h worker;
    uct_md_h md;
    char value[8];

    EXPECT_EQ(UCS_ERR_NO_DEVICE, uct_md_open(sm.component, "tcp", nullptr, &md));
    EXPECT_EQ(UCS_ERR_NO_DEVICE, uct_md_iface_config_read(sm.md, "tcp", nullptr, nullptr, &config));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, uct_worker_create(nullptr, UCS_THREAD_MODE_LAST, &worker));
    ASSERT_OK(uct_md_iface_config_read(sm.md, "posix", nullptr, nullptr, &config));
    EXPECT_OK(uct_config_get(config, "LOG_LEVEL", value, sizeof(value)));
    EXPECT_STREQ("warn", value);
    EXPECT_EQ(UCS_ERR_NO_ELEM, uct_config_modify(config, "NO_SUCH", "1"));
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, uct_config_modify(config, "LOG_LEVEL", "loud"));

    uct_iface_params_t params = {};
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, uct_iface_open(sm.md, sm.worker, &params, config, &iface));
    params.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE;
    params.open_mode = UCT_IFACE_OPEN_MODE_DEVICE;
    params.mode.device = {"sysv", "disk"};
    EXPECT_EQ(UCS_ERR_NO_DEVICE, uct_iface_open(sm.md, sm.worker, &params, config, &iface));
    EXPECT_EQ(6U, log.count_lines());

    params.mode.device.dev_name = "memory";
    size_t descriptors = count_open_fds();
    ASSERT_OK(uct_iface_open(sm.md, sm.worker, &params, config, &iface));
    uct_iface_close(iface);
    EXPECT_EQ(descriptors, count_open_fds());
    uct_config_release(config);
}

} // namespace
