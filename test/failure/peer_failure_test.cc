// Peers that are killed, exit, or make no progress calls.
#include <failure/support.h>

#include <filesystem>
#include <fstream>
#include <sched.h>

using namespace test;

class PeerFailure : public TransportTest
{
protected:
    // The peer's body receives its rank and an endpoint to `rank`. `ep` is the endpoint to the
    // peer.
    using Body = std::function<void(Rank &, ucp_ep_h, ControlSocket &)>;

    std::unique_ptr<Process> start_peer(const Body &body, const ucp_ep_params_t &params = {})
    {
        Bytes local_address = rank.get_address();
        auto peer = std::make_unique<Process>([&](ControlSocket &parent) {
            Rank other(settings);
            ucp_ep_h reverse_ep = other.connect(local_address);
            parent.send(other.get_address());
            parent.receive(has_hardware_rma(GetParam()) ? other.progress : nullptr);
            body(other, reverse_ep, parent);
        });
        ep = rank.connect(peer->receive(), params);
        if (has_hardware_rma(GetParam())) // RC sends nothing before the connect reply
            rank.wait(rank.send(ep, {}, 0));
        peer->send();
        return peer;
    }

    static void run_echo(Rank &other, ucp_ep_h reverse_ep, ControlSocket &parent)
    {
        other.echo_messages(reverse_ep, parent);
    }

    static void run_idle(Rank &, ucp_ep_h, ControlSocket &parent)
    {
        parent.receive();
    }

    // The grandchild exits when the test closes the control socket.
    static void fork_grandchild(ControlSocket &parent)
    {
        if (fork() == 0) {
            parent.is_readable(30000);
            _exit(0);
        }
    }

    void kill_in_mid_transfer(bool peer_sends, bool with_child, const ucp_ep_params_t &params);

    // RC gets no notification of a peer's death. A request times out, or gets an access error
    // because the kernel destroys a process's memory regions before its QPs.
    bool is_peer_failure(ucs_status_t status) const
    {
        return has_hardware_rma(GetParam())
                   ? status == UCS_ERR_ENDPOINT_TIMEOUT || status == UCS_ERR_INVALID_ADDR
                   : status == UCS_ERR_CONNECTION_RESET;
    }

    const int max_iterations = has_hardware_rma(GetParam()) ? 15000 : 100;
    LogCapture log;
    ErrorRecorder recorder;
    Rank rank{settings};
    ucp_ep_h ep = nullptr;
};

TEST_ON_FAILURE_DETECTING_TRANSPORTS(PeerFailure);

// The peer is stopped after the first bytes are transferred. The data is an IOV, so CMA cannot read
// it without the peer.
void PeerFailure::kill_in_mid_transfer(bool peer_sends, bool with_child,
                                       const ucp_ep_params_t &params)
{
    auto other_peer = start_peer(run_echo);
    ucp_ep_h other_peer_ep = ep;
    Bytes data(96 * MIB), small(8);
    ucp_dt_iov_t halves[] = {{data.data(), 48 * MIB}, {&data[48 * MIB], 48 * MIB}};
    ucp_request_param_t iov = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                               .datatype = ucp_dt_make_iov()};
    auto transfer = [&](Rank &side, ucp_ep_h to, bool sends) {
        data[0] = sends;
        return sends ? ucp_tag_send_nbx(to, halves, 2, 7, &iov) : side.receive(data, 7);
    };

    auto failing_peer = start_peer(
        [&](Rank &other, ucp_ep_h reverse_ep, ControlSocket &parent) {
            other.ping(reverse_ep);
            if (with_child)
                fork_grandchild(parent);
            transfer(other, reverse_ep, peer_sends);
            while (!parent.is_readable() && (peer_sends || !data[0])) {
                other.progress();
                usleep(200);
            }
            parent.send();
            pause();
        },
        params);
    EXPECT_OK(rank.wait(rank.receive(small)));
    EXPECT_OK(rank.wait(rank.send(ep, small)));
    std::vector<void *> requests = {transfer(rank, ep, !peer_sends)};
    spin_until([&] { return peer_sends ? data[0] : failing_peer->is_readable(); }, rank.progress);
    failing_peer->send_signal(SIGSTOP);
    requests.push_back(ucp_tag_send_sync_nbx(ep, small.data(), small.size(), 9, &NO_ATTRS));
    size_t length;
    requests.push_back(ucp_stream_recv_nbx(ep, small.data(), small.size(), &length, &NO_ATTRS));
    rank.ping(other_peer_ep, MIB);

    failing_peer->send_signal();
    EXPECT_TRUE(rank.wait_until(max_iterations, [&] {
        return is_completed(requests[0]) && is_completed(requests[1]) && is_completed(requests[2]);
    }));
    for (void *request : requests)
        EXPECT_TRUE(is_peer_failure(rank.wait(request)));
    ucs_status_t failure = rank.wait(rank.send(ep, small));
    EXPECT_TRUE(is_peer_failure(failure));
    rank.ping(other_peer_ep, MIB);
    // After a timeout, it is unknown whether the completed sends were delivered.
    EXPECT_EQ(failure == UCS_ERR_ENDPOINT_TIMEOUT ? failure : UCS_OK, rank.close(ep));
}

