"""Disturb a run at random under `tfglow launch --restarts`, then compare it with an undisturbed one.

    python benchmarks/soak.py [--faults 50] [--xla 0|1] [--ranks 2] [--hosts] [--minutes M] [--seed 0]

Prints the result as JSON, and exits with 1 unless the checkpoints and the logs are identical, every step had
the same images, each pass over the data had every image once, and no fault cost more than one restart.

With --hosts, which needs root, each rank has a host of its own, made as a network namespace. Hosts are lost
too, and `--min_ranks 1` goes on without them. Sums over fewer ranks round differently, so the loss need
then only be within 0.001 bits/dim.
"""

import argparse
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from tests.cluster.hosts import Hosts
from tfglow.checkpoints.checkpoint import read_checkpoint
from tfglow.cluster.launcher import BRIEFING, Briefing
from tfglow.errors import EXIT_STOPPED
from tfglow.system.files import PARTIAL
from tfglow.training.logs import read_records

FLAGS = (
    "--problem custom --image_size 8 --anchor_size 8 --n_levels 2 --depth 2 --width 32 --flow_coupling 1 "
    "--global_batch 8 --n_batch_init 16 --n_train 344 --epochs_warmup 2 --epochs_full_valid 3 --n_test 16 "
    "--sample_grid 2 --log_steps 1 --checkpoint_steps 5 --deterministic --hang_timeout 20 --overlap 1"
)
# Where hosts are lost, most of the time goes on starting and on waiting for deadlines.
QUICK_TO_START = "--n_levels 1 --depth 1 --width 8 --micro_batch 8 --hang_timeout 3"
SECONDS_AFTER_A_STEP = 0.05  # or a rank that lingers on a cut-off host would take thousands of steps
LARGEST_DIFFERENCE = 0.001  # in bits/dim
MAX_STEPS_BETWEEN_FAULTS = 16
TIMINGS = {"images_per_second", "data_wait", "rank_wait", "train_time"}
TIMINGS |= {"compute_seconds", "slowest_rank", "slowest_host", "slowest_ratio"}
PATIENCE_SECONDS = 180
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "terminate": signal.SIGTERM}


class Fault(NamedTuple):
    action: str
    victim: str
    moment: str

    def __str__(self) -> str:
        return f"{self.action} {self.victim} while {self.moment}"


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
LOST_HOSTS = [
    Fault("kill", "a host", "training"),  # all its processes, which closes its connections
    Fault("kill", "rank 0's host", "saving"),
    Fault("kill", "a host", "starting"),
    Fault("kill", "rank 0's host", "training"),
]
# Dealt half as often as the others, since each waits out two deadlines.
SILENT_HOSTS = [
    Fault("switch off", "a host", "training"),  # with no word to the others
    Fault("unplug", "rank 0's host", "training"),  # its ranks go on, and can still reach the run's folder
]


