// Requests and callbacks, as MPI libraries use them.
#include <ucp/support.h>

#include <set>
#include <utility>

using namespace test;

UCP_TEST_SUITE(Request);

namespace
{

// Uninitialized storage for UCP_OP_ATTR_FIELD_REQUEST, as on a caller's stack.
struct UserRequest {
    explicit UserRequest(const Node &node)
    {
        ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
        require_ok(ucp_context_query(node.context, &attr), "ucp_context_query");
        EXPECT_EQ(0, attr.request_size % 8);
        storage.assign(attr.request_size, 0xff);
        param.request = storage.data() + storage.size();
    }

    Bytes storage;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST};
};

struct CallbackRecorder {
    static void on_send(void *request, ucs_status_t status, void *self)
    {
        auto *recorder = static_cast<CallbackRecorder *>(self);
        recorder->count++;
        recorder->status = status;
        if (recorder->release_function)
            recorder->release_function(request);
    }

    ucp_request_param_t make_send_param(uint32_t attrs = 0)
    {
        ucp_request_param_t param = {.op_attr_mask = attrs | UCP_OP_ATTR_FIELD_CALLBACK |
                                                     UCP_OP_ATTR_FIELD_USER_DATA};
        param.cb.send = on_send;
        param.user_data = this;
        return param;
    }

    ucp_request_param_t make_tag_param(uint32_t attrs = 0)
    {
        ucp_request_param_t param = make_send_param(attrs);
        param.cb.recv = [](void *request, ucs_status_t result, const ucp_tag_recv_info_t *,
                           void *self) { on_send(request, result, self); };
        return param;
    }

    int count = 0;
    ucs_status_t status = UCS_INPROGRESS;
    void (*release_function)(void *request) = nullptr;
};

} // namespace

TEST_P(Request, UserReceiveRequestCanBePolledForAnyReturnValue)
{
    for (size_t length : FEW_SIZES) {
        for (size_t round = 0; round < 4; round++) {
            TRACE(length, round);
            bool fits = round & 1;
            Buffer received(make_blank(length + fits));
            UserRequest user_request(*b);
            ucp_tag_recv_info_t info = {};

            post_send(make_pattern(length + 1), 5);
            if (round & 2)
                sync_nodes();
            ucp_tag_recv_nbx(b->worker, received.pointer, received.count, 0, 0,
                             &user_request.param);
            progress_until([&] {
                return ucp_request_test(user_request.param.request, &info) != UCS_INPROGRESS;
            });
            EXPECT_EQ(fits ? UCS_OK : UCS_ERR_MESSAGE_TRUNCATED,
                      ucp_request_check_status(user_request.param.request));
            EXPECT_TRUE(info.sender_tag == 5 && info.length == length + 1);
            EXPECT_TRUE(received.has_content(fits ? make_pattern(length + 1) : Bytes()));
        }
    }
}

TEST_P(Request, UserSendRequestIsReturnedAndUnusedAfterCompletion)
{
    for (size_t length : FEW_SIZES) {
        Bytes sent = make_pattern(length);
        UserRequest user_request(*a);
        ASSERT_EQ(user_request.param.request,
                  ucp_tag_send_sync_nbx(a_to_b, sent.data(), length, 1, &user_request.param));
        EXPECT_TRUE(receive_message(1) == sent);
        progress_until([&] { return ucp_request_is_completed(user_request.param.request); });
        EXPECT_OK(ucp_request_check_status(user_request.param.request));
    }
    expect_transfers_work();
}

TEST_P(Request, UserRequestCompletesWhenTheCallFails)
{
    UserRequest user_request(*b);
    user_request.param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    user_request.param.datatype = UCP_DATATYPE_SGL;

    expect_logged_status(UCS_ERR_INVALID_PARAM,
                         ucp_tag_recv_nbx(b->worker, nullptr, 0, 0, 0, &user_request.param),
                         "not a supported datatype");
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, ucp_request_check_status(user_request.param.request));
}

