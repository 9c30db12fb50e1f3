// Processes on one host: transfers without peer progress, scaling, and long messages.
#include <ucp/support.h>

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

using namespace test;

namespace
{

class SharedMemory : public UcpTest
{
protected:
    // Whether the kernel permits process_vm_readv on a child process.
    static bool is_cma_permitted()
    {
        static char byte;
        Process peer([](ControlSocket &parent) { parent.receive(); });
        iovec iov = {.iov_base = &byte, .iov_len = 1};
        return process_vm_readv(peer.pid, &iov, 1, &iov, 1, 0) == 1;
    }

    ucs_status_t wait_on_node(const Node &node, const Op &op)
    {
        spin_until([&] { return op.is_done(); }, [&] { ucp_worker_progress(node.worker); });
        return op.status;
    }
};

// A buffer of more than 4 GiB that uses a few MiB: all windows but the first and the last map the
// same pages.
class HugeBuffer
{
public:
    static constexpr size_t WINDOW = 1 << 20, LENGTH = (size_t{4} << 30) + WINDOW;

    HugeBuffer()
        : data(static_cast<uint8_t *>(
              mmap(nullptr, LENGTH, ACCESS, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))),
          tail(data + LENGTH - WINDOW)
    {
        int fd = memfd_create("window", 0);
        EXPECT_EQ(0, ftruncate(fd, WINDOW));
        for (uint8_t *window = data + WINDOW; window < tail; window += WINDOW)
            EXPECT_EQ(window,
                      mmap(window, WINDOW, ACCESS, MAP_SHARED | MAP_FIXED | MAP_POPULATE, fd, 0));
        close(fd);
    }

    ~HugeBuffer()
    {
        munmap(data, LENGTH);
    }

    uint8_t *data, *tail;

private:
    static constexpr int ACCESS = PROT_READ | PROT_WRITE;
};

using Incast = UcpTest;

} // namespace

TEST_ON_SHARED_MEMORY(SharedMemory);
TEST_BETWEEN_WORKERS(Incast);

TEST_P(SharedMemory, LongReceiveCompletesWithoutSenderProgress)
{
    if (!is_cma_permitted())
        GTEST_SKIP() << "the kernel denies process_vm_readv";
    for (size_t round = 0; round < 4; round++) {
        TRACE(round);
        Buffer received(make_blank(8 * LONG_SIZE), round & 1 ? ALLOCATED : CONTIG, b.get());
        Op op;
        Process sender([&](ControlSocket &parent) {
            Node node({make_settings("sm")});
            Buffer sent(make_pattern(8 * LONG_SIZE), round & 2 ? ALLOCATED : CONTIG, &node);
            ucp_ep_h ep = node.connect(parent.receive());
            void *sending = ucp_tag_send_nbx(ep, sent.pointer, sent.count, 1, &NO_ATTRS);
            parent.receive();
            EXPECT_OK(wait_request(sending, [&] { ucp_worker_progress(node.worker); }));
        });

        sender.send(b->get_address());
        receive(op, received, 1);
        ASSERT_OK(wait(op));
        EXPECT_TRUE(received.has_content(make_pattern(8 * LONG_SIZE)));
        sender.send();
        EXPECT_EQ(0, sender.join());
    }
}

TEST_P(SharedMemory, GetsCompleteWithoutTargetProgress)
{
    if (!is_cma_permitted())
        GTEST_SKIP() << "the kernel denies process_vm_readv";
    Bytes memory = make_pattern(LONG_SIZE);
    Mapping mapping(*b, LONG_SIZE, memory.data());
    Key key = unpack_key(a_to_b, mapping.pack_key());

    for (size_t round = 0; round < 1500; round++) { // more requests than a ring holds
        size_t length = round < 3 ? LONG_SIZE : 9;
        Bytes received(length);
        Op op;
        op = ucp_get_nbx(a_to_b, received.data(), length, mapping.get_address(), key.get(),
                         op.make_send_param());
        ASSERT_OK(ucp_worker_fence(a->worker));
        ASSERT_OK(wait_on_node(*a, op)) << round;
        ASSERT_TRUE(received == make_pattern(length)) << round;
    }
    expect_transfers_work();
}

