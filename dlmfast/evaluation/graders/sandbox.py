"""Runs model-written Python under bubblewrap, with limits on time, memory and output."""

from __future__ import annotations

import contextlib
import json
import math
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import GraderError

MEMORY = 2 << 30  # of address space, for each process
FILE_SIZE = 8 << 20  # for each file, and for all that the program prints
FOLDER_SIZE = 64 << 20
PROCESSES = 64

_SYSTEM = ("/usr", "/bin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_LAST_RESORT = "As a last resort, --no-sandbox runs the code with your files and network in its reach"
_APPARMOR_SETTING = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
# AppArmor lets bwrap create its namespaces, and then denies the first thing that it does in them.
_APPARMOR_DENIALS = ("setting up uid map: Permission denied", "Failed RTM_NEWADDR", "Failed RTM_NEWLINK")


class Sandbox:
    """The constructor runs an empty program, so a sandbox that cannot work here fails before any model loads."""

    def __init__(self, isolate: bool, seconds: float) -> None:
        if os.name != "posix":
            raise ValueError("model-written code can be run on Linux and other POSIX systems only")
        self.seconds, self.level = seconds, "bubblewrap" if isolate else "rlimits"
        self.harness = Path(__file__).with_name("_harness.py").read_text(encoding="utf-8")
        self.prefix: list[str] = []
        if not isolate:
            self.run([""])
        elif (program := shutil.which("bwrap")) is None:
            raise OSError(
                "model-written code runs under bubblewrap, and bwrap is not on the PATH: install it (apt install "
                f"bubblewrap, or conda install -c conda-forge bubblewrap). {_LAST_RESORT}"
            )
        else:
            self._start_bubblewrap(program, cap_folder=True)

    def _start_bubblewrap(self, program: str, cap_folder: bool) -> None:
        self.prefix = _bubblewrap(program, cap_folder)
        try:
            self.run([""])
        except OSError as error:
            if not (cap_folder and "--size" in str(error)):
                raise OSError(
                    f"bubblewrap does not work here ({error}). {_advice(str(error))}. {_LAST_RESORT}"
                ) from None
            # Releases before 0.7, such as Ubuntu 22.04's, cannot cap a tmpfs. Each file is still limited.
            self._start_bubblewrap(program, cap_folder=False)

    def run(self, parts: Sequence[str]) -> str | None:
        """Runs the parts in one namespace. Returns None if the last one ran to its end, else why not."""
        # An exit status proves nothing: a program may exit before the tests. Only their end prints this token.
        token = secrets.token_hex(16)
        limits = {"RLIMIT_CPU": math.ceil(self.seconds) + 1, "RLIMIT_FSIZE": FILE_SIZE, "RLIMIT_CORE": 0}
        limits |= {"RLIMIT_AS": MEMORY} if sys.platform == "linux" else {}
        # Outside a user namespace this limit would count all of the user's processes.
        limits |= {"RLIMIT_NPROC": PROCESSES} if self.prefix else {}
        job = json.dumps({"parts": parts, "token": token, "limits": limits, "seconds": self.seconds})
        with contextlib.ExitStack() as stack:
            folder = None if self.prefix else stack.enter_context(tempfile.TemporaryDirectory())
            outcome = self._launch(job, folder)
        if outcome is None:
            raise GraderError("timeout", f"the program ran for more than {self.seconds:g} s")
        return None if outcome == token else outcome or "the program ended before its tests did"

    def _launch(self, job: str, folder: str | None) -> str | None:
        environment = {"PATH": os.defpath, "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "HOME": folder or "/tmp"}
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        with subprocess.Popen(
            [*self.prefix, sys.executable, "-s", "-B", "-c", self.harness],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=environment,
            start_new_session=True,
        ) as process:
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(job.encode())
                # The clock starts when the program does. Earlier lines are errors from bwrap or Python.
                said: list[str] = []
                while (line := process.stdout.readline()) != b"started\n":
                    if not line:
                        raise OSError(said[-1] if said else "the interpreter for model-written code did not start")
                    said.append(line.decode(errors="replace").strip())
                process.wait(self.seconds)
                # A child that the program left behind may hold the pipe open.
                os.set_blocking(process.stdout.fileno(), False)
                return (process.stdout.read(1000) or b"").decode(errors="replace")
            except subprocess.TimeoutExpired:
                return None
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)


def _advice(failure: str) -> str:
    restricted = _APPARMOR_SETTING.exists() and _APPARMOR_SETTING.read_text().strip() == "1" and os.geteuid() != 0
    if restricted or any(denial in failure for denial in _APPARMOR_DENIALS):
        return (
            "The likely cause is AppArmor, which since Ubuntu 24.04 denies user namespaces to all but root "
            "(kernel.apparmor_restrict_unprivileged_userns=1): have an administrator add an AppArmor profile that "
            "allows bwrap 'userns', as docs/graders.md shows"
        )
    return "It needs user namespaces, which some containers forbid: allow them, or grade on another machine"


def _bubblewrap(program: str, cap_folder: bool) -> list[str]:
    """The command prefix. It hides the network, other processes, and all files but the system's and Python's."""
    command = [program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    command += ["--size", str(FOLDER_SIZE)] if cap_folder else []
    command += ["--tmpfs", "/tmp", "--chdir", "/tmp", "--dev", "/dev"]
    for path in (*_SYSTEM, *_python_paths()):
        command += ["--ro-bind-try", path, path]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--"]


def _python_paths() -> list[str]:
    """The interpreter, each link on the way to it, and its libraries; not the rest of a prefix such as ~/.local."""
    folders, link = set(), Path(sys.executable)
    while True:
        folders |= {link.parent, link.parent.resolve()}
        if not link.is_symlink():
            break
        link = Path(os.path.normpath(link.parent / link.readlink()))
    prefixes = {Path(sys.prefix), Path(sys.base_prefix), Path(sys.base_prefix).resolve()}
    folders |= {prefix / name for prefix in prefixes for name in ("lib", "lib64", "pyvenv.cfg")}
    return sorted(str(folder) for folder in folders if not any(map(folder.is_relative_to, _SYSTEM)))
