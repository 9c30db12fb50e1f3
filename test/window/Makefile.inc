check_LTLIBRARIES += %D%/libranks.la
%C%_libranks_la_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_libranks_la_LIBADD = test/common/libharness.la
%C%_libranks_la_SOURCES = \
    %D%/ranks.cc \
    %D%/ranks.h

check_PROGRAMS += %D%/window_test
TESTS += %D%/window_test
%C%_window_test_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_window_test_LDFLAGS = -no-install
%C%_window_test_LDADD = %D%/libranks.la libucp.la libucs.la $(TEST_LIBS)
%C%_window_test_SOURCES = \
    %D%/device_test.cc \
    %D%/group_test.cc \
    %D%/strided_test.cc \
    %D%/unmap_window.c \
    %D%/unmap_window.h

check_PROGRAMS += docs/examples/allreduce docs/examples/halo
docs_examples_allreduce_SOURCES = docs/examples/allreduce.c docs/examples/job.h
docs_examples_allreduce_LDFLAGS = -no-install
docs_examples_allreduce_LDADD = libucp.la libucs.la
docs_examples_halo_SOURCES = docs/examples/halo.c docs/examples/job.h
docs_examples_halo_LDFLAGS = -no-install
docs_examples_halo_LDADD = libucp.la libucs.la

TESTS += %D%/examples_test.sh
EXTRA_DIST += %D%/examples_test.sh
