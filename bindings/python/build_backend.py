"""The PEP 517 hooks through which pip runs the project's own build.

They need only the standard library, so an install works on a host that reaches no package index.
"""

import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import zipfile
from base64 import urlsafe_b64encode
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
VERSION = re.findall(r"AC_INIT\(\[\w+\], \[(.+?)\]", (ROOT / "configure.ac").read_text("utf-8"))[0]
STEM = f"{PROJECT['name']}-{VERSION}"
# Excludes older Pythons: newer headers omit reference count updates that older interpreters need.
TAG = f"cp3{sys.version_info.minor}-abi3-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
REQUIREMENTS_MESSAGE = (
    "Ferrule's build needs GCC 16 (set CC if that is not the default), make, pkg-config, Autoconf, "
    "Automake, Libtool, and the headers of libnuma and Python. For the rest, on Debian and Ubuntu: "
    "apt-get install make pkg-config autoconf automake libtool libnuma-dev python3-dev"
)


def format_metadata() -> bytes:
    return (
        "Metadata-Version: 2.4\n"
        f"Name: {PROJECT['name']}\n"
        f"Version: {VERSION}\n"
        f"Summary: {PROJECT['description']}\n"
        f"Requires-Python: {PROJECT['requires-python']}\n"
        + "".join(f"License-File: {name}\n" for name in PROJECT["license-files"])
        + "Description-Content-Type: text/markdown\n\n"
    ).encode() + ROOT.joinpath(PROJECT["readme"]).read_bytes()


def list_sources() -> list[str]:
    """Return the files of `make dist`: those in MANIFEST, or else those that git tracks."""
    if (ROOT / "MANIFEST").exists():
        return (ROOT / "MANIFEST").read_text("utf-8").splitlines()
    if (ROOT / ".git").exists():
        return subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    return [str(path.relative_to(ROOT)) for path in ROOT.rglob("*") if path.is_file()]


def compile_package() -> dict[str, bytes]:
    """Build in a temporary copy, so that the checkout and its build directory are not modified."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise SystemExit("Ferrule does not support free-threaded Python; use a build with the GIL")
    python = [f"PYTHON_CFLAGS=-I{sysconfig.get_path('include')}", "PYTHON_LIBS= "]
    steps = [
        ["sh", "autogen.sh"],
        ["./configure", "--quiet", "--disable-dependency-tracking", "--without-gtest", *python],
        ["make", f"-j{len(os.sched_getaffinity(0))}", "python"],
    ]
    with tempfile.TemporaryDirectory() as build_directory:
        for name in list_sources():
            Path(build_directory, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path(build_directory, name))
        try:
            for step in steps:
                subprocess.run(step, cwd=build_directory, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(f"{error}\n{REQUIREMENTS_MESSAGE}") from None
        package = sorted(Path(build_directory, "python/ferrule").iterdir())
        return {f"ferrule/{path.name}": path.read_bytes() for path in package}


def format_record(name: str, data: bytes) -> str:
    digest = urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(data)}\n"


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    info, files = f"{STEM}.dist-info", compile_package()
    for name in PROJECT["license-files"]:
        files[f"{info}/licenses/{name}"] = (ROOT / name).read_bytes()
    files[f"{info}/METADATA"] = format_metadata()
    files[f"{info}/WHEEL"] = (
        f"Wheel-Version: 1.0\nGenerator: {STEM}\nRoot-Is-Purelib: false\nTag: {TAG}\n".encode()
    )
    records = "".join(format_record(name, data) for name, data in files.items())
    files[f"{info}/RECORD"] = f"{records}{info}/RECORD,,\n".encode()

    path = Path(wheel_directory, f"{STEM}-{TAG}.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path.name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    path, names = Path(sdist_directory, f"{STEM}.tar.gz"), list_sources()
    with tarfile.open(path, "w:gz") as archive:
        for name in names:
            archive.add(ROOT / name, f"{STEM}/{name}")
        for name, data in ("PKG-INFO", format_metadata()), ("MANIFEST", "\n".join(names).encode()):
            entry = tarfile.TarInfo(f"{STEM}/{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path.name