TEST_P(PeerFailure, OfASenderOrAReceiverCallsTheErrorHandlerOnce)
{
    for (int variant = 0; variant < 4; variant++) {
        SCOPED_TRACE(variant);
        recorder = {};
        log.take_text();
        kill_in_mid_transfer(variant & 1, variant & 2, recorder.make_params());
        EXPECT_EQ(1, recorder.call_count);
        EXPECT_TRUE(is_peer_failure(recorder.status));
        EXPECT_EQ(log.count_lines("refused an access"), log.count_lines());
        log.take_text();
        rank.wait_until(max_iterations,
                        [&] { return log.count_lines() > 0; }); // other_peer is killed too
    }
}

TEST_P(PeerFailure, WithNoHandlerLogsOneLine)
{
    kill_in_mid_transfer(false, false, {});
    EXPECT_EQ(1, log.count_lines() - log.count_lines("refused an access"));
    EXPECT_EQ(1, log.count_lines("lost peer"));
}

TEST_P(PeerFailure, OfATargetFailsRemoteAccess)
{
    Bytes memory(64 * MIB);
    auto failing_peer = start_peer(
        [&](Rank &other, ucp_ep_h, ControlSocket &parent) {
            ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                         UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                           .address = memory.data(),
                                           .length = memory.size()};
            ucp_mem_h handle;
            void *key;
            size_t length;
            ASSERT_OK(ucp_mem_map(other.context, &params, &handle));
            ASSERT_OK(ucp_rkey_pack(other.context, handle, &key, &length));
            parent.send(Bytes(static_cast<uint8_t *>(key), static_cast<uint8_t *>(key) + length));
            parent.receive();
        },
        recorder.make_params());
    ucp_rkey_h key;
    ASSERT_OK(ucp_ep_rkey_unpack(ep, failing_peer->receive().data(), &key));

    auto remote = reinterpret_cast<uint64_t>(memory.data());
    uint64_t one = 1, old;
    ucp_request_param_t fetch = {.op_attr_mask =
                                     UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                 .datatype = ucp_dt_make_contig(8),
                                 .reply_buffer = &old};
    void *requests[] = {ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, remote, key, &fetch),
                        ucp_put_nbx(ep, memory.data(), memory.size(), remote, key, &NO_ATTRS),
                        ucp_get_nbx(ep, memory.data(), 8, remote, key, &NO_ATTRS),
                        ucp_ep_flush_nbx(ep, &NO_ATTRS),
                        ucp_worker_flush_nbx(rank.worker, &NO_ATTRS)};
    rank.wait_until(2, [] { return false; });

    failing_peer->send_signal();
    EXPECT_TRUE(rank.wait_until(max_iterations, [&] { return recorder.call_count == 1; }));
    for (void *request : requests) {
        bool needs_no_target =
            has_hardware_rma(GetParam()) && (request == requests[1] || request == requests[2]);
        EXPECT_TRUE(is_completed(request));
        ucs_status_t status = rank.wait(request);
        EXPECT_TRUE(is_peer_failure(status) || (needs_no_target && status == UCS_OK)) << status;
    }
    ucp_rkey_destroy(key);
}

TEST_P(PeerFailure, WakesABlockedWorker)
{
    Rank blocked_rank(settings, UCP_FEATURE_WAKEUP);
    Process failing_peer([&](ControlSocket &parent) {
        Rank other(settings);
        parent.send(other.get_address());
        parent.receive(other.progress);
        usleep(10000);
        raise(SIGKILL);
    });
    blocked_rank.connect(failing_peer.receive(), recorder.make_params());
    failing_peer.send();

    while (recorder.call_count == 0) {
        ASSERT_OK(ucp_worker_wait(blocked_rank.worker));
        blocked_rank.progress();
    }
    EXPECT_TRUE(is_peer_failure(recorder.status));
}

