/* Long payloads on CPUs with use_vector_loops. Cached stores are twice as fast as non-temporal ones
 * between cores that share a last-level cache (LLC), and three times as slow between others. Either
 * process may migrate, so each connection times both modes periodically. */
#include <uct/sm/sm_private.h>

constexpr int64_t CALIBRATION_INTERVAL = 8 * UCS_MIB; /* in bytes copied */
constexpr size_t CALIBRATION_LENGTH = 16 * UCS_KIB;
constexpr size_t SAME_LLC_FRAME = 16 * UCS_KIB;
constexpr size_t CROSS_LLC_FRAME = 22 * UCS_KIB;
constexpr size_t CROSS_LLC_STREAM_FRAME = 32 * UCS_KIB;
constexpr size_t RAMP_DIVISOR = 4;
constexpr uint8_t WINS_TO_CHANGE = 2; /* consecutive, since an interrupt can skew one calibration */

uct_conn_sizes_t sm_get_sizes(void)
{
    uct_conn_sizes_t sizes = UCT_RING_SIZES;

    if (ucs_copy_profile->use_vector_loops)
        sizes.max_data = 2 * sizes.fragment;
    return sizes;
}

/* The reader starts when the first frame is written, and finishes one frame after the last, so
 * frames are short at both ends of a message. Each non-temporal copy ends with a fence, which
 * makes longer frames cheaper. */
size_t sm_get_data_size(uct_conn_t *super, size_t sent_length, size_t remaining_length)
{
    const sm_conn_t *conn = sm_get_conn(super);

    if (!ucs_copy_profile->use_vector_loops)
        return super->sizes.max_data;

    size_t min_size = !conn->tuner.is_non_temporal ? SAME_LLC_FRAME
                      : sm_is_streaming(conn)      ? CROSS_LLC_STREAM_FRAME
                                                   : CROSS_LLC_FRAME;
    size_t size =
        ucs_align_down(ucs_min(sent_length, remaining_length) / RAMP_DIVISOR, 4 * UCS_KIB);
    return ucs_min(ucs_max(size, min_size), super->sizes.max_data);
}

/* Whether calibration has shown that the two cores share no cache. */
static bool is_cross_llc(const sm_conn_t *conn)
{
    return conn->tuner.is_non_temporal ||
           (conn->reverse_conn && conn->reverse_conn->tuner.is_non_temporal);
}

void sm_copy_data(uct_conn_t *conn, char *buffer, size_t message_length, size_t offset,
                  const void *payload, size_t length)
{
    ucs_copy_mode_t mode = UCS_COPY_PLAIN;

    if (length <= UCS_COPY_AHEAD) {
        ucs_copy(buffer + offset, payload, length);
        return;
    }
    if (message_length > UCS_COPY_CACHED || is_cross_llc(sm_get_conn(conn)))
        mode = UCS_COPY_UNCACHED;
    else if (offset + length + UCS_COPY_AHEAD <= message_length)
        mode = UCS_COPY_TO_BUFFER;
    ucs_copy_long(buffer + offset, payload, length, mode);
}

static uint64_t get_time_after_stores(void)
{
    ucs_full_fence(); /* waits for earlier stores; pairs with nothing */
    return ucs_now();
}

/* Times the end of the payload, whose cache lines no earlier copy has prefetched. A longer
 * calibration would be biased towards the current mode, which then might never change. */
static void calibrate_copy(sm_copy_tuner_t *tuner, char *dest, const char *payload, size_t length)
{
    if (length >= CALIBRATION_LENGTH + SM_TUNER_MIN_LENGTH) {
        size_t prefix_length = length - CALIBRATION_LENGTH;
        ucs_copy_long(dest, payload, prefix_length,
                      tuner->is_non_temporal ? UCS_COPY_NON_TEMPORAL : UCS_COPY_PLAIN);
        dest += prefix_length;
        payload += prefix_length;
        length = CALIBRATION_LENGTH;
    }
    size_t half = length / 2;

    uint64_t start = get_time_after_stores();
    ucs_copy_long(dest, payload, half, UCS_COPY_PLAIN);
    uint64_t middle = get_time_after_stores();
    ucs_copy_long(dest + half, payload + half, length - half, UCS_COPY_NON_TEMPORAL);
    bool is_non_temporal = get_time_after_stores() - middle < middle - start;

    if (is_non_temporal != tuner->is_non_temporal && ++tuner->win_count < WINS_TO_CHANGE)
        return;
    *tuner = (sm_copy_tuner_t){.is_non_temporal = is_non_temporal,
                               .bytes_to_calibration = CALIBRATION_INTERVAL};
}

void sm_copy(sm_conn_t *conn, char *dest, const char *payload, size_t length)
{
    if (ucs_unlikely(length < SM_TUNER_MIN_LENGTH)) { /* far less than was reserved */
        ucs_copy(dest, payload, length);
        /* Otherwise every such frame would use the bounce buffer. */
        if (conn->tuner.bytes_to_calibration <= 0)
            conn->tuner.bytes_to_calibration = CALIBRATION_INTERVAL;
    } else if (ucs_unlikely(conn->tuner.bytes_to_calibration <= 0)) {
        calibrate_copy(&conn->tuner, dest, payload, length);
    } else {
        ucs_copy_long(dest, payload, length, UCS_COPY_NON_TEMPORAL);
    }
}
