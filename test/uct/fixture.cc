#include <uct/fixture.h>

namespace test
{

Completion::Completion()
    : uct_completion_t{
          [](uct_completion_t *self) { static_cast<Completion *>(self)->call_count++; }, 1, UCS_OK}
{
}

static uct_component_h find_component(const std::string &name)
{
    uct_component_h *components, found = nullptr;
    unsigned count;

    require_ok(uct_query_components(&components, &count), "uct_query_components");
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        require_ok(uct_component_query(components[i], &attr), "uct_component_query");
        if (name == attr.name)
            found = components[i];
    }
    uct_release_component_list(components);
    require_ok(found ? UCS_OK : UCS_ERR_NO_DEVICE, name.c_str());
    return found;
}

static ucs_status_t store_message(void *arg, void *data, size_t length, unsigned)
{
    auto *self = static_cast<Iface *>(arg);
    auto *bytes = static_cast<uint8_t *>(data);

    EXPECT_EQ(0U, reinterpret_cast<uintptr_t>(data) % 8);
    self->messages.emplace_back(bytes, bytes + length);
    if (self->on_message)
        self->on_message();
    return UCS_OK;
}

Iface::Iface(const std::string &transport, ucs_thread_mode_t mode)
    : component(find_component(transport))
{
    uct_md_config_t *md_config;
    require_ok(uct_md_config_read(component, nullptr, nullptr, &md_config), "uct_md_config_read");
    for (const auto &[name, value] : make_settings(transport))
        require_ok(uct_config_modify(md_config, name.c_str(), value.c_str()), "uct_config_modify");
    require_ok(uct_md_open(component, transport.c_str(), md_config, &md), "uct_md_open");
    uct_config_release(md_config);
    require_ok(uct_md_query(md, &md_attr), "uct_md_query");
    require_ok(ucs_async_context_create(UCS_ASYNC_MODE_THREAD, &async), "ucs_async_context_create");
    require_ok(uct_worker_create(async, mode, &worker), "uct_worker_create");

    uct_tl_resource_desc_t *resources;
    unsigned count;
    require_ok(uct_md_query_tl_resources(md, &resources, &count), "uct_md_query_tl_resources");
    require_ok(count > 0 ? UCS_OK : UCS_ERR_NO_DEVICE, transport.c_str());

    uct_iface_params_t params = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE |
                      UCT_IFACE_PARAM_FIELD_ERR_HANDLER | UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE};
    params.mode.device = {resources->tl_name, resources->dev_name};
    params.err_handler_arg = this;
    params.err_handler = [](void *arg, uct_ep_h, ucs_status_t status) {
        static_cast<Iface *>(arg)->errors.push_back(status);
        return UCS_OK;
    };
    uct_iface_config_t *config;
    require_ok(uct_md_iface_config_read(md, resources->tl_name, nullptr, nullptr, &config),
               "uct_md_iface_config_read");
    require_ok(uct_iface_open(md, worker, &params, config, &iface), "uct_iface_open");
    uct_config_release(config);
    uct_release_tl_resource_list(resources);

    require_ok(uct_iface_query(iface, &attr), "uct_iface_query");
    require_ok(uct_iface_set_am_handler(iface, AM_ID, store_message, this, 0),
               "uct_iface_set_am_handler");
    uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
}

Iface::~Iface()
{
    uct_iface_close(iface);
    uct_worker_destroy(worker);
    ucs_async_context_destroy(async);
    uct_md_close(md);
}

Bytes Iface::get_address() const
{
    Bytes bytes(attr.iface_addr_len + attr.device_addr_len);
    require_ok(uct_iface_get_address(iface, reinterpret_cast<uct_iface_addr_t *>(bytes.data())),
               "uct_iface_get_address");
    require_ok(uct_iface_get_device_address(
                   iface, reinterpret_cast<uct_device_addr_t *>(&bytes[attr.iface_addr_len])),
               "uct_iface_get_device_address");
    return bytes;
}

ucs_status_t Iface::connect(const Bytes &address, uct_ep_h *ep) const
{
    uct_ep_params_t params = {
        .field_mask =
            UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR,
        .iface = iface,
        .dev_addr = reinterpret_cast<const uct_device_addr_t *>(&address[attr.iface_addr_len]),
        .iface_addr = reinterpret_cast<const uct_iface_addr_t *>(address.data())};
    return uct_ep_create(&params, ep);
}

uct_ep_h Iface::connect(const Bytes &address) const
{
    uct_ep_h ep;
    require_ok(connect(address, &ep), "uct_ep_create");
    return ep;
}

unsigned Iface::progress() const
{
    return uct_worker_progress(worker);
}

std::function<void()> Iface::get_progress_fn() const
{
    return [this] { progress(); };
}

