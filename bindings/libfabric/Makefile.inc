# libfabric loads any lib*-fi.so in the directories of FI_PROVIDER_PATH. The provider has its own
# copy of UCP, so that it works in a process that has loaded UCX's libucp.so.0 too.
providerdir = $(libdir)/libfabric
provider_LTLIBRARIES = %D%/libferrule-fi.la
%C%_libferrule_fi_la_CPPFLAGS = $(AM_CPPFLAGS) $(LIBFABRIC_CFLAGS)
%C%_libferrule_fi_la_LIBADD = libucp_core.la $(LIBFABRIC_LIBS)
%C%_libferrule_fi_la_LDFLAGS = -module -avoid-version -Wl,-z,defs -Wl,-z,nodelete \
    -export-symbols-regex '^fi_prov_ini$$'
%C%_libferrule_fi_la_SOURCES = \
    %D%/fer_abi.h \
    %D%/fer_atomic.c \
    %D%/fer_av.c \
    %D%/fer_counter.c \
    %D%/fer_cq.c \
    %D%/fer_domain.c \
    %D%/fer_endpoint.c \
    %D%/fer_eq.c \
    %D%/fer_info.c \
    %D%/fer_mr.c \
    %D%/fer_msg.c \
    %D%/fer_op.c \
    %D%/fer_op.h \
    %D%/fer_peers.c \
    %D%/fer_provider.c \
    %D%/fer_provider.h \
    %D%/fer_receive.c \
    %D%/fer_rma.c \
    %D%/fer_wait_set.c
