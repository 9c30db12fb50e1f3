# The tests load it by its path. -rpath makes libtool build a shared library.
check_LTLIBRARIES += %D%/libcuda.la
%C%_libcuda_la_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_libcuda_la_LDFLAGS = -rpath /nowhere -version-info 1:0:0
%C%_libcuda_la_SOURCES = \
    %D%/cuda_mock.c \
    %D%/cuda_mock.h

check_PROGRAMS += %D%/gpu_test
TESTS += %D%/gpu_test
%C%_gpu_test_CPPFLAGS = $(TEST_CPPFLAGS) -DCUDA_MOCK_PATH='"$(abs_builddir)/%D%/.libs/libcuda.so.1"'
%C%_gpu_test_LDFLAGS = -no-install
%C%_gpu_test_LDADD = test/window/libranks.la libucp.la libucs.la $(TEST_LIBS)
EXTRA_%C%_gpu_test_DEPENDENCIES = %D%/libcuda.la
%C%_gpu_test_SOURCES = \
    %D%/cuda.cc \
    %D%/cuda.h \
    %D%/memory_test.cc

TESTS += %D%/perftest_test.sh
EXTRA_DIST += %D%/abi_check.cu %D%/perftest_test.sh %D%/all_calls.cu %D%/late_driver.cu %D%/nvcc.sh
