lib_LTLIBRARIES += libucm.la
libucm_la_SOURCES = %D%/ucm.c
libucm_la_LDFLAGS = $(LIBRARY_LDFLAGS) $(srcdir)/%D%/ucm.sym
EXTRA_DIST += %D%/ucm.sym

ucm_apidir = $(includedir)/ucm/api
ucm_api_HEADERS = %D%/api/ucm.h
