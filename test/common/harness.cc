#include <common/harness.h>

#include <atomic>
#include <fcntl.h>
#include <sched.h>
#include <sstream>
#include <stdexcept>
#include <unistd.h>

void PrintTo(ucs_status_t status, std::ostream *stream)
{
    *stream << ucs_status_string(status);
}

namespace test
{

const ucp_request_param_t NO_ATTRS = {};

Bytes make_pattern(size_t length, unsigned seed)
{
    Bytes bytes(length);
    uint8_t *data = bytes.data();
    for (size_t i = 0; i < length; i++)
        data[i] = (i * 2654435761U >> 11) + seed;
    return bytes;
}

void require_ok(ucs_status_t status, const char *operation)
{
    if (status != UCS_OK)
        throw std::runtime_error(std::string(operation) + ": " + ucs_status_string(status));
}

std::vector<std::string> get_transports()
{
    const char *variable = getenv("FERRULE_TEST_TRANSPORTS");
    std::istringstream list(variable ? variable : "self,sm,tcp");
    std::vector<std::string> names;
    for (std::string name; std::getline(list, name, ',');)
        names.push_back(name);
    return names;
}

Settings make_settings(const std::string &transport)
{
    Settings settings = {{"TLS", transport}};
    if ((transport == "tcp" || transport == "udp") && !getenv("TWO_HOSTS_SECOND"))
        settings["NET_DEVICES"] = "lo";
    return settings;
}

bool has_hardware_rma(const std::string &transport)
{
    return transport.starts_with("rc_");
}

// Under test/failure/two-hosts, successive nodes alternate between the two network namespaces. A
// socket stays in the namespace where it was created.
static void move_to_next_host()
{
    static std::atomic<unsigned> node_count;
    const char *second = getenv("TWO_HOSTS_SECOND");
    if (!second)
        return;

    std::string path = std::string("/proc/") + (node_count++ % 2 ? second : "1") + "/ns/net";
    int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    require_ok(setns(fd, CLONE_NEWNET) == 0 ? UCS_OK : UCS_ERR_IO_ERROR, "setns");
    close(fd);
}

Node::Node(const Options &options)
{
    move_to_next_host();

    ucp_config_t *config;
    require_ok(ucp_config_read(nullptr, nullptr, &config), "ucp_config_read");
    for (const auto &[name, value] : options.settings)
        require_ok(ucp_config_modify(config, name.c_str(), value.c_str()), "ucp_config_modify");

    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = options.features};
    ucs_status_t status = ucp_init(&params, config, &context);
    ucp_config_release(config);
    require_ok(status, "ucp_init");

    ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = options.thread_mode};
    if ((status = ucp_worker_create(context, &worker_params, &worker)) != UCS_OK)
        ucp_cleanup(context);
    require_ok(status, "ucp_worker_create");
}

Node::~Node()
{
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
}

Bytes Node::get_address() const
{
    ucp_address_t *address;
    size_t length;
    require_ok(ucp_worker_get_address(worker, &address, &length), "ucp_worker_get_address");
    Bytes bytes(reinterpret_cast<uint8_t *>(address),
                reinterpret_cast<uint8_t *>(address) + length);
    ucp_worker_release_address(worker, address);
    return bytes;
}

ucp_ep_h Node::connect(const Bytes &address, ucp_ep_params_t params) const
{
    ucp_ep_h ep;
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = reinterpret_cast<const ucp_address_t *>(address.data());
    require_ok(ucp_ep_create(worker, &params, &ep), "ucp_ep_create");
    return ep;
}

ucs_status_t wait_request(ucs_status_ptr_t request, const std::function<void()> &step)
{
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    spin_until([&] { return ucp_request_check_status(request) != UCS_INPROGRESS; }, step);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

void NodePair::SetUp()
{
    open_nodes();
}

void NodePair::open_nodes(Options options)
{
    options.settings.merge(make_settings(GetParam()));
    a = b = nullptr;
    a = std::make_shared<Node>(options);
    b = GetParam() == "self" ? a : std::make_shared<Node>(options);

    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS,
                              .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    a_to_b = a->connect(b->get_address(), params);
    b_to_a = b->connect(a->get_address(), params);
}

void NodePair::progress()
{
    for (const auto &node : {a.get(), b.get()}) {
        if (node)
            ucp_worker_progress(node->worker);
    }
}

void NodePair::progress_until(const std::function<bool()> &done)
{
    spin_until(done, [this] { progress(); });
}

ucs_status_t NodePair::wait(ucs_status_ptr_t request)
{
    return wait_request(request, [this] { progress(); });
}

} // namespace test
