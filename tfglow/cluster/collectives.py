"""Sums over the ranks with Horovod, and the probes that check them when a job starts."""

import ctypes
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from tfglow.cluster import cuda, defaults, devices, mpi
from tfglow.cluster.agreement import RESUME, Failure
from tfglow.cluster.group import ProcessGroup
from tfglow.cluster.mpi import INSTALL_HOROVOD
from tfglow.engine.runtime import lean_import, muted_stderr, start_tensorflow
from tfglow.errors import ClusterError, UsageError
from tfglow.system import host
from tfglow.system.communicator import Phase

NO_NCCL = (
    "this Horovod was built without NCCL, so gradients make a slow trip through host memory. "
    "Run: tfglow install-horovod --gpu"
)
# How TensorFlow reports the operation that failed, with its reason: in a graph, and eagerly.
FAILED_NODE = re.compile(r"(?P<reason>.*)\n\s*\[\[\{\{node (?:\S*/)?(?P<name>\w+)\}\}\]\]")
FAILED_EAGERLY = re.compile(r"(?P<reason>.*) \[Op:Horovod")
# Libraries change their protocol with the size, so a small sum can pass where a large one hangs.
# Horovod packs a group into one buffer with CUDA kernels of its own, and does not check that they ran.
SMALL_GROUP, LARGE_GROUP = (1, 6, 501), (3, 4099, 2**20)
SECONDS_BETWEEN_WARNINGS = 0.5


class Probe(NamedTuple):
    """An allreduce like those of training, whose result is known."""

    dtype: str
    lengths: Sequence[int]

    def __str__(self) -> str:
        tensors = f" in {len(self.lengths)} tensors" if len(self.lengths) > 1 else ""
        return f"{sum(self.lengths)} {self.dtype}{tensors}"

    def run(self, allreduce: Callable[[Sequence[Any], str], list[Any]], rank: int, size: int) -> int:
        """Sum this rank's share, and return how many numbers came back wrong."""
        import numpy as np
        import tensorflow as tf

        # Each number comes in two parts, from two ranks, so it is exact in float16 on any number of ranks.
        # Each probe has its own numbers, so what an earlier one left in a buffer cannot pass.
        places = np.arange(sum(self.lengths))
        pattern = (places + 17 * PROBES.index(self)) % 251 + 1
        mine = pattern * (places % size == rank) + 2 * pattern * ((places + 1) % size == rank)
        parts = np.split(mine.astype(self.dtype), np.cumsum(self.lengths)[:-1])
        sums = allreduce([tf.constant(part) for part in parts], f"probe_{self.dtype}_{len(places)}")
        return int(np.count_nonzero(np.concatenate(sums) != 3 * pattern))

    def failure(self, wrong: int, uses_nccl: bool) -> ClusterError:
        fix = "Transfers are being corrupted. Run `tfglow doctor` under the same launcher."
        if uses_nccl:
            fix = "Transfers are being corrupted. Try NCCL_P2P_DISABLE=1, and run `tfglow doctor`."
        if uses_nccl and self.lengths == SMALL_GROUP:
            fix = (
                "One tensor alone was right, so Horovod's kernels were probably built for another GPU. "
                "Unset HOROVOD_BUILD_CUDA_CC_LIST, and run: tfglow install-horovod --gpu --force"
            )
        return ClusterError(f"the first allreduce gave wrong sums: {wrong} of {self}", fix=fix)


PROBES = (
    Probe("float32", (1,)),
    Probe("float32", SMALL_GROUP),
    Probe("float32", LARGE_GROUP),
    Probe("float16", SMALL_GROUP),
    Probe("float16", LARGE_GROUP),
)


