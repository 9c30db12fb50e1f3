check_PROGRAMS += %D%/ucp_test
TESTS += %D%/ucp_test
%C%_ucp_test_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_ucp_test_LDFLAGS = -no-install
%C%_ucp_test_LDADD = test/common/libharness.la libucp.la libucs.la $(TEST_LIBS)
%C%_ucp_test_SOURCES = \
    %D%/am_test.cc \
    %D%/compat_test.cc \
    %D%/datatype_test.cc \
    %D%/endpoint_test.cc \
    %D%/host_test.cc \
    %D%/model_test.cc \
    %D%/request_test.cc \
    %D%/rma_test.cc \
    %D%/setup_test.cc \
    %D%/sleep_test.cc \
    %D%/stream_test.cc \
    %D%/support.cc \
    %D%/support.h \
    %D%/tag_test.cc \
    %D%/thread_test.cc \
    %D%/unexpected_test.cc
