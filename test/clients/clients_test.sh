#!/usr/bin/env bash
# Debian's MPIs and their benchmarks, on Ferrule.
# shellcheck source=test/clients/clients.sh
source "$(dirname "$0")/clients.sh"

test_mpi4py_threads() {
    require_programs mpirun.openmpi /usr/bin/python3
    /usr/bin/python3 -c 'import mpi4py' || skip "mpi4py is not installed"
    run_on_ferrule 2 mpirun.openmpi -n 2 /usr/bin/python3 -m mpi4py "$FERRULE_SOURCE/test/clients/mpi4py_program.py"
    grep -q 'all correct' output
}

# A copy of the component directory with no *ucx* file is an Open MPI that was built without UCX.
test_fallback_without_ucx_components() {
    local directory
    require_programs mpicc.openmpi mpirun.openmpi ompi_info
    directory=$(ompi_info --parsable --path pkglibdir | cut -d: -f3)
    [[ -e $directory/mca_pml_ucx.so ]] || skip "Open MPI's UCX components are not separate files"
    mkdir "$SCRATCH/components"
    find "$directory" -name 'mca_*.so' ! -name '*ucx*' -exec ln -st "$SCRATCH/components" {} +
    mpicc.openmpi -o "$SCRATCH/program" "$FERRULE_SOURCE/test/clients/mpi_program.c"
    OMPI_MCA_mca_base_component_path=$SCRATCH/components UCX_LOG_LEVEL=info timeout -k 5 240 \
        "$FERRULE_BUILD/ferrule-run" mpirun.openmpi -n 2 "$SCRATCH/program" 2>&1 | tee "$SCRATCH/output"
    [[ $(<"$SCRATCH/output") == 'all correct' ]]
}

test_launcher_arguments() {
    local run=$FERRULE_BUILD/ferrule-run status=0
    [[ $("$run" printf '%s|' 'a b' '*' '') == 'a b|*||' ]]
    [[ $(OMPI_MCA_pml=ob1 "$run" printenv OMPI_MCA_pml) == ob1 ]]
    [[ $(LD_PRELOAD=libm.so.6 "$run" printenv LD_PRELOAD) == 'libm.so.6 '*/libucp.so.0 ]]
    "$run" sh -c 'exit 3' || status=$?
    ((status == 3))
    [[ $("$run" -n 2 ./app 2>&1 || true) == *'unknown option -n'* ]]
}

run_test FerruleRun.KeepsArgumentsAndSettings test_launcher_arguments
run_test OpenMpi.NetPipe test_netpipe mpirun.openmpi NPopenmpi
run_test OpenMpi.MessagesAndWindows test_mpi_program mpicc.openmpi mpi_program.c mpirun.openmpi 2
run_test OpenMpi.SharedDynamicAndPassiveWindows test_mpi_program mpicc.openmpi mpi_windows_program.c mpirun.openmpi 2
run_test OpenMpi.FallsBackWithoutUcxComponents test_fallback_without_ucx_components
for ranks in 2 8; do
    OMPI_MCA_osc=ucx OMPI_MCA_btl=self run_test "OpenMpi.MessagesAndUcxWindows/$ranks" \
        test_mpi_program mpicc.openmpi mpi_program.c mpirun.openmpi "$ranks"
done
run_test OpenMpi.Hpcc test_hpcc 2 300
run_test OpenMpi.Mpi4py test_mpi4py_threads
run_test OpenShmem.HeapAndStaticMemory test_mpi_program oshcc shmem_program.c oshrun 3
run_test Mpich.SharedDynamicAndPassiveWindows test_mpi_program mpicc.mpich mpi_windows_program.c mpiexec.mpich 2
# Without MPIR_CVAR_NOLOCAL, MPICH uses its own shared memory between the ranks of a host.
MPIR_CVAR_NOLOCAL=1 run_test Mpich.NetPipe test_netpipe mpiexec.mpich NPmpich2
MPIR_CVAR_NOLOCAL=1 run_test Mpich.MessagesAndWindows test_mpi_program mpicc.mpich mpi_program.c mpiexec.mpich 3
finish_tests
