// Long messages over TCP: a buffer is not read after its send has completed.
#include <failure/support.h>

#include <algorithm>
#include <csignal>
#include <sys/time.h>

using namespace test;

static constexpr uint8_t OVERWRITE_BYTE = 0xee;

// Messages that are posted together. Each starts at offset 1 of its buffer, which is overwritten
// when its send completes.
class Batch
{
public:
    Batch(ucp_ep_h ep, const std::vector<size_t> &lengths)
    {
        for (size_t length : lengths) {
            Bytes &buffer = out.emplace_back(1 + length, out.size() + 1);
            ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                         UCP_OP_ATTR_FIELD_USER_DATA,
                                         .user_data = &buffer};
            param.cb.send = [](void *, ucs_status_t, void *arg) {
                auto *bytes = static_cast<Bytes *>(arg);
                std::fill(bytes->begin(), bytes->end(), OVERWRITE_BYTE);
            };
            sends.push_back(ucp_tag_send_nbx(ep, &buffer[1], length, 1, &param));
            in.emplace_back(length);
        }
    }

    void post_receives(const Rank &receiver)
    {
        for (Bytes &buffer : in)
            receives.push_back(receiver.receive(buffer));
    }

    bool is_intact(size_t i) const
    {
        return in[i] == Bytes(in[i].size(), i + 1);
    }

    std::deque<Bytes> out, in;
    std::vector<void *> sends, receives;
};

class LongSend : public testing::Test
{
protected:
    LongSend()
    {
        share_progress({&sender, &receiver});
    }

    // Returns when the receives are posted and the receiver has sent each RTR.
    void match_receives(Batch &batch, ucp_ep_h to)
    {
        Bytes empty;
        void *marker = sender.send(to, empty, 2);
        EXPECT_OK(receiver.wait(receiver.receive(empty, 2)));
        EXPECT_OK(sender.wait(marker));
        batch.post_receives(receiver);
        ucp_worker_progress(receiver.worker);
    }

    static void progress_rank(const Rank &rank, int call_count)
    {
        while (call_count-- > 0)
            ucp_worker_progress(rank.worker);
    }

    // The receiver lags, so the socket fills.
    void expect_all_arrive()
    {
        Batch batch(ep, {262145, MIB, 1040385, 1040384 + 16385, 600001, 9 * MIB + 3, MIB});

        match_receives(batch, ep);
        spin_until(
            [&] { return std::all_of(batch.sends.begin(), batch.sends.end(), is_completed); },
            [&] {
                progress_rank(sender, 20);
                progress_rank(receiver, 1);
            });
        for (size_t i = 0; i < batch.sends.size(); i++) {
            EXPECT_OK(sender.wait(batch.sends[i]));
            EXPECT_OK(receiver.wait(batch.receives[i]));
            EXPECT_TRUE(batch.is_intact(i)) << i;
        }
    }

    LogCapture log;
    Rank sender{make_settings("tcp")}, receiver{make_settings("tcp")};
    ucp_ep_h ep = sender.connect(receiver.get_address());
};

TEST_F(LongSend, BufferIsReusableWhenItsSendCompletes)
{
    expect_all_arrive();
    size_t descriptors = count_open_fds();
    expect_all_arrive();
    EXPECT_EQ(descriptors, count_open_fds());
    EXPECT_EQ("", log.get_text());
}

TEST_F(LongSend, SignalsDoNotCorruptTransfers)
{
    struct sigaction action = {}, old_action; // with no SA_RESTART
    action.sa_handler = [](int) {};
    const itimerval interval = {{0, 100}, {0, 100}}, disabled = {};

    sigaction(SIGALRM, &action, &old_action);
    setitimer(ITIMER_REAL, &interval, nullptr);
    for (int round = 0; round < 20 && !HasFailure(); round++)
        expect_all_arrive();
    setitimer(ITIMER_REAL, &disabled, nullptr);
    sigaction(SIGALRM, &old_action, nullptr);
}

