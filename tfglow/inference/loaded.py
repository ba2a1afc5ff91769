"""`tfglow.load` and `tfglow.create`, and the model that they return."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from tfglow.checkpoints import StoredModel, probe, read_model
from tfglow.cluster.mpi import find_placement
from tfglow.config.config_files import require_known
from tfglow.config.presets import AUTO, PRESETS
from tfglow.config.resolver import default_levels, settings_of
from tfglow.config.settings import MAX_CHANNELS, MAX_SIDE, Schedule, Size
from tfglow.data_loaders import Dataset, open_data, open_split
from tfglow.data_loaders.dataset import CHOICES
from tfglow.engine.anomaly import Calibration, calibration_size
from tfglow.engine.overflow import Decoded
from tfglow.errors import DataError, UsageError
from tfglow.images.pictures import FITS, Picture
from tfglow.images.tiles import TILE, Tiling
from tfglow.inference import classes, editing, evaluation, exporting, inputs, restoring
from tfglow.inference.editing import Attributes
from tfglow.inference.faults import NotCalibratedError, images_of, naming
from tfglow.inference.flow import IN_MEMORY, Flow, collect
from tfglow.inference.framing import frame_means, view_batches
from tfglow.inference.inputs import MAX_DRAWS, MAX_STEPS, PathName, check_path, check_switch, check_type
from tfglow.inference.latent_files import check_model
from tfglow.inference.pictures import pictures_at, tell_changes
from tfglow.inference.reader import Reader
from tfglow.inference.scoring import Scores, png_bits_per_dim
from tfglow.ranges import check_number, check_whole
from tfglow.system.communicator import SingleProcess
from tfglow.system.host import require_memory
from tfglow.system.progress import Progress


class LoadedGlow(Flow):
    """A trained model that takes and returns NumPy arrays. Images are `[N, H, W, C]`, in the data's type.

    `module` is the differentiable `tfglow.model.Glow` underneath, and `settings` holds its training flags.
    Labels are class numbers, or names from `class_names`.
    """

    _created_with: Mapping[str, Any] = MappingProxyType({})  # the settings that `create` was given

    def fit(
        self,
        data: ArrayLike | PathName,
        labels: ArrayLike | None = None,
        validation: ArrayLike | tuple[ArrayLike, ArrayLike] | PathName | None = None,
        **settings: Any,
    ) -> dict[str, list[dict[str, Any]]]:
        """Train in place, as `train.py DATA` does, on an array of images or on a path to pictures or shards.

        `validation` is images, a pair of images and labels, or a folder of pictures; by default a tenth of
        the data is held out. `settings` are training flags, and the auto preset chooses the others.
        Returns the history: the records of metrics.jsonl under "train", and of test.txt under "validation".
        """
        from tfglow.fitting.fit import fit

        return fit(self, data, labels, validation, {**self._created_with, **settings}, self._take)

    def save(self, path: PathName, overwrite: bool = False) -> None:
        """Write the weights as one file that `tfglow.load` opens. Only `overwrite` replaces a file."""
        self.export(path, overwrite=overwrite)

    def read_pictures(self, pictures: Picture | Iterable[Picture], fit: str | None = None) -> np.ndarray:
        """Return files, folders, bytes or PIL images as images `[N, H, W, C]`, with their own values.

        The fit "crop" or "pad" brings them to the model's size. "tile" keeps their own, which they must
        share. By default a model of patches takes "tile", and any other "crop".
        """
        if fit is None:
            fit = TILE if self.knows_patches else "crop"
        inputs.check_choice("fit", fit, (*FITS, TILE))
        is_many = isinstance(pictures, Iterable) and not isinstance(pictures, str | bytes)
        found: list[Picture] = []
        for item in cast(Iterable[Picture], pictures if is_many else [pictures]):
            if isinstance(item, str | os.PathLike):
                found += pictures_at(check_path("a picture", item))
            else:
                expected = "paths, bytes or PIL images; for an array, Image.fromarray(array)"
                check_type("a picture", item, bytes | Image.Image, expected)
                found.append(item)
        reader, images = Reader(self.settings), np.empty((0, *self.image_shape), self.config.units.dtype)
        for index, picture in enumerate(found):
            image = reader.frame(picture, fit)
            if index == 0:
                require_memory(len(found) * image.nbytes, f"{len(found):,} pictures", "Read fewer at once.")
                images = np.empty((len(found), *image.shape), image.dtype)
            if image.shape != images.shape[1:]:
                summary = f"the pictures are of different sizes: {images.shape[1:3]} and {image.shape[:2]}"
                raise UsageError(summary, fix='Read them one at a time, or give fit="crop".')
            images[index] = image
        tell_changes(reader)
        return images

    def interpolate(self, images: ArrayLike, steps: int = 7, labels: ArrayLike | None = None) -> np.ndarray:
        """Return two or more images with `steps` blends of their latents between each and the next.

        A conditional model blends the classes too. Without `labels`, each image has its most likely one.
        """
        images, steps = inputs.check_images(images, self.config), check_whole("steps", steps, 0, MAX_STEPS)
        if len(images) < 2:
            raise UsageError(f"a blend of {len(images)} images is not possible", fix="Give two or more.")
        count = (len(images) - 1) * (steps + 1) + 1
        require_memory(2 * count * self.n_values, f"{count:,} frames", "Use fewer steps or images.")
        ends = editing.to_ends(self, images, editing.blending_classes(self, images, labels))
        return images_of(collect(self, editing.interpolate(self, ends, steps), count))

    def attributes(
        self, images: ArrayLike, has: Mapping[str, ArrayLike], label: int | str | None = None
    ) -> Attributes:
        """Return the latent direction of each attribute in `has`, a dict of names and `[N]` booleans.

        A model with `condition="couplings"` needs a `label`: the class under which all images are encoded,
        here and in later edits.
        """
        images = inputs.check_images(images, self.config)
        table = inputs.check_attributes(has, len(images))
        batches = ((images[part], table[part]) for part in self._parts(len(images)))
        return editing.find_attributes(self, list(has), batches, editing.attribute_class(self, label))

    def manipulate(
        self,
        images: ArrayLike,
        attributes: Attributes | PathName,
        strengths: Mapping[str, float],
        *,
        any_model: bool = False,
    ) -> np.ndarray:
        """Return the images moved along the directions of `attributes` (or their file), by `strengths`.

        A strength of 1 is the whole way from the mean without the attribute to the mean with it.
        `any_model` accepts directions that were found with other weights.
        """
        images = inputs.check_images(images, self.config)
        check_switch("any_model", any_model)
        if not isinstance(attributes, Attributes):
            attributes = Attributes.load(check_path("attributes", attributes))
        shift, label = attributes.shift(strengths), attributes.label
        check_model(attributes.model, len(shift), self, "this set of attributes", any_model)

        def edits() -> Iterator[Decoded]:
            for part in self._parts(len(images)):
                with naming([f"image {index}" for index in range(len(images))[part]]):
                    rows = editing.to_rows(self, images[part], label)
                yield from editing.shifted(self, rows, label, shift, np.ones(1))

        return images_of(collect(self, edits(), len(images)))

    def score(
        self, images: ArrayLike, labels: ArrayLike | None = None, seed: int = 0, *, draws: int = 1
    ) -> Scores:
        """Return each image's bits/dim, its bits/dim as a PNG, and their difference, an outlier score.

        An image that is larger than the model's size gets the mean over its tiles.
        """
        images = inputs.check_pictures(images, self.config)
        if len(images) and images.shape[1:] != self.image_shape:
            own = self._classes(labels, len(images))
            tiles = view_batches(images, self.image_shape, TILE, self.batch_size)
            means, _ = frame_means(
                tiles,
                lambda views: np.stack(self.score(views.images, own[views.owners], seed, draws=draws), 1),
            )
            return Scores(*means.T.astype(np.float32))
        bits = self.bits_per_dim(images.reshape(-1, *self.image_shape), labels, seed=seed, draws=draws)
        levels = self.config.units.levels(images, self.config.n_bits)
        compressed = np.fromiter(map(png_bits_per_dim, levels), np.float32)
        return Scores(bits, compressed, bits - compressed)

    def classify(
        self, images: ArrayLike, prior: ArrayLike | None = None, seed: int = 0, *, draws: int = 1
    ) -> np.ndarray:
        """Return the probability of each class, float32 `[N, classes]`, by Bayes' rule.

        `prior` says how common each class is; by default all are alike. Every class is tried with the same
        noise, at the cost of one pass. An image that is larger than the model's size is taken as tiles.
        One on which the model overflows under every class gets NaN.
        """
        shares = classes.class_shares(self, prior)
        images = inputs.check_pictures(images, self.config)
        if not len(images):
            return np.empty((0, len(shares)), np.float32)
        return classes.classify(self, images, TILE, shares, seed, draws)

    @property
    def knows_patches(self) -> bool:
        """Whether the model was trained on patches at their pictures' own scale, so that tiles suit it."""
        return "crop" in self.settings.augment

    def calibrate(self, images: ArrayLike | None = None, labels: ArrayLike | None = None) -> None:
        """Calibrate anomaly maps on good images that were not trained on; by default the validation data.

        They may be larger than the model's size. `save` and `export` keep the result.
        """
        count = calibration_size(self.image_shape)
        if images is None and labels is not None:
            raise UsageError("there are labels but no images", fix="Give both, or neither.")
        if images is None:
            tiles, own, _ = self._own_data().calibration_batch(count)
        else:
            images = inputs.check_pictures(images, self.config)
            if not len(images):
                raise UsageError("there are no images to calibrate on", fix="Give at least one.")
            tiling = Tiling(images.shape, self.image_shape)
            numbers = tiling.spread(count)
            tiles = tiling.cut(images, numbers)
            own = self._classes(labels, len(images))[tiling.owners(numbers)]
        self.calibration = Calibration.fit(self._single, tiles, own)

    def anomaly_map(self, images: ArrayLike, labels: ArrayLike | None = None) -> np.ndarray:
        """Return how strange each pixel is, as float32 `[N, H, W]`: about 1 where all is as usual.

        Images that are larger than the model's size are taken as overlapping tiles. A model that has no
        stored calibration is first calibrated on its validation data.
        """
        images = inputs.check_pictures(images, self.config)
        own = self._classes(labels, len(images))
        if self.calibration is None:
            self.calibrate()
        calibration = cast(Calibration, self.calibration)
        require_memory(4 * math.prod(images.shape[:3]), "the maps", "Give fewer images at once.")
        maps, tiling = np.zeros(images.shape[:3], np.float32), Tiling(images.shape, self.image_shape)
        with Progress("mapping", len(tiling), "tiles", show=len(tiling) > self.batch_size) as progress:
            for numbers in tiling.batches(self.batch_size):
                tiles, of_tiles = tiling.cut(images, numbers), own[tiling.owners(numbers)]
                tiling.blend(maps, calibration.maps(self._single, tiles, of_tiles), numbers)
                progress.advance(len(numbers))
        return maps

    def restore(
        self,
        images: ArrayLike,
        noise: float = 0.0,
        mask: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        seed: int = 0,
        *,
        steps: int = restoring.STEPS,
    ) -> np.ndarray:
        """Return the images denoised, or with their holes filled, or both, with the model as the prior.

        `noise` is the standard deviation of their Gaussian noise, in the data's units. `mask`, `[H, W]` or
        `[N, H, W]`, is true in the holes. Images that are larger than the model's size are taken as tiles.
        """
        images, noise = inputs.check_pictures(images, self.config), check_number("noise", noise, least=0)
        if not noise and mask is None:
            raise UsageError("there is nothing to restore", fix="Give noise, a mask, or both.")
        holes, own = inputs.check_holes(mask, images.shape[:3]), self._classes(labels, len(images))
        seed, steps = check_whole("seed", seed), check_whole("steps", steps, 2, MAX_STEPS)
        return restoring.restore(self._single, images, noise, holes, own, seed, steps)

    def _own_data(self) -> Dataset:
        fix = "Give good pictures to `tfglow score --normal`, or to glow.calibrate."
        if self.settings.problem == "custom" and not self.settings.data_dir:
            raise NotCalibratedError(
                "this model has no calibration for anomaly maps, nor data for one", fix=fix
            )
        try:
            return open_data(evaluation.data_settings(self.settings), trained_on=self.data_fingerprint)
        except DataError as error:
            summary = "this model has no calibration for anomaly maps, and its data cannot be opened"
            raise NotCalibratedError(summary, error.summary, fix=fix) from error

    def evaluate(
        self,
        split: str | None = None,
        *,
        problem: str | None = None,
        data_dir: PathName | None = None,
        category: str | None = None,
        n: int | None = None,
        draws: int = 1,
    ) -> evaluation.Evaluation:
        """Return the mean bits/dim of a split or of its first `n` images, by default of the model's own data.

        `split` is "train", "validation", "test" or "all". The default is "validation", or "all" for other
        data that has no splits.
        """
        for name, text in (("problem", problem), ("category", category)):
            check_type(name, text, str | None, "text")
        check_type("data_dir", data_dir, str | os.PathLike | None, "a path")
        if split is not None:
            inputs.check_choice("split", split, CHOICES)
        n, draws = None if n is None else check_whole("n", n, 1), check_whole("draws", draws, 1, MAX_DRAWS)
        settings = evaluation.data_settings(self.settings, problem, data_dir, category)
        alone = SingleProcess()
        dataset, split = open_split(
            settings, alone, split, trained=self.settings, trained_on=self.data_fingerprint
        )
        return evaluation.evaluate(self, dataset, settings.problem, alone, split, n, draws)

    def export(self, path: PathName, format: str = "weights", overwrite: bool = False) -> None:
        """Write the current weights in the format `weights`, `savedmodel` or `openai`."""
        check_switch("overwrite", overwrite)
        target = exporting.checked_target(check_path("path", path), format, overwrite)
        stored = StoredModel(self.settings, self.schedule, self.weights(), self.step, self.source, self.ema)
        stored = dataclasses.replace(
            stored,
            network=self.config.network,
            class_names=self.class_names,
            calibration=self.calibration.to_json() if self.calibration else {},
            data_fingerprint=self.data_fingerprint,
            probe=probe.measure(self.config),
        )
        exporting.WRITERS[format](target, stored)