class Collectives:
    """Opens the rank's device, starts Horovod, and sums tensors. Made by `World.start_collectives`."""

    def __init__(self, world: ProcessGroup, device: devices.Device, deterministic: bool) -> None:
        self.rank, self.size, self.gpu = world.rank, world.size, device.gpu
        self._world, self._device = world, device
        self._hvd: Any = None  # a process alone does not load Horovod
        self.has_nccl = False
        self._names: set[str] = set()  # of the sums, which are their operations' names in a graph
        with world.phase(Phase.IMPORTING):
            self._set_defaults(deterministic)
            world.together(lambda: self._import(deterministic))
        if self._hvd is not None:
            world.warn(NO_NCCL if self.has_gpu and not self.uses_nccl else "")
            if self.has_gpu:
                threading.Thread(target=self._pass_on_nccl_warnings, name="tfglow-nccl", daemon=True).start()
            self._start_horovod()
        world.say(self._describe())

    @property
    def has_gpu(self) -> bool:
        return self.gpu is not None

    @property
    def uses_nccl(self) -> bool:
        return self.has_gpu and self.has_nccl

    def free_memory(self) -> int:
        """Return the bytes that this rank may still take: of its GPU, or its share of the host's."""
        if self.gpu is None:
            return host.free_host_memory() // self._world.local_size
        now = next((gpu for gpu in host.survey_gpus().visible if gpu.uuid == self.gpu.uuid), self.gpu)
        return now.free_memory if now.total_memory else cuda.free_memory()

    def sum(self, tensors: Sequence[Any], name: str) -> list[Any]:
        """Return each tensor summed over the ranks. Concurrent sums need graphs, and different names."""
        if self._hvd is None or not tensors:
            return list(tensors)
        name = re.sub(r"\W", "_", name)
        self._names.add(name)
        return self._hvd.grouped_allreduce(list(tensors), op=self._hvd.Sum, name=name)

    def broadcast(self, numbers: list[float]) -> list[float]:
        """Return rank 0's numbers."""
        return self._world.broadcast(numbers)

    @contextmanager
    def reporting_failures(self) -> Iterator[None]:
        """Turn a `sum` that fails in this block into a ClusterError. Other errors pass unchanged."""
        try:
            yield
        except Exception as error:
            reason = self._failure_reason(error)
            if not reason:
                raise
            self._world.watch.update_report(nccl_warning=_last_nccl_warning())
            fix = f"Run `tfglow doctor` under the same launcher. {RESUME}"
            if self.uses_nccl:
                fix = f"Rerun with NCCL_DEBUG=INFO, and look for Xid in `dmesg`. {fix}"
            if self._device.peers_hidden:
                fix = f"The ranks of a host cannot see each other's GPUs. {devices.SHOW_PEERS}\n{fix}"
            failure = Failure.of(ClusterError("an allreduce failed", reason, fix=fix))
            raise failure._replace(secondary=True).error() from error

    def _failure_reason(self, error: Exception) -> str:
        """Return Horovod's message if `error` comes from one of its calls, or else ""."""
        if self._hvd is None:
            return ""
        import tensorflow as tf
        from horovod.common.exceptions import HorovodInternalError

        if isinstance(error, HorovodInternalError):
            return str(error) or type(error).__name__
        if not isinstance(error, tf.errors.OpError) or isinstance(error, tf.errors.ResourceExhaustedError):
            return ""
        message = re.sub(r"\{\{function_node \S+\}\} ", "", error.message)
        for found in FAILED_NODE.finditer(message):
            # A graph numbers the operations that share a name.
            if {found["name"], re.sub(r"_\d+$", "", found["name"])} & self._names:
                return found["reason"].strip()
        eager = FAILED_EAGERLY.search(message)
        return eager["reason"] if eager else ""

    def _set_defaults(self, deterministic: bool) -> None:
        wanted = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if self.gpu else {}  # NVML's order, and nvidia-smi's
        if self.size > 1 or self._world.cores < len(host.allowed_cores()):
            wanted |= defaults.for_threads(self._world.cores, self.has_gpu)
        if self.size > 1:
            wanted |= defaults.for_horovod(self.has_gpu, deterministic)
        self._world.set_defaults(wanted)
        if deterministic and self.size > 1 and os.environ.get("HOROVOD_FUSION_THRESHOLD") != "0":
            self._world.say("warning: --deterministic needs HOROVOD_FUSION_THRESHOLD=0, or that left unset")

    def _import(self, deterministic: bool) -> None:
        start_tensorflow(self._world.verbose)
        import tensorflow as tf

        if deterministic:
            tf.config.experimental.enable_op_determinism()
        with nullcontext() if self._world.verbose else muted_stderr():
            if self.size > 1:
                self._hvd = _import_horovod()
                self.has_nccl = bool(self._hvd.nccl_built())
            cuda.open_device(self._device)

    def _pass_on_nccl_warnings(self) -> None:
        """Keep the watchdog told of NCCL's last warning: after a failed transfer a sum may never return."""
        told = ""
        while True:
            time.sleep(SECONDS_BETWEEN_WARNINGS)
            warning = _last_nccl_warning()
            if warning != told:
                self._world.watch.update_report(nccl_warning=warning)
                told = warning

    def _start_horovod(self) -> None:
        import tensorflow as tf

        world = self._world
        with world.phase(Phase.IMPORTING, "opening the device"):
            tf.reduce_sum(tf.ones(2)).numpy()  # so that the threads that start below are not TensorFlow's
            world.allgather(None)
        with world.watch.spinning_threads():
            with world.phase(Phase.PROBING, "starting Horovod"), world.waiting():
                self._hvd.init(world.comm)  # which duplicates it
            for probe in PROBES:
                what = f"{probe} through {'NCCL' if self.uses_nccl else 'MPI'}"
                with world.phase(Phase.PROBING, what), world.waiting():
                    world.together(partial(self._probe, probe))

    def _probe(self, probe: Probe) -> None:
        with self.reporting_failures():
            wrong = probe.run(self.sum, self._world.rank, self.size)
        if wrong:
            raise probe.failure(wrong, self.uses_nccl)

    def _describe(self) -> str:
        world = self._world
        cores = "1 core" if world.cores == 1 else f"{world.cores} cores"
        if self.size == 1:
            return f"device: {self.gpu or f'CPU, {cores} (no GPU in use)'}"
        hosts = len(set(world.hosts.values()))
        each = f"a GPU each ({self.gpu.name})" if self.gpu else f"CPU, {cores} each (no GPU in use)"
        return f"device: {self.size} ranks on {hosts} {'host' if hosts == 1 else 'hosts'}, {each}"