// ucp_ep_print_info shows all that determines performance: the transport, and the protocol for each
// size.
TEST_P(PeerFailure, PeerModeUsesTheSameProtocols)
{
    Rank other(settings);
    auto get_protocol_info = [&](const ucp_ep_params_t &params) {
        LogCapture output;
        ucp_ep_print_info(rank.connect(other.get_address(), params), stderr);
        return output.get_text().substr(output.get_text().find("tag send"));
    };

    EXPECT_EQ(get_protocol_info({}), get_protocol_info(recorder.make_params()));
    EXPECT_NE(std::string::npos, get_protocol_info(recorder.make_params()).find(GetParam() + "/"));
}

TEST_P(PeerFailure, ConnectingToADestroyedWorkerIsAnError)
{
    Bytes address = Rank(settings).get_address();

    EXPECT_THROW(rank.connect(address), std::runtime_error);
    EXPECT_EQ(1, log.count_lines());
    for (const std::string &substring :
         {":" + std::to_string(getpid()), {"no longer exists"}, {"UCX_TLS"}})
        EXPECT_EQ(1, log.count_lines(substring)) << substring;
}

TEST_P(PeerFailure, NoTransportInCommonIsAnError)
{
    Rank incompatible(make_settings(GetParam() == "sm" ? "tcp" : "sm"));

    EXPECT_THROW(rank.connect(incompatible.get_address()), std::runtime_error);
    EXPECT_EQ(1, log.count_lines());
    for (const std::string &substring :
         {":" + std::to_string(getpid()), {"no transport"}, {"UCX_TLS"}})
        EXPECT_EQ(1, log.count_lines(substring)) << substring;
}

TEST_P(PeerFailure, IdleEndpointClosesInAnyPeerState)
{
    Bytes data(100);
    const Body bodies[] = {run_idle,
                           [](Rank &other, ucp_ep_h reverse_ep, ControlSocket &parent) {
                               EXPECT_OK(other.close(reverse_ep));
                               parent.receive();
                           },
                           [](Rank &, ucp_ep_h, ControlSocket &) {},
                           [](Rank &, ucp_ep_h, ControlSocket &) { raise(SIGKILL); }};

    for (const Body &body : bodies) {
        for (bool is_used : {false, true}) {
            auto peer = start_peer(body);
            if (is_used)
                rank.wait(rank.send(ep, data));
            if (&body >= &bodies[2])
                peer->join();
            void *closed = ucp_ep_close_nbx(ep, &NO_ATTRS);
            EXPECT_TRUE(rank.wait_until(max_iterations, [&] { return is_completed(closed); }));
            // A killed peer cannot acknowledge a send. On RC, start_peer has made one.
            bool may_lose_send = &body == &bodies[3] && (is_used || has_hardware_rma(GetParam()));
            ucs_status_t status = rank.wait(closed);
            EXPECT_TRUE(status == UCS_OK || (may_lose_send && is_peer_failure(status))) << status;
        }
    }
}

// The receiver starts late, and sends messages that the sender never reads.
class Exit : public PeerFailure
{
protected:
    void expect_all_data(const std::function<void(Rank &, ucp_ep_h)> &terminate)
    {
        // More data than the receiver's socket buffer holds, and less than the sender's.
        constexpr unsigned COUNT = 16;
        constexpr size_t SIZE = 60000;
        Bytes in(SIZE);

        Bytes local_address = rank.get_address();
        auto peer = std::make_unique<Process>([&](ControlSocket &parent) {
            Rank other(settings);
            ucp_ep_h reverse_ep = other.connect(local_address);
            ASSERT_OK(other.wait(other.send(reverse_ep, other.get_address())));
            parent.receive(other.progress);
            for (unsigned i = 0; i < COUNT; i++)
                ASSERT_OK(other.wait(other.send(reverse_ep, make_pattern(SIZE, i))));
            parent.send();
            terminate(other, reverse_ep);
        });
        ASSERT_OK(rank.wait(rank.receive(in)));
        ep = rank.connect(in); // reuses the peer's connection
        peer->send();
        peer->is_readable(GetParam() == "tcp"
                              ? 1000
                              : 30); // other transports need the receiver's progress sooner
        usleep(20000);
        for (unsigned i = 0; i < COUNT; i++) {
            void *receive_request = rank.receive(in);
            rank.wait(ucp_tag_send_nbx(ep, nullptr, 0, 2, &NO_ATTRS));
            ASSERT_TRUE(rank.wait_until(20000, [&] { return is_completed(receive_request); })) << i;
            ASSERT_OK(rank.wait(receive_request));
            ASSERT_TRUE(in == make_pattern(SIZE, i));
        }
        peer->join();
        rank.wait_until(5, [] { return false; });
    }
};

