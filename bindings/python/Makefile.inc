# pip installs the package, through build_backend.py; `make install` does not.
# The module contains the library and exports none of its symbols, so it can coexist with any UCX.
check_LTLIBRARIES += %D%/_core.la
%C%__core_la_CPPFLAGS = $(AM_CPPFLAGS) $(PYTHON_CFLAGS)
%C%__core_la_CFLAGS = $(AM_CFLAGS) -fno-plt
%C%__core_la_LDFLAGS = -module -avoid-version -rpath /nowhere -export-symbols-regex '^PyInit_'
%C%__core_la_LIBADD = libucp_core.la
%C%__core_la_SOURCES = \
    %D%/src/py_arguments.c \
    %D%/src/py_binding.h \
    %D%/src/py_buffer.c \
    %D%/src/py_dlpack.c \
    %D%/src/py_endpoint.c \
    %D%/src/py_errors.c \
    %D%/src/py_listener.c \
    %D%/src/py_memory.c \
    %D%/src/py_message.c \
    %D%/src/py_module.c \
    %D%/src/py_operation.c \
    %D%/src/py_operation.h \
    %D%/src/py_progress.c \
    %D%/src/py_remote.c \
    %D%/src/py_request.c \
    %D%/src/py_transfer.c \
    %D%/src/py_worker.c

PYTHON_PACKAGE = \
    %D%/ferrule/__init__.py \
    %D%/ferrule/_aio.py \
    %D%/ferrule/_core.pyi \
    %D%/ferrule/_errors.py \
    %D%/ferrule/py.typed
EXTRA_DIST += $(PYTHON_PACKAGE) %D%/build_backend.py pyproject.toml

# The package in importable form, in the build tree's directory python/.
.PHONY: python
python: %D%/_core.la
	$(AM_V_GEN)$(MKDIR_P) python/ferrule
	$(AM_V_at)ln -sf $(PYTHON_PACKAGE:%='$(abs_srcdir)'/%) python/ferrule
	$(AM_V_at)ln -sf '$(abs_builddir)'/%D%/.libs/_core.so python/ferrule/_core.abi3.so
CLEANFILES += python/ferrule/*.*
