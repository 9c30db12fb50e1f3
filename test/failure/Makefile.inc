check_LTLIBRARIES += %D%/libsupport.la
%C%_libsupport_la_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_libsupport_la_SOURCES = \
    %D%/support.cc \
    %D%/support.h
FAILURE_TEST_LIBS = %D%/libsupport.la test/common/libharness.la libucp.la libucs.la $(TEST_LIBS)

check_PROGRAMS += %D%/failure_test
TESTS += %D%/failure_test
%C%_failure_test_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_failure_test_LDFLAGS = -no-install
%C%_failure_test_LDADD = $(FAILURE_TEST_LIBS)
%C%_failure_test_SOURCES = \
    %D%/chaos_test.cc \
    %D%/limits_test.cc \
    %D%/listener_test.cc \
    %D%/long_send_test.cc \
    %D%/network_test.cc \
    %D%/peer_failure_test.cc \
    %D%/unauthenticated_test.cc

# For .ci/steps/failure.
check_PROGRAMS += %D%/timeout_test
%C%_timeout_test_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_timeout_test_LDFLAGS = -no-install
%C%_timeout_test_LDADD = $(FAILURE_TEST_LIBS)
%C%_timeout_test_SOURCES = %D%/timeout_test.cc

check_PROGRAMS += docs/examples/client_server
docs_examples_client_server_LDFLAGS = -no-install
docs_examples_client_server_LDADD = libucp.la libucs.la
TESTS += %D%/example_test.sh
EXTRA_DIST += %D%/example_test.sh %D%/two-hosts
