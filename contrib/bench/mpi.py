"""Times Debian's Open MPI and OpenSHMEM on Ferrule, on UCX and on Open MPI's shared memory."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .sampling import ROOT, Row, collect_samples, create_parser, filter_rows, run_command
from .tables import print_results

ROOT_SETTINGS = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
UCX_OPTIONS = "--mca pml ucx --mca osc ucx,sm --mca btl self"  # sweep.c has a shared window


def get_launchers(build: Path, ucx: Path | None, interface: str) -> dict[str, list[object]]:
    launcher = ["oshrun" if interface == "shmem" else "mpirun.openmpi", "-n", "2"]
    ucx_launcher = [*launcher, *UCX_OPTIONS.split()]
    # UCX gets the MPI settings of ferrule-run, without its library.
    use_ucx = ["env", "-u", "LD_PRELOAD", "-u", "UCX_MEM_EVENTS"]
    use_ucx += [f"LD_LIBRARY_PATH={ucx}"] if ucx else []
    launchers: dict[str, list[object]] = {
        "Ferrule": [build / "ferrule-run", *ucx_launcher],
        "UCX": [build / "ferrule-run", *use_ucx, *ucx_launcher],
    }
    if interface == "mpi":
        launchers["ob1"] = [*launcher, "--mca", "pml", "ob1", "--mca", "btl", "vader,self"]
    return launchers


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("interface", nargs="?", choices=["mpi", "shmem"])
    parser.add_argument("pattern", nargs="?", help="run only this pattern, such as latency")
    parser.add_argument("--ucx", type=Path, help="UCX's library directory, if not the system's")
    args = parser.parse_args()
    rows: list[Row] = []

    def sample_rows(_: Iterable[Row]) -> None:
        """One run of sweep.c samples all rows of an interface, and its output defines them."""
        for interface in [args.interface] if args.interface else ["mpi", "shmem"]:
            launchers = get_launchers(args.build, args.ucx, interface)
            for side, launcher in launchers.items():
                command = [*launcher, program, interface, *filter(None, [args.pattern])]
                for line in run_command(*command, env=os.environ | ROOT_SETTINGS).splitlines():
                    if not line.startswith("["):  # UCX logs to standard output
                        pattern, size, *times_ns = line.split()
                        row = Row(f"{interface} {pattern}", int(size), launchers)
                        if all(each.name != row.name for each in rows):
                            rows.append(row)
                        row = next(each for each in rows if each.name == row.name)
                        row.add_sample(side, *map(float, times_ns))

    with tempfile.TemporaryDirectory() as directory:
        program = Path(directory, "sweep")
        run_command("oshcc", "-O2", "-o", program, ROOT / "contrib/bench/sweep.c")
        collect_samples(rows, sample_rows, args.seconds)
    print_results(filter_rows(rows, args.match))
