# libFuzzer targets. They need clang, so only .ci/steps/fuzz builds them.
FUZZ_SOURCES = %D%/fuzz.h %D%/input.c %D%/target_worker.c

EXTRA_PROGRAMS = \
    %D%/address \
    %D%/datagrams \
    %D%/frames \
    %D%/key \
    %D%/settings \
    %D%/tcp
%C%_address_SOURCES = %D%/address.c $(FUZZ_SOURCES)
%C%_address_LDADD = libucp_core.la
%C%_address_LDFLAGS = -fsanitize=fuzzer
%C%_datagrams_SOURCES = %D%/datagrams.c $(FUZZ_SOURCES)
%C%_datagrams_LDADD = libucp_core.la
%C%_datagrams_LDFLAGS = -fsanitize=fuzzer
%C%_frames_SOURCES = %D%/frames.c $(FUZZ_SOURCES)
%C%_frames_LDADD = libucp_core.la
%C%_frames_LDFLAGS = -fsanitize=fuzzer
%C%_key_SOURCES = %D%/key.c $(FUZZ_SOURCES)
%C%_key_LDADD = libucp_core.la
%C%_key_LDFLAGS = -fsanitize=fuzzer
%C%_settings_SOURCES = %D%/settings.c $(FUZZ_SOURCES)
%C%_settings_LDADD = libucp_core.la
%C%_settings_LDFLAGS = -fsanitize=fuzzer
%C%_tcp_SOURCES = %D%/tcp.c $(FUZZ_SOURCES)
%C%_tcp_LDADD = libucp_core.la
%C%_tcp_LDFLAGS = -fsanitize=fuzzer

# An ordinary test with the same helpers, for any compiler.
check_PROGRAMS += %D%/lanes_test
TESTS += %D%/lanes_test
%C%_lanes_test_SOURCES = %D%/lanes_test.c $(FUZZ_SOURCES)
%C%_lanes_test_LDADD = libucp_core.la
