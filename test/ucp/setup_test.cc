// Settings, contexts, workers and mappings, and their errors for invalid input.
#include <ucp/support.h>

#include <regex.h>
#include <sys/mman.h>
#include <unistd.h>

using namespace test;

namespace
{

// These tests do not depend on the transport.
class Setup : public UcpTest
{
protected:
    static ucs_status_t try_init(uint64_t features = UCP_FEATURE_TAG)
    {
        ucp_params_t params = {.field_mask = features ? uint64_t{UCP_PARAM_FIELD_FEATURES} : 0,
                               .features = features};
        ucp_context_h context;
        ucs_status_t status = ucp_init(&params, nullptr, &context);
        if (status == UCS_OK)
            ucp_cleanup(context);
        return status;
    }

    ucs_status_t try_map(void *address, size_t length, unsigned flags, ucp_mem_h *handle = nullptr)
    {
        ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                     UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                       .address = address,
                                       .length = length,
                                       .flags = flags};
        ucp_mem_h unused;
        return ucp_mem_map(a->context, &params, handle ? handle : &unused);
    }

    // Returns the log of a child that sends a short and a long message with `settings` and exits.
    std::string capture_child_log(Settings settings)
    {
        a = b = nullptr; // a child cannot free them, which would count as a leak
        Process child([&](ControlSocket &) {
            open_nodes({settings});
            for (size_t length : {size_t{9}, LONG_SIZE}) {
                Buffer sent(make_pattern(length), IOV), received(make_blank(length));
                Op sending, receiving;
                receive(receiving, received, 1);
                send(sending, sent, 1);
                EXPECT_TRUE(wait(receiving) == UCS_OK && wait(sending) == UCS_OK);
            }
            a = b = nullptr;
            exit(HasFailure());
        });
        EXPECT_EQ(0, child.join());
        return log.take_text();
    }
};

bool has_line(const std::string &text, const char *expression)
{
    regex_t compiled;
    regcomp(&compiled, expression, REG_EXTENDED | REG_NEWLINE | REG_NOSUB);
    bool found = regexec(&compiled, text.c_str(), 0, nullptr, 0) == 0;
    regfree(&compiled);
    return found;
}

#define EXPECT_LINE(text, expression) EXPECT_PRED2(has_line, text, expression)

} // namespace

TEST_ON_SHARED_MEMORY(Setup);

