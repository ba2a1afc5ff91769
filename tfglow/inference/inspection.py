"""Finding defects: anomaly maps of whole pictures, a threshold, true masks, and overlays.

The statistics behind a tile's map are in engine/anomaly.py, since training calibrates them too.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from tfglow.data_loaders import open_data
from tfglow.engine.anomaly import Calibration, calibration_size
from tfglow.errors import DataError, UsageError, short_list
from tfglow.images import measured
from tfglow.images.decoding import read_pixels
from tfglow.images.pictures import displayable, write_picture
from tfglow.images.tiles import TILE, Tiling
from tfglow.inference.evaluation import data_settings
from tfglow.inference.faults import NotCalibratedError
from tfglow.inference.flow import Flow
from tfglow.inference.framing import Frames, at_own_size, frame_of, view_batches, windows, without_crop
from tfglow.inference.outputs import free_name, output_file
from tfglow.inference.reader import PictureFiles, Reader, pictures_at, stem
from tfglow.system.host import require_memory
from tfglow.system.progress import Progress, tell

GOOD = "good"  # the folder of the pictures that need no mask
USUAL_THRESHOLD = 3.0  # what an overlay marks without one from good pictures
DROPPED_BITS = 12  # of a float32 score; scores that agree to one part in 2,000 count as ties


def calibrate_on(glow: Flow, images: np.ndarray, labels: np.ndarray) -> Calibration:
    """Return the calibration on tiles from all over these good images."""
    if not len(images):
        raise UsageError("there are no images to calibrate on", fix="Give at least one.")
    tiling = Tiling(images.shape, glow.image_shape)
    numbers = tiling.spread(calibration_size(glow.image_shape))
    return Calibration.fit(glow.runner, tiling.cut(images, numbers), labels[tiling.owners(numbers)])


def calibrate_on_own_data(glow: Flow) -> Calibration:
    """Return the calibration on the validation images of the data that the model was trained on."""
    fix = "Give good pictures to `tfglow score --normal`, or to glow.calibrate."
    summary = "this model has no calibration for anomaly maps"
    if glow.settings.problem == "custom" and not glow.settings.data_dir:
        raise NotCalibratedError(f"{summary}, nor data for one", fix=fix)
    try:
        data = open_data(data_settings(glow.settings), trained_on=glow.data_fingerprint)
    except DataError as error:
        raise NotCalibratedError(
            f"{summary}, and its data cannot be opened", error.summary, fix=fix
        ) from error
    tiles, labels, _ = data.calibration_batch(calibration_size(glow.image_shape))
    return Calibration.fit(glow.runner, tiles, labels)


def anomaly_maps(glow: Flow, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the maps `[N, H, W]` of images of the model's size or larger, from overlapping tiles."""
    glow.calibration = glow.calibration or calibrate_on_own_data(glow)
    require_memory(4 * math.prod(images.shape[:3]), "the maps", "Give fewer images at once.")
    maps, tiling = np.zeros(images.shape[:3], np.float32), Tiling(images.shape, glow.image_shape)
    with Progress("mapping", len(tiling), "tiles", show=len(tiling) > glow.batch_size) as progress:
        for numbers in tiling.batches(glow.batch_size):
            tiles, of_tiles = tiling.cut(images, numbers), labels[tiling.owners(numbers)]
            tiling.blend(maps, glow.calibration.maps(glow.runner, tiles, of_tiles), numbers)
            progress.advance(len(numbers))
    return maps


def picture_map(glow: Flow, picture: np.ndarray, label: int, fit: str) -> np.ndarray:
    """Return the anomaly map of a whole picture, with its own height and width."""
    fit = without_crop(fit)
    frame = frame_of(picture, glow.image_shape, fit)
    if fit == TILE:
        return at_own_size(
            anomaly_maps(glow, frame[None], np.full(1, label, np.int32))[0], picture.shape, fit
        )
    views, scores = list(windows(frame.shape, glow.image_shape, fit)), np.empty(frame.shape[:2], np.float32)
    seen = np.stack([frame[window.seen] for window in views])
    maps = anomaly_maps(glow, seen, np.full(len(views), label, np.int32))
    for window, of_view in zip(views, maps, strict=True):
        scores[window.own] = of_view[window.own_in_view]
    return at_own_size(scores, picture.shape, fit)