TEST_P(SharedMemory, AllocatedMemoryNeedsNoTargetProgress)
{
    Mapping mapping(*b, 16);
    Key key = unpack_key(a_to_b, mapping.pack_key());
    uint64_t value = 5, old;

    EXPECT_EQ(nullptr, ucp_put_nbx(a_to_b, &value, 8, mapping.get_address(), key.get(), &NO_ATTRS));
    EXPECT_EQ(nullptr, ucp_atomic_fetch_nb(a_to_b, UCP_ATOMIC_FETCH_OP_FADD, 2, &old, 8,
                                           mapping.get_address(), key.get(), nullptr));
    EXPECT_EQ(nullptr, ucp_get_nbx(a_to_b, &value, 8, mapping.get_address(), key.get(), &NO_ATTRS));
    EXPECT_EQ(nullptr, ucp_ep_flush_nbx(a_to_b, &NO_ATTRS));
    EXPECT_TRUE(old == 5 && value == 7);
}

TEST_P(SharedMemory, CancelledSendStaysCancelledAfterItsSenderIsDestroyed)
{
    for (size_t length : {9, 100001}) {
        open_nodes();
        Buffer sent(make_pattern(length));
        Op op;
        send_sync(op, sent, 1);
        sync_nodes();
        while (!ucp_tag_send_nbx(a_to_b, nullptr, 0, 2,
                                 &NO_ATTRS)) { // fills the ring, so RNDV_CANCEL cannot be sent
        }
        op.cancel(*a);
        EXPECT_EQ(UCS_ERR_CANCELED, op.status);
        a = nullptr;
        progress_until([&] { return ucp_stream_recv_data_nb(b_to_a, &op.info.length); });
        EXPECT_FALSE(has_unexpected(1)) << length;
    }
}

TEST_P(SharedMemory, MessageMayBeLongerThanFourGibibytes)
{
    HugeBuffer sent, received;
    Op sending, receiving;

    memcpy(sent.data, make_pattern(HugeBuffer::WINDOW, 1).data(), HugeBuffer::WINDOW);
    memcpy(sent.tail, make_pattern(HugeBuffer::WINDOW, 2).data(), HugeBuffer::WINDOW);
    sending = ucp_tag_send_nbx(a_to_b, sent.data, HugeBuffer::LENGTH, 1, sending.make_send_param());
    receiving = ucp_tag_recv_nbx(b->worker, received.data, HugeBuffer::LENGTH, 1, FULL_MASK,
                                 receiving.make_tag_param());
    ASSERT_OK(wait(receiving));
    ASSERT_OK(wait(sending));
    EXPECT_EQ(HugeBuffer::LENGTH, receiving.info.length);
    EXPECT_TRUE(!memcmp(sent.data, received.data, HugeBuffer::WINDOW) &&
                !memcmp(sent.tail, received.tail, HugeBuffer::WINDOW));
}

