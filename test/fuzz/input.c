#include "fuzz.h"

#include <ucs/debug/log.h>

#include <stdlib.h>

void fuzz_fail(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: check failed: %s\n", file, line, condition);
    abort();
}

uint8_t input_read_byte(input_t *input)
{
    return input->remaining > 0 ? (input->remaining--, *input->data++) : 0;
}

uint64_t input_read_word(input_t *input)
{
    uint64_t kind = input_read_byte(input), value = input_read_byte(input);

    switch (kind % 8) {
    case 0:
        return value;
    case 1:
        return value << (kind / 8 * 2);
    case 2:
        return -value;
    case 3: /* an id */
        return (value / 16 + 1) << UCS_ID_INDEX_BITS | value % 4;
    case 4: /* the first word of a message header */
        return value << (kind / 128 * 8) | kind / 8 % 4 << 48 |
               (uint64_t)input_read_byte(input) << 56;
    case 5: /* the imm of an active message */
        return kind / 8 % 4 | value << 16 | kind / 32 << 32;
    case 6:
        return FUZZ_KEY;
    default:
        for (int i = 1; i < 8; i++)
            value = value << 8 | input_read_byte(input);
        return value;
    }
}

void *input_read_payload(input_t *input, size_t *length_p)
{
    size_t layout = input_read_byte(input), word_count = layout % 16;
    size_t length =
        8 * word_count + (layout & 16 ? (size_t)input_read_byte(input) << layout / 32 : 0);
    uint64_t *payload = calloc(1, length);

    for (size_t i = 0; i < word_count; i++)
        payload[i] = input_read_word(input);
    if (layout >> 4 == 2 && length > 0) { /* a status is one byte */
        length = 1;
        uint64_t *status = realloc(payload, length);
        REQUIRE(status);
        payload = status;
    }
    *length_p = length;
    return payload;
}

void input_corrupt(input_t *input, void *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        ((uint8_t *)bytes)[i] ^= input_read_byte(input);
}

static ucs_log_func_rc_t discard_message(const char *, unsigned, const char *, ucs_log_level_t,
                                         const ucs_log_component_config_t *, const char *format,
                                         va_list args)
{
    char text[256];
    vsnprintf(text, sizeof(text), format, args);
    return UCS_LOG_FUNC_RC_STOP;
}

void fuzz_discard_log(void)
{
    ucs_log_pop_handler();
    ucs_log_push_handler(discard_message);
}