class Threshold(NamedTuple):
    """The score above which a picture counts as anomalous."""

    threshold: float
    false_alarms: float  # the expected share of new good pictures above it
    n_normal: int


def find_threshold(scores: Sequence[float], false_alarms: float) -> Threshold:
    """Return the lowest of these good pictures' scores that keeps to this rate, or else the highest.

    A new good picture is as likely to take any rank among n others, so it passes the k-th highest with
    probability k / (n + 1), whatever their distribution.
    """
    count = len(scores)
    rank = min(count, math.floor(false_alarms * (count + 1) + 1e-9))
    if not rank:
        rank = 1
        needed = f"; that takes {math.ceil(1 / false_alarms) - 1:,}" if false_alarms else ""
        tell(f"warning: {count:,} good pictures cannot promise {false_alarms:.1%} false alarms{needed}")
    return Threshold(sorted(scores)[-rank], rank / (count + 1), count)


def threshold_from(glow: Flow, normal: PictureFiles, label: int, fit: str, false_alarms: float) -> Threshold:
    """Return the threshold of good pictures. A model with no other data is calibrated on half of them."""
    try:
        glow.calibration = glow.calibration or calibrate_on_own_data(glow)
    except NotCalibratedError:
        if len(normal) < 2:
            summary = "this model has no calibration, and one good picture cannot also set the threshold"
            raise UsageError(summary, fix="Give more pictures to --normal.") from None
        # Pictures that calibrate score too low to set a threshold.
        half, normal = normal.every(2, first=1), normal.every(2)
        tell(f"{len(half):,} of the good pictures calibrate the model, and the others set the threshold.")
        views = _some_views(glow, half, fit)
        glow.calibration = calibrate_on(glow, views, np.full(len(views), label, np.int32))
    pictures = Reader(glow, fit).wholes(normal, "scoring the good pictures")
    scores = [float(picture_map(glow, picture, label, fit).max()) for _, picture in pictures]
    return find_threshold(scores, false_alarms)


def _some_views(glow: Flow, files: PictureFiles, fit: str) -> np.ndarray:
    """Return as many views as a calibration takes, from all over these pictures."""
    wanted = calibration_size(glow.image_shape)
    chosen = files.every(math.ceil(len(files) / wanted))
    from_each, found = math.ceil(wanted / len(chosen)), []
    for numbered in Reader(glow, fit).frames(chosen, "calibrating"):
        views = np.concatenate([each.images for each in view_batches(glow, iter([numbered]), fit)])
        found += list(views[:: math.ceil(len(views) / from_each)].copy())
    return np.array(found)


