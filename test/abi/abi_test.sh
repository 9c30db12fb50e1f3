#!/usr/bin/env bash
# Our headers and exported symbols, against UCX's headers and against each other.
# shellcheck source=test/common/results.sh
source "$FERRULE_SOURCE/test/common/results.sh"

compare_with_ucx() {
    require_programs python3
    [[ -e $1/ucp/api/ucp.h ]] || skip "UCX's headers are not in $1"
    "$FERRULE_SOURCE/test/abi/compare_headers.py" "$FERRULE_SOURCE/src" "$1" "$SCRATCH"
}

list_public_headers() {
    (cd "$FERRULE_SOURCE/src" && grep -rlF --include='*.h' '/** @file' "$@")
}

# print_includes DIRECTORY...: prints an #include line for each public header under DIRECTORY.
print_includes() {
    list_public_headers "$@" | sed 's/.*/#include <&>/'
}

# compile_each_header COMPILER LANGUAGE STANDARD: each header must compile with no other before it.
compile_each_header() {
    local header
    for header in $(list_public_headers ucm ucs uct ucp); do
        "$1" -x "$2" -std="$3" -Wall -Werror -fsyntax-only -I"$FERRULE_SOURCE/src" \
            -include "$header" /dev/null
    done
}

compile_headers_as_cuda() {
    require_programs nvcc
    print_includes ucm ucs uct ucp >"$SCRATCH/all.cu"
    nvcc -Werror all-warnings -Xcompiler -Wall,-Werror -I"$FERRULE_SOURCE/src" \
        -c "$SCRATCH/all.cu" -o "$SCRATCH/all.o"
}

list_exported_symbols() {
    nm --dynamic --defined-only "$FERRULE_BUILD/.libs/lib$1.so.0" | awk '$2 != "A" { print $3 }' |
        grep -v '^__odr_asan' | sort
}

# The functions and variables that the layer's public headers declare but do not define.
list_declared_symbols() {
    print_includes "$1" >"$SCRATCH/all.c"
    gcc -I"$FERRULE_SOURCE/src" -fsyntax-only -aux-info "$SCRATCH/functions" "$SCRATCH/all.c"
    {
        sed -nE 's/.*\*\/ extern [^(]*[ *](\w+) \(.*/\1/p' "$SCRATCH/functions"
        gcc -I"$FERRULE_SOURCE/src" -E -P "$SCRATCH/all.c" |
            sed -nE 's/^extern [^(]*[ *](\w+)(\[.*\])?;/\1/p'
    } | grep -E "^$1x?_" | sort -u
}

compare_exports() {
    list_declared_symbols "$1" >"$SCRATCH/declared"
    list_exported_symbols "$1" >"$SCRATCH/exported"
    diff "$SCRATCH/declared" "$SCRATCH/exported"
    readelf --dynamic "$FERRULE_BUILD/.libs/lib$1.so.0" >"$SCRATCH/dynamic"
    grep -F "soname: [lib$1.so.0]" "$SCRATCH/dynamic"
    ! grep 'NEEDED.*\[libuc[mpst]\.' "$SCRATCH/dynamic" || fail "lib$1 depends on another layer"
}

run_test Abi.HeadersMatchTheSystemsUcx compare_with_ucx /usr/include
run_test Abi.HeadersMatchUcx122 compare_with_ucx "${FERRULE_UCX_PREFIX:-$HOME/.cache/ucx-1.22}/include"
run_test Abi.EachHeaderCompiles/c99 compile_each_header cc c c99
run_test Abi.EachHeaderCompiles/c23 compile_each_header cc c c23
run_test Abi.EachHeaderCompiles/c++11 compile_each_header c++ c++ c++11
run_test Abi.HeadersCompileAsCuda compile_headers_as_cuda
for layer in ucm ucs uct ucp; do
    run_test "Abi.ExportsWhatItDeclares/$layer" compare_exports "$layer"
done
finish_tests
