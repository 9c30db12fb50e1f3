# The software mlx5 device behind contrib/with-mlx5-model.
if HAVE_VERBS
check_PROGRAMS += %D%/mlx5-model
%C%_mlx5_model_SOURCES = \
    %D%/commands.c \
    %D%/completion.c \
    %D%/control.h \
    %D%/doorbell.c \
    %D%/events.c \
    %D%/execute.c \
    %D%/fault_injection.c \
    %D%/main.c \
    %D%/memory.c \
    %D%/model.h \
    %D%/objects.c \
    %D%/port.c \
    %D%/qp_state.c \
    %D%/receive.c \
    %D%/sysfs.c \
    %D%/wqe.c
EXTRA_%C%_mlx5_model_DEPENDENCIES = %D%/shim.so

# It is preloaded into shells and packaged programs too, so it never takes a sanitizer.
%D%/shim.so: %D%/shim.c %D%/control.h %D%/$(am__dirstamp)
	$(AM_V_CCLD)$(CC) -D_GNU_SOURCE $(AM_CFLAGS) -O2 -g -fno-sanitize=all -fPIC -shared -o $@ \
	    $(srcdir)/%D%/shim.c
CLEANFILES += %D%/shim.so

TESTS += %D%/packaged_test.sh

if HAVE_GTEST
check_PROGRAMS += %D%/device_test
TESTS += %D%/device_test.sh
%C%_device_test_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_device_test_LDADD = $(TEST_LIBS) -libverbs -lmlx5
%C%_device_test_SOURCES = \
    %D%/device_test.cc
endif
endif
EXTRA_DIST += %D%/device_test.sh %D%/packaged_test.sh %D%/shim.c contrib/with-mlx5-model
EXTRA_DIST += contrib/with-softroce test/common/run-pair test/softroce/init
