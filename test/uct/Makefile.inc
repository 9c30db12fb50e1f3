check_PROGRAMS += %D%/uct_test
TESTS += %D%/uct_test
%C%_uct_test_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_uct_test_LDFLAGS = -no-install
%C%_uct_test_LDADD = test/common/libharness.la libuct.la libucp.la libucs.la $(TEST_LIBS)
%C%_uct_test_SOURCES = \
    %D%/fixture.cc \
    %D%/fixture.h \
    %D%/memory_test.cc \
    %D%/message_test.cc \
    %D%/thread_test.cc

check_PROGRAMS += docs/examples/uct_notify
docs_examples_uct_notify_LDFLAGS = -no-install
docs_examples_uct_notify_LDADD = libuct.la libucs.la
TESTS += %D%/example_test.sh
EXTRA_DIST += %D%/example_test.sh
