// Threads that share a worker, or a context. These also run under ThreadSanitizer.
#include <ucp/support.h>

#include <atomic>
#include <thread>
#include <unistd.h>

using namespace test;

namespace
{

constexpr size_t THREAD_COUNT = 4;

void run_threads(size_t count, const std::function<void(size_t)> &body)
{
    std::vector<std::jthread> threads;

    for (size_t i = 0; i < count; i++)
        threads.emplace_back([&body, i] { EXPECT_NO_THROW(body(i)); });
}

class Threads : public UcpTest
{
protected:
    void SetUp() override
    {
        open_nodes(make_thread_options(UCS_THREAD_MODE_MULTI, UCP_FEATURE_WAKEUP));
    }
};

} // namespace

TEST_ON_ALL_TRANSPORTS(Threads);

TEST_P(Threads, WorkerReportsTheRequestedThreadMode)
{
    for (auto mode : {UCS_THREAD_MODE_SINGLE, UCS_THREAD_MODE_SERIALIZED, UCS_THREAD_MODE_MULTI}) {
        ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
        open_nodes(make_thread_options(mode));
        ASSERT_OK(ucp_worker_query(a->worker, &attr));
        EXPECT_EQ(mode, attr.thread_mode);
        expect_transfers_work();
    }
}

TEST_P(Threads, SendProbeReceiveAndCancelOnSharedWorkers)
{
    run_threads(THREAD_COUNT, [&](size_t thread_index) {
        for (size_t round = 0; round < 150; round++) {
            size_t length = round % 25 ? round : FEW_SIZES[round / 25 % 5];
            Buffer sent(make_pattern(length, thread_index), DATATYPES[round % 3]),
                received(make_blank(length));
            ucp_request_param_t param = make_datatype_param(sent.datatype);
            auto send_function = round % 4 ? ucp_tag_send_nbx : ucp_tag_send_sync_nbx;
            ucp_tag_message_h message;

            void *unmatched_receive =
                ucp_tag_recv_nbx(b->worker, nullptr, 0, 99, FULL_MASK, &NO_ATTRS);
            void *sending = send_function(a_to_b, sent.pointer, sent.count, thread_index, &param);
            if (round % 2) {
                ASSERT_OK(wait(ucp_tag_recv_nbx(b->worker, received.pointer, length, thread_index,
                                                FULL_MASK, &NO_ATTRS)));
            } else {
                progress_until([&] {
                    return message =
                               ucp_tag_probe_nb(b->worker, thread_index, FULL_MASK, 1, nullptr);
                });
                ASSERT_OK(wait(
                    ucp_tag_msg_recv_nbx(b->worker, received.pointer, length, message, &NO_ATTRS)));
            }
            ASSERT_OK(wait(sending));
            ucp_request_cancel(b->worker, unmatched_receive);
            ASSERT_EQ(UCS_ERR_CANCELED, wait(unmatched_receive));
            ASSERT_TRUE(received.has_content(sent.get_bytes()));
        }
    });
}

TEST_P(Threads, RequestIsFreedWhileAnotherThreadCompletesIt)
{
    constexpr uint64_t ROUND_COUNT = 200;
    std::vector<uint64_t> received(ROUND_COUNT + 1);
    std::vector<void *> requests;
    std::atomic<uint64_t> sent{0};

    for (uint64_t &word : received)
        requests.push_back(
            ucp_tag_recv_nbx(b->worker, &word, sizeof(word), 1, FULL_MASK, &NO_ATTRS));
    run_threads(2, [&](size_t thread_index) {
        for (uint64_t round = 0; round < ROUND_COUNT; round++) {
            if (thread_index == 0) {
                ASSERT_OK(wait(ucp_tag_send_nbx(a_to_b, &round, sizeof(round), 1, &NO_ATTRS)));
                ucp_worker_progress(b->worker);
                sent.store(round + 1, std::memory_order_relaxed); // relaxed, so it hides no race
            } else {
                while (sent.load(std::memory_order_relaxed) <= round && !HasFailure())
                    std::this_thread::yield();
                ucp_request_free(requests[round]);
            }
        }
    });
    ASSERT_OK(wait(ucp_tag_send_nbx(a_to_b, &ROUND_COUNT, sizeof(ROUND_COUNT), 1, &NO_ATTRS)));
    ASSERT_OK(wait(requests.back()));
    for (uint64_t round = 0; round <= ROUND_COUNT; round++)
        EXPECT_EQ(round, received[round]);
}

TEST_P(Threads, HandlersSendWhileOtherThreadsOpenAndCloseEndpoints)
{
    Bytes address = b->get_address();
    ucp_request_param_t reply = make_flags_param(UCP_AM_SEND_FLAG_REPLY);
    set_handler(*b, 1, [](const Bytes &header, void *, size_t, auto &param) {
        void *reply_request = ucp_tag_send_nbx(param.reply_ep, nullptr, 0, header[0], &NO_ATTRS);
        if (UCS_PTR_IS_PTR(reply_request))
            ucp_request_free(reply_request);
        return UCS_OK;
    });

    run_threads(THREAD_COUNT, [&](size_t thread_index) {
        for (int round = 0; round < 50; round++) {
            ucp_ep_h ep = a->connect(address);
            ASSERT_OK(wait(ucp_am_send_nbx(ep, 1, &thread_index, 1, nullptr, 0, &reply)));
            ASSERT_OK(
                wait(ucp_tag_recv_nbx(a->worker, nullptr, 0, thread_index, FULL_MASK, &NO_ATTRS)));
            ASSERT_OK(wait(ucp_ep_close_nbx(ep, &NO_ATTRS)));
        }
    });
}

