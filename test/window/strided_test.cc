#include <window/ranks.h>

using namespace test;

struct Layout {
    size_t row_size, stride, row_count;
};

// Covers each row copy routine, rows that span frames, and every protocol.
static const Layout LAYOUTS[] = {{1, 3, 5},     {2, 3, 700},    {3, 7, 11},      {8, 24, 1},
                                 {7, 64, 9999}, {13, 17, 300},  {24, 32, 3000},  {64, 256, 1024},
                                 {100, 101, 7}, {256, 300, 90}, {257, 512, 800}, {70001, 70100, 3},
                                 {16, 16, 100}};

class Strided : public NodePair
{
protected:
    // Maps zeroed memory on `b`. `a` can attach it only if `allocated` is set.
    void map_target(size_t length, bool allocated)
    {
        ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                     UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_FLAGS};
        ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
        void *packed;
        size_t size;

        TearDown();
        heap.assign(length, 0);
        params.address = allocated ? nullptr : heap.data();
        params.length = length;
        params.flags = allocated ? UCP_MEM_MAP_ALLOCATE : 0;
        require_ok(ucp_mem_map(b->context, &params, &memh), "ucp_mem_map");
        require_ok(ucp_mem_query(memh, &attr), "ucp_mem_query");
        require_ok(ucp_memh_pack(memh, nullptr, &packed, &size), "ucp_memh_pack");
        require_ok(ucp_ep_rkey_unpack(a_to_b, packed, &rkey), "ucp_ep_rkey_unpack");
        ucp_memh_buffer_release(packed, nullptr);
        memory = static_cast<uint8_t *>(attr.address);
        address = reinterpret_cast<uintptr_t>(memory);
    }

    void TearDown() override
    {
        if (rkey) {
            ucp_rkey_destroy(rkey);
            ucp_mem_unmap(b->context, memh);
        }
    }

    Bytes heap;
    uint8_t *memory = nullptr;
    uint64_t address = 0;
    ucp_mem_h memh = nullptr;
    ucp_rkey_h rkey = nullptr;
};
TEST_ON_ALL_TRANSPORTS(Strided);

TEST_P(Strided, TaggedRowsArriveAsBytesAndBytesAsRows)
{
    for (auto [row_size, stride, row_count] : LAYOUTS) {
        ucp_request_param_t param = make_typed_param(make_strided_type(row_size, stride));
        Bytes packed = make_pattern(row_size * row_count),
              strided_data = make_strided_bytes(packed, row_size, stride, 0xee);
        Bytes bytes(packed.size()), received(strided_data.size(), 0xee);

        void *send = ucp_tag_send_nbx(a_to_b, strided_data.data(), row_count, 1, &param);
        ASSERT_OK(
            wait(ucp_tag_recv_nbx(b->worker, bytes.data(), bytes.size(), 1, FULL_MASK, &NO_ATTRS)));
        ASSERT_OK(wait(send));
        ASSERT_TRUE(bytes == packed) << row_size;

        send = ucp_tag_send_nbx(a_to_b, bytes.data(), bytes.size(), 2, &NO_ATTRS);
        ASSERT_OK(
            wait(ucp_tag_recv_nbx(b->worker, received.data(), row_count, 2, FULL_MASK, &param)));
        ASSERT_OK(wait(send));
        ASSERT_TRUE(received == strided_data) << row_size;
    }
}

TEST_P(Strided, ShortMessageEndsInsideARow)
{
    ucp_request_param_t param = make_typed_param(make_strided_type(4, 6));
    Bytes received(18);

    void *send = ucp_tag_send_nbx(a_to_b, "abcdef", 6, 1, &NO_ATTRS);
    ASSERT_OK(wait(ucp_tag_recv_nbx(b->worker, received.data(), 3, 1, FULL_MASK, &param)));
    ASSERT_OK(wait(send));
    EXPECT_EQ(make_strided_bytes({'a', 'b', 'c', 'd', 'e', 'f', 0, 0, 0, 0, 0, 0}, 4, 6), received);
}

