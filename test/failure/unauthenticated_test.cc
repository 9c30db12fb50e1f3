// Connections to the worker's and the listener's ports that violate the protocol.
#include <failure/support.h>

using namespace test;

template <typename T> static Bytes to_bytes(T value)
{
    const auto *start = reinterpret_cast<const uint8_t *>(&value);
    return Bytes(start, start + sizeof(value));
}

static Bytes operator+(Bytes first, const Bytes &second)
{
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

static Bytes make_record(uint8_t kind, uint8_t type = 0, uint32_t length = 0, uint64_t imm = 0)
{
    return Bytes{kind, type, 0, 0} + to_bytes(length) + to_bytes(imm);
}

class Unauthenticated : public testing::Test
{
protected:
    enum {
        FRAME = 1,
        ACK_REQUEST = 2,
        TAG = 0,
        DATA = 255
    };

    Unauthenticated()
    {
        share_progress({&rank, &client});
    }

    // A worker's address holds its wire version at byte 4, and its token at byte 24.
    Bytes make_hello(uint64_t id) const
    {
        Bytes address = rank.get_address();
        return Bytes{'F', 'H', 'e', 'l'} + Bytes(&address[4], &address[8]) + to_bytes(id) +
               Bytes(&address[24], &address[32]) + Bytes(64);
    }

    void expect_dropped(const Address &port, const Bytes &bytes, bool then_close = false)
    {
        Socket socket(port);
        socket.write(bytes);
        if (then_close)
            shutdown(socket.fd, SHUT_WR);
        EXPECT_TRUE(rank.wait_until(1000, [&] { return socket.is_closed_by_peer(); }));
    }

    void TearDown() override
    {
        expect_clients_are_served();
    }

    // A valid client can connect through the worker's port and through the listener.
    void expect_clients_are_served()
    {
        Bytes out = make_pattern(100), in(100);

        EXPECT_TRUE(server.requests.empty());
        for (ucp_ep_h ep :
             {client.connect(rank.get_address()), connect_to_listener(client, server.address)}) {
            void *sent = client.send(ep, out);
            if (get_transport_name(ep) != "tcp/lo")
                server.accept();
            EXPECT_OK(rank.wait(rank.receive(in)));
            EXPECT_OK(client.wait(sent));
            EXPECT_EQ(out, in);
        }
    }

    LogCapture log;
    Rank rank{make_settings("tcp")};
    Address worker_port{"127.0.0.1", get_listening_ports().at(0)};
    Rank client{make_settings("tcp")};
    Server server{rank};
};

TEST_F(Unauthenticated, WithTheTokenAndTheProtocolIsServed)
{
    Socket socket(worker_port);
    Bytes in(5);
    void *receive_request = rank.receive(in, 9);

    for (uint8_t byte : make_hello(1) + make_record(FRAME, TAG, 5, 9) + make_pattern(8)) {
        socket.write({byte});
        rank.progress();
    }
    EXPECT_OK(rank.wait(receive_request));
    EXPECT_EQ(make_pattern(5), in);
}

TEST_F(Unauthenticated, InvalidDataIsDroppedWithoutALogLine)
{
    for (const Address &port : {worker_port, server.address}) {
        for (const Bytes &invalid_data :
             {make_pattern(88), make_pattern(30000), Bytes(200), Bytes(200, 0xff)})
            expect_dropped(port, invalid_data);
        expect_dropped(port, {}, true);
        expect_dropped(port, {'F'}, true);
    }
    EXPECT_EQ("", log.get_text());
}

TEST_F(Unauthenticated, WrongTokenOrVersionDeliversNothing)
{
    ucp_tag_recv_info_t info;

    for (size_t offset : {4, 16, 23}) {
        Bytes hello = make_hello(1);
        hello[offset] ^= 1;
        expect_dropped(worker_port, hello + make_record(FRAME, TAG, 0, 9));
    }
    EXPECT_EQ(nullptr, ucp_tag_probe_nb(rank.worker, 0, 0, 0, &info));
    EXPECT_EQ("", log.get_text());
}

TEST_F(Unauthenticated, InvalidRecordClosesItsConnection)
{
    size_t initial_bytes = get_resident_bytes();
    uint64_t id = 0;

    for (const Bytes &invalid :
         {make_record(FRAME, TAG, UINT32_MAX), make_record(FRAME, DATA, UINT32_MAX),
          make_record(FRAME, TAG, MIB), make_record(FRAME, 200), make_record(0), make_record(77),
          make_record(ACK_REQUEST, 0, 8)})
        expect_dropped(worker_port, make_hello(++id) + invalid);
    expect_dropped(worker_port, make_hello(++id) + make_record(FRAME, TAG, 100), true);
    EXPECT_LT(get_resident_bytes(), initial_bytes + 32 * MIB);
}

TEST_F(Unauthenticated, InvalidRequestNeverReachesTheHandler)
{
    Bytes address = client.get_address(), corrupted = address, oversized = address;
    Bytes header =
        Bytes{'F', 'C', 'a', 'l'} + Bytes(&address[4], &address[8]) + Bytes{1} + Bytes(15);
    Bytes newer = header;

    newer[4]++;
    corrupted.back()++;
    oversized[8] = oversized[9] = 0xff;
    for (const Bytes &invalid :
         {newer + address, header + corrupted, header + oversized, header + Bytes(100)})
        expect_dropped(server.address, invalid);
}

TEST_F(Unauthenticated, PendingConnectionsDoNotBlockValidClients)
{
    std::deque<Socket> sockets;

    for (int i = 0; i < 50; i++) {
        sockets.emplace_back(worker_port);
        sockets.emplace_back(server.address).write({'F', 'C'});
    }
    rank.wait_until(2, [] { return false; });
    expect_clients_are_served();

    // The clients did not have to wait for the hello timeout of the pending connections.
    EXPECT_FALSE(sockets[sockets.size() - 2].is_closed_by_peer());
    EXPECT_FALSE(sockets.back().is_closed_by_peer());
    EXPECT_TRUE(server.requests.empty());
    EXPECT_EQ("", log.get_text());
}

// The test acts as an authenticated peer that sends one message of LENGTH bytes in DATA frames.
class DataFrames : public Unauthenticated
{
protected:
    static constexpr uint8_t BEGIN = 5, RTS = 6, RTR = 7, ACK = 9;
    static constexpr size_t LENGTH = 64, HALF = LENGTH / 2, POSITION_SHIFT = 22;
    static constexpr uint64_t MESSAGE_TAG = 9;

    DataFrames()
    {
        socket.write(make_hello(1));
    }

    void start_message(uint8_t type, uint64_t send_id)
    {
        socket.write(make_record(FRAME, type, 16, MESSAGE_TAG) + to_bytes(LENGTH) +
                     to_bytes(send_id));
    }

    void send_half(uint64_t receive_id, size_t offset, uint8_t value)
    {
        socket.write(make_record(FRAME, DATA, HALF, receive_id + (offset << POSITION_SHIFT)) +
                     Bytes(HALF, value));
    }

    // Returns the receive id in the worker's next RTR, which is the last record that it has sent.
    uint64_t wait_for_rtr(uint64_t send_id)
    {
        Bytes header = make_record(FRAME, RTR, 16, send_id), input;
        uint64_t receive_id = 0;

        EXPECT_TRUE(rank.wait_until(5000, [&] {
            for (uint8_t byte; recv(socket.fd, &byte, 1, MSG_DONTWAIT) == 1;)
                input.push_back(byte);
            if (input.size() < 32 || !std::equal(header.begin(), header.end(), input.end() - 32))
                return false;
            memcpy(&receive_id, &input[input.size() - 16], sizeof(receive_id));
            return true;
        }));
        return receive_id;
    }

    void expect_second_half_rejected(void *request, uint64_t receive_id)
    {
        send_half(receive_id, 0, 1);
        send_half(receive_id, HALF - 16, 2);
        EXPECT_EQ(UCS_ERR_IO_ERROR, rank.wait(request));
        EXPECT_EQ(Bytes(HALF, 1) + Bytes(HALF), in);
    }

    Socket socket{worker_port};
    Bytes in = Bytes(LENGTH);
};

TEST_F(DataFrames, EagerFragmentAtAWrongOffsetClosesTheConnection)
{
    void *request = rank.receive(in, MESSAGE_TAG);

    start_message(BEGIN, 0);
    expect_second_half_rejected(request, 0);
}

TEST_F(DataFrames, RendezvousFragmentAtAWrongOffsetClosesTheConnection)
{
    void *request = rank.receive(in, MESSAGE_TAG);

    start_message(RTS, 1);
    expect_second_half_rejected(request, wait_for_rtr(1));
}

TEST_F(DataFrames, FragmentOfAnEarlierReceiveIsDropped)
{
    void *request = rank.receive(in, MESSAGE_TAG);
    start_message(RTS, 1);
    uint64_t old_id = wait_for_rtr(1);
    socket.write(make_record(FRAME, ACK, 1, old_id) + to_bytes(UCS_ERR_CANCELED) + Bytes(7));
    ASSERT_EQ(UCS_ERR_CANCELED, rank.wait(request));

    request = rank.receive(in, MESSAGE_TAG);
    start_message(RTS, 2);
    uint64_t new_id = wait_for_rtr(2);
    ASSERT_EQ(old_id % (1 << POSITION_SHIFT), new_id % (1 << POSITION_SHIFT)) << "table index";
    send_half(old_id, 0, 0xff);
    send_half(new_id, 0, 1);
    send_half(old_id, HALF, 0xff);
    send_half(new_id, HALF, 2);
    EXPECT_OK(rank.wait(request));
    EXPECT_EQ(Bytes(HALF, 1) + Bytes(HALF, 2), in);
}
