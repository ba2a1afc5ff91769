"""Opening the data that the settings ask for, with the loader that the problem's row names."""

from types import ModuleType

from tfglow.communicator import Communicator, Phase, SingleProcess
from tfglow.config import Settings
from tfglow.data_loaders import classic, synthetic
from tfglow.data_loaders.convert import cached
from tfglow.data_loaders.dataset import Dataset, DataSettings, Source
from tfglow.data_loaders.shards import source as shard_source
from tfglow.errors import SAME_DATA_FIX, DataError, UsageError
from tfglow.images import Shape
from tfglow.problems import Loader, Problem

# Each module has `check(settings)`, `own_shape(settings, comm)` and `open_source(settings, comm)`.
_MODULES = {
    Loader.IDX: classic,
    Loader.CIFAR: classic,
    Loader.SHARDS: shard_source,
    Loader.CUSTOM: shard_source,
    Loader.TFDS: cached,
    Loader.SYNTHETIC: synthetic,
}


def check_data(settings: Settings) -> dict[str, object]:
    """Check this rank's data quickly, with no download or TensorFlow. Return facts for ranks to compare."""
    wanted = DataSettings.of(settings)
    return _module(wanted).check(wanted)


def own_shape(settings: Settings, comm: Communicator) -> Shape:
    """Return the shape of a typical image as it is stored, before any conversion. All ranks call it."""
    wanted = DataSettings.of(settings)
    with comm.phase(Phase.INDEXING):
        return comm.together(lambda: _module(wanted)).own_shape(wanted, comm)


def open_data(
    settings: Settings, team: Communicator | None = None, *, trained_on: str | None = None
) -> Dataset:
    """Download, convert and index what is needed, sharing the work. All ranks must call this together.

    `trained_on` is None for a new run. For a stored model it is the fingerprint of the data that the
    model was trained on, or "" if that is not known; data that was accepted then is not refused now.
    """
    comm = team or SingleProcess()
    source = open_source(settings, comm, trained_on)
    if trained_on is not None and not settings.value_type:
        comm.together(lambda: _require_pictures(source))
    return open_stream(source, settings, comm)


def open_stream(source: Source, settings: Settings, comm: Communicator) -> Dataset:
    """Return the stream of opened data, and warn of values that the model will not keep."""
    data = comm.together(lambda: Dataset(source, settings))
    for sentence in comm.together(lambda: [] if comm.rank else data.value_losses()):
        comm.say(f"warning: {sentence}")
    return data


def open_source(settings: Settings, comm: Communicator, trained_on: str | None) -> Source:
    """Return the stored images of `open_data`, before they are made a stream."""
    wanted = DataSettings.of(settings, trained_on)
    for name, reason in _ignored_flags(settings, wanted.problem, is_new=trained_on is None).items():
        comm.say(f"warning: --{name} {getattr(settings, name)} has no effect: {reason}")
    with comm.phase(Phase.CHECKING):
        comm.together(lambda: _require_a_patch_size(wanted))
        module = comm.together(lambda: _module(wanted))
    with comm.phase(Phase.INDEXING):
        source = module.open_source(wanted, comm)
        first = comm.broadcast(source.fingerprint)
        comm.together(lambda: _require_same(source, first))
    if trained_on is None and not settings.ycond and settings.n_y not in (0, source.n_classes):
        comm.say(f"warning: --n_y {settings.n_y} has no effect: the model has classes only with --ycond")
    return source


def _require_pictures(source: Source) -> None:
    if source.units.dtype != "uint8":
        fix = "Make those of it with `tfglow convert --read_as pictures`."
        raise DataError(f"{source.name} is {source.units}, and the model takes 8-bit pictures", fix=fix)


def _require_a_patch_size(settings: DataSettings) -> None:
    if settings.patches and settings.size is None:
        raise UsageError("--augment crop needs the size of a patch", fix="Give --image_size.")


def _ignored_flags(settings: Settings, problem: Problem, is_new: bool) -> dict[str, str]:
    """Return the flags that are set but can do nothing for this problem, each with the reason."""
    reasons = {}
    if is_new and problem.augmentations[: settings.dal] == problem.augmentations[:1]:
        reasons["dal"] = f"{problem.name} has no augmentation"
        if problem.augmentations:
            reasons["dal"] += " beyond that of --dal 1"
    if is_new and _MODULES[problem.loader] in (classic, synthetic):
        reasons["pmap"] = f"{problem.name} is not read from shards"
    if _MODULES[problem.loader] is not shard_source:
        reasons["category"] = f"{problem.name} has no categories"
    if problem.loader is not Loader.CUSTOM:
        reasons["read_as"] = f"{problem.name} is not converted from your own files"
    if problem.loader is Loader.SYNTHETIC:
        reasons["data_dir"] = f"{problem.name} reads no files"
    return {name: why for name, why in reasons.items() if getattr(settings, name) != getattr(Settings, name)}


def _module(settings: DataSettings) -> ModuleType:
    return cached if cached.find_pictures(settings) else _MODULES[settings.problem.loader]


def _require_same(source: Source, fingerprint: str) -> None:
    if source.fingerprint != fingerprint:
        raise DataError(f"the images of {source.name} differ from those of rank 0", fix=SAME_DATA_FIX)
