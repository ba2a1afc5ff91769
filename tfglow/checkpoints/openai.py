"""Reading the checkpoints of the 2018 program, openai/glow, and the settings beside them."""

import dataclasses
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tfglow.checkpoints.arrays import Arrays, DamagedError, OnProgress
from tfglow.checkpoints.checkpoint import MAX_COUNT, StoredModel, settings_file
from tfglow.config.problems import get_problem
from tfglow.config.schedule import Schedule
from tfglow.config.settings import Settings
from tfglow.engine.runtime import start_tensorflow
from tfglow.errors import CheckpointError, UsageError
from tfglow.ranges import check_whole
from tfglow.system.files import decode_text
from tfglow.system.progress import tell

AVERAGE = "/ExponentialMovingAverage"
FIRST_WEIGHT = "model/0/0/actnorm_center/b"
STEP_NUMBER = "Variable"  # the optimiser's, counted from 1
PART = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
SETTINGS_FILES = ("hps.json", "train.txt", "test.txt")
MAX_SETTINGS_BYTES = 2**20  # of the start of a file that is read


def find_prefix(path: Path) -> Path | None:
    """Return the prefix of the checkpoint that a prefix, one of its files or its folder stands for."""
    if not path.is_dir():
        prefix = path.with_name(PART.sub("", path.name))
        return prefix if _parts(prefix) else None
    # Dot files: macOS adds a `._NAME` beside each file in an archive.
    names = sorted({PART.sub("", file.name) for file in path.glob("[!.]*") if PART.search(file.name)})
    if len(names) > 1:
        names = [name for name in names if name == _latest(path)] or names
    if len(names) > 1:
        raise CheckpointError(
            f"{path} holds several 2018 checkpoints: {', '.join(names)}",
            fix=f"Give one of them, such as {path / names[-1]}.",
        )
    return path / names[0] if names else None


def read_model(prefix: Path, ema: bool, on_progress: OnProgress) -> StoredModel:
    weights, step = read_weights(prefix, ema, on_progress)
    path = _settings_path(prefix.parent)
    with settings_file(path) as warn:
        settings, train_its = _parse_settings(path, warn)
        settings = _complete(settings, weights)
        schedule = _schedule(settings, train_its)
    if ema and schedule.beta2(settings) ** step > 0.01:
        tell(
            f"warning: after {step} steps, the EMA in {prefix} still holds much of the random "
            "values that it started from; the raw weights are better"
        )
    return StoredModel(settings, schedule, weights, step, prefix, averaged=ema)


def read_weights(prefix: Path, ema: bool, on_progress: OnProgress) -> tuple[Arrays, int]:
    """Return the weights, and the number of steps that they were trained for."""
    with _opened(prefix) as reader:
        keys = reader.get_variable_to_dtype_map()
        names = sorted(key for key in keys if key.startswith("model/") and AVERAGE not in key)
        if FIRST_WEIGHT not in keys:
            raise CheckpointError(
                f"{prefix} is a TensorFlow checkpoint, but not of Glow: it has no {FIRST_WEIGHT}",
                fix="Give a checkpoint that openai/glow or tfglow wrote.",
            )
        # TensorFlow allocates what the index says, and passes over a damaged part of the index.
        sizes = {
            key: math.prod(shape) * keys[key].size
            for key, shape in reader.get_variable_to_shape_map().items()
        }
        length = sum(file.stat().st_size for suffix, file in _parts(prefix).items() if "data" in suffix)
        if sum(sizes.values()) != length:
            raise DamagedError(
                prefix, f"its index lists {sum(sizes.values()):,} bytes, and its data has {length:,}"
            )
        if ema and not any(AVERAGE in key for key in keys):
            raise CheckpointError(f"{prefix} holds no EMA of the weights", fix="Leave out --ema.")
        weights = {}
        for name in names:  # what is not trained, such as a shuffle, has no EMA
            weights[name] = reader.get_tensor(name + AVERAGE if ema and name + AVERAGE in keys else name)
            on_progress()
        return weights, max(0, int(reader.get_tensor(STEP_NUMBER)) - 1) if STEP_NUMBER in keys else 0


@contextmanager
def _opened(prefix: Path) -> Iterator[Any]:
    parts = _parts(prefix)
    for kind in ("index", "data"):
        if not any(suffix.startswith(f".{kind}") for suffix in parts):
            raise DamagedError(prefix, f"its .{kind} file is missing")
    start_tensorflow()
    import tensorflow as tf

    # TensorFlow takes a path for a pattern, and so cannot open one with brackets in it.
    with tempfile.TemporaryDirectory() as folder:
        for suffix, file in parts.items():
            file.open("rb").close()
            Path(folder, f"model{suffix}").symlink_to(file.absolute())
        try:
            yield tf.train.load_checkpoint(f"{folder}/model")
        except (tf.errors.OpError, RuntimeError, IndexError, ValueError, OverflowError, MemoryError) as error:
            cause = str(error).replace(f"{folder}/model", prefix.name).partition("\n")[0]
            raise DamagedError(prefix, f"it is cut short or altered ({cause})") from None


