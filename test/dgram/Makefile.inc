check_PROGRAMS += %D%/dgram_test
TESTS += %D%/dgram_test
%C%_dgram_test_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_dgram_test_LDFLAGS = -no-install
%C%_dgram_test_LDADD = test/failure/libsupport.la $(test_uct_uct_test_LDADD)
%C%_dgram_test_SOURCES = \
    %D%/dgram_test.cc \
    test/uct/fixture.cc

# For .ci/steps/datagrams.
check_LTLIBRARIES += %D%/lossy.la
%C%_lossy_la_LDFLAGS = -module -avoid-version -rpath /nowhere
%C%_lossy_la_SOURCES = %D%/lossy.c
EXTRA_DIST += %D%/with-loss contrib/udp-loss