TEST_P(SharedMemory, IdlePeerUsesLittleMemoryAndTwoDescriptors)
{
    constexpr size_t PEERS = 256, MAX_BYTES = 64 << 10;
    Bytes address = b->get_address(), buffer(100000);
    rlimit limit;

    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_max < 5 * PEERS)
        GTEST_SKIP() << "`ulimit -Hn` is too low";
    Process peers_process([&](ControlSocket &parent) {
        std::deque<Node> nodes;
        std::vector<ucp_ep_h> eps;
        auto step = [&] {
            for (const Node &node : nodes)
                ucp_worker_progress(node.worker);
        };
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
        for (size_t i = 0; i < PEERS; i++) { // both sides connect, which uses the most resources
            eps.push_back(nodes.emplace_back(Options{make_settings("sm")}).connect(address));
            parent.send(nodes.back().get_address());
        }
        for (size_t i = 0; i < PEERS; i++) {
            auto progress_sender = [&] { ucp_worker_progress(nodes[i].worker); };
            ASSERT_OK(wait_request(ucp_tag_recv_nbx(nodes[i].worker, buffer.data(), buffer.size(),
                                                    1, FULL_MASK, &NO_ATTRS),
                                   progress_sender));
            ASSERT_OK(
                wait_request(ucp_tag_send_nbx(eps[i], buffer.data(), buffer.size(), 2, &NO_ATTRS),
                             progress_sender));
        }
        parent.receive([&] {
            step();
            usleep(2000);
        });
    });

    size_t bytes = get_resident_bytes(), descriptors = count_open_fds();
    std::vector<ucp_ep_h> eps;
    for (size_t i = 0; i < PEERS; i++)
        eps.push_back(b->connect(peers_process.receive()));
    for (ucp_ep_h ep : eps) {
        ASSERT_OK(wait(ucp_tag_send_nbx(ep, buffer.data(), buffer.size(), 1, &NO_ATTRS)));
        ASSERT_OK(wait(
            ucp_tag_recv_nbx(b->worker, buffer.data(), buffer.size(), 2, FULL_MASK, &NO_ATTRS)));
    }
    spin_until([&] { return IS_SANITIZED || get_resident_bytes() <= bytes + PEERS * MAX_BYTES; },
               [&] {
                   progress();
                   usleep(2000);
               });
    EXPECT_LE(count_open_fds(), descriptors + 2 * PEERS + 4); // 4 for the first pair and a doorbell
    peers_process.send();
    EXPECT_EQ(0, peers_process.join());
}

TEST_P(Incast, SixtyFourSendersToOneLoseNothing)
{
    constexpr size_t PROCESSES = 4, WORKERS = 16, MESSAGES = 100;
    auto make_content = [](size_t sender, size_t index) {
        return make_pattern(index % 33 ? index : SIZES[(sender + index) % 13], sender);
    };
    Bytes address = b->get_address(), buffer(LONG_SIZE);
    std::deque<Process> processes;

    for (size_t first = 0; first < PROCESSES * WORKERS; first += WORKERS) {
        processes.emplace_back([&](ControlSocket &parent) {
            std::deque<Node> nodes;
            std::deque<Bytes> sent;
            std::vector<void *> requests;
            auto step = [&] {
                for (const Node &node : nodes)
                    ucp_worker_progress(node.worker);
            };
            for (size_t sender = first; sender < first + WORKERS; sender++) {
                ucp_ep_h ep =
                    nodes.emplace_back(Options{make_settings(GetParam())}).connect(address);
                for (size_t index = 0; index < MESSAGES; index++) {
                    const Bytes &data = sent.emplace_back(make_content(sender, index));
                    requests.push_back(
                        ucp_tag_send_nbx(ep, data.data(), data.size(), sender, &NO_ATTRS));
                }
            }
            for (void *request : requests)
                ASSERT_OK(wait_request(request, step));
            parent.receive(step);
        });
    }

    std::vector<size_t> counts(PROCESSES * WORKERS);
    for (size_t i = 0; i < counts.size() * MESSAGES; i++) {
        Op op;
        op = ucp_tag_recv_nbx(b->worker, buffer.data(), LONG_SIZE, 0, 0, op.make_tag_param());
        ASSERT_OK(wait(op));
        Bytes expected = make_content(op.info.sender_tag, counts.at(op.info.sender_tag)++);
        ASSERT_TRUE(Bytes(buffer.data(), buffer.data() + op.info.length) == expected);
    }
    for (Process &process : processes) {
        process.send();
        EXPECT_EQ(0, process.join([&] { progress(); }));
    }
}