TEST_ON_FAILURE_DETECTING_TRANSPORTS(Exit);

TEST_P(Exit, AfterAFlushingCloseLosesNothing)
{
    expect_all_data([](Rank &other, ucp_ep_h reverse_ep) {
        other.close(reverse_ep);
        raise(SIGKILL);
    });
}

TEST_P(Exit, AfterDestroyingTheWorkerLosesNothingAndLogsNothing)
{
    expect_all_data([](Rank &, ucp_ep_h) {});
    EXPECT_EQ("", log.get_text());
}

TEST_P(Exit, WithNoCleanUpLosesNothingAndLogsNothing)
{
    expect_all_data([](Rank &, ucp_ep_h) { exit(0); });
    EXPECT_EQ("", log.get_text());
}

// Both sides have connected, and the idle connection reports its close long before the one with
// data.
TEST_P(Exit, LosesNothingIfTheReceiverProgressesRarely)
{
    constexpr int COUNT = 4;
    Bytes in(20000);
    auto peer = start_peer(
        [&](Rank &other, ucp_ep_h reverse_ep, ControlSocket &) {
            other.ping(reverse_ep);
            for (int i = 0; i < COUNT; i++)
                ASSERT_OK(other.wait(ucp_stream_send_nbx(
                    reverse_ep, make_pattern(in.size(), i).data(), in.size(), &NO_ATTRS)));
            other.close(reverse_ep);
            raise(SIGKILL);
        },
        recorder.make_params());
    EXPECT_OK(rank.wait(rank.receive(in)));
    EXPECT_OK(rank.wait(ucp_tag_send_nbx(ep, in.data(), 8, 1, &NO_ATTRS)));
    peer->join();

    ucp_request_param_t wait_all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                    .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    for (int i = 0; i < COUNT; i++) {
        size_t length;
        ASSERT_OK(rank.wait(ucp_stream_recv_nbx(ep, in.data(), in.size(), &length, &wait_all)));
        EXPECT_TRUE(in == make_pattern(in.size(), i));
        usleep(25000);
    }
}

TEST_P(PeerFailure, CancelledSendCompletesWhenThePeerRepliesOrIsKilled)
{
    Bytes data(8 * MIB);

    for (bool is_killed : {false, true}) {
        auto peer = start_peer(
            [](Rank &other, ucp_ep_h reverse_ep, ControlSocket &parent) {
                parent.receive();
                other.echo_messages(reverse_ep, parent);
            },
            recorder.make_params());
        void *sent = rank.send(ep, data, 5);
        rank.wait_until(2, [] { return false; });
        ucp_request_cancel(rank.worker, sent);
        EXPECT_EQ(GetParam() == "sm", rank.wait_until(2, [&] { return is_completed(sent); }));

        if (is_killed)
            peer->send_signal();
        else
            peer->send();
        ucs_status_t status = rank.wait(sent);
        EXPECT_TRUE(is_killed && GetParam() != "sm" ? is_peer_failure(status)
                                                    : status == UCS_ERR_CANCELED)
            << status;
        if (!is_killed)
            rank.ping(ep);
    }
}

TEST_P(PeerFailure, ForkDoesNotAffectTheParentAndTheChildCanConnect)
{
    auto peer = start_peer(run_echo, recorder.make_params());
    Bytes out = make_pattern(MIB), in(MIB), address = rank.get_address();
    void *sent = rank.send(ep, out);

    Process child([&](ControlSocket &) {
        ucp_ep_close_nbx(ep, &NO_ATTRS); // as an exit handler does with inherited objects
        ucp_worker_destroy(rank.worker);
        ucp_cleanup(rank.context);
        {
            Rank child_rank(settings);
            ucp_ep_h parent_ep = child_rank.connect(address);
            EXPECT_OK(child_rank.wait(child_rank.send(parent_ep, make_pattern(MIB, 2), 2)));
        }
        exit(HasFailure());
    });
    EXPECT_OK(rank.wait(rank.receive(in, 2)));
    EXPECT_TRUE(in == make_pattern(MIB, 2));
    EXPECT_EQ(0, child.join(rank.progress));

    EXPECT_OK(rank.wait(sent));
    EXPECT_OK(rank.wait(rank.receive(in)));
    EXPECT_TRUE(in == out);
    rank.ping(ep);
    EXPECT_EQ(0, recorder.call_count);
}

