"""Real training jobs that a test can watch and disturb."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil
from safetensors.numpy import load_file

from tests.support import ROOT, mpiexec, read_lines

TIMINGS = {"images_per_second", "data_wait", "rank_wait", "train_time"}
TIMINGS |= {"compute_seconds", "slowest_rank", "slowest_host", "slowest_ratio"}


class Live:
    """train.py in the background. Leaving the block kills whatever is left of it."""

    def __init__(self, logdir, *flags, ranks=0):
        self._logdir, self._ranks = logdir, ranks
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed on exit)
        command = [*(mpiexec(ranks) if ranks else []), sys.executable, "train.py", "--logdir", logdir, *flags]
        self.process = psutil.Popen(
            list(map(str, command)),
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
        )

    @property
    def output(self):
        self._output.seek(0)
        return self._output.read()

    def until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.01)

    def until_step(self, step):
        self.until(lambda: "training:" in self.output and last_logged(self._logdir) >= step)

    def rank(self, number):
        if not self._ranks:
            return self.process
        ranks = self.process.children()
        return next(each for each in ranks if each.environ().get("OMPI_COMM_WORLD_RANK") == str(number))

    def status(self):
        return self.process.wait(120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        self._output.close()


def last_logged(logdir):
    with suppress(FileNotFoundError, IndexError):
        return json.loads((logdir / "metrics.jsonl").read_text().split("\n")[-2])["step"]
    return 0


def newest(logdir):
    return max((logdir / "checkpoints").glob("step-*"))


def step_of(checkpoint):
    return json.loads((checkpoint / "checkpoint.json").read_text())["step"]


def arrays(checkpoint):
    return {path.stem: load_file(path) for path in checkpoint.glob("*.safetensors")}


def records(logdir, name):
    """A log's records, without its settings, their kind and the figures that depend on the clock."""
    lines = (line for line in read_lines(logdir / name) if "step" in line)
    return [{key: value for key, value in line.items() if key not in {*TIMINGS, "kind"}} for line in lines]
