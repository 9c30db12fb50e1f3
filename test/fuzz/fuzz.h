/* Helpers of the libFuzzer targets. No target sends data out of its process. */
#ifndef TEST_FUZZ_H
#define TEST_FUZZ_H

#include <ucp/core/ep.h>
#include <ucp/core/memh.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(#condition, __FILE__, __LINE__))
[[noreturn]] void fuzz_fail(const char *condition, const char *file, int line);

/* Replaces the random key of the target's region. */
constexpr uint64_t FUZZ_KEY = UINT64_C(0x4b) << UCT_REGION_INDEX_BITS;

/* The fuzzer's input. Reads past the end return zeros. */
typedef struct {
    const uint8_t *data;
    size_t remaining;
} input_t;

uint8_t input_read_byte(input_t *input);
/* Usually returns a plausible wire value: a length, an id, a key or a message header. */
uint64_t input_read_word(input_t *input);
/* Returns a few words from input_read_word followed by zeros, in a malloc block of exactly
 * *length_p bytes. */
void *input_read_payload(input_t *input, size_t *length_p);
/* XORs `length` bytes with the next bytes of `input`. */
void input_corrupt(input_t *input, void *bytes, size_t length);

/* Formats each log message, so that the sanitizers check its arguments, and discards the text. */
void fuzz_discard_log(void);

/* A worker with handlers and a mapped region. The fuzzer acts as its peer. */
typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
    uct_region_t *region;
    ucp_ep_h ep;
    ucp_rkey_h rkey;
    ucp_tag_message_h message;
    void *retained_data; /* an active message's data */
    void *requests[16];
    size_t pending_count; /* requests whose callbacks have not run */
} fuzz_target_t;

extern const uct_identity_t fuzz_peer;

/* The context is created once, so all calls must pass the same `transports`. */
void fuzz_target_init(fuzz_target_t *target, const char *transports);
/* Makes one UCP call, selected by `input`. */
void fuzz_target_run_call(fuzz_target_t *target, input_t *input);
/* Fails the peer's lanes, checks that every request then completes, and destroys the worker. */
void fuzz_target_cleanup(fuzz_target_t *target);

#endif
