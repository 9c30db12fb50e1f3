// Helpers for the failure tests: error recording, listeners, raw sockets and network namespaces.
#ifndef TEST_FAILURE_SUPPORT_H
#define TEST_FAILURE_SUPPORT_H

#include <common/harness.h>

#include <deque>
#include <netinet/in.h>
#include <unistd.h>

namespace test
{

constexpr size_t MIB = 1 << 20;

using Callback = std::function<void()>;

// A node with shorthands for tagged messages.
class Rank : public Node
{
public:
    explicit Rank(const Settings &settings, uint64_t extra_features = 0);
    explicit Rank(std::initializer_list<Settings::value_type> list) : Rank(Settings(list)) {}

    void *send(ucp_ep_h ep, const Bytes &data, ucp_tag_t tag = 1) const;
    void *receive(Bytes &buffer, ucp_tag_t tag = 1) const;
    ucs_status_t wait(ucs_status_ptr_t request) const;
    ucs_status_t close(ucp_ep_h ep, uint32_t flags = 0) const;

    // Returns whether `done` becomes true within `iteration_count` iterations, each of 200 progress
    // calls and a 1 ms sleep. Iterations take longer on a loaded machine, so the result does not
    // depend on the load.
    bool wait_until(int iteration_count, const std::function<bool()> &done) const;

    // Returns each message with tag 1, of up to `length` bytes, to `ep` until `control` is
    // readable.
    void echo_messages(ucp_ep_h ep, const ControlSocket &control, size_t length = MIB) const;
    // Sends `length` bytes to a peer that is in echo_messages. Throws unless they come back.
    void ping(ucp_ep_h ep, size_t length = 8) const;

    Callback progress; // progresses `worker`; see share_progress
};

// Makes `progress` of each of `ranks` progress all their workers.
void share_progress(const std::vector<Rank *> &ranks);

// An endpoint error handler that records its call count and the last status.
struct ErrorRecorder {
    ucp_ep_params_t make_params();

    int call_count = 0;
    ucs_status_t status = UCS_OK;
};

bool is_completed(void *request);
std::string get_transport_name(ucp_ep_h ep);
double get_cpu_seconds();

struct Address {
    Address() = default;
    explicit Address(const std::string &ip, uint16_t port = 0);

    ucs_sock_addr_t get() const;
    std::string get_ip() const;
    uint16_t get_port() const;

    sockaddr_storage storage = {};
};

// A listener that queues its connection requests.
class Server
{
public:
    explicit Server(const Rank &owner, const Address &bind_address = Address("127.0.0.1"));
    Server(const Server &) = delete;
    ~Server();

    ucp_conn_request_h pop_request();
    ucp_ep_h accept(ucp_ep_params_t params = {}, ucp_worker_h worker = nullptr);

    const Rank &rank;
    ucp_listener_h listener = nullptr;
    Address address;
    std::deque<ucp_conn_request_h> requests;
};

ucp_ep_h connect_to_listener(const Rank &client, const Address &server,
                             ucp_ep_params_t params = {});

// A plain TCP connection.
class Socket
{
public:
    explicit Socket(const Address &to);
    Socket(const Socket &) = delete;
    ~Socket();

    void write(const Bytes &bytes) const;
    // Discards received data, and returns whether the peer has closed the connection.
    bool is_closed_by_peer() const;

    int fd;
};

// The TCP ports on which this process listens.
std::vector<uint16_t> get_listening_ports();

// Moves this process to the new namespaces in `flags`, adding a user namespace if it lacks
// privileges.
bool enter_namespaces(int flags);
// Changes to the user `nobody` if this process runs as root.
void drop_privileges();
// Makes system call `number` fail with EPERM in this thread and in threads that it starts.
void forbid_system_call(unsigned number);
// Throws if `command` fails.
void run_shell(const std::string &command);

// Runs `body` in a child with its own network namespace, in which only loopback is up. Skips the
// test if the namespace cannot be created.
void run_isolated(const Callback &body);

// A second host, for use inside run_isolated: a child in another network namespace, connected by a
// veth pair. The parent's device is `left` (10.7.0.1, fd07::1) and the child's is `right`
// (10.7.0.2, fd07::2). The parent then runs `local_commands`, and the child `remote_commands`, with
// `ip -batch`.
class RemoteHost : public Process
{
public:
    explicit RemoteHost(const std::function<void(ControlSocket &parent)> &body,
                        const std::string &local_commands = "",
                        const std::string &remote_commands = "");
};

#define TEST_ON_SM_AND_TCP(suite)                                   \
    INSTANTIATE_TEST_SUITE_P(, suite, testing::Values("sm", "tcp"), \
                             [](const auto &each) { return each.param; })

// Returns sm, tcp, and the RC transports in FERRULE_TEST_TRANSPORTS.
std::vector<std::string> get_failure_detecting_transports();

#define TEST_ON_FAILURE_DETECTING_TRANSPORTS(suite)                                                \
    INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(test::get_failure_detecting_transports()), \
                             [](const auto &each) { return each.param; })

class TransportTest : public testing::TestWithParam<std::string>
{
protected:
    Settings settings = make_settings(GetParam());
};

} // namespace test

#endif
