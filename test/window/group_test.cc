#include <window/ranks.h>
#include <window/unmap_window.h>

#include <thread>
#include <unistd.h>
#include <utility>

using namespace test;

static const ucpx_addr_t DATA = make_addr(UCPX_WINDOW_DATA, 0),
                         STATUS = make_addr(UCPX_WINDOW_STATUS, 0);
static const ucpx_wait_params_t RESET = {.field_mask = UCPX_WAIT_PARAM_FIELD_FLAGS,
                                         .flags = UCPX_WAIT_RESET},
                                NO_WAIT = {.field_mask = UCPX_WAIT_PARAM_FIELD_TIMEOUT};

static ucs_status_t wait_for_signal(Rank &self, ucpx_addr_t signal, uint64_t value)
{
    return ucpx_wait_until(self.group, signal, UCPX_CMP_GE, value, nullptr, nullptr);
}

TEST(SymmetricAddress, HasItsFieldsInTheirBits)
{
    ucpx_addr_fields_t fields = {
        .offset = 0x3'0000'0001, .tiles = 0xabc, .group = 2, .window = UCPX_WINDOW_STATUS};
    ucpx_addr_t address;

    ASSERT_OK(ucpx_addr_encode(&fields, &address));
    EXPECT_EQ(0x3'0000'0001 | 0xabcUL << 42 | 2UL << 54 | 1UL << 56 | 1UL << 58, address);

    fields = {(1UL << 42) - 1, 4095, 3, UCPX_WINDOW_DEBUG};
    ASSERT_OK(ucpx_addr_encode(&fields, &address));
    ucpx_addr_fields_t decoded = ucpx_addr_decode(address);
    EXPECT_EQ(std::tie(fields.offset, fields.tiles, fields.group, fields.window),
              std::tie(decoded.offset, decoded.tiles, decoded.group, decoded.window));
}

TEST(SymmetricAddress, RejectsAFieldThatDoesNotFit)
{
    ucpx_addr_t address = 7;
    LogCapture log;

    for (ucpx_addr_fields_t fields : {ucpx_addr_fields_t{1UL << 42},
                                      {1UL << 58},
                                      {0, 4096},
                                      {0, 1 << 22},
                                      {0, 0, 4},
                                      {0, 0, 1 << 10},
                                      {0, 0, 0, UCPX_WINDOW_COUNT}})
        EXPECT_EQ(UCS_ERR_OUT_OF_RANGE, ucpx_addr_encode(&fields, &address));
    EXPECT_EQ(7U, address);
}

TEST(SingleRank, SignalsItselfWithEachComparison)
{
    run_ranks(1, {make_settings("self")}, [](Rank &self) {
        // Whether a signal of 2^63 passes against one less, the same, and one more.
        const std::map<ucpx_cmp_t, std::string> truth_table = {
            {UCPX_CMP_EQ, "010"}, {UCPX_CMP_NE, "101"}, {UCPX_CMP_GT, "100"},
            {UCPX_CMP_GE, "110"}, {UCPX_CMP_LT, "001"}, {UCPX_CMP_LE, "011"}};
        const uint64_t value = 1UL << 63;

        self.create_group(self.make_params());
        ASSERT_OK(self.send_signal(0, STATUS, UCPX_SIGNAL_SET, value - 5));
        ASSERT_OK(self.send_signal(0, STATUS, UCPX_SIGNAL_ADD, 5));
        for (const auto &[cmp, passes] : truth_table) {
            for (int i = 0; i < 3; i++) {
                uint64_t fetched = 0;
                EXPECT_EQ(
                    passes[i] == '1' ? UCS_OK : UCS_ERR_TIMED_OUT,
                    ucpx_wait_until(self.group, STATUS, cmp, value - 1 + i, &NO_WAIT, &fetched));
                EXPECT_EQ(passes[i] == '1' ? value : 0, fetched);
            }
        }
        EXPECT_OK(ucpx_group_barrier(self.group));
    });
}

class Group : public MultiRankTest
{
};
TEST_BETWEEN_PROCESSES(Group);