TEST_P(Setup, LibraryReportsItsVersionAndThreadLevel)
{
    ucp_lib_attr_t attr = {.field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    unsigned major, minor, release;

    ucp_get_version(&major, &minor, &release);
    EXPECT_TRUE(major == UCP_API_MAJOR && minor == UCP_API_MINOR);
    EXPECT_EQ(std::to_string(major) + "." + std::to_string(minor) + "." + std::to_string(release),
              ucp_get_version_string());
    ASSERT_OK(ucp_lib_query(&attr));
    EXPECT_EQ(UCS_THREAD_MODE_MULTI, attr.max_thread_level);
}

TEST_P(Setup, ContextNeedsFeaturesThatExist)
{
    expect_logged_status(UCS_ERR_INVALID_PARAM, try_init(0), "UCP_PARAM_FIELD_FEATURES");
    expect_logged_status(UCS_ERR_UNSUPPORTED, try_init(UCP_FEATURE_TAG | UCP_FEATURE_EXPORTED_MEMH),
                         "UCP_FEATURE_EXPORTED_MEMH");
    expect_logged_status(UCS_ERR_UNSUPPORTED, try_init(UCS_BIT(50)), "unknown");
    EXPECT_OK(try_init(UCS_BIT(50) | UCP_FEATURE_TAG));
}

TEST_P(Setup, InvalidSettingIsNamedInTheError)
{
    const char *const cases[][2] = {
        {"UCX_RNDV_THRESH", "lots"}, {"UCX_LOG_LEVEL", "loud"},
        {"UCX_TLS", "sm,^self"},     {"UCX_STATS_DEST", "udp:somewhere"},
        {"UCX_PROFILE_MODE", "all"}, {"UCX_LOG_FILE", "/no/such/directory/log"}};

    for (const auto &[name, value] : cases) {
        ScopedEnv invalid_setting(name, value);
        expect_logged_status(UCS_ERR_INVALID_PARAM, try_init(),
                             (std::string(name) + "=" + value).c_str());
    }
    ScopedEnv unknown_transport("UCX_TLS", "no_such_transport");
    expect_logged_status(UCS_ERR_NO_DEVICE, try_init(), "choose among self, sm");
}

TEST_P(Setup, UcxTransportNamesAreAccepted)
{
    const std::pair<const char *, bool> cases[] = {
        {"sm", true},           {"shm", true},    {"posix,cma", true}, {" SysV , self ", true},
        {"^tcp", true},         {"^posix", true}, {"all", true},       {"self", false},
        {"^posix,sysv", false}, {"^sm", false},   {"self,cma", false}};

    for (auto [list, has_sm] : cases) {
        ucp_context_print_info(Node({{{"TLS", list}, {"NET_DEVICES", "lo"}}}).context, stderr);
        // Open MPI parses this format.
        EXPECT_EQ(has_sm,
                  has_line(log.take_text(), "^#      resource [0-9]+ +:  md [0-9]+ +dev [0-9]+ "
                                            "+flags -- sm/memory$"))
            << list;
    }
}

TEST_P(Setup, SettingsAreReadChangedAndPrinted)
{
    ScopedEnv plain("UCX_RNDV_THRESH", "1k"), prefixed("UCX_MPI_RNDV_THRESH", "2k");
    ucp_config_t *config;

    ASSERT_OK(ucp_config_read("MPI", nullptr, &config));
    for (const char *name : {"HANDLE_ERRORS", "CM_REUSEADDR", "MAX_RMA_RAILS", "ADDRESS_VERSION"})
        EXPECT_OK(ucp_config_modify(config, name, "y"));
    EXPECT_OK(ucp_config_modify(config, "TLS", "sm"));
    expect_logged_status(UCS_OK, ucp_config_modify(config, "RNDV_TRESH", "1"),
                         "mean UCX_RNDV_THRESH");
    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_config_modify(config, "RNDV_THRESH", "-1"),
                         "expected a size");

    ucp_config_print(config, stderr, "title", UCS_CONFIG_PRINT_CONFIG);
    ucp_config_release(config);
    EXPECT_FALSE(has_line(log.get_text(), "^([^U]|UCX_[A-Z0-9_]*$)"));
    EXPECT_LINE(log.get_text(), "^UCX_TLS=sm$");
    EXPECT_LINE(log.take_text(), "^UCX_RNDV_THRESH=2k$");
}

TEST_P(Setup, WorkerChecksItsParametersAndIgnoresFieldsOutsideTheMask)
{
    ucp_worker_params_t params;
    ucp_worker_h worker;

    memset(&params, 0x77, sizeof(params));
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_worker_create(a->context, &params, &worker),
                         "thread mode");
    params.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT;
    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_worker_create(a->context, &params, &worker),
                         "power of two");
    params.field_mask = UCP_WORKER_PARAM_FIELD_FLAGS | UCS_BIT(60);
    ASSERT_OK(ucp_worker_create(a->context, &params, &worker));
    ucp_worker_destroy(worker);
}

TEST_P(Setup, EachWorkerHasAnIdAndAlsoANetworkOnlyAddress)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS |
                                            UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
                              .address_flags = UCP_WORKER_ADDRESS_FLAG_NET_ONLY};
    auto get_worker_uid = [](void *address) {
        ucp_worker_address_attr_t id = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};
        require_ok(ucp_worker_address_query(static_cast<ucp_address_t *>(address), &id),
                   "ucp_worker_address_query");
        return id.worker_uid;
    };

    ASSERT_OK(ucp_worker_query(b->worker, &attr));
    EXPECT_EQ(get_worker_uid(b->get_address().data()), get_worker_uid(attr.address));
    EXPECT_NE(get_worker_uid(a->get_address().data()), get_worker_uid(attr.address));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = attr.address};
    ucp_ep_h ep;
    expect_logged_status(UCS_ERR_UNREACHABLE,
                         ucp_ep_create(Node({make_settings("sm")}).worker, &params, &ep),
                         "check UCX_TLS");
    ucp_worker_release_address(b->worker, attr.address);
}

