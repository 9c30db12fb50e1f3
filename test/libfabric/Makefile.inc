check_PROGRAMS += %D%/libfabric_test
TESTS += %D%/libfabric_test
%C%_libfabric_test_CPPFLAGS = $(test_gpu_gpu_test_CPPFLAGS) $(LIBFABRIC_CFLAGS)
%C%_libfabric_test_LDFLAGS = -no-install
%C%_libfabric_test_LDADD = $(test_gpu_gpu_test_LDADD) $(LIBFABRIC_LIBS)
EXTRA_%C%_libfabric_test_DEPENDENCIES = bindings/libfabric/libferrule-fi.la test/gpu/libcuda.la
%C%_libfabric_test_SOURCES = \
    test/gpu/cuda.cc \
    %D%/fabric_endpoint.h \
    %D%/gpu_test.cc \
    %D%/provider_test.cc
