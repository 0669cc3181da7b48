"""Finds a Triton on this machine, or installs NVIDIA's wheel in a private environment."""

import contextlib
import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from dataclasses import dataclass, field
from pathlib import Path

from llmserve.logs import log
from llmserve.triton.errors import TritonError
from llmserve.triton.stub_startup import REQUIREMENTS, packages_dir
from llmserve.triton.stubs import INTERRUPT

_REQUIREMENTS = Path(__file__).with_name("bundled.txt")
_STARTUP = Path(__file__).with_name("stub_startup.py")
_NVIDIA_IMAGE_BIN = "/opt/tritonserver/bin"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Installation:
    executable: Path
    environment: dict[str, str] = field(default_factory=dict)
    """Triton needs these variables, and nothing else should see them."""
    private_python: Path | None = None
    """The bundled Triton's stubs run in this virtual environment."""

    @property
    def is_bundled(self) -> bool:
        return self.private_python is not None

    @property
    def backends_dir(self) -> Path:
        return self.executable.parents[1] / "backends"


def find() -> Installation | None:
    found = shutil.which("tritonserver") or shutil.which("tritonserver", path=_NVIDIA_IMAGE_BIN)
    return Installation(Path(found).resolve()) if found else None


def find_or_install() -> Installation:
    if not (installation := find()):
        return install_bundled()
    if not (installation.backends_dir / "python").is_dir():
        raise TritonError(
            f"{installation.executable} has no Python backend in {installation.backends_dir}:"
            " add it, or take this Triton off PATH to use the bundled one"
        )
    return installation


def install_bundled() -> Installation:
    """Returns the bundled Triton. Only the first call installs it, and needs the network."""
    _check_platform()
    libpython = _find_libpython()
    # The environment is tied to what is put in it, and to the interpreter that it links to.
    contents = _REQUIREMENTS.read_bytes() + _STARTUP.read_bytes()
    identity = hashlib.sha256(contents + os.fsencode(libpython)).hexdigest()
    root = _cache_dir() / f"triton-py{_PYTHON}-{identity[:12]}"
    triton = root / f"lib/python{_PYTHON}/site-packages/pytriton/tritonserver"
    complete = root / "complete"
    if not complete.exists():
        try:
            root.parent.mkdir(parents=True, exist_ok=True)
            with (root.parent / "install.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not complete.exists():
                    _install(root, triton, libpython)
                    complete.touch()
        except OSError as error:
            raise _unwritable(root.parent, error) from error
    _make_stubs_interruptible(triton.parents[1])
    # The stub takes its environment from the first python3 on PATH.
    search_paths = {"PATH": root / "bin", "LD_LIBRARY_PATH": root / "libpython"}
    environment = {
        name: os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
        for name, first in search_paths.items()
    }
    return Installation(triton / "bin/tritonserver", environment | {"PYTHONPATH": ""}, root)


def install_packages(environment: Path, requirements: bytes, label: str) -> None:
    """Installs a model's packages in their own folder, so that they affect no other model."""
    if (target := packages_dir(environment, requirements)).exists():
        return
    log.info("Installing the Python packages of %s (once)", label)
    numpy = next(word for word in _REQUIREMENTS.read_text().split() if word.startswith("numpy=="))
    try:
        target.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            (file := Path(folder, REQUIREMENTS)).write_bytes(requirements)
            draft = Path(folder, "packages")
            failure = f"cannot install its Python packages beside {numpy}: {{}}"
            _pip_install(environment, "--target", draft, "-r", file, numpy, failure=failure)
            draft.rename(target)
    except OSError as error:
        if not target.exists():  # Or else another process was quicker.
            raise _unwritable(target.parent, error) from error


def _install(root: Path, triton: Path, libpython: Path) -> None:
    log.info("Installing Triton in %s (75 MB, once)", root)
    venv.create(root, clear=True, symlinks=True)
    failure = (
        "could not download Triton ({}): check the network,"
        " or run `llmserve install-triton` while there is one"
    )
    options = ("--no-deps", "--no-compile", "--require-hashes")
    _pip_install(root, *options, "-r", _REQUIREMENTS, failure=failure)
    stub = triton / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
    shutil.copy(stub, triton / "backends/python")
    site_packages = triton.parents[1]
    shutil.copy(_STARTUP, site_packages)
    (site_packages / "llmserve.pth").write_text("import stub_startup; stub_startup.add_packages()")
    # libpython is alone in a folder, to keep Python's other libraries off Triton's loader path.
    (root / "libpython").mkdir()
    (root / "libpython" / libpython.name).symlink_to(libpython)


def _make_stubs_interruptible(site_packages: Path) -> None:
    """This is apart from `_install`, so that an earlier release's installation stays usable."""
    hook = site_packages / "llmserve_interrupt.pth"
    with contextlib.suppress(OSError):  # In a read-only cache, stubs go without it.
        if not hook.exists():
            handler = f"signal.signal({INTERRUPT}, signal.default_int_handler)"
            hook.write_text(f"import signal; {handler}")


def _pip_install(environment: Path, *options: object, failure: str) -> None:
    """Raises `TritonError` if pip fails, with pip's last line in place of `{}` in `failure`."""
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    command = list(map(str, [*pip, "install", "--quiet", *options]))
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise TritonError(failure.format(result.stderr.strip().rpartition("\n")[2] or "pip failed"))


def _unwritable(folder: Path, error: OSError) -> TritonError:
    return TritonError(
        f"cannot install Triton in {folder} ({error.strerror}):"
        " set LLMSERVE_CACHE_DIR to a writable folder"
    )


def _cache_dir() -> Path:
    if configured := os.environ.get("LLMSERVE_CACHE_DIR"):
        return Path(configured).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "llmserve")


def _check_platform() -> None:
    libc, version = platform.libc_ver()
    if _PYTHON not in ("3.11", "3.12"):
        need = f"Python 3.11 or 3.12, not {_PYTHON}"
    elif libc != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 35):
        need = "Linux with glibc 2.35 or later"
    else:
        return
    raise TritonError(f"the bundled Triton needs {need}: use that, or put a tritonserver on PATH")


def _find_libpython() -> Path:
    name = f"libpython{_PYTHON}.so.1.0"
    libdir = Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib")
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    for folder in (Path(sys.base_prefix, "lib"), libdir, libdir / multiarch):
        if (folder / name).exists():
            return folder / name
    raise TritonError(
        f"Triton needs this Python's shared library, {name}:"
        f" on Debian or Ubuntu, run `apt install libpython{_PYTHON}`"
    )