TEST_P(Strided, PutAndGetHaveALayoutOnEachSide)
{
    for (bool allocated : {true, false}) {
        for (auto [row_size, stride, row_count] : LAYOUTS) {
            // Remote layouts: contiguous, the same row size, and a different row size.
            for (Layout remote : {Layout{row_size * row_count, row_size * row_count},
                                  {row_size, stride + 5},
                                  {row_count, row_count + 1}}) {
                ucp_request_param_t param =
                    make_typed_param(make_strided_type(row_size, stride),
                                     make_strided_type(remote.row_size, remote.stride));
                Bytes packed = make_pattern(row_size * row_count),
                      strided_data = make_strided_bytes(packed, row_size, stride, 0xee);
                Bytes expected = make_strided_bytes(packed, remote.row_size, remote.stride),
                      fetched(strided_data.size(), 0xee);

                // The gap after the last row need not be in the region.
                expected.resize(expected.size() - (remote.stride - remote.row_size));
                map_target(expected.size(), allocated);
                ASSERT_OK(wait(
                    ucp_put_nbx(a_to_b, strided_data.data(), row_count, address, rkey, &param)));
                ASSERT_OK(wait(ucp_ep_flush_nbx(a_to_b, &NO_ATTRS)));
                ASSERT_EQ(0, memcmp(expected.data(), memory, expected.size())) << row_size;
                ASSERT_OK(
                    wait(ucp_get_nbx(a_to_b, fetched.data(), row_count, address, rkey, &param)));
                ASSERT_TRUE(fetched == strided_data) << row_size;
            }
        }
    }
}

TEST_P(Strided, IovOrAGenericTypeFillsRemoteRows)
{
    ucp_generic_dt_ops_t ops = {};
    ops.start_pack = [](void *, const void *bytes, size_t) { return const_cast<void *>(bytes); };
    ops.packed_size = [](void *bytes) { return static_cast<Bytes *>(bytes)->size(); };
    ops.pack = [](void *bytes, size_t offset, void *target, size_t length) {
        memcpy(target, static_cast<Bytes *>(bytes)->data() + offset, length);
        return length;
    };
    ops.finish = [](void *) {};
    ucp_datatype_t generic;
    ASSERT_OK(ucp_dt_create_generic(&ops, nullptr, &generic));

    Bytes packed = make_pattern(30000), expected = make_strided_bytes(packed, 30, 50);
    ucp_dt_iov_t iov[] = {
        {packed.data(), 7}, {nullptr, 0}, {&packed[7], 29000}, {&packed[29007], 993}};
    for (bool allocated : {true, false}) {
        for (bool is_iov : {true, false}) {
            ucp_request_param_t param =
                make_typed_param(is_iov ? ucp_dt_make_iov() : generic, make_strided_type(30, 50));
            map_target(expected.size(), allocated);
            ASSERT_OK(wait(is_iov ? ucp_put_nbx(a_to_b, iov, 4, address, rkey, &param)
                                  : ucp_put_nbx(a_to_b, &packed, 1, address, rkey, &param)));
            ASSERT_OK(wait(ucp_ep_flush_nbx(a_to_b, &NO_ATTRS)));
            EXPECT_EQ(0, memcmp(expected.data(), memory, expected.size()));
        }
    }
    ucp_dt_destroy(generic);
}

TEST_P(Strided, RemoteRowsMustBeWholeAndInsideTheKey)
{
    Bytes bytes(64, 1);
    LogCapture log;

    for (bool allocated : {true, false}) {
        ucp_request_param_t param =
            make_typed_param(ucp_dt_make_contig(1), make_strided_type(8, 32));
        map_target(100, allocated);
        EXPECT_EQ(UCS_ERR_OUT_OF_RANGE,
                  wait(ucp_put_nbx(a_to_b, bytes.data(), 32, address, rkey, &param)));
        EXPECT_EQ(UCS_ERR_INVALID_PARAM,
                  wait(ucp_get_nbx(a_to_b, bytes.data(), 12, address, rkey, &param)));
        param.remote_datatype = ucp_dt_make_iov();
        EXPECT_EQ(UCS_ERR_INVALID_PARAM,
                  wait(ucp_put_nbx(a_to_b, bytes.data(), 8, address, rkey, &param)));
        ASSERT_OK(wait(ucp_ep_flush_nbx(a_to_b, &NO_ATTRS)));
        EXPECT_EQ(Bytes(100), Bytes(memory, memory + 100));
    }
    EXPECT_EQ(4U, log.count_lines("whole rows"));
}

TEST(StridedType, RejectsUnrepresentableLayouts)
{
    ucp_datatype_t datatype;
    LogCapture log;

    for (Layout layout : {Layout{0, 8}, {8, 7}, {1UL << 27, 1UL << 28}, {8, (1UL << 34) + 8}})
        EXPECT_EQ(UCS_ERR_INVALID_PARAM,
                  ucpx_dt_make_strided(layout.row_size, layout.stride, &datatype));

    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE |
                                              UCP_DATATYPE_ATTR_FIELD_BUFFER |
                                              UCP_DATATYPE_ATTR_FIELD_COUNT};
    datatype = make_strided_type((1UL << 27) - 1, (1UL << 34) - 1);
    attr.count = 3;
    ASSERT_OK(ucp_dt_query(datatype, &attr));
    EXPECT_EQ(3 * ((1UL << 27) - 1), attr.packed_size);
    attr.count = 1UL << 31;
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, ucp_dt_query(datatype, &attr));
}
