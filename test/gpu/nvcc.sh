# shellcheck shell=bash
# build_with_nvcc SOURCE [OPTION...]: makes $SCRATCH/program, linked to the libraries of this build.
build_with_nvcc() {
    local libraries=$FERRULE_BUILD/.libs
    require_programs nvcc
    nvcc "${@:2}" -I"$FERRULE_SOURCE/src" "$FERRULE_SOURCE/$1" -o "$SCRATCH/program" \
        -L"$libraries" -Xlinker -rpath="$libraries" -lucp -lucs
}
