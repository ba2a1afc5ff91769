"""The user's mpiexec: its command line and environment, and ending it with all that it has started."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from tfglow.cluster import defaults, network
from tfglow.cluster.mpi import find_placement, is_alive
from tfglow.cluster.watchdog.protocol import signal_when_parent_dies
from tfglow.errors import ClusterError, UsageError
from tfglow.system import host

OPEN_MPI, MPICH = "Open MPI", "MPICH"
# Open MPI gives a rank on another host only its own variables and those that it is told to.
FORWARDED_NAMES = (
    "PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "XDG_CACHE_HOME", "NVIDIA_TF32_OVERRIDE",
)  # fmt: skip
FORWARDED_PREFIXES = (
    "TFGLOW_", "TFDS_", "XLA_", "HOROVOD_", "NCCL_", "CUDA_", "OMP_", "UCX_", "FI_", "HWLOC_",
    "TF_CPP_", "TF_CUDNN_", "TF_ENABLE_", "TF_FORCE_", "TF_GPU_", "TF_NUM_", "TF_XLA_",
)  # fmt: skip
SCHEDULER_JOBS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
SECONDS_TO_TERMINATE = 3.0
CommandFor = Callable[[Mapping[str, int]], Sequence[str]]  # mpiexec's words for these hosts and their ranks


class Mpiexec(NamedTuple):
    words: Sequence[str]  # the program, and the options that the user gave it
    family: str = ""  # nothing if it is neither Open MPI nor derived from MPICH
    version: str = ""

    def __str__(self) -> str:
        return f"{self.words[0]} ({f'{self.family} {self.version}' if self.family else 'of an unknown MPI'})"


def identify(words: Sequence[str], seconds: float) -> Mpiexec:
    """Find this mpiexec on the PATH, and ask which MPI it belongs to."""
    path = shutil.which(words[0])
    if not path:
        raise UsageError(
            f"{words[0]} is not on the PATH",
            fix="Install an MPI (apt-get install openmpi-bin libopenmpi-dev), or load your cluster's module.",
        )
    env = defaults.NO_DISPLAY_PROBE | dict(os.environ)
    try:
        answer = subprocess.run(
            [path, "--version"], env=env, timeout=seconds, text=True, errors="replace",
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        ).stdout  # fmt: skip
    except subprocess.TimeoutExpired:
        summary = f"`{path} --version` did not answer within {seconds:.0f} s (--startup_timeout)"
        raise ClusterError(summary, fix="Check that this MPI works, and that its storage answers.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be run: {error.strerror}", fix="Reinstall that MPI.") from None
    signs = {OPEN_MPI: "Open ?(MPI|RTE)", MPICH: "HYDRA|Intel"}
    family = next((name for name, sign in signs.items() if re.search(sign, answer)), "")
    version = re.search(r"\d+\.\d+[.\d]*", answer.replace(path, ""))
    return Mpiexec([path, *words[1:]], family, version[0] if version else "")


def environment(env: Mapping[str, str], found: Sequence[network.Interface]) -> dict[str, str]:
    """Return the variables that mpiexec itself needs. The ranks set their own."""
    wanted, chosen = dict(defaults.NO_DISPLAY_PROBE), defaults.users_settings(env)
    dead_ends = ",".join(network.dead_end_names(found))
    if dead_ends and network.outward(found):
        for daemons in ("OMPI_MCA_oob_tcp_if", "PRTE_MCA_prte_if"):  # Open MPI 4 and 5
            if f"{daemons}_include" not in chosen:
                wanted[f"{daemons}_exclude"] = dead_ends
    return {name: value for name, value in wanted.items() if name not in chosen}


def command(
    mpiexec: Mpiexec,
    ranks: int,
    hosts: str,
    hostfile: str,
    env: Mapping[str, str],
    forward: Sequence[str] = (),
) -> list[str]:
    words = [*mpiexec.words, "-n", str(ranks)]
    host_option, file_option = ("-H", "--hostfile") if mpiexec.family == OPEN_MPI else ("-hosts", "-f")
    words += [host_option, hosts] if hosts else []
    words += [file_option, hostfile] if hostfile else []
    if mpiexec.family == OPEN_MPI:
        words += _open_mpi_options(mpiexec, bool(hosts or hostfile), env, forward)
    return words


def _open_mpi_options(
    mpiexec: Mpiexec, remote: bool, env: Mapping[str, str], forward: Sequence[str]
) -> list[str]:
    chosen = " ".join(
        [*mpiexec.words[1:], *(name for name in defaults.users_settings(env) if "_MCA_" in name)]
    )
    options = ["--allow-run-as-root"] if os.geteuid() == 0 and "allow-run-as-root" not in chosen else []
    if "oversubscribe" not in chosen.lower():
        options.append("--oversubscribe")
    if not re.search("bind-to|binding_policy|rankfile|cpu-set|cpu-list|pe=", chosen.lower()):
        options += ["--bind-to", "none"]
    if remote and mpiexec.version < "5" and not re.search("launch.agent", chosen):
        options += ["--mca", "orte_launch_agent", "env HWLOC_COMPONENTS=-gl orted"]
    names = {name for name in env if name in FORWARDED_NAMES or name.startswith(FORWARDED_PREFIXES)}
    if _gpus_are_this_hosts(env):
        names.discard("CUDA_VISIBLE_DEVICES")  # the ranks on this host inherit it
    return options + [word for name in sorted(names | set(forward)) for word in ("-x", name)]


def knows_other_hosts(env: Mapping[str, str]) -> bool:
    """Return whether a scheduler, or a setting that names a host file, may give mpiexec other hosts."""
    names = defaults.users_settings(env)
    return any(name in SCHEDULER_JOBS or re.search("(?i)host_?file", name) for name in names)


def _gpus_are_this_hosts(env: Mapping[str, str]) -> bool:
    """Return whether CUDA_VISIBLE_DEVICES holds UUIDs or a scheduler's choice, which other hosts lack."""
    if host.gpus_are_hidden(env):
        return False
    has_uuids = re.search("GPU-|MIG-", env.get("CUDA_VISIBLE_DEVICES", ""))
    return bool(has_uuids) or any(name in env for name in SCHEDULER_JOBS)


