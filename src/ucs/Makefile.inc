noinst_LTLIBRARIES += libucs_core.la
libucs_core_la_LIBADD = -lnuma
libucs_core_la_SOURCES = \
    %D%/arch/atomic.h \
    %D%/arch/copy.c \
    %D%/arch/copy.h \
    %D%/arch/copy_2d.c \
    %D%/arch/copy_2d.h \
    %D%/arch/copy_profile.h \
    %D%/async/async_context.c \
    %D%/async/loop.c \
    %D%/async/loop.h \
    %D%/config/config.c \
    %D%/config/config.h \
    %D%/config/global.c \
    %D%/config/global.h \
    %D%/config/types.c \
    %D%/datastruct/ids.c \
    %D%/datastruct/ids.h \
    %D%/datastruct/list.h \
    %D%/datastruct/map.c \
    %D%/datastruct/map.h \
    %D%/debug/assert.h \
    %D%/debug/log.c \
    %D%/debug/log.h \
    %D%/memory/arena.c \
    %D%/memory/arena.h \
    %D%/memory/memory_type.c \
    %D%/memory/pool.c \
    %D%/memory/pool.h \
    %D%/memory/shm.c \
    %D%/memory/shm.h \
    %D%/profile/profile.c \
    %D%/profile/profile.h \
    %D%/stats/stats.c \
    %D%/stats/stats.h \
    %D%/sys/base.h \
    %D%/sys/fd.c \
    %D%/sys/fd.h \
    %D%/sys/lock.c \
    %D%/sys/lock.h \
    %D%/sys/socket.c \
    %D%/sys/socket.h \
    %D%/sys/sys.c \
    %D%/sys/sys.h \
    %D%/time/time.h \
    %D%/type/status.c \
    %D%/type/thread_mode.c

lib_LTLIBRARIES += libucs.la
libucs_la_SOURCES =
libucs_la_LIBADD = libucs_core.la
libucs_la_LDFLAGS = $(LIBRARY_LDFLAGS) $(srcdir)/%D%/ucs.sym
EXTRA_libucs_la_DEPENDENCIES = %D%/ucs.sym
EXTRA_DIST += %D%/ucs.sym

ucs_asyncdir = $(includedir)/ucs/async
ucs_async_HEADERS = %D%/async/async_fwd.h

ucs_datastructdir = $(includedir)/ucs/datastruct
ucs_datastruct_HEADERS = %D%/datastruct/callbackq.h %D%/datastruct/linear_func.h

ucs_topodir = $(includedir)/ucs/sys/topo/base
ucs_topo_HEADERS = %D%/sys/topo/base/topo.h

ucs_archdir = $(includedir)/ucs/arch
ucs_arch_HEADERS = %D%/arch/device.h

ucs_configdir = $(includedir)/ucs/config
ucs_config_HEADERS = %D%/config/types.h

ucs_debugdir = $(includedir)/ucs/debug
ucs_debug_HEADERS = %D%/debug/log_def.h

ucs_memorydir = $(includedir)/ucs/memory
ucs_memory_HEADERS = %D%/memory/memory_type.h

ucs_sysdir = $(includedir)/ucs/sys
ucs_sys_HEADERS = %D%/sys/compiler_def.h

ucs_typedir = $(includedir)/ucs/type
ucs_type_HEADERS = %D%/type/status.h %D%/type/thread_mode.h %D%/type/cpu_set.h