TEST_P(Group, CopyOfTheContextResolvesEveryMappedWindow)
{
    run(3, [](Rank &self) {
        ucpx_group_params_t params = self.make_params(10000);
        params.window_size[UCPX_WINDOW_DEBUG] = 0;
        params.number = 2;
        self.create_group(params);

        const auto *original = ucpx_group_context(self.group);
        std::vector<uint64_t> copy(original->bytes / 8);
        auto *context =
            static_cast<ucpx_group_context_t *>(memcpy(copy.data(), original, original->bytes));
        EXPECT_EQ(self.rank, context->rank);
        EXPECT_EQ(3U, context->ranks);
        EXPECT_EQ(10000U, context->window_size[UCPX_WINDOW_DATA]);

        ucpx_addr_t last = make_addr(UCPX_WINDOW_DATA, 9999, 2);
        EXPECT_EQ(0, *self.get_local_pointer(last));
        *self.get_local_pointer(last) = 10 + self.rank;
        ASSERT_OK(ucpx_group_barrier(self.group));
        for (unsigned rank = 0; rank < 3; rank++) {
            ucpx_location_t location = self.resolve_address(rank, last);
            uint8_t byte = 0;
            ASSERT_OK(self.wait(ucp_get_nbx(location.ep, &byte, 1, location.remote_addr,
                                            location.rkey, &NO_ATTRS)));
            EXPECT_EQ(10 + rank, byte);
            EXPECT_EQ(location.pointer, ucpx_context_pointer(context, rank, last, 1));
            EXPECT_EQ(nullptr, ucpx_context_pointer(context, rank, last, 2));
            ASSERT_EQ(GetParam() == "sm" || rank == self.rank, location.pointer != nullptr);
            EXPECT_TRUE(!location.pointer || *static_cast<uint8_t *>(location.pointer) == byte);
        }
    });
}

TEST_P(Group, DataIsVisibleBeforeItsSignal)
{
    run(3, [](Rank &self) {
        unsigned round = 0;

        self.create_group(self.make_params(1 << 21));
        for (size_t length : {1, 8, 17, 1000, 8192, 32768, 65537, 1 << 21, 8}) {
            for (ucpx_signal_op_t op : {UCPX_SIGNAL_SET, UCPX_SIGNAL_ADD}) {
                Bytes sent = make_pattern(length, ++round + self.rank),
                      expected = make_pattern(length, round + self.previous);
                void *put =
                    ucpx_put_signal_nbx(self.group, self.next, sent.data(), length, DATA, STATUS,
                                        op, op == UCPX_SIGNAL_SET ? round : 1, &NO_ATTRS);
                ASSERT_OK(
                    ucpx_wait_until(self.group, STATUS, UCPX_CMP_EQ, round, nullptr, nullptr));
                ASSERT_EQ(expected.back(), *self.get_local_pointer(DATA + length - 1)) << length;
                ASSERT_EQ(0, memcmp(expected.data(), self.get_local_pointer(DATA), length))
                    << length;
                ASSERT_OK(self.wait(put));
                ASSERT_OK(ucpx_group_barrier(self.group));
            }
        }
    });
}

TEST_P(Group, StridedPutWithSignalCompletesOnceAndNeedsNoFurtherProgress)
{
    run(2, [](Rank &self) {
        Bytes packed = make_pattern(64 * 1024), strided_data = make_strided_bytes(packed, 64, 256);

        self.create_group(self.make_params(128 * 1024));
        if (self.rank == 1) {
            ASSERT_OK(wait_for_signal(self, STATUS, 1));
            EXPECT_EQ(0, memcmp(make_strided_bytes(packed, 64, 128).data(),
                                self.get_local_pointer(DATA), 128 * 1024));
            return;
        }
        ucp_request_param_t param =
            make_typed_param(make_strided_type(64, 256), make_strided_type(64, 128));
        int calls = 0;
        param.op_attr_mask |=
            UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        param.cb.send = [](void *, ucs_status_t, void *count) { ++*static_cast<int *>(count); };
        param.user_data = &calls;
        ASSERT_OK(self.wait(ucpx_put_signal_nbx(self.group, 1, strided_data.data(), 1024, DATA,
                                                STATUS, UCPX_SIGNAL_ADD, 1, &param)));
        EXPECT_EQ(1, calls);
    });
}