class Inspection:
    """Maps pictures one by one, and keeps only counts. A picture's score is the highest value of its map."""

    def __init__(self, threshold: float | None, masks: Sequence[Path | None], folder: Path | None) -> None:
        self._threshold, self._masks, self._folder = threshold, masks, folder
        self._scores: list[float] = []
        self._of_pictures, self._of_pixels = Roc(), Roc()

    def frames(self, glow: Flow, reader: Reader, files: PictureFiles, label: int) -> Frames:
        """Yield what `reader.frames` would. On the way, count each map and write it into the folder."""
        names, taken = files.short_names(), set[str]()
        for index, picture in reader.wholes(files, "scoring"):
            scores = picture_map(glow, picture, label, reader.fit)
            self._scores.append(float(scores.max()))
            if self._masks:
                path = self._masks[index]
                mask = read_mask(path, scores.shape) if path else np.zeros(scores.shape, bool)
                self._of_pixels.add(scores, mask)
                self._of_pictures.add([scores.max()], [mask.any()])
            if self._folder:
                base = self._folder / free_name(stem(names[index]), taken)
                preview = glow.config.units.preview(picture)
                with output_file(Path(f"{base}.npy")) as file:
                    np.save(file, scores)
                    write_picture(f"{base}.png", overlay(preview, scores, self._threshold or USUAL_THRESHOLD))
            yield index, frame_of(picture, glow.image_shape, reader.fit)

    def columns(self) -> dict[str, list[Any]]:
        """Return what the table of scores gains."""
        columns: dict[str, list[Any]] = {"anomaly": [round(score, 6) for score in self._scores]}
        if self._threshold:
            columns["anomalous"] = [int(score > self._threshold) for score in self._scores]
        return columns

    def figures(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        if self._threshold:
            figures["n_anomalous"] = sum(self.columns()["anomalous"])
        if self._masks:
            figures |= {"image_auroc": self._of_pictures.area(), "pixel_auroc": self._of_pixels.area()}
            if math.isnan(figures["image_auroc"]):
                tell("warning: the AUROC of pictures needs both good and anomalous ones")
        return figures


class Roc:
    """Counts scores of 0 or more in fine bins, so that any number of pixels takes the same memory."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, 2 ** (31 - DROPPED_BITS)), np.int64)

    def add(self, scores: ArrayLike, anomalous: ArrayLike) -> None:
        bins = np.asarray(scores, np.float32).view(np.uint32) >> DROPPED_BITS
        anomalous = np.asarray(anomalous)
        for counts, chosen in zip(self._counts, (~anomalous, anomalous), strict=True):
            counts += np.bincount(bins[chosen], minlength=len(counts))

    def area(self) -> float:
        """Return how often an anomalous score is above a normal one; NaN unless there are both kinds."""
        normal, anomalous = self._counts.astype(np.float64)
        pairs = normal.sum() * anomalous.sum()
        return float(anomalous @ (np.cumsum(normal) - normal / 2) / pairs) if pairs else math.nan


def find_masks(folder: Path, pictures: Sequence[Path]) -> list[Path | None]:
    """Return each picture's mask, or None for a good one. As in MVTec AD, KIND/N.png has KIND/N_mask.png."""
    masks = pictures_at(folder)
    by_name: dict[tuple[str, str], Path] = {}
    for mask in masks:
        key = ("" if mask.parent == folder else mask.parent.name, stem(mask.name).removesuffix("_mask"))
        if key in by_name:
            summary = f"{by_name[key]} and {mask} would be masks of the same picture"
            raise DataError(summary, fix="Give one mask for each picture, and one product at a time.")
        by_name[key] = mask
    found, missing = [], []
    for picture in pictures:
        kind, name = picture.absolute().parent.name, stem(picture.name)
        is_good = kind.casefold() == GOOD
        found.append(by_name.get((kind, name)) or (None if is_good else by_name.get(("", name))))
        if not found[-1] and not is_good:
            missing.append(picture)
    if missing or not any(found):
        raise DataError(
            f"{folder} has no mask for {len(missing or pictures):,} of the {len(pictures):,} pictures",
            short_list(missing or pictures),
            fix=f"Name the mask of KIND/NAME.png as KIND/NAME_mask.png. Only pictures in {GOOD}/ need none.",
        )
    unused = sorted(set(masks) - set(found))
    if unused:
        tell(f"warning: these masks have no picture: {short_list(unused)}")
    return found


def read_mask(path: Path, shape: Sequence[int] | None = None) -> np.ndarray:
    """Return where a mask is not black. `shape` is the height and the width that it must have."""
    pixels = measured.read_pages(path)[0] if measured.describe(path).is_measured else read_pixels(path)
    values = pixels.max(axis=2)
    if shape and values.shape != tuple(shape):
        sizes = f"{values.shape[0]}x{values.shape[1]}, and its picture {shape[0]}x{shape[1]}"
        raise DataError(f"the mask {path} is {sizes}", fix="Give masks of their pictures' size.")
    return values > (127 if path.suffix.lower() in (".jpg", ".jpeg") else 0)  # a JPEG's black is noisy


def overlay(preview: np.ndarray, scores: np.ndarray, threshold: float) -> np.ndarray:
    """Return the picture in grey, with yellow as its map nears the threshold, and red above it."""
    picture = Image.fromarray(displayable(preview)).convert("L").convert("RGB")
    nearness = (np.float32(400 / threshold) * np.minimum(scores, threshold) - 280).clip(0).astype(np.uint8)
    above = scores > threshold
    picture.paste("yellow", mask=Image.fromarray(nearness * ~above))
    picture.paste("red", mask=Image.fromarray(above * np.uint8(150)))
    return np.asarray(picture)
