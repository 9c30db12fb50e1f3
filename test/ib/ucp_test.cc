// UCP behavior that is specific to the RC transports.
#include <ib/model.h>
#include <ucp/api/ucpx.h>

#include <sys/mman.h>
#include <sys/resource.h>

using namespace test;

namespace
{

constexpr size_t LONG = 1 << 20;

class Region
{
public:
    Region(const Node &node, Bytes &bytes) : context(node.context)
    {
        ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                       .address = bytes.data(),
                                       .length = bytes.size()};
        require_ok(ucp_mem_map(context, &params, &handle), "ucp_mem_map");
        param.memh = handle;
    }
    Region(const Region &) = delete;
    ~Region()
    {
        ucp_mem_unmap(context, handle);
    }

    std::shared_ptr<ucp_rkey> unpack_key(ucp_ep_h ep) const
    {
        void *packed;
        size_t length;
        ucp_rkey_h key;
        require_ok(ucp_memh_pack(handle, nullptr, &packed, &length), "ucp_memh_pack");
        require_ok(ucp_ep_rkey_unpack(ep, packed, &key), "ucp_ep_rkey_unpack");
        ucp_memh_buffer_release(packed, nullptr);
        return {key, ucp_rkey_destroy};
    }

    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH};

private:
    ucp_context_h context;
    ucp_mem_h handle;
};

class Rc : public NodePair
{
protected:
    void TearDown() override
    {
        EXPECT_EQ("", log.take_text());
    }

    void transfer_message(void *sent, void *received, size_t length)
    {
        void *receiving = ucp_tag_recv_nbx(b->worker, received, length, 1, FULL_MASK, &NO_ATTRS);
        EXPECT_OK(wait(ucp_tag_send_nbx(a_to_b, sent, length, 1, &NO_ATTRS)));
        EXPECT_OK(wait(receiving));
    }

    void wait_for_connections()
    {
        for (int i = 0; i < 2; i++) {
            transfer_message(nullptr, nullptr, 0);
            std::swap(a, b);
            std::swap(a_to_b, b_to_a);
        }
    }

    ucs_status_t wait_without_target(ucs_status_ptr_t request)
    {
        return wait_request(request, [&] { ucp_worker_progress(a->worker); });
    }

    // Returns the transport that a worker with `settings` selects for `b`.
    std::string get_selected_transport(const Settings &settings)
    {
        Node node({settings});
        ucp_transport_entry_t entry;
        ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                              .transports = {&entry, 1, sizeof(entry)}};
        require_ok(ucp_ep_query(node.connect(b->get_address()), &attr), "ucp_ep_query");
        return entry.transport_name;
    }

    ucp_ep_h connect_with_error_handler(const Bytes &address)
    {
        ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER};
        params.err_handler = {[](void *arg, ucp_ep_h, ucs_status_t status) {
                                  *static_cast<ucs_status_t *>(arg) = status;
                              },
                              &failure};
        return a->connect(address, params);
    }

    LogCapture log;
    ucs_status_t failure = UCS_OK;
};

void limit_locked_memory(rlim_t bytes)
{
    rlimit limit = {.rlim_cur = bytes, .rlim_max = bytes};
    require_ok(setrlimit(RLIMIT_MEMLOCK, &limit) ? UCS_ERR_IO_ERROR : UCS_OK, "setrlimit");
}

} // namespace

TEST_ON_ALL_TRANSPORTS(Rc);