TEST_P(Request, ForcedCloseLeavesNoReferenceToUserMemory)
{
    Buffer received(make_blank(LONG_SIZE));
    ucp_request_param_t force = make_flags_param(UCP_EP_CLOSE_FLAG_FORCE);
    ucp_tag_message_h message;
    {
        Bytes sent = make_pattern(LONG_SIZE);
        UserRequest user_request(*a);
        ucp_ep_h ep = a->connect(b->get_address());
        ucp_tag_send_sync_nbx(ep, sent.data(), LONG_SIZE, 1, &user_request.param);
        progress_until(
            [&] { return message = ucp_tag_probe_nb(b->worker, 1, FULL_MASK, 1, nullptr); });
        ASSERT_OK(wait(ucp_ep_close_nbx(ep, &force)));
        EXPECT_EQ(UCS_ERR_CANCELED, ucp_request_check_status(user_request.param.request));
    }
    EXPECT_EQ(UCS_ERR_CANCELED, wait(ucp_tag_msg_recv_nbx(b->worker, received.pointer, LONG_SIZE,
                                                          message, &NO_ATTRS)));
}

TEST_P(Request, FreeDisablesTheCallbackReleaseKeepsItAndTheOperationContinues)
{
    for (auto release_function : {ucp_request_free, ucp_request_release}) {
        for (size_t length : FEW_SIZES) {
            TRACE(length);
            Buffer sent(make_pattern(length)), received(make_blank(length));
            CallbackRecorder sends, receives;
            ucp_request_param_t send_param = sends.make_send_param(),
                                tag_param = receives.make_tag_param();

            release_function(
                ucp_tag_recv_nbx(b->worker, received.pointer, length, 1, FULL_MASK, &tag_param));
            release_function(ucp_tag_send_sync_nbx(a_to_b, sent.pointer, length, 1, &send_param));
            ASSERT_OK(wait(
                ucp_ep_close_nbx(std::exchange(a_to_b, a->connect(b->get_address())), &NO_ATTRS)));
            sync_nodes();
            EXPECT_TRUE(received.has_content(sent.get_bytes()));
            EXPECT_EQ(release_function == ucp_request_release, sends.count);
            EXPECT_EQ(release_function == ucp_request_release, receives.count);
        }
    }
}

