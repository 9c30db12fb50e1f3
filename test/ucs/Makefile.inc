check_PROGRAMS += %D%/ucs_test
TESTS += %D%/ucs_test
%C%_ucs_test_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_ucs_test_LDFLAGS = -no-install
%C%_ucs_test_LDADD = test/common/libharness.la libucs_core.la libucp.la $(TEST_LIBS)
%C%_ucs_test_SOURCES = \
    %D%/output_test.cc \
    %D%/settings_test.cc \
    %D%/structure_test.cc \
    %D%/sys_test.cc
