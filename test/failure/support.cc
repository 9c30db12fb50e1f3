#include <failure/support.h>

#include <algorithm>
#include <arpa/inet.h>
#include <fstream>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>

namespace test
{

Rank::Rank(const Settings &settings, uint64_t extra_features)
    : Node({settings, ALL_FEATURES | extra_features}),
      progress([this] { ucp_worker_progress(worker); })
{
}

void *Rank::send(ucp_ep_h ep, const Bytes &data, ucp_tag_t tag) const
{
    return ucp_tag_send_nbx(ep, data.data(), data.size(), tag, &NO_ATTRS);
}

void *Rank::receive(Bytes &buffer, ucp_tag_t tag) const
{
    return ucp_tag_recv_nbx(worker, buffer.data(), buffer.size(), tag, FULL_MASK, &NO_ATTRS);
}

ucs_status_t Rank::wait(ucs_status_ptr_t request) const
{
    return wait_request(request, progress);
}

ucs_status_t Rank::close(ucp_ep_h ep, uint32_t flags) const
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
    return wait(ucp_ep_close_nbx(ep, &param));
}

bool Rank::wait_until(int iteration_count, const std::function<bool()> &done) const
{
    for (int i = 0; i < iteration_count && !done(); i++) {
        for (int j = 0; j < 200; j++)
            progress();
        usleep(1000);
    }
    return done();
}

void Rank::echo_messages(ucp_ep_h ep, const ControlSocket &control, size_t length) const
{
    Bytes buffer(length);
    ucp_tag_recv_info_t info;

    while (!control.is_readable()) {
        progress();
        if (ucp_tag_probe_nb(worker, 1, FULL_MASK, 0, &info)) {
            require_ok(wait(receive(buffer)), "echo receive");
            require_ok(wait(ucp_tag_send_nbx(ep, buffer.data(), info.length, 1, &NO_ATTRS)),
                       "echo send");
        }
    }
}

void Rank::ping(ucp_ep_h ep, size_t length) const
{
    Bytes out = make_pattern(length, length), in(length);

    require_ok(wait(send(ep, out)), "ping send");
    require_ok(wait(receive(in)), "ping receive");
    require_ok(in == out ? UCS_OK : UCS_ERR_IO_ERROR, "ping data comparison");
}

void share_progress(const std::vector<Rank *> &ranks)
{
    for (Rank *rank : ranks) {
        rank->progress = [ranks] {
            for (const Rank *each : ranks)
                ucp_worker_progress(each->worker);
        };
    }
}

ucp_ep_params_t ErrorRecorder::make_params()
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER};
    params.err_handler = {[](void *arg, ucp_ep_h, ucs_status_t error) {
                              static_cast<ErrorRecorder *>(arg)->call_count++;
                              static_cast<ErrorRecorder *>(arg)->status = error;
                          },
                          this};
    return params;
}

bool is_completed(void *request)
{
    return !UCS_PTR_IS_PTR(request) || ucp_request_check_status(request) != UCS_INPROGRESS;
}

std::string get_transport_name(ucp_ep_h ep)
{
    ucp_transport_entry_t entry;
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                          .transports = {&entry, 1, sizeof(entry)}};
    require_ok(ucp_ep_query(ep, &attr), "ucp_ep_query");
    return std::string(entry.transport_name) + "/" + entry.device_name;
}

std::vector<std::string> get_failure_detecting_transports()
{
    std::vector<std::string> names = {"sm", "tcp"};
    for (const std::string &name : get_transports()) {
        if (has_hardware_rma(name))
            names.push_back(name);
    }
    return names;
}

double get_cpu_seconds()
{
    timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return double(time.tv_sec) + double(time.tv_nsec) * 1e-9;
}

Address::Address(const std::string &ip, uint16_t port)
{
    auto *v4 = reinterpret_cast<sockaddr_in *>(&storage);
    auto *v6 = reinterpret_cast<sockaddr_in6 *>(&storage);

    v4->sin_port = htons(port);
    storage.ss_family = inet_pton(AF_INET, ip.c_str(), &v4->sin_addr) == 1 ? AF_INET : AF_INET6;
    if (storage.ss_family == AF_INET6)
        inet_pton(AF_INET6, ip.c_str(), &v6->sin6_addr);
}

ucs_sock_addr_t Address::get() const
{
    return {reinterpret_cast<const sockaddr *>(&storage), sizeof(storage)};
}

std::string Address::get_ip() const
{
    char text[INET6_ADDRSTRLEN] = "";
    const void *v4 = &reinterpret_cast<const sockaddr_in *>(&storage)->sin_addr;
    const void *v6 = &reinterpret_cast<const sockaddr_in6 *>(&storage)->sin6_addr;

    inet_ntop(storage.ss_family, storage.ss_family == AF_INET ? v4 : v6, text, sizeof(text));
    return text;
}

uint16_t Address::get_port() const
{
    return ntohs(reinterpret_cast<const sockaddr_in *>(&storage)->sin_port);
}

Server::Server(const Rank &owner, const Address &bind_address) : rank(owner)
{
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                  UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr = bind_address.get()};
    params.conn_handler = {[](ucp_conn_request_h request, void *arg) {
                               static_cast<Server *>(arg)->requests.push_back(request);
                           },
                           this};
    require_ok(ucp_listener_create(rank.worker, &params, &listener), "ucp_listener_create");

    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    require_ok(ucp_listener_query(listener, &attr), "ucp_listener_query");
    address.storage = attr.sockaddr;
}

