"""Disturb a run at random under `tfglow launch --restarts`, then compare it with an undisturbed one.

    python benchmarks/soak.py [--faults 50] [--xla 0|1] [--ranks 2] [--seed 0] [--folder DIR]

Prints the result as JSON, and exits with 1 unless the checkpoints and the logs are identical, and
no fault cost more than one restart.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from tfglow.checkpoints.checkpoint import read_checkpoint
from tfglow.errors import EXIT_STOPPED
from tfglow.system.files import PARTIAL

FLAGS = (
    "--problem custom --image_size 8 --anchor_size 8 --n_levels 2 --depth 2 --width 32 --flow_coupling 1 "
    "--global_batch 8 --n_batch_init 16 --n_train 344 --epochs_warmup 2 --epochs_full_valid 3 --n_test 16 "
    "--sample_grid 2 --log_steps 1 --checkpoint_steps 5 --deterministic --hang_timeout 20 --overlap 1"
)
MAX_STEPS_BETWEEN_FAULTS = 16
TIMINGS = {"images_per_second", "data_wait", "rank_wait", "train_time"}
PATIENCE_SECONDS = 600
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "terminate": signal.SIGTERM}


class Fault(NamedTuple):
    action: str
    victim: str
    moment: str


# Dealt like cards, so that every ten faults hold each of these once.
DECK = [
    Fault("kill", "a rank", "training"),
    Fault("kill", "rank 0", "saving"),
    Fault("kill", "a rank", "starting"),
    Fault("kill", "mpiexec", "training"),
    Fault("freeze", "a rank", "training"),
    Fault("freeze", "rank 0", "saving"),
    Fault("terminate", "a rank", "training"),
    Fault("terminate", "launch", "training"),
    Fault("interrupt", "storage", "training"),  # for a moment: the job must go on
    Fault("cut off", "storage", "training"),  # until the job has ended
]


class Launch:
    """A run under `tfglow launch`, and the means to harm it."""

    def __init__(self, logdir: Path, ranks: int, flags: list[str]) -> None:
        self.logdir, self.ranks, self.output = logdir, ranks, logdir.with_suffix(".log")
        self._storage_down = logdir.with_suffix(".down")
        program = [sys.executable, str(Path(__file__).with_name("flaky_storage.py"))]
        launch = f"-m tfglow launch -n {ranks} --restarts 100 --backoff 0 --".split()
        self._command = [sys.executable, *launch, *program, *flags, "--logdir", str(logdir)]
        self._attempt_starts_at = 0  # in the output
        self._start()

    def _start(self) -> None:
        env = os.environ | {"STORAGE_DOWN": str(self._storage_down)}
        with self.output.open("a") as output:
            self.process = psutil.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env
            )

    def inflict(self, fault: Fault, chance: random.Random) -> None:
        """Harm the current attempt, and return once it has ended or got over it."""
        self._until(lambda: len(self._ranks()) == self.ranks, 0.1)
        ranks = self._ranks()
        mpiexec, anyone = ranks[0].parent(), ranks[chance.randrange(self.ranks)]
        self._wait_for(fault.moment, ranks[0], chance)
        if fault.victim == "storage":
            self._storage_down.touch()
        else:
            victim = {"launch": self.process, "mpiexec": mpiexec, "rank 0": ranks[0], "a rank": anyone}
            victim[fault.victim].send_signal(SIGNALS[fault.action])
        if fault.action == "interrupt":
            self._restore_storage()
            target = self.last_step() + 5
            self._until(lambda: self.last_step() >= target, 0.01)
            if _is_gone(mpiexec):
                sys.exit(f"a moment's failure of the storage ended the job: see {self.output}")
            return
        if fault.action == "terminate":
            self.finish(EXIT_STOPPED)
            self._start()  # as a scheduler requeues a pre-empted job
        self._until(lambda: all(map(_is_gone, [mpiexec, *ranks.values()])), 0.05)
        if fault.action == "cut off":
            self._restore_storage()
        if fault.action in ("terminate", "cut off") and not self._is_saved(self.last_step()):
            sys.exit(f"the job ended without saving its last step: see {self.output}")
        self._attempt_starts_at = self.output.stat().st_size

    def _wait_for(self, moment: str, writer: psutil.Process, chance: random.Random) -> None:
        if moment == "starting":
            time.sleep(chance.uniform(0, 8))
            return
        self._until(lambda: b"training:" in self.output.read_bytes()[self._attempt_starts_at :], 0.02)
        target = self.last_step() + chance.randint(1, MAX_STEPS_BETWEEN_FAULTS)
        self._until(lambda: self.last_step() >= target, 0.01)
        if moment == "saving":
            self._until(lambda: self._caught_saving(writer), 0.001)

    def _restore_storage(self) -> None:
        """Let reads succeed again, once one has failed."""
        noticed = self._storage_down.with_suffix(".noticed")
        self._until(noticed.exists, 0.01)
        self._storage_down.unlink()
        time.sleep(0.05)
        noticed.unlink()

    def _is_saved(self, step: int) -> bool:
        return (self.logdir / "checkpoints" / f"step-{step:08d}").exists()

    def last_step(self) -> int:
        lines = (self.logdir / "metrics.jsonl").read_text().split("\n")
        return json.loads(lines[-2])["step"] if len(lines) > 1 else 0

    def finish(self, expected: int = 0) -> None:
        if (status := self.process.wait(PATIENCE_SECONDS)) != expected:
            sys.exit(f"launch ended with status {status}: see {self.output}")

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def _ranks(self) -> dict[int, psutil.Process]:
        ranks = {}
        for mpiexec in self.process.children():
            with suppress(psutil.Error, KeyError):
                ranks |= {int(each.environ()["OMPI_COMM_WORLD_RANK"]): each for each in mpiexec.children()}
        return ranks

    def _caught_saving(self, writer: psutil.Process) -> bool:
        """Stop rank 0, and leave it so only if a checkpoint is half written."""

        def half_written() -> bool:
            return any(self.logdir.glob(f"checkpoints/{PARTIAL}[sb]*"))

        if not half_written():
            return False
        writer.suspend()
        time.sleep(0.1)
        if half_written():
            return True
        writer.resume()
        return False

    def _until(self, condition: Callable[[], bool], pause: float) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the run ended or hung before all the faults were dealt: see {self.output}")
            time.sleep(pause)


def _is_gone(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def write_shards(folder: Path) -> Path:
    np.save(folder / "images.npy", np.random.default_rng(0).integers(0, 256, (600, 8, 8, 3), np.uint8))
    command = [sys.executable, "-m", "tfglow", "convert", folder / "images.npy", folder / "shards"]
    subprocess.run([*command, "--image_size", "8"], check=True, stdout=sys.stderr)
    return folder / "shards"


def train(logdir: Path, ranks: int, flags: list[str], faults: list[Fault], chance: random.Random) -> int:
    """Train to the end through these faults, and return the number of restarts."""
    launch = Launch(logdir, ranks, flags)
    try:
        for number, fault in enumerate(faults, 1):
            launch.inflict(fault, chance)
            print(f"{number}: {fault.action} {fault.victim} while {fault.moment}", file=sys.stderr)
        launch.finish()
    finally:
        launch.kill()
    return launch.output.read_text().count("; restart ")


def outcome(logdir: Path, steps: int) -> dict[str, Any]:
    """Return all that must not depend on the faults."""
    found: dict[str, Any] = {"samples": {path.name: path.read_bytes() for path in logdir.glob("*.png")}}
    for label, name in ("last checkpoint", f"step-{steps:08d}"), ("best checkpoint", "best"):
        groups = read_checkpoint(logdir / "checkpoints" / name).arrays
        found[label] = {
            (group, key): groups[group][key].tobytes() for group in groups for key in groups[group]
        }
    for name in "metrics.jsonl", "train.txt", "test.txt":
        lines = map(json.loads, (logdir / name).read_text().splitlines())
        found[name] = [{key: line[key] for key in line.keys() - TIMINGS} for line in lines if "step" in line]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--xla", choices="01", default="0")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="where to put both runs (default: a temporary folder)")
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-", dir=args.folder))
    chance = random.Random(args.seed)
    faults = [fault for _ in range(args.faults) for fault in chance.sample(DECK, len(DECK))][: args.faults]
    steps = 50 + (MAX_STEPS_BETWEEN_FAULTS + 4) * args.faults
    flags = [*FLAGS.split(), "--xla", args.xla, "--max_steps", str(steps)]
    flags += ["--data_dir", str(write_shards(folder))]
    restarts = train(folder / "disturbed", args.ranks, flags, faults, chance)
    train(folder / "undisturbed", args.ranks, flags, [], chance)
    # A job that a signal stopped is started again by us, and a moment's failure needs no restart.
    expected = sum(fault.action not in ("terminate", "interrupt") for fault in faults)
    disturbed, undisturbed = outcome(folder / "disturbed", steps), outcome(folder / "undisturbed", steps)
    identical = {name: bool(value) and value == disturbed[name] for name, value in undisturbed.items()}
    dealt = Counter(f"{fault.action} {fault.victim} while {fault.moment}" for fault in faults)
    result = {
        "ranks": args.ranks,
        "xla": args.xla,
        "steps": steps,
        "restarts": restarts,
        "faults": dealt,
        "identical": identical,
        "folder": str(folder),
    }
    print(json.dumps(result, indent=1))
    return 0 if all(identical.values()) and restarts == expected else 1


if __name__ == "__main__":
    sys.exit(main())