TEST_P(Group, PutThatFailsRaisesNoSignal)
{
    run(2, [](Rank &self) {
        ucp_generic_dt_ops_t ops = {};
        ops.start_pack = [](void *state, const void *, size_t) { return state; };
        ops.packed_size = [](void *) -> size_t { return 1 << 22; };
        ops.pack = [](void *, size_t offset, void *, size_t max_length) -> size_t {
            return offset < 3 << 20 ? std::min<size_t>(max_length, 8192) : 0;
        };
        ops.finish = [](void *) {};
        ucp_request_param_t param = make_typed_param(0);
        LogCapture log;

        self.create_group(self.make_params(1 << 22));
        ASSERT_OK(ucp_dt_create_generic(&ops, nullptr, &param.datatype));
        EXPECT_EQ(UCS_ERR_INVALID_PARAM,
                  self.wait(ucpx_put_signal_nbx(self.group, self.next, nullptr, 1, DATA, STATUS,
                                                UCPX_SIGNAL_SET, 1, &param)));
        ASSERT_OK(ucpx_group_barrier(self.group));
        EXPECT_EQ(0U, *self.get_local_pointer<uint64_t>(STATUS));
        ucp_dt_destroy(param.datatype);
    });
}

// Over TCP the target executes the put. The lengths give one frame with the signal, and many.
TEST(PutWithSignal, PutThatTheTargetRejectsRaisesNoSignal)
{
    Options options;
    options.settings = make_settings("tcp");
    run_ranks(2, options, [](Rank &self) {
        self.create_group(self.make_params(1 << 20));
        if (self.rank == 1) {
            ASSERT_OK(invalidate_window_key(self.group, UCPX_WINDOW_DATA));
        }
        self.allgather();
        if (self.rank == 0) {
            for (size_t length : {8, 1 << 20}) {
                Bytes data = make_pattern(length);
                EXPECT_OK(
                    self.wait(ucpx_put_signal_nbx(self.group, 1, data.data(), length, DATA, STATUS,
                                                  UCPX_SIGNAL_ADD, length, &NO_ATTRS)));
                EXPECT_OK(self.send_signal(1, STATUS, UCPX_SIGNAL_ADD, 1));
                EXPECT_EQ(UCS_ERR_INVALID_ADDR,
                          self.wait(ucp_ep_flush_nbx(self.resolve_address(1, DATA).ep, &NO_ATTRS)));
            }
        }
        self.allgather();
        // Only the two signals with no put count.
        EXPECT_EQ(self.rank == 1 ? 2U : 0U, *self.get_local_pointer<uint64_t>(STATUS));
    });
}

TEST_P(Group, ResetLosesNoAdd)
{
    run(3, [](Rank &self) {
        const uint64_t add_count = 5000;

        self.create_group(self.make_params());
        for (uint64_t i = 0; self.rank > 0 && i < add_count; i++)
            ASSERT_OK(self.send_signal(0, STATUS, UCPX_SIGNAL_ADD, 1));
        for (uint64_t total = 0, fetched; self.rank == 0 && total != 2 * add_count;
             total += fetched)
            ASSERT_OK(ucpx_wait_until(self.group, STATUS, UCPX_CMP_NE, 0, &RESET, &fetched));
        ASSERT_OK(ucpx_group_barrier(self.group));
        EXPECT_EQ(0U, *self.get_local_pointer<uint64_t>(STATUS));
    });
}

TEST_P(Group, ThreadsShareAGroup)
{
    options.thread_mode = UCS_THREAD_MODE_MULTI;
    run(2, [](Rank &self) {
        auto exchange_signals = [&self](size_t thread_index) {
            for (uint64_t round = 1; round <= 50; round++) {
                ucpx_addr_t slot = DATA + thread_index * 1024 + round * 8,
                            signal = STATUS + thread_index * 64;
                ASSERT_OK(self.wait(ucpx_put_signal_nbx(self.group, self.next, &round, 8, slot,
                                                        signal, UCPX_SIGNAL_ADD, 1, &NO_ATTRS)));
                ASSERT_OK(wait_for_signal(self, signal, round));
                ASSERT_EQ(round, *self.get_local_pointer<uint64_t>(slot));
            }
        };
        self.create_group(self.make_params());
        std::thread other(exchange_signals, 1);
        exchange_signals(0);
        other.join();
    });
}

