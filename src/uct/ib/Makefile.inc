# rdma-core's headers are needed to build these; its libraries are loaded at run time.
libuct_core_la_SOURCES += \
    %D%/control_qp.c \
    %D%/control_qp.h \
    %D%/ib_device.c \
    %D%/ib_device.h \
    %D%/ib_library.c \
    %D%/ib_library.h \
    %D%/ib_queues.c \
    %D%/ib_queues.h \
    %D%/ib_settings.c \
    %D%/ib_transports.h \
    %D%/mlx5/mlx5_device_queues.c \
    %D%/mlx5/rc_mlx5.c \
    %D%/rc/rc_connect.c \
    %D%/rc/rc_iface.c \
    %D%/rc/rc_private.h \
    %D%/rc/rc_queues.c \
    %D%/rc/rc_receive.c \
    %D%/rc/rc_send.c \
    %D%/rc/rc_verbs.c \
    %D%/ud/ud_verbs.c