TEST_P(Setup, EndpointNeedsAFerruleAddress)
{
    const uint32_t foreign = 0x20;
    ucp_ep_params_t params = {};
    ucp_ep_h ep;

    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_ep_create(a->worker, &params, &ep), "no peer");
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    for (const void *address : {static_cast<const void *>(&foreign), {}}) {
        params.address = static_cast<const ucp_address_t *>(address);
        expect_logged_status(UCS_ERR_INVALID_ADDR, ucp_ep_create(a->worker, &params, &ep),
                             "runs Ferrule too");
    }
}

TEST_P(Setup, MalformedOperationIsRejectedAndAffectsNoOther)
{
    ucp_request_param_t huge = make_datatype_param(ucp_dt_make_contig(1 << 20));
    ucp_request_param_t conflicting_flags =
        make_flags_param(UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV);
    ucp_request_param_t foreign = make_attr_param(UCP_OP_ATTR_FIELD_MEMORY_TYPE);
    foreign.memory_type = UCS_MEMORY_TYPE_ROCM;
    ucp_generic_dt_ops_t no_ops = {};
    ucp_datatype_t datatype;
    Bytes data(9000);

    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_tag_send_nbx(a_to_b, "", SIZE_MAX, 1, &huge),
                         "check the count");
    expect_logged_status(UCS_ERR_EXCEEDS_LIMIT,
                         ucp_tag_send_nbx(a_to_b, "", SIZE_MAX, 1, &NO_ATTRS), "check the count");
    expect_logged_status(UCS_ERR_UNSUPPORTED, ucp_tag_send_nbx(a_to_b, "", 1, 1, &foreign), "rocm");
    expect_logged_status(UCS_ERR_INVALID_PARAM,
                         ucp_am_send_nbx(a_to_b, 65536, "", 0, "", 0, &NO_ATTRS), "0 to 65535");
    expect_logged_status(UCS_ERR_INVALID_PARAM,
                         ucp_am_send_nbx(a_to_b, 1, data.data(), data.size(), "", 0, &NO_ATTRS),
                         "send the rest as data");
    expect_logged_status(UCS_ERR_INVALID_PARAM,
                         ucp_am_send_nbx(a_to_b, 1, "", 0, "", 0, &conflicting_flags),
                         "contradict");
    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_dt_create_generic(&no_ops, nullptr, &datatype),
                         "callbacks");

    post_send({1}, 1);
    sync_nodes();
    ucp_tag_message_h unremoved_message = ucp_tag_probe_nb(b->worker, 1, FULL_MASK, 0, nullptr);
    expect_logged_status(
        UCS_ERR_INVALID_PARAM,
        ucp_tag_msg_recv_nbx(b->worker, data.data(), 1, unremoved_message, &NO_ATTRS), "`remove`");
    EXPECT_TRUE(receive_message(1) == Bytes{1});
}

TEST_P(Setup, MalformedMappingIsRejected)
{
    constexpr unsigned FIXED = UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED;
    ucp_mem_map_params_t empty_params = {};
    ucp_mem_h handle;
    char byte;

    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_mem_map(a->context, &empty_params, &handle),
                         "no length");
    expect_logged_status(UCS_ERR_INVALID_PARAM, try_map(nullptr, 1, 0), "give an address");
    expect_logged_status(UCS_ERR_INVALID_PARAM, try_map(&byte, SIZE_MAX, 0), "check the length");
    expect_logged_status(UCS_ERR_INVALID_PARAM, try_map(nullptr, 1, FIXED), "start of a page");
    expect_logged_status(UCS_ERR_NO_MEMORY, try_map(nullptr, UCS_BIT(46), UCP_MEM_MAP_ALLOCATE),
                         "more than there is memory");

    ASSERT_OK(try_map(&byte, 1, 0, &handle));
    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_mem_unmap(b->context, handle),
                         "in this context");
    ASSERT_OK(ucp_mem_unmap(a->context, handle));
    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_mem_unmap(a->context, handle),
                         "unmap each once");
}

