# One Makefile for the whole tree. Each directory adds to these lists in its Makefile.inc.
ACLOCAL_AMFLAGS = -I m4
AM_CPPFLAGS = -D_GNU_SOURCE -include config.h -I$(top_srcdir)/src
# Unaligned, the short paths change in speed by 5% whenever other code moves them.
AM_CFLAGS = -std=gnu23 -pthread -fno-semantic-interposition -fno-strict-aliasing \
    -falign-functions=64 $(WARNINGS) -Wshadow -Wstrict-prototypes -Wmissing-prototypes
# G++ warns about members that a designated initializer omits; GCC does not in C.
AM_CXXFLAGS = -std=gnu++23 -pthread $(WARNINGS) -Wno-missing-field-initializers

# Each library holds the layers below it and exports only the symbols that its list names.
LIBRARY_LDFLAGS = -version-info 0:0:0 -Wl,-z,defs -Wl,-Bsymbolic-functions -export-symbols

lib_LTLIBRARIES =
noinst_LTLIBRARIES =
check_LTLIBRARIES =
bin_PROGRAMS =
bin_SCRIPTS =
noinst_PROGRAMS =
check_PROGRAMS =
TESTS =
CLEANFILES =
EXTRA_DIST = LICENSE autogen.sh

# For clangd and clang-tidy. --what-if makes the dry run list the commands of up-to-date objects.
CLEANFILES += compile_commands.json
compile_commands.json: Makefile $(srcdir)/contrib/compile-commands
	$(AM_V_GEN)$(MAKE) --dry-run --what-if=config.h V=1 all-am $(check_LTLIBRARIES) \
	    $(check_PROGRAMS) $(EXTRA_PROGRAMS) >$@.commands
	$(AM_V_at)$(srcdir)/contrib/compile-commands $(srcdir) <$@.commands >$@ && rm $@.commands

include src/ucs/Makefile.inc
include src/ucm/Makefile.inc
include src/uct/Makefile.inc
include src/ucp/Makefile.inc
include src/tools/run/Makefile.inc
include test/clients/Makefile.inc
include test/examples/Makefile.inc
include src/tools/common/Makefile.inc
include src/tools/info/Makefile.inc
include src/tools/perf/Makefile.inc
include packaging/Makefile.inc
include test/abi/Makefile.inc
include test/fuzz/Makefile.inc
include test/tools/Makefile.inc
include test/mlx5_model/Makefile.inc

if HAVE_LIBFABRIC
include bindings/libfabric/Makefile.inc
endif

if HAVE_PYTHON
include bindings/python/Makefile.inc
include test/python/Makefile.inc
endif

if HAVE_GTEST
include test/common/Makefile.inc
include test/ucs/Makefile.inc
include test/uct/Makefile.inc
include test/ib/Makefile.inc
include test/failure/Makefile.inc
include test/dgram/Makefile.inc
include test/ucp/Makefile.inc
include test/ucpx/Makefile.inc
if HAVE_LIBFABRIC
include test/libfabric/Makefile.inc
endif
include test/window/Makefile.inc
include test/gpu/Makefile.inc
endif