Server::~Server()
{
    ucp_listener_destroy(listener);
}

ucp_conn_request_h Server::pop_request()
{
    spin_until([this] { return !requests.empty(); }, rank.progress);
    ucp_conn_request_h request = requests.front();
    requests.pop_front();
    return request;
}

ucp_ep_h Server::accept(ucp_ep_params_t params, ucp_worker_h worker)
{
    ucp_ep_h ep;
    params.field_mask |= UCP_EP_PARAM_FIELD_CONN_REQUEST;
    params.conn_request = pop_request();
    require_ok(ucp_ep_create(worker ? worker : rank.worker, &params, &ep),
               "ucp_ep_create from a connection request");
    return ep;
}

ucp_ep_h connect_to_listener(const Rank &client, const Address &server, ucp_ep_params_t params)
{
    ucp_ep_h ep;
    params.field_mask |= UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
    params.flags |= UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
    params.sockaddr = server.get();
    require_ok(ucp_ep_create(client.worker, &params, &ep), "ucp_ep_create from a socket address");
    return ep;
}

static void check_errno(bool succeeded, const std::string &operation)
{
    if (!succeeded)
        throw std::system_error(errno, std::generic_category(), operation);
}

Socket::Socket(const Address &to) : fd(socket(to.storage.ss_family, SOCK_STREAM, 0))
{
    check_errno(connect(fd, to.get().addr, to.get().addrlen) == 0, "connect");
}

Socket::~Socket()
{
    close(fd);
}

void Socket::write(const Bytes &bytes) const
{
    check_errno(send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL) == ssize_t(bytes.size()),
                "send");
}

bool Socket::is_closed_by_peer() const
{
    char bytes[256];
    ssize_t count = recv(fd, bytes, sizeof(bytes), MSG_DONTWAIT);
    return count == 0 || (count < 0 && errno != EAGAIN);
}

std::vector<uint16_t> get_listening_ports()
{
    std::vector<uint16_t> ports;

    for (int fd = 0; fd < 1024; fd++) {
        Address address;
        int is_listening = 0;
        socklen_t size = sizeof(is_listening), length = sizeof(address.storage);
        if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &size) == 0 && is_listening &&
            getsockname(fd, reinterpret_cast<sockaddr *>(&address.storage), &length) == 0 &&
            address.storage.ss_family != AF_UNIX &&
            !std::ranges::contains(ports, address.get_port()))
            ports.push_back(address.get_port());
    }
    return ports;
}

bool enter_namespaces(int flags)
{
    uid_t user = geteuid();
    gid_t group = getegid();

    if (!(flags & CLONE_NEWUSER) && unshare(flags) == 0)
        return true;
    if (unshare(flags | CLONE_NEWUSER) != 0)
        return false;
    std::ofstream("/proc/self/setgroups") << "deny";
    std::ofstream("/proc/self/uid_map") << "0 " << user << " 1";
    std::ofstream("/proc/self/gid_map") << "0 " << group << " 1";
    return geteuid() == 0;
}

void drop_privileges()
{
    constexpr int NOBODY = 65534;

    if (geteuid() != 0 || setgroups(0, nullptr) != 0)
        return;
    check_errno(setgid(NOBODY) == 0 && setuid(NOBODY) == 0, "setgid or setuid");
    prctl(PR_SET_DUMPABLE, 1); // setuid cleared both
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void forbid_system_call(unsigned number)
{
    sock_filter code[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    sock_fprog program = {.len = std::size(code), .filter = code};

    ASSERT_EQ(0, prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    ASSERT_EQ(0, prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}

void run_shell(const std::string &command)
{
    // NOLINTNEXTLINE(cert-env33-c): the commands are the tests' own
    if (system(("PATH=$PATH:/usr/sbin:/sbin; " + command).c_str()) != 0)
        throw std::runtime_error("command failed: " + command);
}

void run_isolated(const Callback &body)
{
    constexpr int NOT_ALLOWED = 77;

    int result = Process([&](ControlSocket &) {
                     if (!enter_namespaces(CLONE_NEWNET))
                         _exit(NOT_ALLOWED);
                     run_shell("ip link set lo up");
                     body();
                 }).join();
    if (result == NOT_ALLOWED)
        GTEST_SKIP() << "this user may not create network namespaces";
    EXPECT_EQ(0, result);
}

static void configure_device(const std::string &device, int number,
                             const std::string &extra_commands)
{
    std::string host = std::to_string(number);
    run_shell("ip -batch - <<END\nlink set lo up\naddress add 10.7.0." + host + "/24 dev " +
              device + "\naddress add fd07::" + host + "/64 nodad dev " + device + "\nlink set " +
              device + " up\n" + extra_commands + "\nEND");
}

// The kernel may delay the carrier by a second, unless a process queries `device`.
static void wait_for_carrier(const std::string &device)
{
    run_shell("ip link show dev " + device + " >/dev/null 2>&1 || true");
}

RemoteHost::RemoteHost(const std::function<void(ControlSocket &)> &body,
                       const std::string &local_commands, const std::string &remote_commands)
    : Process([&](ControlSocket &parent) {
          check_errno(unshare(CLONE_NEWNET) == 0, "unshare");
          parent.send();
          parent.receive();
          configure_device("right", 2, remote_commands);
          wait_for_carrier("right");
          parent.send();
          body(parent);
      })
{
    receive();
    run_shell("ip link add left type veth peer name right netns " + std::to_string(pid));
    configure_device("left", 1, local_commands);
    send();
    receive();
    wait_for_carrier("left");
}

} // namespace test