Memory::Memory(const Iface &iface, size_t length, bool is_allocated, unsigned access) : owner(iface)
{
    if (is_allocated) {
        require_ok(uct_iface_mem_alloc(owner.iface, length, access, "test", &mem),
                   "uct_iface_mem_alloc");
    } else {
        storage.resize(length);
        mem.address = storage.data();
        require_ok(uct_md_mem_reg(owner.md, mem.address, length, access, &mem.memh),
                   "uct_md_mem_reg");
    }
    data = static_cast<uint8_t *>(mem.address);
}

Memory::~Memory()
{
    release();
}

void Memory::release()
{
    if (mem.md) {
        uct_iface_mem_free(&mem);
    } else if (mem.memh) {
        EXPECT_OK(uct_md_mem_dereg(owner.md, mem.memh));
    }
    mem = {};
}

Bytes Memory::pack_remote_info() const
{
    Bytes bytes(owner.md_attr.rkey_packed_size + sizeof(data));
    require_ok(uct_md_mkey_pack(owner.md, mem.memh, bytes.data()), "uct_md_mkey_pack");
    memcpy(&bytes[owner.md_attr.rkey_packed_size], &data, sizeof(data));
    return bytes;
}

uct_iov_t Memory::make_iov(size_t offset, size_t length) const
{
    return {data + offset, length, mem.memh, 0, 1};
}

Bytes Memory::read(size_t offset, size_t length) const
{
    return {data + offset, data + offset + length};
}

void Memory::write(size_t offset, const Bytes &bytes) const
{
    std::copy(bytes.begin(), bytes.end(), data + offset);
}

Key::Key(const Iface &iface, const Bytes &remote_info) : component(iface.component)
{
    require_ok(uct_rkey_unpack(component, remote_info.data(), &bundle), "uct_rkey_unpack");
    rkey = bundle.rkey;
    memcpy(&address, &remote_info[remote_info.size() - sizeof(address)], sizeof(address));
}

Key::~Key()
{
    EXPECT_OK(uct_rkey_release(component, &bundle));
}

size_t pack_bytes(void *dest, void *bytes)
{
    const auto &source = *static_cast<const Bytes *>(bytes);
    std::copy(source.begin(), source.end(), static_cast<uint8_t *>(dest));
    return source.size();
}

void unpack_bytes(void *bytes, const void *data, size_t length)
{
    const auto *start = static_cast<const uint8_t *>(data);
    auto &target = *static_cast<Bytes *>(bytes);
    target.insert(target.end(), start, start + length);
}

void UctPair::SetUp()
{
    a = std::make_shared<Iface>(GetParam());
    b = GetParam() == "self" ? a : std::make_shared<Iface>(GetParam());
    ep = a->connect(b->get_address());
}

void UctPair::progress()
{
    a->progress();
    if (b)
        b->progress();
}

void UctPair::progress_until(const std::function<bool()> &done)
{
    spin_until(done, [this] { progress(); });
}

ssize_t UctPair::retry_until_posted(const std::function<ssize_t()> &operation)
{
    ssize_t result = 0;
    progress_until([&] { return (result = operation()) != UCS_ERR_NO_RESOURCE; });
    return result;
}

ucs_status_t
UctPair::run_to_completion(const std::function<ucs_status_t(uct_completion_t *)> &operation)
{
    Completion comp;
    auto status = static_cast<ucs_status_t>(retry_until_posted([&] { return operation(&comp); }));

    EXPECT_EQ(0, comp.call_count);
    if (status != UCS_INPROGRESS)
        return status;
    progress_until([&] { return comp.call_count > 0; });
    return comp.status;
}

ucs_status_t UctPair::flush()
{
    return run_to_completion([this](uct_completion_t *comp) { return uct_ep_flush(ep, 0, comp); });
}

void UctPair::send(uint64_t header)
{
    ASSERT_EQ(0,
              retry_until_posted([&] { return uct_ep_am_short(ep, AM_ID, header, nullptr, 0); }));
}

uint64_t UctPair::fill_send_queue()
{
    const Bytes payload(4000);
    uint64_t count = 1;
    ucs_status_t status;

    send(0);
    while ((status = uct_ep_am_short(ep, AM_ID, count, payload.data(), payload.size())) == UCS_OK)
        count++;
    EXPECT_EQ(UCS_ERR_NO_RESOURCE, status);
    return count;
}

void UctPair::expect_numbered_messages(uint64_t count)
{
    progress_until([&] { return b->messages.size() >= count; });
    ASSERT_EQ(count, b->messages.size());
    for (uint64_t i = 0; i < count; i++)
        ASSERT_EQ(0, memcmp(&i, b->messages[i].data(), sizeof(i))) << "message " << i;
}

} // namespace test
