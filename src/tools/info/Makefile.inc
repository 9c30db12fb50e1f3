bin_PROGRAMS += ucx_info
ucx_info_LDADD = libtools.la libucp.la libuct.la libucs.la
ucx_info_LDFLAGS = -Wl,--enable-new-dtags
ucx_info_SOURCES = \
    %D%/info.h \
    %D%/info_devices.c \
    %D%/info_main.c \
    %D%/info_protocols.c