TEST_P(Rc, PutGetFenceAndFlushNeedNoTargetProgress)
{
    Bytes target(LONG);
    Region region(*b, target);
    auto key = region.unpack_key(a_to_b);
    auto address = uintptr_t(target.data());

    wait_for_connections();
    for (size_t length : {size_t{1}, size_t{221}, size_t{8193}, size_t{100001}, LONG}) {
        Bytes first = make_pattern(length, 1), second = make_pattern(length, 2), fetched(length);
        ASSERT_OK(wait_without_target(
            ucp_put_nbx(a_to_b, first.data(), length, address, key.get(), &NO_ATTRS)));
        ASSERT_OK(ucp_worker_fence(a->worker));
        void *getting = ucp_get_nbx(a_to_b, fetched.data(), length, address, key.get(), &NO_ATTRS);
        ASSERT_OK(ucp_worker_fence(a->worker));
        void *putting = ucp_put_nbx(a_to_b, second.data(), length, address, key.get(), &NO_ATTRS);
        ASSERT_OK(wait_without_target(ucp_worker_flush_nbx(a->worker, &NO_ATTRS)));
        EXPECT_TRUE(fetched == first && std::equal(second.begin(), second.end(), target.begin()));
        EXPECT_OK(wait_without_target(getting));
        EXPECT_OK(wait_without_target(putting));
    }
}

TEST_P(Rc, TargetCpuExecutesAtomicsAndAFencedPutWaitsForThem)
{
    Bytes target(8);
    Region region(*b, target);
    auto key = region.unpack_key(a_to_b);
    auto address = uintptr_t(target.data());
    ucp_request_param_t atomic_param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE};
    uint64_t one = 1, stored = 5;

    atomic_param.datatype = ucp_dt_make_contig(8);
    wait_for_connections();
    ASSERT_OK(wait_without_target(
        ucp_atomic_op_nbx(a_to_b, UCP_ATOMIC_OP_ADD, &one, 1, address, key.get(), &atomic_param)));
    ASSERT_OK(ucp_worker_fence(a->worker));
    void *putting = ucp_put_nbx(a_to_b, &stored, 8, address, key.get(), &NO_ATTRS);
    for (int i = 0; i < 20; i++) {
        ucp_worker_progress(a->worker);
        usleep(500);
    }
    EXPECT_EQ(0, target[0]);
    ASSERT_OK(wait(putting));
    ASSERT_OK(wait(ucp_ep_flush_nbx(a_to_b, &NO_ATTRS)));
    EXPECT_EQ(5, target[0]);
}

TEST_P(Rc, LongMessageWithoutAMemhIsRegisteredOnlyDuringItsTransfer)
{
    REQUIRE_MODEL();
    ScopedFault small_port("max_message=65536", "max_message=1073741824");
    Bytes sent = make_pattern(LONG), received(LONG);
    open_nodes();
    Region source(*a, sent), target(*b, received);

    wait_for_connections();
    int idle_count = count_model_objects();
    for (bool uses_memh : {false, true}) {
        std::fill(received.begin(), received.end(), 0);
        void *sending =
            ucp_tag_send_nbx(a_to_b, sent.data(), LONG, 1, uses_memh ? &source.param : &NO_ATTRS);
        ucp_tag_recv_info_t info;
        progress_until([&] { return ucp_tag_probe_nb(b->worker, 1, FULL_MASK, 0, &info); });
        void *receiving = ucp_tag_recv_nbx(b->worker, received.data(), LONG, 1, FULL_MASK,
                                           uses_memh ? &target.param : &NO_ATTRS);
        EXPECT_EQ(idle_count + !uses_memh, count_model_objects());
        ASSERT_OK(wait_without_target(sending));
        EXPECT_TRUE(received == sent) << "the data must arrive without receiver progress";
        ASSERT_OK(wait(receiving));
        EXPECT_EQ(idle_count, count_model_objects());
    }
}

