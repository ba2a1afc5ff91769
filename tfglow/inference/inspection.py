"""Inspecting picture files one by one, for `tfglow score`: each map is written and counted, then dropped."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfglow.engine.anomaly import calibration_size
from tfglow.errors import UsageError
from tfglow.images.tiles import TILE
from tfglow.inference import detection
from tfglow.inference.faults import NotCalibratedError
from tfglow.inference.framing import at_own_size, frame_of, view_batches, windows, without_crop
from tfglow.inference.loaded import LoadedGlow
from tfglow.inference.pictures import PictureFiles, free_name, output_file, stem, write_output_picture
from tfglow.system.progress import tell


def own_map(picture: np.ndarray, glow: LoadedGlow, label: int | None, fit: str) -> np.ndarray:
    """Return the anomaly map of a whole picture, with its own height and width."""
    fit = without_crop(fit)
    frame = frame_of(picture, glow.image_shape, fit)
    if fit == TILE:
        return at_own_size(glow.anomaly_map(frame[None], label)[0], picture.shape, fit)
    views, scores = windows(frame.shape, glow.image_shape), np.empty(frame.shape[:2], np.float32)
    maps = glow.anomaly_map(np.stack([frame[window.seen] for window in views]), label)
    for window, of_view in zip(views, maps, strict=True):
        scores[window.own] = of_view[window.own_in_view]
    return at_own_size(scores, picture.shape, fit)


class Inspection:
    """The anomaly scores of a set of pictures. A picture's score is the highest value of its map."""

    def __init__(
        self,
        glow: LoadedGlow,
        label: int | None,
        fit: str,
        maps: Path | None,
        masks: Sequence[Path | None] | None,
    ) -> None:
        self._glow, self._label, self._fit, self._maps, self._masks = glow, label, fit, maps, masks
        self.threshold: float | None = None
        self._from_normal: dict[str, Any] = {}
        self._scores: list[float] = []
        self._of_pictures, self._of_pixels = detection.Roc(), detection.Roc()
        self._names_taken: set[str] = set()

    def set_threshold(self, normal: PictureFiles, false_alarms: float) -> None:
        """Set the threshold from good pictures. A model with no other data is calibrated on half of them."""
        normal = dataclasses.replace(normal, fit=self._fit)
        try:
            if self._glow.calibration is None:
                self._glow.calibrate()
        except NotCalibratedError:
            normal = self._calibrate_on_half(normal)
        pictures = normal.whole(self._glow.settings, "scoring the good pictures")
        found = detection.find_threshold([float(self._map(each).max()) for _, each in pictures], false_alarms)
        if found.false_alarms > false_alarms + 1e-9:
            needed = f"; that takes {math.ceil(1 / false_alarms) - 1:,}" if false_alarms else ""
            tell(
                f"warning: {found.n_normal:,} good pictures cannot promise {false_alarms:.1%} false alarms"
                f"{needed}"
            )
        self.threshold = found.score
        self._from_normal = {"false_alarms": found.false_alarms, "n_normal": found.n_normal}

    def add(self, index: int, name: str, picture: np.ndarray) -> None:
        scores = self._map(picture)
        self._scores.append(float(scores.max()))
        if self._masks:
            path = self._masks[index]
            mask = detection.read_mask(path, scores.shape) if path else np.zeros(scores.shape, bool)
            self._of_pixels.add(scores, mask)
            self._of_pictures.add([scores.max()], [mask.any()])
        if self._maps:
            base = self._maps / free_name(stem(name), self._names_taken)
            with output_file(Path(f"{base}.npy")) as file:
                np.save(file, scores)
            preview, limit = (
                self._glow.config.units.preview(picture),
                self.threshold or detection.USUAL_THRESHOLD,
            )
            write_output_picture(Path(f"{base}.png"), detection.overlay(preview, scores, limit))

    def columns(self) -> dict[str, list[Any]]:
        """Return what the table of scores gains."""
        columns: dict[str, list[Any]] = {"anomaly": [round(score, 6) for score in self._scores]}
        if self.threshold:
            columns["anomalous"] = [int(score > self.threshold) for score in self._scores]
        return columns

    def figures(self) -> dict[str, Any]:
        figures = dict(self._from_normal)
        if self.threshold:
            figures |= {"threshold": self.threshold, "n_anomalous": sum(self.columns()["anomalous"])}
        if self._masks:
            figures |= {"image_auroc": self._of_pictures.area(), "pixel_auroc": self._of_pixels.area()}
            if math.isnan(figures["image_auroc"]):
                tell("warning: the AUROC of pictures needs both good and anomalous ones")
        return figures

    def _map(self, picture: np.ndarray) -> np.ndarray:
        return own_map(picture, self._glow, self._label, self._fit)

    def _calibrate_on_half(self, normal: PictureFiles) -> PictureFiles:
        """Return the other half. Pictures that calibrate score too low to set a threshold."""
        if len(normal) < 2:
            summary = "this model has no calibration, and one good picture cannot also set the threshold"
            raise UsageError(summary, fix="Give more pictures to --normal.")
        half = dataclasses.replace(normal, paths=normal.paths[1::2])
        tell(f"{len(half):,} of the good pictures calibrate the model, and the others set the threshold.")
        self._glow.calibrate(self._some_views(half), self._label)
        return dataclasses.replace(normal, paths=normal.paths[::2])

    def _some_views(self, files: PictureFiles) -> np.ndarray:
        shape = self._glow.image_shape
        wanted = calibration_size(shape)
        chosen = dataclasses.replace(files, paths=files.paths[:: math.ceil(len(files) / wanted)])
        from_each, found = math.ceil(wanted / len(chosen)), []
        for _, frame in chosen.frames(self._glow.settings, "calibrating"):
            views = np.concatenate([each.images for each in view_batches([frame], shape, self._fit, wanted)])
            found.append(views[:: math.ceil(len(views) / from_each)].copy())
        return np.concatenate(found)
