libuct_core_la_SOURCES += \
    %D%/cuda_device.c \
    %D%/cuda_driver.h \
    %D%/cuda_host_register.c \
    %D%/cuda_ipc.c \
    %D%/cuda_memory.c \
    %D%/cuda_private.h
