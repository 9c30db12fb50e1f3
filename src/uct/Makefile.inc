# The transports, which are linked into both libucp and libuct.
noinst_LTLIBRARIES += libuct_core.la
libuct_core_la_LIBADD = libucs_core.la
libuct_core_la_SOURCES = \
    %D%/cm/acceptor.c \
    %D%/cm/acceptor.h \
    %D%/cm/backlog_probe.c \
    %D%/cm/backlog_probe.h \
    %D%/cm/connector.c \
    %D%/cm/connector.h \
    %D%/cm/drain.c \
    %D%/cm/drain.h \
    %D%/cm/hello.c \
    %D%/cm/hello.h \
    %D%/cm/inet.c \
    %D%/cm/inet.h \
    %D%/cm/liveness.c \
    %D%/cm/liveness.h \
    %D%/cm/local_socket.c \
    %D%/cm/local_socket.h \
    %D%/dgram/dgram.h \
    %D%/dgram/dgram_conn.c \
    %D%/dgram/dgram_frames.c \
    %D%/dgram/dgram_iface.c \
    %D%/dgram/dgram_private.h \
    %D%/dgram/dgram_receive.c \
    %D%/dgram/dgram_send.c \
    %D%/dgram/dgram_wire.h \
    %D%/dgram/udp.c \
    %D%/dgram/udp.h \
    %D%/mem/memtype.c \
    %D%/mem/memtype.h \
    %D%/mem/packed_header.c \
    %D%/mem/packed_header.h \
    %D%/mem/region.c \
    %D%/mem/region.h \
    %D%/mem/rkey.c \
    %D%/mem/rkey.h \
    %D%/rma/frames.h \
    %D%/rma/target.c \
    %D%/rma/target.h \
    %D%/rma/zcopy.h \
    %D%/self/self.c \
    %D%/self/self.h \
    %D%/sm/sm.h \
    %D%/sm/sm_conn.c \
    %D%/sm/sm_connect.c \
    %D%/sm/sm_copy.c \
    %D%/sm/sm_notify.c \
    %D%/sm/sm_private.h \
    %D%/tcp/tcp.h \
    %D%/tcp/tcp_close.c \
    %D%/tcp/tcp_connect.c \
    %D%/tcp/tcp_iface.c \
    %D%/tcp/tcp_private.h \
    %D%/tcp/tcp_receive.c \
    %D%/tcp/tcp_send.c \
    %D%/tl/conn.h \
    %D%/tl/data_imm.h \
    %D%/tl/device_queues.h \
    %D%/tl/ring.h \
    %D%/tl/rma_ops.h \
    %D%/tl/tl_settings.c \
    %D%/tl/tl_settings.h \
    %D%/transports.c \
    %D%/transports.h

# UCT's public calls, which are linked only into libuct.
lib_LTLIBRARIES += libuct.la
libuct_la_LIBADD = libuct_core.la
libuct_la_LDFLAGS = $(LIBRARY_LDFLAGS) $(srcdir)/%D%/uct.sym
EXTRA_libuct_la_DEPENDENCIES = %D%/uct.sym
EXTRA_DIST += %D%/uct.sym
libuct_la_SOURCES = \
    %D%/iface/component.c \
    %D%/iface/iface.c \
    %D%/iface/iface.h \
    %D%/iface/iface_am.c \
    %D%/iface/iface_dispatch.c \
    %D%/iface/iface_ep.c \
    %D%/iface/iface_ep.h \
    %D%/iface/iface_frames.h \
    %D%/iface/iface_op.c \
    %D%/iface/iface_rma.c \
    %D%/iface/iface_rma_sw.c \
    %D%/iface/iface_worker.c \
    %D%/iface/iface_zcopy.c \
    %D%/iface/iov.c \
    %D%/iface/iov.h \
    %D%/iface/md.h \
    %D%/iface/md_memory.c

uct_apidir = $(includedir)/uct/api
uct_api_HEADERS = \
    %D%/api/mlx5_queue.h \
    %D%/api/mlx5_wqe.h \
    %D%/api/tl.h \
    %D%/api/uct.h \
    %D%/api/uct_def.h \
    %D%/api/version.h

include src/uct/cuda/Makefile.inc

if HAVE_VERBS
include src/uct/ib/Makefile.inc
endif
