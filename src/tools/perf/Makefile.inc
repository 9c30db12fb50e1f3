# libucs_core provides the parsers of sizes and times. All other calls go to the shared libraries, so
# that the program measures the libraries that the loader finds.
bin_PROGRAMS += ucx_perftest
ucx_perftest_LDADD = libtools.la libucp.la libuct.la libucs.la libucs_core.la
ucx_perftest_LDFLAGS = -Wl,--enable-new-dtags
ucx_perftest_SOURCES = \
    %D%/perf_buffer.c \
    %D%/perf_buffer.h \
    %D%/perf_main.c \
    %D%/perf_measure.c \
    %D%/perf_measure.h \
    %D%/perf_options.c \
    %D%/perf_options.h \
    %D%/perf_params.h \
    %D%/perf_peer.c \
    %D%/perf_peer.h \
    %D%/perf_report.c \
    %D%/perf_report.h \
    %D%/perf_session.c \
    %D%/perf_session.h \
    %D%/perf_test.c \
    %D%/perf_test.h \
    %D%/ucp_perf_context.c \
    %D%/ucp_perf_context.h \
    %D%/ucp_tests.c \
    %D%/ucpx_tests.c \
    %D%/uct_perf_context.c \
    %D%/uct_perf_context.h \
    %D%/uct_tests.c
