"""The ranks of a job as training sees them: joined, each with its device, and able to sum."""

from tfglow.cluster import defaults, devices
from tfglow.cluster.collectives import Collectives, shut_down_horovod
from tfglow.cluster.group import ProcessGroup
from tfglow.system.communicator import Phase


class World(ProcessGroup):
    """The ranks of a job, with their devices and Horovod. Made by `Job.join`."""

    collectives: Collectives | None = None
    _device: devices.Device | None = None

    def choose_device(self, device: str = "auto") -> devices.Device:
        """Give each rank its GPU, or the CPU, as `--device` asks. The first call decides."""
        if self._device is None:
            with self.phase(Phase.IMPORTING, "looking for GPUs"):
                self._device = devices.choose(self, device)
        return self._device

    def share_cores(self, streams: int, step_seconds: float = 0) -> None:
        """Set a CPU's threads for `streams` micro-batches at once. Call it before TensorFlow starts."""
        wanted = defaults.for_streams(streams, self.cores)
        self.set_defaults(wanted | defaults.for_cpu_steps(step_seconds) if self.size > 1 else wanted)

    def start_collectives(self, deterministic: bool = False, device: str = "auto") -> Collectives:
        """Check and pin the GPU, start TensorFlow and Horovod, and try an allreduce."""
        if self.collectives is None:
            self.collectives = Collectives(self, self.choose_device(device), deterministic)
        return self.collectives

    def leave(self, status: int = 0) -> None:
        """Wait until every rank is done, since a launcher kills the rest when one exits with 75."""
        self.allgather(None)
        self.watch.finished(status)
        if self.comm is not None:
            from mpi4py import MPI

            with self.waiting():
                shut_down_horovod()
                MPI.Finalize()
