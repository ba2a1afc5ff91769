"""A run's `checkpoints/` folder: which one is newest, and adding, confirming and pruning them.

A checkpoint appears and disappears by one rename, so a crash leaves it whole or absent.
"""

import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tfglow.checkpoints import checkpoint
from tfglow.checkpoints.arrays import DamagedError, OnProgress
from tfglow.checkpoints.checkpoint import MANIFEST, Manifest, Snapshot
from tfglow.errors import CheckpointError
from tfglow.system.files import PARTIAL, sync, unused_path

BEST = "best"
UNCONFIRMED = "unconfirmed"  # an empty file, there until a finite loss has followed the checkpoint
TELLING_FILES = (MANIFEST, UNCONFIRMED, "weights.safetensors", "average.safetensors")  # of a checkpoint
REPLACED = ".tfglow-replaced-"  # starts a checkpoint's name while its successor moves in


class Found(NamedTuple):
    path: Path
    snapshot: Snapshot
    damaged: dict[Path, DamagedError]  # those that were passed over


def step_name(step: int) -> str:
    return f"step-{step:08d}"


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> dict[Path, int]:
        """Return the step of each checkpoint, newest first. `best` follows the one of the same step."""
        found = {}
        for path in self.folder.iterdir() if self.folder.is_dir() else ():
            match = re.fullmatch(r"step-(\d{8,})", path.name)
            if match and any((path / name).exists() for name in TELLING_FILES):
                found[path] = int(match[1])
        best = _manifest(self.folder / BEST)
        if best:
            found[self.folder / BEST] = best["step"]
        return dict(sorted(found.items(), key=lambda item: (-item[1], item[0].name == BEST)))

    def data_fingerprint(self) -> str | None:
        """Return the fingerprint of the run's data, or None if there is no checkpoint. Changes nothing."""
        manifests = filter(None, map(_manifest, self.steps()))
        return next((manifest["data_fingerprint"] for manifest in manifests), None)

    def newest(self, groups: Iterable[str] | None, on_progress: OnProgress) -> Found | None:
        """Read the newest checkpoint that is whole. Changes nothing."""
        return self._first_whole(self.steps, groups, on_progress)

    def best(self, groups: Iterable[str] | None, on_progress: OnProgress) -> Found | None:
        """Read the best checkpoint, or else the newest that is whole. Changes nothing."""

        def best_first() -> list[Path]:
            # While a job replaces `best`, the earlier one has its other name for an instant.
            names = BEST, REPLACED + BEST
            return [self.folder / name for name in names if (self.folder / name).is_dir()] + [*self.steps()]

        return self._first_whole(best_first, groups, on_progress)

    def _first_whole(
        self, candidates: Callable[[], Iterable[Path]], groups: Iterable[str] | None, on_progress: OnProgress
    ) -> Found | None:
        damaged: dict[Path, DamagedError] = {}
        while True:
            path = next((path for path in candidates() if path not in damaged), None)
            if path is None:
                break
            try:
                return Found(path, checkpoint.read_checkpoint(path, groups, on_progress), damaged)
            except DamagedError as error:
                if path.exists():  # else a running job has just pruned it
                    damaged[path] = error
        if damaged:
            raise CheckpointError(
                f"every checkpoint in {self.folder} is damaged",
                *(error.summary for error in damaged.values()),
                fix="Put back a copy of one. To train from the start, use another --logdir.",
            )
        return None

    def add(
        self, name: str, snapshot: Snapshot, manifest: Manifest, good: bool, on_progress: OnProgress
    ) -> None:
        """Write a checkpoint, replacing one of the same name."""
        target, partial = self.folder / name, unused_path(self.folder / (PARTIAL + name))
        if _holds_arrays_of(target, manifest, on_progress):
            checkpoint.write_manifest(target, manifest)
            return
        try:
            partial.mkdir()
            if not good:
                (partial / UNCONFIRMED).touch()
            checkpoint.write_checkpoint(partial, snapshot, manifest, on_progress)
            self._move_in(partial, target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def confirm(self, step: int) -> None:
        """Count the checkpoints up to `step` as good: training went on from each of them."""
        for path, saved in self.steps().items():
            if saved <= step and not is_good(path) and not path.is_symlink():
                (path / UNCONFIRMED).unlink()
                sync(path)

    def prune(self, keep: int) -> None:
        """Remove all but the newest `keep`, the best, the last good one and those with a user's files."""
        steps = self.steps()
        steps.pop(self.folder / BEST, None)
        last_good = next((path for path in steps if is_good(path)), None)
        for path in list(steps)[keep:]:
            manifest = _manifest(path)
            if path == last_good or not manifest:
                continue
            if manifest["step"] == steps[path] and _only_ours(path, manifest):
                self._remove(path)

    def roll_back(self) -> Path | None:
        """Set aside all that is newer than the last good checkpoint, and return that one."""
        for path in self.steps():
            if is_good(path):
                return path
            self.set_aside(path, "diverged")
        return None

    def set_aside(self, path: Path, reason: str) -> Path:
        aside = path.rename(unused_path(self.folder / f"{reason}-{path.name.removeprefix(REPLACED)}"))
        sync(self.folder)
        return aside

    def recover(self) -> None:
        """Undo or finish what a killed job left half done. Needs the folder's lock."""
        unused_path(self.folder / f"{PARTIAL}probe").mkdir()  # a folder that cannot be written fails now
        for path in self.folder.glob(f"{PARTIAL}*"):
            shutil.rmtree(path, ignore_errors=True)
        for path in self.folder.glob(f"{REPLACED}*"):
            original = self.folder / path.name.removeprefix(REPLACED)
            if original.exists():
                self._retire(path)
            else:
                path.rename(original)

    def _move_in(self, partial: Path, target: Path) -> None:
        replaced = None
        if target.exists() or target.is_symlink():
            replaced = target.rename(self.folder / (REPLACED + target.name))
        partial.rename(target)
        sync(self.folder)
        if replaced:
            self._retire(replaced)

    def _retire(self, replaced: Path) -> None:
        """Remove a replaced checkpoint, or set it aside if it holds more than our files."""
        manifest = _manifest(replaced)
        if manifest and _only_ours(replaced, manifest):
            self._remove(replaced)
        else:
            self.set_aside(replaced, "replaced")

    def _remove(self, path: Path) -> None:
        # A reader on network storage may hold a file open; the next start clears what is left.
        shutil.rmtree(path.rename(unused_path(self.folder / f"{PARTIAL}removed")), ignore_errors=True)


def is_good(path: Path) -> bool:
    return not (path / UNCONFIRMED).exists()


def _only_ours(path: Path, manifest: Manifest) -> bool:
    ours = {MANIFEST, UNCONFIRMED, *(f"{group}.safetensors" for group in manifest["arrays"])}
    others = [file for file in path.iterdir() if file.name not in ours and not file.name.startswith(PARTIAL)]
    return not others and not path.is_symlink()


def _manifest(path: Path) -> Manifest | None:
    with suppress(DamagedError):
        return checkpoint.read_manifest(path)
    return None


def _holds_arrays_of(path: Path, manifest: Manifest, on_progress: OnProgress) -> bool:
    with suppress(DamagedError):
        if checkpoint.read_manifest(path)["arrays"] == manifest["arrays"]:
            for group in manifest["arrays"]:  # one at a time, to spare memory
                checkpoint.read_group(path, manifest, group, on_progress)
            return True
    return False