TEST_P(Request, WithNoImmediateCompletionTheCallbackRunsOnceAndMayReleaseTheRequest)
{
    for (auto release_function : {ucp_request_free, ucp_request_release}) {
        CallbackRecorder sends, receives;
        sends.release_function = receives.release_function = release_function;
        ucp_request_param_t send_param = sends.make_send_param(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        ucp_request_param_t tag_param = receives.make_tag_param(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);

        EXPECT_TRUE(UCS_PTR_IS_PTR(ucp_tag_send_nbx(a_to_b, "x", 1, 1, &send_param)));
        sync_nodes();
        EXPECT_TRUE(
            UCS_PTR_IS_PTR(ucp_tag_recv_nbx(b->worker, nullptr, 0, 1, FULL_MASK, &tag_param)));
        progress_until([&] { return sends.count && receives.count; });
        sync_nodes();
        EXPECT_TRUE(sends.count == 1 && receives.count == 1);
        EXPECT_OK(sends.status);
        EXPECT_EQ(UCS_ERR_MESSAGE_TRUNCATED, receives.status);
    }
}

// MPICH 5 links an any-source receive to its shared-memory counterpart only after the call returns.
TEST_P(Request, CallbackOfAnImmediatelyMatchedReceiveWaitsForProgress)
{
    CallbackRecorder receives;
    ucp_request_param_t param = receives.make_tag_param(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    char byte = 0;

    ASSERT_OK(wait(ucp_tag_send_nbx(a_to_b, "x", 1, 1, &NO_ATTRS)));
    progress_until(
        [&] { return ucp_tag_probe_nb(b->worker, 1, FULL_MASK, 0, nullptr) != nullptr; });
    void *request = ucp_tag_recv_nbx(b->worker, &byte, 1, 0, 0, &param);
    ucp_request_cancel(b->worker, request);
    EXPECT_EQ(0, receives.count);
    EXPECT_EQ(UCS_INPROGRESS, ucp_request_check_status(request));

    EXPECT_NE(0, ucp_worker_progress(b->worker));
    EXPECT_EQ(1, receives.count);
    EXPECT_OK(receives.status);
    EXPECT_EQ('x', byte);
    ucp_request_free(request);
}

TEST_P(Request, ForcedCompletionDoesAllOrNothing)
{
    ucp_request_param_t forced = make_attr_param(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    Bytes sent = make_pattern(3000), received(sent.size());
    size_t count = 0;

    EXPECT_EQ(UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE),
              ucp_tag_recv_nbx(b->worker, received.data(), received.size(), 1, FULL_MASK, &forced));
    EXPECT_EQ(UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE),
              ucp_tag_send_sync_nbx(a_to_b, sent.data(), sent.size(), 1, &forced));
    sync_nodes();
    for (void *result; !(result = ucp_tag_send_nbx(a_to_b, sent.data(), sent.size(), 1, &forced));)
        count++;
    ASSERT_GT(count, 0);
    sync_nodes();
    for (; count > 0; count--) {
        ASSERT_EQ(nullptr, ucp_tag_recv_nbx(b->worker, received.data(), received.size(), 1,
                                            FULL_MASK, &forced));
    }
    EXPECT_TRUE(received == sent && !has_unexpected(1));
}

TEST_P(Request, CallbacksMaySendAndReceive)
{
    for (size_t length : {9, 100001}) {
        Buffer sent(make_pattern(length)), received(make_blank(length));
        Op sending, receiving;
        int sends_left = 50, receives_left = 50;

        sending.on_complete = [&] {
            EXPECT_EQ(0, ucp_worker_progress(a->worker)) << "progress inside a callback";
            if (--sends_left > 0)
                send_sync(sending, sent, 1);
        };
        receiving.on_complete = [&] {
            while (receiving.status == UCS_OK && --receives_left > 0)
                receive(receiving, received, 1);
        };
        receive(receiving, received, 1);
        send_sync(sending, sent, 1);
        progress_until([&] { return sends_left == 0 && receives_left == 0; });
        EXPECT_TRUE(received.has_content(sent.get_bytes()));
    }
}

TEST_P(Request, ProgressReturnsNonzeroWheneverARequestCompletes)
{
    for (size_t length : SIZES) {
        Buffer sent(make_pattern(length)), received(make_blank(length));
        Op sending, receiving;
        receive(receiving, received, 1);
        send_sync(sending, sent, 1);

        auto count_completed = [&] { return sending.is_done() + receiving.is_done(); };
        spin_until([&] { return count_completed() == 2; },
                   [&] {
                       for (const Node *node : {a.get(), b.get()}) {
                           int initial_count = count_completed();
                           EXPECT_TRUE(ucp_worker_progress(node->worker) ||
                                       count_completed() == initial_count);
                       }
                   });
    }
}

TEST_P(Request, QueryReportsTheStatus)
{
    char text[16];
    ucp_request_attr_t attr = {
        .field_mask = UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE |
                      UCP_REQUEST_ATTR_FIELD_STATUS | UCP_REQUEST_ATTR_FIELD_MEM_TYPE,
        .debug_string = text,
        .debug_string_size = sizeof(text)};
    void *request = ucp_tag_recv_nbx(b->worker, nullptr, 0, 1, FULL_MASK, &NO_ATTRS);

    ASSERT_OK(ucp_request_query(request, &attr));
    EXPECT_TRUE(attr.status == UCS_INPROGRESS && attr.mem_type == UCS_MEMORY_TYPE_HOST);
    EXPECT_EQ(sizeof(text) - 1, strlen(text));
    ucp_request_cancel(b->worker, request);
    ucp_request_cancel(b->worker, request);
    ASSERT_OK(ucp_request_query(request, &attr));
    EXPECT_EQ(UCS_ERR_CANCELED, attr.status);
    ucp_request_free(request);
}

TEST(RequestArea, IsInitializedOnceAndNeverModified)
{
    constexpr size_t AREA = 200;
    static std::set<void *> live;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                                         UCP_PARAM_FIELD_REQUEST_INIT |
                                         UCP_PARAM_FIELD_REQUEST_CLEANUP,
                           .features = UCP_FEATURE_TAG,
                           .request_size = AREA,
                           .request_init =
                               [](void *request) {
                                   EXPECT_TRUE(live.insert(request).second);
                                   memcpy(request, make_pattern(AREA).data(), AREA);
                               },
                           .request_cleanup =
                               [](void *request) {
                                   EXPECT_EQ(1, live.erase(request));
                                   EXPECT_EQ(0, memcmp(request, make_pattern(AREA).data(), AREA));
                               }};
    ucp_worker_params_t no_params = {};
    ucp_context_h context;
    ucp_worker_h worker;
    ScopedEnv transports("UCX_TLS", "self");

    ASSERT_OK(ucp_init(&params, nullptr, &context));
    ASSERT_OK(ucp_worker_create(context, &no_params, &worker));
    for (int i = 0; i < 300; i++) {
        void *request = ucp_tag_recv_nbx(worker, nullptr, 0, 1, FULL_MASK, &NO_ATTRS);
        ASSERT_EQ(1, live.count(request));
        if (i % 3) {
            ucp_request_cancel(worker, request);
            ucp_request_free(request);
        }
    }
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    EXPECT_TRUE(live.empty());
}
