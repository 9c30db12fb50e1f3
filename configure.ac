AC_INIT([Ferrule], [0.1.0], [], [ferrule])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIR([m4])
AC_CONFIG_HEADERS([config.h])
# Not /usr/local: an install there would shadow the system's UCX for every program.
AC_PREFIX_DEFAULT([/opt/ferrule])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

: "${CFLAGS=-O2 -g}" "${CXXFLAGS=-O0 -g1}"
AC_PROG_CC
AC_PROG_CXX
AM_PROG_AR
LT_INIT([disable-static])
PKG_PROG_PKG_CONFIG

AC_CACHE_CHECK([whether $CC supports C23], [ferrule_cv_c23], [
    saved_cflags=$CFLAGS
    CFLAGS="-std=gnu23 $CFLAGS"
    AC_COMPILE_IFELSE([AC_LANG_SOURCE([[
        #include <stdckdint.h>
        static_assert(__STDC_VERSION__ >= 202311L);
        enum flags : unsigned long { LAST_FLAG = 1UL << 63 };
        constexpr int LIMIT = 1'000;
        [[nodiscard]] bool is_overflow(int *sum, void *)
        {
            auto copy = (typeof(*sum)){};
            return sum != nullptr && ckd_add(sum, copy, LIMIT);
        }]])], [ferrule_cv_c23=yes], [ferrule_cv_c23=no])
    CFLAGS=$saved_cflags])
AS_IF([test "$ferrule_cv_c23" = no],
    [AC_MSG_ERROR([the C compiler is too old: $($CC --version | sed 1q)
Ferrule is written in C23 and requires GCC 16. Install it, and set CC=gcc-16 CXX=g++-16.])])

AC_SUBST([UCX_API_VERSION], [1.22.0])

AC_CHECK_LIB([numa], [numa_available], [:],
    [AC_MSG_ERROR([libnuma is missing (Debian and Ubuntu: libnuma-dev)])])

AC_ARG_ENABLE([debug],
    [AS_HELP_STRING([--enable-debug], [check invariants, and poison released memory])])
AS_IF([test "$enable_debug" = yes],
    [AC_DEFINE([UCS_DEBUG_BUILD], [1], [Assertions and poisoning are on.])])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
WARNINGS="-Wall -Wextra"
AS_IF([test "$enable_werror" = yes], [WARNINGS="$WARNINGS -Werror"])
AC_SUBST([WARNINGS])

AC_ARG_WITH([verbs],
    [AS_HELP_STRING([--without-verbs], [leave out the RDMA transports even if rdma-core is here])])
have_verbs=no
AS_IF([test "$with_verbs" != no], [AC_CHECK_HEADER([infiniband/mlx5dv.h], [have_verbs=yes])])
AS_IF([test "$have_verbs" = yes], [AC_DEFINE([HAVE_VERBS], [1], [The RDMA transports are built.])],
    [test "$with_verbs" = yes],
    [AC_MSG_ERROR([rdma-core's headers are missing (Debian and Ubuntu: libibverbs-dev)])])
AM_CONDITIONAL([HAVE_VERBS], [test "$have_verbs" = yes])

AC_ARG_WITH([libfabric],
    [AS_HELP_STRING([--without-libfabric], [leave out the libfabric provider even if that is here])])
have_libfabric=no
AS_IF([test "$with_libfabric" != no],
    [PKG_CHECK_MODULES([LIBFABRIC], [libfabric >= 1.17], [have_libfabric=yes], [:])])
AS_IF([test "$have_libfabric,$with_libfabric" = no,yes],
    [AC_MSG_ERROR([libfabric 1.17 or later is missing (Debian and Ubuntu: libfabric-dev)])])
AM_CONDITIONAL([HAVE_LIBFABRIC], [test "$have_libfabric" = yes])

PKG_CHECK_MODULES([PYTHON], [python3 >= 3.11], [have_python=yes], [have_python=no])
AM_CONDITIONAL([HAVE_PYTHON], [test "$have_python" = yes])

AC_ARG_WITH([gtest],
    [AS_HELP_STRING([--without-gtest], [leave out the C++ tests even if GoogleTest is here])])
have_gtest=no
AS_IF([test "$with_gtest" != no], [PKG_CHECK_MODULES([GTEST], [gtest], [have_gtest=yes], [:])])
AS_IF([test "$have_gtest,$with_gtest" = no,yes],
    [AC_MSG_ERROR([GoogleTest is missing (Debian and Ubuntu: libgtest-dev)])])
AM_CONDITIONAL([HAVE_GTEST], [test "$have_gtest" = yes])

AS_IF([test "$have_gtest" = yes], [
    AC_CACHE_CHECK([whether $CXX supports C++23], [ferrule_cv_cxx23], [
        AC_LANG_PUSH([C++])
        saved_cxxflags=$CXXFLAGS
        CXXFLAGS="-std=gnu++23 $CXXFLAGS"
        AC_COMPILE_IFELSE([AC_LANG_SOURCE([[
            #include <version>
            static_assert(__cplusplus >= 202302L);
            static_assert(__cpp_lib_print && __cpp_lib_expected && __cpp_lib_format_ranges);]])],
            [ferrule_cv_cxx23=yes], [ferrule_cv_cxx23=no])
        CXXFLAGS=$saved_cxxflags
        AC_LANG_POP([C++])])])
AS_IF([test "$ferrule_cv_cxx23" = no],
    [AC_MSG_ERROR([the C++ compiler is too old or missing: $($CXX --version | sed 1q)
The tests are written in C++23 and require GCC 16. Set CXX=g++-16, or pass --without-gtest.])])

AC_CONFIG_FILES([Makefile packaging/ucx.pc packaging/ucx-ucs.pc packaging/ucx-uct.pc
    packaging/ucx-config.cmake packaging/ucx-config-version.cmake])
AC_OUTPUT
