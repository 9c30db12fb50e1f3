# ./ferrule-run preloads the library in the build tree, and the installed script the installed one.
write_ferrule_run = sed -e 's|[@]version@|$(VERSION)|' $(srcdir)/%D%/ferrule-run.in -e

noinst_SCRIPTS = ferrule-run
CLEANFILES += ferrule-run
EXTRA_DIST += %D%/ferrule-run.in

ferrule-run: %D%/ferrule-run.in Makefile
	$(AM_V_GEN)$(write_ferrule_run) 's|[@]libdir@|$(abs_builddir)/.libs|' >$@ && chmod 755 $@

install-exec-local:
	$(MKDIR_P) '$(DESTDIR)$(bindir)'
	$(write_ferrule_run) 's|[@]libdir@|$(libdir)|' >'$(DESTDIR)$(bindir)/ferrule-run'
	chmod 755 '$(DESTDIR)$(bindir)/ferrule-run'

uninstall-local:
	rm -f '$(DESTDIR)$(bindir)/ferrule-run'