class Launch:
    """A run under `tfglow launch`, and the means to harm it."""

    def __init__(self, folder: Path, ranks: int, flags: list[str], hosts: Hosts | None = None) -> None:
        folder.mkdir()
        self.folder, self.logdir, self.output = folder, folder / "run", folder / "output.txt"
        self._storage_down, self._hosts = folder / "storage-down", hosts
        launch = [sys.executable, "-m", "tfglow", "launch", "-n", str(ranks)]
        if hosts:
            launch = [*hosts.launch(ranks), "--min_ranks", "1"]
        program = [sys.executable, str(Path(__file__).with_name("flaky_storage.py"))]
        self._command = [*launch, "--restarts", "1000", "--backoff", "0", "--", *program, *flags]
        self._launches = 0
        self._attempt_starts_at = 0  # in the output

    def start(self, steps: int = 10**6) -> None:
        self._launches, self._attempt = self._launches + 1, 1
        pause = SECONDS_AFTER_A_STEP if self._hosts else 0
        self._mark = json.dumps([str(self.folder), self._launches, pause])
        with self.output.open("a") as output:
            self._attempt_starts_at = output.tell()
            self.process = psutil.Popen(
                [*self._command, "--logdir", str(self.logdir), "--max_steps", str(steps)],
                stdin=subprocess.DEVNULL, stdout=output, stderr=output,
                env=os.environ | {"TFGLOW_SOAK": self._mark},
            )  # fmt: skip

    def inflict(self, fault: Fault, chance: random.Random) -> Fault:
        """Harm the current attempt until it has ended or got over it. Return the fault that it was dealt."""
        fault = self.harm(fault, chance)
        if fault.action == "interrupt":
            self._restore_storage()
            target = self.last_step() + 5
            self.until(lambda: self.last_step() >= target, 0.01)
            if self.has_said("; restart "):
                sys.exit(f"a moment's failure of the storage ended the job: see {self.output}")
            return fault
        if fault.action == "terminate":
            self.finish(EXIT_STOPPED)
        else:
            self.await_restart()
        if fault.action == "cut off":
            self._restore_storage()
        if fault.action in ("terminate", "cut off") and not self._is_saved(self.last_step()):
            sys.exit(f"the job ended without saving its last step: see {self.output}")
        if fault.action == "terminate":
            self.start()  # as a scheduler requeues a pre-empted job
        return fault

    def harm(self, fault: Fault, chance: random.Random) -> Fault:
        self.until(lambda: bool(self._ranks()), 0.2)
        ranks = self._ranks()
        if fault.action == "freeze" and len(ranks) == 1:  # a job that is suspended whole is left alone
            fault = fault._replace(action="kill")
        if self._hosts:
            for name in self._hosts.names:  # this attempt has its hosts, and the next may have all again
                self._hosts.restore(name)
        self._wait_for(fault.moment, ranks[0], chance)
        rank = ranks[0] if fault.victim.startswith("rank 0") else chance.choice(ranks)
        if fault.victim == "storage":
            self._storage_down.touch()
        elif self._hosts and fault.victim.endswith("host"):
            (name,) = (name for name in self._hosts.names if rank in self._hosts.processes(name))
            if fault.action != "kill":
                self._hosts.cut(name)
            if fault.action != "unplug":
                self._hosts.kill(name)
        else:
            victim = {"launch": self.process, "mpiexec": self.process.children()[0]}.get(fault.victim, rank)
            victim.send_signal(SIGNALS[fault.action])
        return fault

    def has_said(self, words: str) -> bool:
        """Return whether the current attempt's output holds these words."""
        return words.encode() in self.output.read_bytes()[self._attempt_starts_at :]

    def await_restart(self) -> None:
        self.until(lambda: self.has_said("; restart "), 0.05)
        self._attempt, self._attempt_starts_at = self._attempt + 1, self.output.stat().st_size

    def _wait_for(self, moment: str, writer: psutil.Process, chance: random.Random) -> None:
        if moment == "starting":
            time.sleep(chance.uniform(0, 3 if self._hosts else 8))
            return
        self.until(lambda: self.has_said("training:"), 0.05)
        target = self.last_step() + chance.randint(1, MAX_STEPS_BETWEEN_FAULTS)
        self.until(lambda: self.last_step() >= target, 0.01)
        if moment == "saving":
            self.until(lambda: self._caught_saving(writer), 0.001)

    def _restore_storage(self) -> None:
        """Let reads succeed again, once one has failed."""
        noticed = self._storage_down.with_suffix(".noticed")
        self.until(noticed.exists, 0.01)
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

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)] if self._launches else []:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def _ranks(self) -> list[psutil.Process]:
        """Return the current attempt's ranks in their order, or none until all have started."""
        ranks, size = {}, 0
        for process in psutil.process_iter():
            with suppress(psutil.Error, KeyError):
                env = process.environ()
                attempt = Briefing(*json.loads(env[BRIEFING])).attempt
                if env["TFGLOW_SOAK"] == self._mark and attempt == self._attempt:
                    ranks.setdefault(int(env["OMPI_COMM_WORLD_RANK"]), process)
                    size = int(env["OMPI_COMM_WORLD_SIZE"])
        return [ranks[rank] for rank in range(size)] if len(ranks) == size else []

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

    def until(self, condition: Callable[[], bool], pause: float) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the run ended or hung before all the faults were dealt: see {self.output}")
            time.sleep(pause)


def make_images() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (600, 8, 8, 3), np.uint8)


def write_shards(folder: Path) -> Path:
    np.save(folder / "images.npy", make_images())
    command = [sys.executable, "-m", "tfglow", "convert", folder / "images.npy", folder / "shards"]
    subprocess.run([*command, "--image_size", "8"], check=True, stdout=sys.stderr)
    return folder / "shards"


def disturb(launch: Launch, faults: list[Fault], chance: random.Random, minutes: float) -> list[Fault]:
    """Train through these faults, for so many minutes at most, and stop. Return those that were dealt."""
    dealt: list[Fault] = []
    began = time.monotonic()
    launch.start()
    launch.until(lambda: launch.has_said("training:"), 0.05)
    for fault in faults:
        if time.monotonic() - began < 60 * minutes:
            dealt.append(launch.inflict(fault, chance))
            print(f"{len(dealt)}, at {time.monotonic() - began:.0f} s: {dealt[-1]}", file=sys.stderr)
    launch.harm(Fault("terminate", "launch", "training"), chance)
    launch.finish(EXIT_STOPPED)
    return dealt