class Running(subprocess.Popen[bytes]):
    """An mpiexec in a session of its own: on a Ctrl-C from the terminal it would kill the ranks unsaved."""

    def __init__(self, words: Sequence[str], env: Mapping[str, str], **streams: Any) -> None:
        super().__init__(
            words, env=env, stdin=subprocess.DEVNULL, start_new_session=True,
            preexec_fn=lambda: signal_when_parent_dies(signal.SIGTERM), **streams,
        )  # fmt: skip
        self._process = psutil.Process(self.pid)
        self._descendants: set[psutil.Process] = set()

    def remember_descendants(self) -> None:
        """Note its processes, some of which have sessions of their own, while it still links them to us."""
        with suppress(psutil.Error):
            self._descendants = self._descendants | set(self._process.children(recursive=True))

    def is_frozen(self) -> bool:
        """Return whether it is stopped, with no child left that could continue it."""
        with suppress(psutil.Error):
            if self._process.status() == psutil.STATUS_STOPPED:
                return not any(map(is_alive, self._process.children()))
        return False

    def end(self, seconds: float) -> None:
        """End it and all its processes on this host. Ranks and their watchdogs get `seconds` to go."""
        self.remember_descendants()
        if self.poll() is None:
            self.terminate()
            self.send_signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self.wait(min(seconds, SECONDS_TO_TERMINATE))
            self.kill()
            self.wait()
        left = set(self._descendants)
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.pid:
                    left.add(psutil.Process(pid))
        for process in left:
            with suppress(psutil.Error):
                if not find_placement(process.environ()).launcher:
                    process.terminate()  # such as an ssh to a lost host, which waits for TCP to give up
        deadline = time.monotonic() + seconds
        while any(map(is_alive, left)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
