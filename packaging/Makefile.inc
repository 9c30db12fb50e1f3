pkgconfigdir = $(libdir)/pkgconfig
pkgconfig_DATA = %D%/ucx.pc %D%/ucx-ucs.pc %D%/ucx-uct.pc

cmakedir = $(libdir)/cmake/ucx
cmake_DATA = %D%/ucx-config.cmake %D%/ucx-config-version.cmake

dist_man1_MANS = docs/man/ferrule-run.1 docs/man/ucx_info.1 docs/man/ucx_perftest.1

# The API reference, from the headers that are installed.
html-local:
	cd $(srcdir) && HEADERS='$(HEADERS)' VERSION=$(VERSION) OUTPUT='$(abs_builddir)/html' \
	    doxygen docs/Doxyfile
	@echo 'The API reference is $(abs_builddir)/html/index.html'

clean-local:
	rm -rf html

# A tarball holds all that git tracks, and lists it so that it can make the same tarball again.
dist-hook:
	(cd $(srcdir) && if test -f MANIFEST; then cat MANIFEST; else git ls-files; fi) >$(distdir)/MANIFEST
	chmod -R u+w $(distdir)
	tar -C $(srcdir) -cf - -T $(distdir)/MANIFEST | tar -C $(distdir) -xf -

installcheck-local:
	$(srcdir)/test/install/install_test.sh '$(bindir)' '$(libdir)' '$(mandir)'
