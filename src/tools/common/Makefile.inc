noinst_LTLIBRARIES += libtools.la
libtools_la_SOURCES = \
    %D%/check.h \
    %D%/tool_device.c \
    %D%/tool_device.h
