noinst_LTLIBRARIES += libucp_core.la
libucp_core_la_LIBADD = libuct_core.la
libucp_core_la_SOURCES = \
    %D%/am/am.h \
    %D%/am/am_recv.c \
    %D%/am/am_send.c \
    %D%/cm/cm_client.c \
    %D%/cm/cm_client.h \
    %D%/cm/cm_listener.c \
    %D%/compat.c \
    %D%/core/address.c \
    %D%/core/address.h \
    %D%/core/address_compact.c \
    %D%/core/context.c \
    %D%/core/context.h \
    %D%/core/context_config.c \
    %D%/core/ep.c \
    %D%/core/ep.h \
    %D%/core/lane.c \
    %D%/core/lane.h \
    %D%/core/memh.c \
    %D%/core/memh.h \
    %D%/core/peer.c \
    %D%/core/peer.h \
    %D%/core/peer_connect.c \
    %D%/core/progress_thread.c \
    %D%/core/request.c \
    %D%/core/request.h \
    %D%/core/select.c \
    %D%/core/select.h \
    %D%/core/service.h \
    %D%/core/types.h \
    %D%/core/wakeup.c \
    %D%/core/wire.h \
    %D%/core/worker.c \
    %D%/core/worker.h \
    %D%/dt/dt_iter.c \
    %D%/dt/dt_iter.h \
    %D%/dt/dt_staging.c \
    %D%/dt/dt_staging.h \
    %D%/dt/memory_copy.c \
    %D%/dt/strided.c \
    %D%/dt/strided.h \
    %D%/ep_api.c \
    %D%/ep_info.c \
    %D%/proto/flow_control.c \
    %D%/proto/flow_control.h \
    %D%/proto/rdesc.c \
    %D%/proto/rdesc.h \
    %D%/proto/recv.c \
    %D%/proto/recv.h \
    %D%/proto/rndv.c \
    %D%/proto/rndv.h \
    %D%/proto/rndv_cma.c \
    %D%/proto/rndv_cma.h \
    %D%/proto/rndv_gpu_ipc.c \
    %D%/proto/rndv_pipeline.c \
    %D%/proto/rndv_rdma.c \
    %D%/proto/rndv_scheme.h \
    %D%/proto/rndv_shm.c \
    %D%/proto/send.c \
    %D%/proto/send.h \
    %D%/proto/shm_cache.c \
    %D%/proto/shm_cache.h \
    %D%/proto/stall.c \
    %D%/proto/stall.h \
    %D%/proto/zcopy.c \
    %D%/proto/zcopy.h \
    %D%/rma/atomic.c \
    %D%/rma/flush.c \
    %D%/rma/rkey_api.c \
    %D%/rma/rma.c \
    %D%/rma/rma.h \
    %D%/rma/rma_target.c \
    %D%/services.c \
    %D%/stream/stream.c \
    %D%/stream/stream.h \
    %D%/stream/stream_send.c \
    %D%/tag/buffering.c \
    %D%/tag/expected.c \
    %D%/tag/expected.h \
    %D%/tag/sources.c \
    %D%/tag/sources.h \
    %D%/tag/tag.c \
    %D%/tag/tag.h \
    %D%/tag/tag_inject.c \
    %D%/tag/tag_recv.c \
    %D%/tag/tag_recv.h \
    %D%/tag/tag_recv_multi.c \
    %D%/tag/tag_send.c \
    %D%/tag/unexpected.c \
    %D%/tag/unexpected.h \
    %D%/window/collective.c \
    %D%/window/exchange.c \
    %D%/window/group.c \
    %D%/window/group.h \
    %D%/window/group_address.c \
    %D%/window/group_device_queues.c \
    %D%/window/signal.c \
    %D%/window/wait.c

lib_LTLIBRARIES += libucp.la
libucp_la_SOURCES =
libucp_la_LIBADD = libucp_core.la
libucp_la_LDFLAGS = $(LIBRARY_LDFLAGS) $(srcdir)/%D%/ucp.sym
EXTRA_libucp_la_DEPENDENCIES = %D%/ucp.sym
EXTRA_DIST += %D%/ucp.sym

ucp_apidir = $(includedir)/ucp/api
ucp_api_HEADERS = \
    %D%/api/ucp.h \
    %D%/api/ucp_compat.h \
    %D%/api/ucp_def.h \
    %D%/api/ucp_version.h \
    %D%/api/ucpx.h \
    %D%/api/ucpx_def.h \
    %D%/api/ucpx_device.h
