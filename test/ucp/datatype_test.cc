// Datatypes, in every pairing.
#include <ucp/support.h>

#include <utility>

using namespace test;

UCP_TEST_SUITE(Datatype);

TEST_P(Datatype, EveryPairingWorksWithEveryProtocol)
{
    for (size_t length : FEW_SIZES) {
        for (size_t round = 0; round < 48; round++) {
            TRACE(length, round);
            Buffer sent(make_pattern(length, round), BUFFER_KINDS[round % 4], a.get());
            Buffer received(make_blank(length + 3), BUFFER_KINDS[round / 4 % 4], b.get());
            Op sending, receiving;
            sending.on_complete = [&] { sent.overwrite(); };

            if (round / 16 == 2)
                send_sync(sending, sent, 1);
            else
                send(sending, sent, 1);
            if (round / 16 == 1)
                sync_nodes();
            receive(receiving, received, 1);
            ASSERT_OK(wait(receiving));
            ASSERT_OK(wait(sending));
            EXPECT_TRUE(received.has_content(make_pattern(length, round)));
            EXPECT_EQ(length, receiving.info.length);
            EXPECT_EQ(BUFFER_KINDS[round % 4] == GENERIC, sent.start_count);
            EXPECT_EQ(BUFFER_KINDS[round / 4 % 4] == GENERIC, received.start_count);
        }
    }
}

TEST_P(Datatype, ContiguousElementsHaveAnySize)
{
    for (size_t element_size : {2, 12, 100000}) {
        Bytes sent = make_pattern(3 * element_size);
        Buffer received(make_blank(4 * element_size));
        ucp_request_param_t param = make_datatype_param(ucp_dt_make_contig(element_size));
        Op op;

        received.datatype = param.datatype;
        received.count = 4;
        void *sending = ucp_tag_send_nbx(a_to_b, sent.data(), 3, 1, &param);
        receive(op, received, 1);
        ASSERT_OK(wait(op));
        ASSERT_OK(wait(sending));
        EXPECT_TRUE(received.has_content(sent) && op.info.length == sent.size());
    }
}

TEST_P(Datatype, IovMayHaveNoSegmentsOrVeryMany)
{
    ucp_request_param_t param = make_datatype_param(ucp_dt_make_iov());

    for (size_t count : {0, 1, 30000}) {
        Bytes source = make_pattern(3 * count), expected;
        std::vector<ucp_dt_iov_t> reversed_iov;
        for (size_t i = count; i-- > 0;) {
            reversed_iov.push_back({&source[3 * i], 3});
            expected.insert(expected.end(), &source[3 * i], &source[3 * i] + 3);
        }
        void *sending = ucp_tag_send_nbx(a_to_b, reversed_iov.data(), count, 1, &param);
        EXPECT_TRUE(receive_message(1) == expected) << count;
        ASSERT_OK(wait(sending));
    }
}

TEST_P(Datatype, PackMayWriteLessThanMaxLength)
{
    for (size_t length : {3000, 50001, 200001}) {
        Buffer sent(make_pattern(length), GENERIC), received(make_blank(length), GENERIC);
        Op sending, receiving;
        sent.pack_limit = 1001;
        received.allows_unaligned_fragments = true;

        receive(receiving, received, 1);
        send(sending, sent, 1);
        ASSERT_OK(wait(receiving));
        ASSERT_OK(wait(sending));
        EXPECT_TRUE(received.has_content(sent.get_bytes())) << length;
    }
}

TEST_P(Datatype, UnpackErrorFailsOnlyTheReceive)
{
    for (size_t length : {9, 50001, 600001}) {
        for (size_t round = 0; round < 8; round++) {
            TRACE(length, round);
            Buffer sent(make_pattern(length), round & 1 ? ALLOCATED : CONTIG, a.get());
            Buffer received(make_blank(length), GENERIC);
            Op sending, receiving;
            received.fail_offset = round & 2 ? length - 1 : 0;

            send(sending, sent, 1);
            if (round & 4)
                sync_nodes();
            receive(receiving, received, 1);
            EXPECT_EQ(UCS_ERR_IO_ERROR, wait(receiving));
            EXPECT_OK(wait(sending));
        }
        expect_transfers_work();
    }
}

TEST_P(Datatype, PackErrorFailsTheSendAndAnyMatchedReceive)
{
    for (size_t length : {9, 50001, 600001}) {
        for (bool sync : {false, true}) {
            TRACE(length, sync);
            Buffer sent(make_pattern(length), GENERIC), received(make_blank(length));
            Op sending, receiving;
            sent.fail_offset = length - 1;

            receive(receiving, received, 1);
            if (sync)
                send_sync(sending, sent, 1);
            else
                send(sending, sent, 1);
            expect_logged_status(UCS_ERR_INVALID_PARAM, wait(sending), "packed_size must agree");
            sync_nodes();
            receiving.cancel(*b);
            EXPECT_NE(UCS_OK, wait(receiving));
        }
    }
    expect_transfers_work();
}

TEST_P(Datatype, DatatypeMayBeDestroyedDuringItsOperation)
{
    Buffer sent(make_pattern(LONG_SIZE), GENERIC), received(make_blank(LONG_SIZE), GENERIC);
    Op sending, receiving;

    send(sending, sent, 1);
    receive(receiving, received, 1);
    for (Buffer *buffer : {&sent, &received})
        ucp_dt_destroy(std::exchange(buffer->datatype, ucp_dt_make_contig(1)));
    ASSERT_OK(wait(receiving));
    ASSERT_OK(wait(sending));
    EXPECT_TRUE(received.has_content(sent.get_bytes()));
}

TEST_P(Datatype, AllocatedBuffersMayBeFreedAndReplacedBetweenMessages)
{
    for (unsigned round = 0; round < 20; round++) {
        Buffer sent(make_pattern(100001, round), ALLOCATED, a.get());
        Buffer received(make_blank(100001), ALLOCATED, b.get());
        Op sending, receiving;
        receive(receiving, received, 1);
        send(sending, sent, 1);
        ASSERT_OK(wait(receiving));
        ASSERT_OK(wait(sending));
        ASSERT_TRUE(received.has_content(sent.get_bytes())) << round;
    }
}

TEST(DatatypeQuery, ReportsThePackedSizeOfEachKind)
{
    for (BufferKind kind : DATATYPES) {
        Buffer buffer(make_pattern(1234), kind);
        ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE |
                                                  UCP_DATATYPE_ATTR_FIELD_BUFFER |
                                                  UCP_DATATYPE_ATTR_FIELD_COUNT,
                                    .packed_size = 0,
                                    .buffer = buffer.pointer,
                                    .count = buffer.count};
        ASSERT_OK(ucp_dt_query(buffer.datatype, &attr));
        EXPECT_EQ(1234, attr.packed_size);
    }
}