def shut_down_horovod() -> None:
    """End Horovod's thread, which must not outlive MPI. It runs even if a probe has failed."""
    hvd = sys.modules.get("horovod.tensorflow")
    if hvd is not None and hvd.is_initialized():
        hvd.shutdown()


def _import_horovod() -> Any:
    try:
        with warnings.catch_warnings(), lean_import("pandas", "scipy"):
            warnings.simplefilter("ignore")
            import horovod.tensorflow as hvd
    except Exception as error:  # a build for another TensorFlow fails in many ways
        raise UsageError("Horovod cannot be loaded", str(error), fix=INSTALL_HOROVOD) from error
    if not hvd.mpi_built():
        raise UsageError("this Horovod was built without MPI", fix=INSTALL_HOROVOD)
    loaded = mpi.loaded_libraries()
    if len(loaded) > 1:  # Horovod would crash on the other's communicator
        raise UsageError("Horovod was built for another MPI than the one in use", *loaded, fix=mpi.SAME_MPI)
    return hvd


def _last_nccl_warning() -> str:
    """Return NCCL's latest warning in this process, which it keeps whatever NCCL_DEBUG is, or ""."""
    try:
        get_last_error = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetLastError
    except (OSError, AttributeError):  # not loaded, or older than 2.13
        return ""
    get_last_error.restype = ctypes.c_char_p
    return get_last_error(None).decode(errors="replace").strip()
