#!/usr/bin/env bash
# Tests an installation from an empty directory: install_test.sh BINDIR LIBDIR MANDIR
# shellcheck disable=SC2317,SC2031 # run_test calls the functions, and sets SCRATCH
script_directory=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=test/common/results.sh
source "$script_directory/../common/results.sh"

bindir=$1 libdir=$2 mandir=$3
export UCX_NET_DEVICES=lo PKG_CONFIG_PATH=$libdir/pkgconfig
unset LD_LIBRARY_PATH MAKEFLAGS

run_in_scratch() {
    cd "$SCRATCH" && "$@"
}

# A command that loads the system's UCX would pass too, so the log must name the install.
expect_installed_library() {
    UCX_LOG_LEVEL=info timeout 120 "$@" 2>&1 | tee log
    grep -F "loaded from $libdir/libucp.so.0" log
}

run_tools() {
    expect_installed_library "$bindir/ucx_perftest" --local -t tag_lat -n 100 --verify
    "$bindir/ucx_perftest" --local -t am_lat -n 100 --verify
    expect_installed_library "$bindir/ucx_info" -v -d -e
}

run_mpi_program() {
    require_programs mpicc.openmpi mpirun.openmpi
    mpicc.openmpi -o program "$script_directory/../clients/mpi_program.c"
    expect_installed_library "$bindir/ferrule-run" mpirun.openmpi --allow-run-as-root --oversubscribe \
        --mca oob_tcp_if_include lo -n 2 ./program
}

build_with_pkg_config() {
    local flags
    read -ra flags < <(pkg-config --cflags --libs 'ucx >= 1.15')
    cc -Wall -Werror -o client "$script_directory/client.c" "${flags[@]}"
    expect_installed_library ./client
}

build_with_cmake() {
    require_programs cmake
    cmake -S "$script_directory" -B . -DCMAKE_PREFIX_PATH="${libdir%/lib*}"
    cmake --build .
    expect_installed_library ./client
}

# With the system's UCX installed, a header that was not installed would be found there.
compile_headers() {
    local include headers
    include=$(pkg-config --variable=includedir ucx)
    mapfile -t headers < <(find "$include" -name '*.h')
    cc -I"$include" -fsyntax-only -Wall -Werror "${headers[@]}"
    cc -I"$include" -M "${headers[@]}" | tr ' ' '\n' | grep -E '/uc[mpst]/' | sort -u >used
    ! grep -vF "$include/" used
}

check_manual_pages() {
    require_programs man
    for tool in ferrule-run ucx_info ucx_perftest; do
        man -M "$mandir" --warnings "$tool" 2>warnings | grep SYNOPSIS
        [[ ! -s warnings ]] || fail "$(cat warnings)"
    done
}

run_test Install.RunsTheTools run_in_scratch run_tools
run_test Install.RunsMpi run_in_scratch run_mpi_program
run_test Install.BuildsWithPkgConfig run_in_scratch build_with_pkg_config
run_test Install.BuildsWithCmake run_in_scratch build_with_cmake
run_test Install.HeadersAreSelfContained run_in_scratch compile_headers
run_test Install.HasManualPages run_in_scratch check_manual_pages
finish_tests
