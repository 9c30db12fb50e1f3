# These join the behaviour suite, and so run wherever that does.
test_ucp_ucp_test_SOURCES += \
    %D%/progress_test.cc \
    %D%/receive_test.cc \
    %D%/send_test.cc

check_PROGRAMS += docs/examples/multi_recv
docs_examples_multi_recv_LDFLAGS = -no-install
docs_examples_multi_recv_LDADD = libucp.la libucs.la

TESTS += %D%/example_test.sh
EXTRA_DIST += %D%/example_test.sh