// Can fail only on a device that pins pages, such as Soft-RoCE.
TEST_P(Rc, BufferThatIsMappedAgainIsNotSentFromItsOldPages)
{
    auto *buffers = static_cast<uint8_t *>(
        mmap(nullptr, 2 * LONG, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));

    for (unsigned round = 0; round < 3; round++) {
        ASSERT_EQ(buffers, mmap(buffers, 2 * LONG, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
        memset(buffers, 1 + round, LONG);
        transfer_message(buffers, buffers + LONG, LONG);
        EXPECT_EQ(0, memcmp(buffers, buffers + LONG, LONG));
    }
    munmap(buffers, 2 * LONG);
}

TEST_P(Rc, StaleRkeyFailsTheConnectionAndWritesNothing)
{
    Bytes target(8);
    a_to_b = connect_with_error_handler(b->get_address());
    auto key = Region(*b, target).unpack_key(a_to_b);

    wait_for_connections();
    ASSERT_OK(wait(ucp_put_nbx(a_to_b, "x", 1, uintptr_t(target.data()), key.get(), &NO_ATTRS)));
    EXPECT_EQ(UCS_ERR_INVALID_ADDR, wait(ucp_ep_flush_nbx(a_to_b, &NO_ATTRS)));
    progress_until([&] { return failure != UCS_OK; });
    EXPECT_EQ(Bytes(8), target);
    EXPECT_EQ(1, log.count_lines("refused an access"));
    a = b = nullptr;
    log.take_text();
}

// The put stands for a rendezvous write that the sender posts before it reads the disconnect.
TEST_P(Rc, PeerCannotWriteTheBufferOfAReceiveThatAForcedCloseHasEnded)
{
    Bytes sent = make_pattern(LONG), received(LONG);
    Region region(*b, received);
    auto key = region.unpack_key(a_to_b);
    auto progress_b = [&] { ucp_worker_progress(b->worker); };
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucp_tag_recv_info_t info;

    wait_for_connections();
    void *sending = ucp_tag_send_nbx(a_to_b, sent.data(), LONG, 1, &NO_ATTRS);
    progress_until([&] { return ucp_tag_probe_nb(b->worker, 1, FULL_MASK, 0, &info); });
    void *receiving =
        ucp_tag_recv_nbx(b->worker, received.data(), LONG, 1, FULL_MASK, &region.param);
    void *closing = ucp_ep_close_nbx(b_to_a, &force);
    EXPECT_NE(UCS_OK, wait_request(receiving, progress_b));

    void *putting = ucp_put_nbx(a_to_b, "x", 1, uintptr_t(received.data()), key.get(), &NO_ATTRS);
    usleep(50000); // for the NIC to execute the put
    EXPECT_NE(UCS_OK, wait(sending));
    wait(putting);
    EXPECT_OK(wait(closing));
    EXPECT_TRUE(received == Bytes(LONG));
    log.take_text();
}

TEST_P(Rc, LowMemlockLimitFallsBackToCopiesAndIsLogged)
{
    REQUIRE_MODEL();
    ScopedFault limited("memlock=1", "memlock=0");
    Process child([&](ControlSocket &) {
        Bytes sent = make_pattern(4 * LONG), received(4 * LONG), fetched(4 * LONG);
        limit_locked_memory(3 * LONG);
        open_nodes();
        transfer_message(sent.data(), received.data(), sent.size());
        Region region(*b, received);
        ASSERT_OK(
            wait(ucp_get_nbx(a_to_b, fetched.data(), fetched.size(), uintptr_t(received.data()),
                             region.unpack_key(a_to_b).get(), &NO_ATTRS)));
        EXPECT_TRUE(fetched == sent);
        exit(HasFailure());
    });
    EXPECT_EQ(0, child.join());
    EXPECT_EQ(1, log.count_lines());
    EXPECT_EQ(1, log.count_lines("`ulimit -l`, which is 3072 KiB"));
    log.take_text();
}

TEST_P(Rc, MemlockLimitBelowTheQueueSizeSelectsTheNextTransportAndIsLogged)
{
    REQUIRE_MODEL();
    Settings rc_and_tcp = {{"TLS", GetParam() + ",tcp"}, {"NET_DEVICES", "mlx5_0:1,lo"}};
    open_nodes({rc_and_tcp});
    ScopedFault limited("memlock=1", "memlock=0");
    Process child([&](ControlSocket &) {
        limit_locked_memory(64 << 10);
        EXPECT_EQ("tcp", get_selected_transport(rc_and_tcp));
    });
    EXPECT_EQ(0, child.join([&] { progress(); }));
    EXPECT_EQ(1, log.count_lines("`ulimit -l`, which is 64 KiB"));
    a = b = nullptr;
    log.take_text();
}

TEST_P(Rc, BlockedWorkerDetectsAKilledIdlePeerWithALiveChild)
{
    ScopedEnv short_timeout("UCX_RC_TIMEOUT", "20ms");
    open_nodes({{}, ALL_FEATURES | UCP_FEATURE_WAKEUP});
    Process peer([&](ControlSocket &parent) {
        Node node({make_settings(GetParam())});
        auto step = [&] { ucp_worker_progress(node.worker); };
        parent.send(node.get_address());
        wait_request(ucp_tag_recv_nbx(node.worker, nullptr, 0, 1, FULL_MASK, &NO_ATTRS), step);
        if (fork() == 0) { // exits when the test closes the control socket
            parent.is_readable(60000);
            _exit(0);
        }
        parent.send();
        pause();
    });

    ASSERT_OK(wait(
        ucp_tag_send_nbx(connect_with_error_handler(peer.receive()), nullptr, 0, 1, &NO_ATTRS)));
    peer.receive();
    peer.send_signal();
    spin_until([&] { return failure != UCS_OK; },
               [&] {
                   if (!ucp_worker_progress(a->worker))
                       ucp_worker_wait(a->worker);
               });
    EXPECT_EQ(UCS_ERR_ENDPOINT_TIMEOUT, failure);
}

TEST_P(Rc, ExitWithoutCleanupDeliversCompletedSendsAndLogsNothing)
{
    const int count = 50;
    Process peer([&](ControlSocket &) {
        Node node({make_settings(GetParam())});
        ucp_ep_h ep = node.connect(a->get_address());
        for (int i = 0; i < count; i++)
            wait_request(ucp_tag_send_nbx(ep, &i, sizeof(i), 1, &NO_ATTRS),
                         [&] { ucp_worker_progress(node.worker); });
        exit(0);
    });

    EXPECT_EQ(0, peer.join([&] { progress(); }));
    for (int i = 0, number; i < count; i++) {
        ASSERT_OK(
            wait(ucp_tag_recv_nbx(a->worker, &number, sizeof(number), 1, FULL_MASK, &NO_ATTRS)));
        ASSERT_EQ(i, number);
    }
    wait_for_connections();
}

TEST_P(Rc, ExitClosesGracefullyAlsoIfTheProgressThreadPolledLast)
{
    Process peer([&](ControlSocket &parent) {
        Node node({make_settings(GetParam())});
        ucp_worker_params_t params = {};
        ucpx_worker_params_t options = {.field_mask = UCPX_WORKER_PARAM_FIELD_FLAGS,
                                        .flags = UCPX_WORKER_FLAG_AUTO_PROGRESS};
        ucp_worker_destroy(node.worker);
        require_ok(ucpx_worker_create(node.context, &params, &options, &node.worker),
                   "ucpx_worker_create");
        parent.send(node.get_address());
        parent.receive();
        exit(0);
    });

    ucp_ep_h ep = connect_with_error_handler(peer.receive());
    ASSERT_OK(wait(ucp_tag_send_nbx(ep, nullptr, 0, 1, &NO_ATTRS)));
    ASSERT_OK(wait(ucp_ep_flush_nbx(ep, &NO_ATTRS)));
    usleep(50000); // for the progress thread to accept the connection
    peer.send();
    progress_until([&] { return failure != UCS_OK; });
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, failure);
    EXPECT_EQ(0, peer.join());
}

TEST_P(Rc, SendersThatCloseWaitForAReceiverWhoseQueueIsFull)
{
    constexpr int SENDER_COUNT = 4, MESSAGE_COUNT = 6; // together more than 16 receive buffers
    Settings settings = make_settings(GetParam());
    settings["IB_RX_QUEUE_LEN"] = "16";
    Node receiver({settings});
    auto step = [&] { ucp_worker_progress(receiver.worker); };
    std::vector<std::unique_ptr<Process>> senders;

    for (int i = 0; i < SENDER_COUNT; i++) {
        senders.push_back(
            std::make_unique<Process>([&, address = receiver.get_address()](ControlSocket &parent) {
                Node idle_node({settings}), node({settings});
                auto progress_node = [&] { ucp_worker_progress(node.worker); };
                ucp_ep_h ep = node.connect(address);
                wait_request(ucp_tag_send_nbx(ep, nullptr, 0, 2, &NO_ATTRS), progress_node);
                parent.send();
                parent.receive();
                for (int j = 0; j < MESSAGE_COUNT; j++)
                    wait_request(ucp_tag_send_nbx(ep, nullptr, 0, 1, &NO_ATTRS), progress_node);
                parent.send();
            }));
        senders.back()->receive(step);
    }
    for (const auto &sender : senders) {
        sender->send();
        sender->receive();
    }
    sleep(11); // longer than the delay of the drain warning
    for (int i = 0; i < SENDER_COUNT * MESSAGE_COUNT; i++)
        ASSERT_OK(wait_request(
            ucp_tag_recv_nbx(receiver.worker, nullptr, 0, 1, FULL_MASK, &NO_ATTRS), step));
    for (const auto &sender : senders)
        EXPECT_EQ(0, sender->join(step));
    EXPECT_EQ(log.count_lines(), log.count_lines("waiting for a peer to call ucp_worker_progress"));
    log.take_text();
}

TEST(UdVerbs, DestroyNeedsNoPeerProgressOnceTheDataIsDelivered)
{
    REQUIRE_MODEL();
    Node receiver({make_settings("ud_verbs")});
    Process sender([address = receiver.get_address()](ControlSocket &) {
        Node node({make_settings("ud_verbs")});
        auto step = [&] { ucp_worker_progress(node.worker); };
        ucp_ep_h ep = node.connect(address);
        ASSERT_OK(wait_request(ucp_tag_send_nbx(ep, "x", 1, 1, &NO_ATTRS), step));
        ASSERT_OK(wait_request(ucp_ep_close_nbx(ep, &NO_ATTRS), step));
    });
    char byte = 0;

    EXPECT_EQ(0, sender.join());
    ASSERT_OK(wait_request(ucp_tag_recv_nbx(receiver.worker, &byte, 1, 1, FULL_MASK, &NO_ATTRS),
                           [&] { ucp_worker_progress(receiver.worker); }));
    EXPECT_EQ('x', byte);
}

TEST_P(Rc, UcxTransportNamesSelectIt)
{
    REQUIRE_MODEL();
    bool mlx5 = GetParam() == "rc_mlx5";

    for (const char *names : {"rc", "ib", "RC, sm", mlx5 ? "rc_x" : "rc_v", "^sm,tcp"})
        EXPECT_EQ(GetParam(),
                  get_selected_transport({{"TLS", names}, {"NET_DEVICES", "mlx5_0:1"}}));
    EXPECT_THROW(get_selected_transport({{"TLS", mlx5 ? "rc_v" : "rc_x"}}), std::runtime_error);
    EXPECT_EQ(1, log.count_lines("no transport reaches"));
    a = b = nullptr;
    log.take_text();
}

TEST_P(Rc, InvalidSettingIsNamedInTheError)
{
    for (auto [name, value] : {std::pair{"NET_DEVICES", "mlx5_77:1"},
                               {"IB_GID_INDEX", "254"},
                               {"IB_SL", "16"},
                               {"IB_TRAFFIC_CLASS", "256"}}) {
        ScopedEnv invalid_setting(("UCX_" + std::string(name)).c_str(), value);
        EXPECT_THROW(Node({{{"TLS", GetParam()}}}), std::runtime_error);
        EXPECT_EQ(1, log.count_lines(name)) << name;
        log.take_text();
    }
}
