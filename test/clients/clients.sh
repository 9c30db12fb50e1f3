# shellcheck shell=bash
# Runs third-party programs, unchanged, on the library in the build tree.
# shellcheck source=test/common/results.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common/results.sh"

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export UCX_NET_DEVICES=${UCX_NET_DEVICES:-lo}

# run_on_ferrule PROCESSES COMMAND...: runs COMMAND in $SCRATCH, with its output in $SCRATCH/output.
# A run on the system's UCX would pass too, so the log must show that each process used $TRANSPORT.
run_on_ferrule() {
    local process_count=$1 ferrule_process_count
    shift
    cd "$SCRATCH" || return
    UCX_LOG_LEVEL=info UCX_LOG_FILE=$SCRATCH/log.%p timeout -k 5 240 "$FERRULE_BUILD/ferrule-run" "$@" 2>&1 | tee output
    ferrule_process_count=$(grep -l "Ferrule INFO .* uses ${TRANSPORT:-sm}/" log.* | wc -l)
    ((ferrule_process_count >= process_count)) ||
        fail "only $ferrule_process_count of $process_count processes used Ferrule's ${TRANSPORT:-sm}"
    if grep -E 'Ferrule (WARN|ERROR)' log.*; then
        fail "Ferrule logged a warning or an error"
    fi
}

# test_netpipe LAUNCHER PROGRAM
test_netpipe() {
    require_programs "$1" "$2"
    run_on_ferrule 2 "$1" -n 2 "$2" -i -n 5 -u 4000000
    (($(grep -c 'Integrity check passed' output) >= 39)) || fail "too few sizes passed"
}

# test_mpi_program COMPILER SOURCE LAUNCHER RANKS
test_mpi_program() {
    require_programs "$1" "$3"
    "$1" -O1 -o "$SCRATCH/program" "$FERRULE_SOURCE/test/clients/$2"
    run_on_ferrule "$4" "$3" -n "$4" "$SCRATCH/program"
    grep -q 'all correct' output
}

# test_hpcc RANKS ORDER: on a grid of two rows. With many ranks RandomAccess itself drops some
# updates, and passes only if its table, which grows with ORDER, is large enough.
test_hpcc() {
    local example=/usr/share/doc/hpcc/examples/_hpccinf.txt
    require_programs mpirun.openmpi hpcc
    [[ -r $example ]] || skip "hpcc's example input is not installed"
    sed -E "s/^[0-9]+( +Ns)/$2\1/; s/^[0-9]+( +Qs)/$(($1 / 2))\1/" "$example" >"$SCRATCH/hpccinf.txt"
    run_on_ferrule "$1" mpirun.openmpi -n "$1" hpcc
    grep -x Success=1 hpccoutf.txt
    if grep FAILED hpccoutf.txt; then
        fail "a residual check failed"
    fi
}

# test_ucx_perftest PROGRAM TEST SIZE: UCX's own benchmark, as a server and a client.
test_ucx_perftest() {
    local port
    require_programs "$1" ss
    port=$(/usr/bin/python3 -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
    # shellcheck disable=SC2016 # the inner shell expands the variables
    run_on_ferrule 2 bash -ec '
        "$0" -p "$1" "${@:2}" &
        until ss -Hltn "sport = $1" | grep -q .; do kill -0 $!; sleep 0.01; done
        "$0" 127.0.0.1 -p "$1" "${@:2}"
        wait $!' "$1" "$port" -t "$2" -s "$3" -n 200 -w 10
    grep -q '^Final:' output
}