// As Open MPI makes its symmetric heap.
TEST_P(Setup, FixedAllocationReplacesAReservationAndTakesAdvice)
{
    constexpr unsigned FLAGS = UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED | UCP_MEM_MAP_NONBLOCK;
    constexpr size_t LENGTH = 256 << 20;
    auto *range =
        static_cast<char *>(mmap(nullptr, LENGTH, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    ucp_mem_advise_params_t advice = {.field_mask = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS |
                                                    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                                                    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
                                      .address = range + 3,
                                      .length = 5000,
                                      .advice = UCP_MADV_WILLNEED};
    ucp_mem_h handle;

    ASSERT_OK(try_map(range, LENGTH, FLAGS, &handle));
    ASSERT_OK(ucp_mem_query(handle, &attr));
    EXPECT_TRUE(attr.address == range && attr.length >= LENGTH && range[LENGTH - 1]++ == 0);
    expect_logged_status(UCS_ERR_ALREADY_EXISTS, try_map(range, 1, FLAGS), "earlier allocation");
    EXPECT_OK(ucp_mem_advise(a->context, handle, &advice));
    advice.length = LENGTH;
    expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_mem_advise(a->context, handle, &advice),
                         "not inside the mapping");
}

TEST_P(Setup, ForkedChildCannotUseOrCorruptTheParentContext)
{
    Mapping mapping(*a, 1);
    mapping.data[0] = 7;

    Process child([&](ControlSocket &) {
        ucp_worker_params_t params = {};
        ucp_worker_h worker;
        expect_logged_status(UCS_ERR_INVALID_PARAM, ucp_worker_create(a->context, &params, &worker),
                             "before a fork");
        expect_logged_status(UCS_ERR_INVALID_PARAM, try_map(nullptr, 1, UCP_MEM_MAP_ALLOCATE),
                             "before a fork");
        mapping.unmap();
        open_nodes();
        expect_transfers_work();
    });
    EXPECT_EQ(0, child.join());
    EXPECT_EQ(7, mapping.data[0]);
    expect_transfers_work();
}

TEST_P(Setup, LogShowsTheLibraryEachTransportAndEachOperation)
{
    std::string text = capture_child_log({{"LOG_LEVEL", "info"}});
    EXPECT_LINE(text, "Ferrule INFO .* loaded from .*libucp");
    EXPECT_LINE(text, "uses sm/memory$");
    EXPECT_LINE(capture_child_log({{"LOG_LEVEL", "data"}}), "tag_send of 600001 bytes$");
}

TEST_P(Setup, CountersAndTheProfileCoverEveryOperation)
{
    std::string text = capture_child_log({{"STATS_DEST", "stderr"}, {"PROFILE_MODE", "accum"}});
    EXPECT_LINE(text, "^# counters of endpoint .*: tag_send=2 \\(600010 bytes\\)$");
    EXPECT_LINE(text, "^# counters of worker .*: tag_recv=2 \\(600010 bytes\\)$");
    EXPECT_LINE(text, "^pack_copy .* 600010$");
    EXPECT_LINE(text, "^request_callback ");
}

TEST_P(Setup, UnknownMemoryTypeOfAnOlderApiVersionIsAcceptedOnlyInItsContext)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_request_param_t unknown = make_attr_param(UCP_OP_ATTR_FIELD_MEMORY_TYPE);
    ucp_worker_params_t worker_params = {};
    ucp_context_h legacy_context;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t address_length;
    ucp_ep_h ep;

    ASSERT_OK(ucp_init_version(1, 13, &params, nullptr, &legacy_context));
    ASSERT_OK(ucp_worker_create(legacy_context, &worker_params, &worker));
    ASSERT_OK(ucp_worker_get_address(worker, &address, &address_length));
    ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                 .address = address};
    ASSERT_OK(ucp_ep_create(worker, &ep_params, &ep));
    ucp_worker_release_address(worker, address);

    unknown.memory_type = static_cast<ucs_memory_type_t>(5);
    EXPECT_OK(wait_request(ucp_tag_send_nbx(ep, "", 1, 1, &unknown),
                           [&] { ucp_worker_progress(worker); }));
    expect_logged_status(UCS_ERR_UNSUPPORTED, ucp_tag_send_nbx(a_to_b, "", 1, 1, &unknown),
                         "not supported");
    ucp_worker_destroy(worker);
    ucp_cleanup(legacy_context);
}