static size_t count_lines(const char *path)
{
    std::ifstream file(path);
    size_t count = 0;
    for (std::string line; std::getline(file, line);)
        count++;
    return count;
}

// The directories and the IPC namespace are private, so any leftover is the library's.
TEST(Kill, AtAnyTimeLeavesNoFileOrSegment)
{
    run_isolated([] {
        ASSERT_EQ(0, unshare(CLONE_NEWNS | CLONE_NEWIPC));
        run_shell(
            "mount --make-rprivate / && mount -t tmpfs none /dev/shm && mount -t tmpfs none /tmp");
        ASSERT_EQ(0, chdir("/tmp"));

        for (int i = 0; i < 120; i++) {
            Process failing_peer([&](ControlSocket &parent) {
                for (parent.send();;) {
                    Rank a({}), b({});
                    share_progress({&a, &b});
                    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                                   .length = MIB,
                                                   .flags = UCP_MEM_MAP_ALLOCATE};
                    ucp_mem_h memory;
                    ucp_mem_map(a.context, &params, &memory);
                    Bytes data(100000);
                    a.send(a.connect(b.get_address()), data);
                    b.wait(b.receive(data));
                }
            });
            failing_peer.receive();
            usleep(i * 15);
            failing_peer.send_signal();
            ASSERT_EQ(128 + SIGKILL, failing_peer.join());
        }
        EXPECT_TRUE(std::filesystem::is_empty("/dev/shm"));
        EXPECT_TRUE(std::filesystem::is_empty("/tmp"));
        for (const char *table : {"/proc/sysvipc/shm", "/proc/sysvipc/sem", "/proc/self/net/unix"})
            EXPECT_LE(count_lines(table), 1) << table; // the header line
    });
}

// Only the client detects the outage, so the server still holds the old connection at the
// reconnect.
TEST(Outage, ResetsTheOldStreamAndANewEndpointWorks)
{
    run_isolated([] {
        RemoteHost server([](ControlSocket &parent) {
            Rank rank({});
            ErrorRecorder recorder;
            char byte;
            size_t length;
            auto receive_byte = [&](ucp_ep_h ep) {
                return rank.wait(ucp_stream_recv_nbx(ep, &byte, 1, &length, &NO_ATTRS));
            };

            parent.send(rank.get_address());
            Bytes address = parent.receive(rank.progress);
            ucp_ep_h old_ep = rank.connect(address, recorder.make_params());
            EXPECT_OK(receive_byte(old_ep));
            parent.send();
            EXPECT_EQ(UCS_ERR_CONNECTION_RESET, receive_byte(old_ep));
            EXPECT_EQ(1, recorder.call_count);
            EXPECT_OK(receive_byte(rank.connect(address, recorder.make_params())));
            EXPECT_EQ('3', byte);
            parent.send();
            parent.receive(rank.progress);
        });
        Rank rank({{"KEEPALIVE_INTERVAL", "1s"}});
        ErrorRecorder recorder;
        Bytes address = server.receive();
        ucp_ep_h ep = rank.connect(address, recorder.make_params());

        EXPECT_OK(rank.wait(ucp_stream_send_nbx(ep, "1", 1, &NO_ATTRS)));
        server.send(rank.get_address());
        server.receive(rank.progress);
        run_shell(
            "nft 'add table inet outage; add chain inet outage output { type filter hook output "
            "priority 0; policy drop; }'");
        rank.wait(ucp_stream_send_nbx(ep, "2", 1, &NO_ATTRS));
        spin_until([&] { return recorder.call_count > 0; }, rank.progress);
        EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, rank.close(ep));
        run_shell("nft delete table inet outage");

        EXPECT_OK(rank.wait(ucp_stream_send_nbx(rank.connect(address), "3", 1, &NO_ATTRS)));
        server.receive(rank.progress);
        server.send();
        EXPECT_EQ(0, server.join());
    });
}
