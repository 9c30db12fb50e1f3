# Each test program prints GoogleTest's result lines, which contrib/check counts.
TEST_CPPFLAGS = -include %D%/precompiled.h $(AM_CPPFLAGS) -I$(top_srcdir)/test $(GTEST_CFLAGS)
TEST_LIBS = $(GTEST_LIBS) -lgtest_main
AM_TESTS_ENVIRONMENT = export FERRULE_SOURCE=$(abs_top_srcdir) FERRULE_BUILD=$(abs_top_builddir);
# A program that hangs is ended, with all that it started, and counts as a failure.
LOG_COMPILER = timeout --kill-after=10 $${FERRULE_TEST_TIMEOUT:-600}

.PHONY: programs precompiled
programs: all-am $(check_LTLIBRARIES) $(check_PROGRAMS)

# Optional: it saves a third of the compiler's time.
precompiled: %D%/precompiled.h.gch
CLEANFILES += %D%/precompiled.h.gch
%D%/precompiled.h.gch: %D%/precompiled.h config.status
	$(AM_V_GEN)rm -f $@ && $(MKDIR_P) %D% && $(CXX) $(DEFS) $(DEFAULT_INCLUDES) $(TEST_CPPFLAGS) \
	    $(CPPFLAGS) $(AM_CXXFLAGS) $(CXXFLAGS) -x c++-header /dev/null -o $@

check_LTLIBRARIES += %D%/libharness.la
%C%_libharness_la_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_libharness_la_SOURCES = \
    %D%/harness.cc \
    %D%/harness.h \
    %D%/process.cc \
    %D%/process.h
EXTRA_DIST += %D%/precompiled.h %D%/results.sh %D%/summarize %D%/summarize_test.sh
TESTS += %D%/summarize_test.sh
