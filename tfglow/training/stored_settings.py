"""The flags that a job takes from the run in --logdir, or from the model in --restore_path."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from tfglow.checkpoints.reading import read_settings
from tfglow.communicator import Communicator, Phase
from tfglow.config import LATER_OPTIONS, Scope, Settings
from tfglow.errors import CheckpointError
from tfglow.flags import AUTO, PRESETS, Flags, as_command_line, not_overruled
from tfglow.problems import get_problem
from tfglow.training.run import stored_flags

# The settings that decide which weights a model has, or what they mean.
SHAPING = (
    "width", "depth", "n_levels", "flow_permutation", "flow_coupling",
    *LATER_OPTIONS, "noise_depth", "blocks", "components",
)  # fmt: skip
ADDABLE = ("learntop", "ycond", "weight_y")  # their layers start at zero
OF_THE_VALUES = ("n_bits_x", "value_type", "value_range")  # measured data decides them
FROM_THE_DATA = ("channels", "n_y")  # 0 while it is not known


class Taken(NamedTuple):
    flags: Flags
    is_whole_run: bool = False  # so nothing is left for the auto preset to choose


def may_name_a_run(given: Flags) -> bool:
    """Return whether these flags leave it to --logdir to say what is trained."""
    return "logdir" in given and not given.keys() & {"problem", "preset"}


def take_stored(settings: Settings, given: Flags, comm: Communicator) -> Taken:
    """Return on every rank what rank 0 finds stored for the flags that were not given."""
    with comm.phase(Phase.RESTORING):
        taken = comm.broadcast(comm.together(lambda: None if comm.rank else _find(settings, given, comm)))
    own = settings.to_json(Scope.RANK).keys() & {*given, "logdir"}
    return taken._replace(flags={name: value for name, value in taken.flags.items() if name not in own})


def _find(settings: Settings, given: Flags, comm: Communicator) -> Taken:
    is_auto, by_folder = settings.preset == AUTO, may_name_a_run(given)
    if not (is_auto or by_folder or settings.restore_path):
        return Taken({})
    run, has_checkpoint = stored_flags(Path(settings.logdir).expanduser())
    # A command line that describes the run in full means its defaults too, as it always has.
    by_folder = by_folder and (len(given) == 1 or (has_checkpoint and _is_another_run(run, settings)))
    if run and (by_folder or (is_auto and has_checkpoint)):
        comm.say(f"using the settings of the run in {settings.logdir}")
        return Taken(not_overruled(run, given), is_whole_run=True)
    if not settings.restore_path:
        return Taken({})
    if has_checkpoint and not settings.inference:  # --restore_path may be gone by now
        return Taken(not_overruled(Settings.from_json(run).to_json(Scope.MODEL), _chosen(settings, given)))
    model = read_settings(settings.restore_path)
    flags = {} if model is None else model_flags(model, settings, given, settings.restore_path)
    if changed := {name: value for name, value in flags.items() if value != settings.to_json()[name]}:
        comm.say(f"from {settings.restore_path}: {as_command_line(changed)}")
    return Taken(flags)


def _is_another_run(run: Flags, settings: Settings) -> bool:
    """Return whether the run differs from what these settings, of the default problem, would train."""
    shape, n_classes = (*settings.known_size, settings.channels or 3), get_problem(settings.problem).n_classes
    fixed = settings.for_data(shape, n_classes).to_json(Scope.MODEL, Scope.RUN)
    return any(run[name] != value for name, value in fixed.items())


def _chosen(settings: Settings, given: Flags) -> Flags:
    return PRESETS.get(settings.preset, {}) | given


def model_flags(model: Settings, settings: Settings, given: Flags, source: str) -> Flags:
    """Return the flags that a run needs to start from `model`. Raise CheckpointError if given ones differ.

    A run may add classes or a learned prior to a model, and change its bits or its image size.
    """
    stored = dataclasses.replace(model, image_size=model.size, n_y=model.n_y if model.ycond else 0)
    have, asked = stored.to_json(Scope.MODEL), settings.to_json(Scope.MODEL)
    flags = not_overruled(have, _chosen(settings, given))
    wanted = asked | flags
    differing = [name for name in SHAPING if have[name] != wanted[name]]
    differing += [name for name in ADDABLE if have[name] and not wanted[name]]
    differing += [name for name in FROM_THE_DATA if have[name] and wanted[name] not in (0, have[name])]
    if differing:
        raise CheckpointError(
            f"the weights in {source} do not fit these flags",
            *(f"--{name}: the model has {have[name]}, this job {wanted[name]}" for name in differing),
            fix="Leave those flags out, and they are taken from the model.",
        )
    same_layers = all(bool(asked[name]) == bool(have[name]) for name in ADDABLE)
    if settings.preset != AUTO and same_layers and all(asked[name] == have[name] for name in SHAPING):
        # The command line describes this model already, so its default bits and size still hold.
        kept = (*FROM_THE_DATA, *(OF_THE_VALUES if model.value_type else ()))
        return {name: flags[name] for name in kept if name in flags}
    return flags
