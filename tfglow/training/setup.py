"""From the flags that were given to a job's whole settings and its opened data."""

from tfglow.cluster import World
from tfglow.communicator import Phase
from tfglow.config import Settings
from tfglow.data_loaders import Dataset, check_data
from tfglow.data_loaders.in_memory import ArrayData
from tfglow.data_loaders.loading import open_source, open_stream, own_shape
from tfglow.flags import AUTO, PRESETS, Flags, as_command_line, not_overruled
from tfglow.images import Shape
from tfglow.training import auto
from tfglow.training.run import trained_on
from tfglow.training.stored_settings import may_name_a_run, take_stored
from tfglow.training.timetable import require_an_end

NO_ARRAYS = ArrayData()


def open_job(
    settings: Settings, given: Flags, world: World, arrays: ArrayData = NO_ARRAYS, fine_tuning: bool = False
) -> tuple[Settings, Dataset]:
    """Add what is stored, what the data decides and what the auto preset chooses. All ranks call it.

    `arrays` and `fine_tuning` are for a caller who holds the images or the first weights in memory.
    """
    taken = take_stored(settings, given, world)
    settings = world.together(lambda: _with(settings, taken.flags))
    world.watch.set_timeouts(settings.startup_timeout, settings.hang_timeout)
    if may_name_a_run(given):  # so the data could not be checked before the ranks met
        with world.phase(Phase.CHECKING):
            world.together(lambda: check_data(settings))

    is_auto = settings.preset == AUTO and not taken.is_whole_run and not settings.inference
    given, chosen = given | taken.flags, {}
    own: Shape | None = None
    if is_auto:
        on_gpu = world.choose_device(settings.device).gpu is not None
        devices = auto.Devices(world.size, min(world.allgather(world.cores)), on_gpu)
        if "crop" in settings.augment or not (settings.image_size and settings.channels):
            own = arrays.train.images.shape[1:] if arrays.train else own_shape(settings, world)
            chosen = not_overruled(auto.choose_images(own, settings, devices), given)
            levels = {} if "n_levels" in given else {"n_levels": 1}  # until they are chosen, below
            settings = world.together(lambda: _with(settings, chosen | levels))
    else:
        world.together(lambda: require_an_end(settings))

    fingerprint = trained_on(settings.logdir, world)
    if settings.inference:
        fingerprint = fingerprint or ""
    source = arrays.open(settings, world, lambda: open_source(settings, world, fingerprint))
    settings = world.together(lambda: settings.for_data(source.image_shape, source.n_classes))
    choose_bits = "n_bits_x" not in given | PRESETS.get(settings.preset, {})
    settings = world.together(lambda: settings.for_values(source.units, choose_bits))
    if is_auto:
        task = auto.Task(
            len(source.splits["train"]),
            len(source.splits["validation"]),
            own,
            fine_tuning or bool(settings.restore_path),
        )
        chosen |= world.together(lambda: auto.choose_training(settings, given, task, devices))
        settings = _with(settings, chosen)
        world.together(lambda: require_an_end(settings))
    world.together(settings.model_config)
    data = open_stream(source, settings, world)
    world.say(f"data: {data.describe()}")
    if is_auto:
        world.say(f"auto: {as_command_line(chosen)}")
    return settings, data


def _with(settings: Settings, flags: Flags) -> Settings:
    return Settings.from_json(settings.to_json() | flags) if flags else settings