TEST_F(LongSend, ForcedCloseNeverDeliversOverwrittenData)
{
    size_t failure_count = 0;

    expect_all_arrive(); // opens the socket's window
    for (int steps = 0; steps < 6; steps++) {
        ucp_ep_h closed_ep = sender.connect(receiver.get_address());
        Batch batch(closed_ep, {300000, 300000, 32 * MIB});

        match_receives(batch, closed_ep);
        progress_rank(sender, 20);
        for (int step = 0; step < steps; step++)
            sender.progress();
        EXPECT_OK(sender.close(closed_ep, UCP_EP_CLOSE_FLAG_FORCE));
        for (size_t i = 0; i < batch.sends.size(); i++) {
            ucs_status_t status = sender.wait(batch.sends[i]);
            EXPECT_EQ(status, receiver.wait(batch.receives[i]));
            EXPECT_TRUE(status == UCS_OK ? batch.is_intact(i) : status == UCS_ERR_CANCELED);
            failure_count += status != UCS_OK;
        }
    }
    EXPECT_GE(failure_count, 3);
    expect_all_arrive();
}

TEST_F(LongSend, WriteToReturnedBufferNeverReachesPeer)
{
    Batch batch(ep, {8 * MIB, 8 * MIB});

    match_receives(batch, ep);
    progress_rank(sender, 20);
    sender.close(ep, UCP_EP_CLOSE_FLAG_FORCE);
    for (size_t i = 0; i < batch.sends.size(); i++) {
        sender.wait(batch.sends[i]);
        receiver.wait(batch.receives[i]);
        EXPECT_EQ(0, std::count(batch.in[i].begin(), batch.in[i].end(), OVERWRITE_BYTE));
    }
    EXPECT_EQ(1, batch.in[0][0]);
}

// The receiver reads a short message and is killed just before a long one is written. Its socket
// accepts the first packet of the long message and resets the second.
static void send_to_killed_peer()
{
    Settings settings = make_settings("tcp");
    settings["RNDV_THRESH"] = "1";
    Rank rank(settings);
    Bytes short_data(8), data(MIB), empty;
    Process peer([&](ControlSocket &parent) {
        Rank other(settings);
        parent.send(other.get_address());
        other.wait(other.receive(empty, 2));
        void *first = other.receive(short_data);
        other.receive(data);
        parent.send();
        other.wait(first);
        other.progress();
        parent.send();
        pause();
    });
    ErrorRecorder recorder;
    ucp_ep_h ep = rank.connect(peer.receive(), recorder.make_params());

    ucp_request_param_t kill_param = {.op_attr_mask =
                                          UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                      .user_data = &peer};
    kill_param.cb.send = [](void *, ucs_status_t, void *arg) {
        static_cast<Process *>(arg)->receive();
        static_cast<Process *>(arg)->send_signal();
    };
    EXPECT_OK(rank.wait(rank.send(ep, empty, 3)));
    void *first = ucp_tag_send_nbx(ep, short_data.data(), short_data.size(), 1, &kill_param);
    void *second = rank.send(ep, data), *third = rank.send(ep, data);
    EXPECT_OK(rank.wait(rank.send(ep, empty, 2)));
    peer.receive();
    EXPECT_OK(rank.wait(first));
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, rank.wait(second));
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, rank.wait(third));
}

TEST(LongSendToKilledPeer, RaisesNoSigpipeAndPreservesAPendingOne)
{
    EXPECT_EQ(0, Process([](ControlSocket &) {
                     sigset_t sigpipe, pending;
                     signal(SIGPIPE, SIG_DFL);
                     send_to_killed_peer();

                     sigemptyset(&sigpipe);
                     sigaddset(&sigpipe, SIGPIPE);
                     pthread_sigmask(SIG_BLOCK, &sigpipe, nullptr);
                     for (int raised : {0, 1}) {
                         if (raised)
                             raise(SIGPIPE);
                         send_to_killed_peer();
                         sigpending(&pending);
                         EXPECT_EQ(raised, sigismember(&pending, SIGPIPE));
                     }
                 }).join());
}