def load(
    model: PathName, ema: bool | None = None, *, batch_size: int | None = None, network: type | None = None
) -> LoadedGlow:
    """Return the model in a run's folder, a checkpoint, an export or a 2018 checkpoint.

    A run's folder means its best checkpoint, with the weights that validated best. `ema` chooses instead:
    True takes the exponential moving average of the weights, and False the raw ones. `batch_size` is how many
    images pass through the model at a time; by default it suits the model and the device. `network` is the
    class that the model was trained with in place of `model.Network`.
    """
    check_switch("ema", ema)
    stored = read_model(check_path("model", model), ema=None if ema is None else bool(ema))
    return LoadedGlow(
        dataclasses.replace(stored, network=network), batch_size, lazy=not find_placement().alone
    )


def create(image_shape: Sequence[int], *, network: type | str | None = None, **settings: Any) -> LoadedGlow:
    """Return an untrained model for images of `(height, width, channels)`. `settings` are training flags.

    With `width`, `depth` or a named `preset`, the architecture is fixed, with 2018's defaults for the rest.
    Otherwise the first `fit` chooses what was not given, to suit its data. `network` is a value of that
    flag, or a class to use in place of `model.Network`.
    """
    if isinstance(network, str):
        settings, network = settings | {"network": network}, None
    if not isinstance(image_shape, Sequence | np.ndarray) or len(image_shape) not in (2, 3):
        raise UsageError(f"image_shape is {image_shape!r}", fix="Give (height, width, channels).")
    limits = (MAX_SIDE, MAX_SIDE, MAX_CHANNELS)
    height, width, channels = (
        check_whole("a number in image_shape", size, 1, most)
        for size, most in zip((*image_shape, 1), limits, strict=False)
    )
    require_known(settings)
    if repeated := settings.keys() & {"image_size", "channels"}:
        raise UsageError(f"image_shape already gives {min(repeated)}", fix="Leave that out.")
    values = {"problem": "custom", **settings, "image_size": str(Size(height, width)), "channels": channels}
    if settings.get("preset", AUTO) not in PRESETS:
        values.setdefault("n_levels", default_levels(values))
    whole = settings_of(values)
    weights = 4 * whole.model_config(network).estimate_weights()
    require_memory(weights, "the weights", "Use a smaller width, depth or n_levels.")
    stored = StoredModel(whole, Schedule.plan(whole, 1), {}, 0, IN_MEMORY, network=network)
    glow = LoadedGlow(stored, lazy=True)
    glow._created_with = settings
    return glow