TEST_P(Group, BarrierDeliversAllEarlierPuts)
{
    run(5, [](Rank &self) {
        self.create_group(self.make_params());
        for (uint8_t round = 1; round <= 10; round++) {
            ucpx_addr_t row = DATA + round * 8;
            if (round % 5 == self.rank)
                usleep(1000);
            for (unsigned rank = 0; rank < 5; rank++) {
                ucpx_location_t location = self.resolve_address(rank, row + self.rank);
                ASSERT_OK(self.wait(ucp_put_nbx(location.ep, &round, 1, location.remote_addr,
                                                location.rkey, &NO_ATTRS)));
            }
            ASSERT_OK(ucpx_group_barrier(self.group));
            ASSERT_EQ(Bytes(5, round),
                      Bytes(self.get_local_pointer(row), self.get_local_pointer(row) + 5));
        }
    });
}

TEST_P(Group, SeveralGroupsCoexistAndAreDestroyedInAnyOrder)
{
    run(2, [](Rank &self) {
        ucpx_group_h groups[4];
        LogCapture log;

        for (unsigned number = 0; number < 4; number++) {
            ucpx_group_params_t params = self.make_params();
            params.number = number;
            self.create_group(params);
            groups[number] = self.group;
            ASSERT_OK(self.send_signal(self.next, make_addr(UCPX_WINDOW_STATUS, 0, number),
                                       UCPX_SIGNAL_ADD, number + 1));
        }
        for (unsigned number : {2, 0, 3, 1}) {
            ASSERT_OK(ucpx_wait_until(groups[number], make_addr(UCPX_WINDOW_STATUS, 0, number),
                                      UCPX_CMP_EQ, number + 1, nullptr, nullptr));
            ASSERT_OK(ucpx_group_destroy(groups[number]));
        }
        self.group = nullptr;

        // Rank 1 may have exited by now, and no operation to it is outstanding.
        EXPECT_OK(self.wait(ucp_worker_flush_nbx(self.worker, &NO_ATTRS)));
        EXPECT_EQ("", log.get_text());
    });
}

TEST_P(Group, UserEndpointsAreStillPaired)
{
    run(2, [](Rank &self) {
        Bytes address = self.allgather(self.get_address())[self.next];
        ucp_ep_h ep = self.rank == 0 ? self.connect(address) : nullptr;
        char byte = 0;
        size_t length;

        self.create_group(self.make_params());
        if (self.rank == 0) {
            EXPECT_OK(self.wait(ucp_stream_send_nbx(ep, "x", 1, &NO_ATTRS)));
        } else {
            EXPECT_OK(self.wait(
                ucp_stream_recv_nbx(self.connect(address), &byte, 1, &length, &NO_ATTRS)));
            EXPECT_EQ('x', byte);
        }
    });
}

// The last rank terminates after sending a signal, which must still arrive.
static void check_last_rank_failure(Rank &self, void (*terminate)())
{
    LogCapture log;

    self.create_group(self.make_params());
    ASSERT_OK(ucpx_group_barrier(self.group));
    ASSERT_OK(self.send_signal(2, STATUS, UCPX_SIGNAL_ADD, 1));
    if (self.rank == 2) {
        ASSERT_OK(wait_for_signal(self, STATUS, 3));
        ASSERT_OK(self.send_signal(0, STATUS + 8, UCPX_SIGNAL_SET, 1));
        self.wait(ucp_ep_flush_nbx(self.resolve_address(0, STATUS).ep,
                                   &NO_ATTRS)); // a NIC drops the WQEs of a dead process
        terminate();
    }
    ucs_status_t status =
        self.rank == 0 ? wait_for_signal(self, STATUS + 8, 2) : ucpx_group_barrier(self.group);
    EXPECT_LT(status, UCS_OK);
    EXPECT_LT(wait_for_signal(self, STATUS + 16, 1), UCS_OK);
    EXPECT_NE(0U, *ucpx_group_context(self.group)->failure);
    EXPECT_OK(wait_for_signal(self, STATUS + 8, self.rank == 0));
    spin_until([&] { return self.send_signal(2, STATUS, UCPX_SIGNAL_SET, 1) < UCS_OK; },
               [&] { ucp_worker_progress(self.worker); });
    EXPECT_LT(ucpx_group_destroy(std::exchange(self.group, nullptr)), UCS_OK);
}

TEST_P(Group, EveryWaitFailsWhenAMemberIsKilled)
{
    run(
        3, [](Rank &self) { check_last_rank_failure(self, [] { raise(SIGKILL); }); },
        128 + SIGKILL);
}