TEST_P(Threads, AtomicsOnOneWordAreAtomicWhicheverKeyEachUses)
{
    constexpr uint64_t ROUND_COUNT = 300;
    Mapping allocated(*b, 8), alias(*b, 8, allocated.data);
    sync_nodes();
    Key keys[] = {unpack_key(a_to_b, allocated.pack_key()), unpack_key(a_to_b, alias.pack_key())};
    std::atomic<uint64_t> sum{0};

    run_threads(THREAD_COUNT, [&](size_t thread_index) {
        for (uint64_t round = 0, old; round < ROUND_COUNT; round++) {
            ASSERT_OK(wait(ucp_atomic_fetch_nb(a_to_b, UCP_ATOMIC_FETCH_OP_FADD, 1, &old, 8,
                                               alias.get_address(), keys[thread_index % 2].get(),
                                               nullptr)));
            sum += old;
            if (round % 16 == thread_index) {
                ASSERT_OK(ucp_worker_fence(a->worker));
                ASSERT_OK(wait(ucp_worker_flush_nbx(a->worker, &NO_ATTRS)));
            }
        }
    });
    EXPECT_EQ(THREAD_COUNT * ROUND_COUNT * (THREAD_COUNT * ROUND_COUNT - 1) / 2, sum);
}

TEST_P(Threads, EachHasAWorkerOfOneContextAndMapsMemoryInIt)
{
    run_threads(THREAD_COUNT, [&](size_t thread_index) {
        ucp_worker_params_t params = {};
        ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
        ucp_worker_h worker;
        ucp_address_t *address;
        ucp_ep_h ep;
        size_t size;
        auto step = [&] { ucp_worker_progress(worker); };

        ASSERT_OK(ucp_worker_create(a->context, &params, &worker));
        ASSERT_OK(ucp_worker_get_address(worker, &address, &size));
        ep_params.address = address;
        ASSERT_OK(ucp_ep_create(worker, &ep_params, &ep));
        ucp_worker_release_address(worker, address);
        for (size_t round = 0; round < 30; round++) {
            Bytes sent = make_pattern(50001, thread_index + round), memory(sent.size());
            Mapping mapping(*a, sent.size(), round % 2 ? memory.data() : nullptr);
            Key key = unpack_key(ep, mapping.pack_key());
            ASSERT_OK(wait_request(ucp_put_nbx(ep, sent.data(), sent.size(), mapping.get_address(),
                                               key.get(), &NO_ATTRS),
                                   step));
            ASSERT_OK(wait_request(ucp_ep_flush_nbx(ep, &NO_ATTRS), step));
            ASSERT_EQ(0, memcmp(mapping.data, sent.data(), sent.size()));
        }
        ucp_worker_destroy(worker);
    });
}

TEST_P(Threads, OneProgressThreadServesSendersThatNeverProgress)
{
    std::atomic<size_t> active_sender_count{THREAD_COUNT};
    Bytes sent = make_pattern(50001);

    run_threads(THREAD_COUNT + 1, [&](size_t thread_index) {
        if (thread_index == THREAD_COUNT) {
            progress_until([&] { return active_sender_count == 0; });
            return;
        }
        Bytes received(sent.size());
        for (int round = 0; round < 30; round++) {
            void *requests[] = {
                ucp_tag_send_sync_nbx(a_to_b, sent.data(), sent.size(), thread_index, &NO_ATTRS),
                ucp_tag_recv_nbx(b->worker, received.data(), sent.size(), thread_index, FULL_MASK,
                                 &NO_ATTRS)};
            for (void *request : requests)
                EXPECT_OK(wait_request(request, [] { usleep(20); }));
        }
        EXPECT_TRUE(received == sent);
        active_sender_count--;
    });
}

TEST_P(Threads, BlockedThreadWakesForOperationsOfAnotherThread)
{
    std::atomic<bool> stop{false};
    Bytes sent = make_pattern(LONG_SIZE), received(LONG_SIZE);

    run_threads(3, [&](size_t thread_index) {
        ucp_worker_h worker = thread_index ? b->worker : a->worker;
        while (thread_index < 2 && !stop) {
            if (!ucp_worker_progress(worker)) {
                ASSERT_OK(ucp_worker_wait(worker));
            }
        }
        if (thread_index < 2) {
            ASSERT_OK(ucp_worker_signal(worker)); // wakes the other thread if they share the worker
            return;
        }
        std::shared_ptr<void> stop_guard(nullptr, [&](void *) {
            stop = true;
            ucp_worker_signal(a->worker);
            ucp_worker_signal(b->worker);
        });
        for (size_t round = 0; round < 40; round++) {
            size_t length = FEW_SIZES[round % 5];
            void *sending = ucp_tag_send_sync_nbx(a_to_b, sent.data(), length, 1, &NO_ATTRS);
            usleep(round * 10);
            void *receiving =
                ucp_tag_recv_nbx(b->worker, received.data(), LONG_SIZE, 1, FULL_MASK, &NO_ATTRS);
            for (void *request : {sending, receiving})
                ASSERT_OK(wait_request(request, [] { usleep(20); }));
        }
    });
}