def _parts(prefix: Path) -> dict[str, Path]:
    """Return the checkpoint's files, by suffix."""
    files = prefix.parent.iterdir() if prefix.parent.is_dir() else ()
    suffixes = {file.name[len(prefix.name) :]: file for file in files if file.name.startswith(prefix.name)}
    return {suffix: file for suffix, file in suffixes.items() if PART.fullmatch(suffix)}


def _latest(folder: Path) -> str | None:
    """Return the name in the saver's `checkpoint` file. The rest of its path is that of another machine."""
    state = folder / "checkpoint"
    text = _read_start(state) if state.is_file() else ""
    match = re.search(r'model_checkpoint_path: "(.*)"', text)
    return Path(match[1]).name if match else None


def _read_start(path: Path) -> str:
    with path.open("rb") as file:
        return decode_text(file.read(MAX_SETTINGS_BYTES))[0]


# Settings


def stated_settings(folder: Path) -> Settings | None:
    """Return the settings as the file beside a checkpoint gives them, or None if there is no usable one."""
    with suppress(CheckpointError, UsageError):  # `--restore_path` can do without, given the flags
        return _parse_settings(_settings_path(folder), lambda text: None)[0]
    return None


def _settings_path(folder: Path) -> Path:
    for name in SETTINGS_FILES:
        if (folder / name).is_file():
            return folder / name
    raise CheckpointError(
        f"the 2018 checkpoint in {folder} has no settings beside it",
        f"looked for {', '.join(SETTINGS_FILES)}",
        fix="Copy that run's train.txt there, or write its flags in hps.json, as in "
        '{"problem": "celeba", "image_size": 256, "n_levels": 6, "n_bits_x": 5, "learntop": true}.',
    )


def _parse_settings(path: Path, warn: Callable[[str], None]) -> tuple[Settings, Any]:
    """Return the settings in a file, and its steps of an epoch."""
    values = _first_object(path, warn)
    if str(values.get("ycond") or 0).lower() in ("0", "false", "no") and values.pop("weight_y", 0):
        warn("weight_y is left out: without ycond it does nothing")
    settings = Settings.from_json(values, warn)
    # No weight's shape would reveal a wrong default for these.
    if not values.get("n_bits_x") or not (settings.image_size or values.get("problem")):
        raise UsageError("the settings must give n_bits_x, and image_size or problem", fix="Add them.")
    return settings, values.get("train_its") or 0


def _first_object(path: Path, warn: Callable[[str], None]) -> dict[str, Any]:
    """Return the JSON object with which a file starts."""
    text = _read_start(path).rstrip()
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_by_flag_name)
    try:
        values, end = decoder.raw_decode(text, len(text) - len(text.lstrip()))
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the settings are not valid JSON ({error})", fix="Correct the file.") from None
    if not isinstance(values, dict):
        raise UsageError("the settings are not a JSON object", fix='Write them as {"n_bits_x": 5, ...}.')
    if path.suffix == ".json" and text[end:]:
        warn(f"what follows the first JSON object is left out: {text[end:].strip()[:40]!r}")
    return values


def _by_flag_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the pairs as a dict, with keys such as "--Flow-Coupling" spelt as the settings are."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        name = re.sub(r"[-\s]+", "_", key.strip().lstrip("-").lower())
        name = "n_levels" if name == "n_level" else name
        value = value.strip() if isinstance(value, str) else value
        if name in values and values[name] != value:
            raise UsageError(f"{name} is given twice, as {values[name]!r} and {value!r}", fix="Remove one.")
        values[name] = value
    return values


def _complete(settings: Settings, weights: Arrays) -> Settings:
    """Fill in what the 2018 program worked out for itself."""
    if settings.size is None:
        raise UsageError(f"the image size of {settings.problem} is not known", fix="Add image_size.")
    shape = (*settings.size, settings.channels or weights[FIRST_WEIGHT].size // 4)
    embedding = weights.get("model/prior/y_emb/W")
    n_classes = get_problem(settings.problem).n_classes if embedding is None else len(embedding)
    data_dir = settings.data_dir.removesuffix(f"/{settings.category}")  # it was logged with the category
    return dataclasses.replace(settings, data_dir=data_dir).for_data(shape, n_classes)


def _schedule(settings: Settings, train_its: Any) -> Schedule:
    """Return the schedule. The number of ranks was not stored, but the steps of an epoch imply it."""
    whole = re.fullmatch(r"(\d{1,19})(\.0*)?", str(train_its))
    steps = check_whole("train_its", int(whole[1]) if whole else train_its, 0, MAX_COUNT)
    if not steps:
        return Schedule.plan(settings, 1)
    ranks = math.ceil(settings.n_train / (steps * settings.n_batch_train))
    return dataclasses.replace(Schedule.plan(settings, ranks), steps_per_epoch=steps)