TEST_P(Group, EveryWaitFailsWhenAMemberExits)
{
    run(3, [](Rank &self) { check_last_rank_failure(self, [] { _exit(3); }); }, 3);
}

TEST_P(Group, CreationFailsOnAllRanksOrNone)
{
    run(2, [](Rank &self) {
        LogCapture log;
        auto try_create = [&self](const std::function<void(ucpx_group_params_t &)> &inject_fault) {
            ucpx_group_params_t params = self.make_params();
            if (self.rank == 1)
                inject_fault(params);
            return ucpx_group_create(self.worker, &params, &self.group);
        };

        EXPECT_EQ(UCS_ERR_INVALID_PARAM, try_create([](auto &p) { p.window_size[1] = 8; }));
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, try_create([](auto &p) { p.number = 1; }));
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, try_create([](auto &p) { p.number = 4; }));
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, try_create([](auto &p) { p.rank = 0; }));
        EXPECT_EQ(UCS_ERR_EXCEEDS_LIMIT, try_create([](auto &p) { p.window_size[0] = 1UL << 43; }));
        EXPECT_EQ(UCS_ERR_NO_MEMORY, try_create([](auto &p) { p.window_size[0] = 1UL << 42; }));
        EXPECT_EQ(UCS_ERR_UNSUPPORTED,
                  try_create([](auto &p) { p.memory_type[0] = UCS_MEMORY_TYPE_ROCM; }));
        EXPECT_EQ(7U, log.count_lines());
        EXPECT_EQ(nullptr, self.group);
        EXPECT_OK(try_create([](auto &) {}));
    });
}

TEST_P(Group, RejectsInvalidAddressesAndWaitsInsideCallbacks)
{
    run(2, [](Rank &self) {
        auto put = [&self](unsigned rank, size_t length, ucpx_addr_t address, ucpx_addr_t signal) {
            return self.wait(ucpx_put_signal_nbx(self.group, rank, "12345678", length, address,
                                                 signal, UCPX_SIGNAL_SET, 1, &NO_ATTRS));
        };
        LogCapture log;

        self.create_group(self.make_params(100));
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, put(2, 8, DATA, STATUS));
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, put(self.next, 8, DATA, STATUS + 4));
        EXPECT_EQ(UCS_ERR_OUT_OF_RANGE, put(self.next, 8, DATA + 93, STATUS));
        EXPECT_EQ(UCS_ERR_OUT_OF_RANGE, put(self.next, 8, DATA, STATUS + 4096));
        EXPECT_EQ(UCS_ERR_INVALID_ADDR, put(self.next, 8, 0, STATUS));
        EXPECT_EQ(UCS_ERR_INVALID_ADDR, put(self.next, 8, DATA | 3UL << 56, STATUS));
        EXPECT_EQ(UCS_ERR_INVALID_ADDR,
                  put(self.next, 8, make_addr(UCPX_WINDOW_DATA, 0, 1), STATUS));
        EXPECT_EQ(UCS_ERR_OUT_OF_RANGE, wait_for_signal(self, STATUS + 4096, 0));
        EXPECT_EQ(8U, log.count_lines());
        ASSERT_OK(ucpx_group_barrier(self.group));
        EXPECT_EQ(0U, *self.get_local_pointer<uint64_t>(STATUS));

        ucp_request_param_t param = {.op_attr_mask =
                                         UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                     .user_data = &self};
        param.cb.recv = [](void *, ucs_status_t, const ucp_tag_recv_info_t *, void *arg) {
            Rank &callback_rank = *static_cast<Rank *>(arg);
            EXPECT_EQ(UCS_ERR_BUSY, wait_for_signal(callback_rank, STATUS, 1));
            EXPECT_EQ(UCS_ERR_BUSY, ucpx_group_barrier(callback_rank.group));
        };
        void *receive = ucp_tag_recv_nbx(self.worker, nullptr, 0, 1, FULL_MASK, &param);
        EXPECT_OK(self.wait(
            ucp_tag_send_nbx(self.resolve_address(self.rank, DATA).ep, nullptr, 0, 1, &NO_ATTRS)));
        EXPECT_OK(self.wait(receive));
        EXPECT_EQ(2U, log.count_lines("inside a callback"));
    });
}