def images_by_step(folder: Path) -> dict[int, list[int]]:
    """Return each step's images, from the last attempt that took the step: the one that the run kept."""
    taken: dict[int, dict[tuple[int, int], list[int]]] = {}
    notes = {tuple(map(int, path.stem.split("-")[1:])): path for path in folder.glob("images-*.jsonl")}
    for (launch, attempt, _rank), path in sorted(notes.items()):
        for step, checksums in map(json.loads, path.read_text().splitlines()):
            taken.setdefault(step, {}).setdefault((launch, attempt), []).extend(checksums)
    return {step: attempts[max(attempts)] for step, attempts in sorted(taken.items())}


def check_images(disturbed: Path, undisturbed: Path, steps: int) -> dict[str, Any]:
    by_step = images_by_step(disturbed)
    stream = [image for images in by_step.values() for image in images]
    count = len(set(stream))
    passes = [stream[start : start + count] for start in range(0, len(stream), count)]
    return {
        "trained on": len(stream),
        "distinct": count,
        "all are the data's": set(stream) <= set(map(zlib.crc32, make_images())),
        "every step is noted": list(by_step) == list(range(1, steps + 1)),
        "each step as undisturbed": by_step == images_by_step(undisturbed),
        "none twice in a pass": all(len(set(each)) == len(each) for each in passes),
    }


def loss_differences(disturbed: Path, undisturbed: Path) -> dict[str, float]:
    """Return the largest difference in bits/dim, over all steps and over all validations."""
    largest = {}
    for label, name in ("training", "metrics.jsonl"), ("validation", "test.txt"):
        ours, theirs = read_records(disturbed / name), read_records(undisturbed / name)
        if [record["step"] for record in ours] != [record["step"] for record in theirs]:
            sys.exit(f"{disturbed / name} does not have the steps of the undisturbed run")
        largest[label] = max(abs(a["bits_x"] - b["bits_x"]) for a, b in zip(ours, theirs, strict=True))
    return largest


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
    parser.add_argument("--hosts", action="store_true", help="give each rank a host, and lose those too")
    parser.add_argument("--minutes", type=float, default=math.inf, help="deal no more faults after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="where to put both runs (default: a temporary folder)")
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-", dir=args.folder))
    chance = random.Random(args.seed)
    deck = 2 * (DECK + LOST_HOSTS) + SILENT_HOSTS if args.hosts else DECK
    faults = [fault for _ in range(args.faults) for fault in chance.sample(deck, len(deck))][: args.faults]
    flags = [*FLAGS.split(), "--xla", args.xla, "--data_dir", str(write_shards(folder))]
    flags += QUICK_TO_START.split() if args.hosts else []
    with Hosts(*(f"host-{rank}" for rank in range(args.ranks))) if args.hosts else nullcontext() as hosts:
        disturbed = Launch(folder / "disturbed", args.ranks, flags, hosts)
        undisturbed = Launch(folder / "undisturbed", args.ranks, flags)
        with disturbed, undisturbed:
            faults = disturb(disturbed, faults, chance, args.minutes)
            steps = disturbed.last_step() + MAX_STEPS_BETWEEN_FAULTS
            for launch in (disturbed, undisturbed):
                launch.start(steps)
                launch.finish()

    restarts = disturbed.output.read_text().count("; restart ")
    # A job that a signal stopped is started again by us, and a moment's failure needs no restart.
    expected = sum(fault.action not in ("terminate", "interrupt") for fault in faults)
    ranks = [job["ranks"] for job in json.loads((disturbed.logdir / "config.json").read_text())["jobs"]]
    images = check_images(disturbed.folder, undisturbed.folder, steps)
    differences = loss_differences(disturbed.logdir, undisturbed.logdir)
    result: dict[str, Any] = {
        "xla": args.xla,
        "steps": steps,
        "restarts": restarts,
        "faults": Counter(map(str, faults)),
        "jobs by ranks": Counter(ranks),
        "changes of ranks": sum(before != after for before, after in pairwise(ranks)),
        "images": images,
        "largest difference in bits/dim": differences,
        "folder": str(folder),
    }
    is_same = max(differences.values()) <= LARGEST_DIFFERENCE
    if not args.hosts:
        ours, theirs = outcome(disturbed.logdir, steps), outcome(undisturbed.logdir, steps)
        result["identical"] = {name: bool(value) and value == ours[name] for name, value in theirs.items()}
        is_same = all(result["identical"].values())
    print(json.dumps(result, indent=1))
    return 0 if is_same and all(images.values()) and restarts == expected else 1


if __name__ == "__main__":
    sys.exit(main())
