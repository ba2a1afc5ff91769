"""The training command line: `Settings` as flags, the presets, and which flag wins."""

import argparse
import dataclasses
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tfglow.config import SWITCHES, USUAL_SCALE_BOUND, Settings, parse_value
from tfglow.config_files import read_flags
from tfglow.errors import UsageError, did_you_mean
from tfglow.problems import check_problem

Flags = dict[str, Any]  # values by the names of their settings

AUTO = "auto"  # the preset that training/auto.py works out once the data is known


def _paper(
    problem: str, size: int, levels: int, depth: int, bits: int, global_batch: int, **more: Any
) -> dict[str, Any]:
    """Return one of the paper's experiments: those at 8 bits are affine, those at 5 additive."""
    return dict(
        problem=problem, image_size=size, n_levels=levels, depth=depth, n_bits_x=bits,
        flow_coupling=int(bits == 8), global_batch=global_batch, learntop=True, **more,
    )  # fmt: skip


# What --recipe stands for. benchmarks/quality.py measures each option.
RECIPES: dict[str, Flags] = {
    "2018": {},
    "modern": dict(
        flow_coupling=1, learntop=True, logit=1e-6, scale_bound=USUAL_SCALE_BOUND,
        dequantization="variational", optimizer="adam", clip_norm=5.0, lr_schedule="cosine", warmup_steps=100,
    ),
}  # fmt: skip

PRESETS: dict[str, dict[str, Any]] = {
    # Few bits and a level more than usual buy the most recognisable samples for a few minutes of CPU.
    "quickstart": dict(
        problem="fashion_mnist", channels=1, n_bits_x=4, width=64, depth=4, n_levels=4, flow_coupling=1,
        learntop=True, global_batch=32, n_train=3200, epochs_warmup=1, optimizer="adam", lr=0.004,
        clip_norm=5, max_steps=800, n_test=2000,
    ),
    "cifar10": _paper("cifar10", 32, 3, 32, 8, 512),
    "imagenet32": _paper("imagenet-oord", 32, 3, 48, 8, 512),
    "imagenet64": _paper("imagenet-oord", 64, 4, 48, 8, 128),
    "lsun64": _paper("lsun_realnvp", 64, 3, 48, 8, 128),
    "celeba256": _paper("celeba", 256, 6, 32, 5, 40),
    "lsun96": _paper("lsun", 96, 5, 64, 5, 320),
    "lsun128": _paper("lsun", 128, 5, 64, 5, 160),
    "cifar10-conditional": _paper("cifar10", 32, 3, 32, 5, 512, ycond=True, weight_y=0.01),
    "imagenet32-conditional": _paper("imagenet", 32, 3, 48, 5, 512, ycond=True, weight_y=0.01),
    "fashion-mnist": dict(
        problem="fashion_mnist", image_size=28, channels=1, recipe="modern", flow_coupling=2, width=48,
        depth=12, n_levels=2, global_batch=32, lr=0.004, n_train=46000, polyak_epochs=0.1, max_minutes=30,
    ),
    # Flow++'s sizes for CIFAR-10, in Glow's levels and without attention or dropout.
    "cifar10-modern": dict(
        problem="cifar10", image_size=32, dal=0, recipe="modern", logit=0.05, flow_coupling=2, components=32,
        network="residual", blocks=10, width=96, depth=5, n_levels=2, noise_depth=4, global_batch=64,
        lr=0.0003, clip_norm=1.0, epochs=400,
    ),
}  # fmt: skip

_NAMES = [f"--{field.name}" for field in dataclasses.fields(Settings)]
# Flags that came after the first release, oldest first. They never take an abbreviation from an older flag.
LATER_FLAGS = [*_NAMES[_NAMES.index("--hang_timeout") + 1 :], "--config", "--false_alarms"]
# A flag that is given lifts the one that would otherwise win over it, if that comes from a preset or a file.
LIFTS = {
    "n_batch_train": "global_batch",
    "epochs": "max_steps",
    "epochs_warmup": "warmup_steps",
    "epochs_full_valid": "valid_steps",
    "epochs_full_sample": "sample_steps",
}

# What other trainers call some of our flags, for a hint.
USUAL_NAMES = {
    "--global_batch": ("batch_size", "batchsize", "bs"),
    "--lr": ("learning_rate",),
    "--max_steps": ("steps", "num_steps", "iterations", "max_iters"),
    "--epochs": ("num_epochs", "n_epochs", "max_epochs"),
    "--image_size": ("size", "resolution", "img_size"),
    "--problem": ("dataset",),
    "--logdir": ("out", "outdir", "output_dir", "save_dir", "resume"),
    "--warmup_steps": ("num_warmup_steps",),
    "--lr_schedule": ("scheduler", "lr_scheduler"),
    "--n_y": ("num_classes", "n_classes"),
}


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UsageError, and keeps the abbreviations of earlier releases."""

    def error(self, message: str) -> NoReturn:
        """Raise UsageError, naming the flag that was probably meant."""
        word = message.removeprefix("unrecognized arguments: ").split()[0].split("=")[0]
        hint = self._hint(word.lstrip("-").replace("-", "_").lower()) if word.startswith("-") else ""
        raise UsageError(message, fix=f"{hint}See {self.prog} --help.")

    def _hint(self, name: str) -> str:
        for ours, theirs in USUAL_NAMES.items():
            if name in theirs and ours in self._option_string_actions:
                return f"Did you mean {ours}? "
        return did_you_mean(f"--{name}", self._option_string_actions)

    def _parse_optional(self, arg_string: str) -> Any:
        """Take a word such as -1000,3000 for a value, not a flag."""
        return None if re.match(r"-\.?\d", arg_string) else super()._parse_optional(arg_string)

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """Return the flags that an abbreviation can stand for: of those that match, the oldest."""
        matches = super()._get_option_tuples(option_string)
        ages = [LATER_FLAGS.index(match[1]) if match[1] in LATER_FLAGS else -1 for match in matches]
        return [match for match, age in zip(matches, ages, strict=True) if age == min(ages)]


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    """Add one flag for each setting. Only the flags that are given reach the parsed namespace."""
    text = "pictures, an array or shards: short for --preset auto --problem custom --data_dir DATA"
    parser.add_argument("data", nargs="?", metavar="DATA", help=text)
    text = "flags from a TOML file, or from a run's config.json; flags given beside it win"
    parser.add_argument("--config", metavar="FILE", help=text)
    for field in dataclasses.fields(Settings):
        names = [f"--{field.name}", *(["--n_level"] if field.name == "n_levels" else [])]
        options: dict[str, Any] = {"help": field.metadata["help"], "default": argparse.SUPPRESS}
        if isinstance(field.default, bool):
            parser.add_argument(*names, action="store_true", **options)
            continue
        default = -1 if field.default is None else field.default
        kind = str if field.default is None else type(default)
        choices = field.metadata.get("choices")
        metavar = "|".join(map(str, choices)) if choices else {int: "N", float: "X", str: "TEXT"}[kind]
        metavar = "N|HxW" if field.default is None else metavar
        options["help"] += f" (default: {default})" if default != "" else ""
        parser.add_argument(*names, type=kind, metavar=metavar, **options)


def given_flags(args: argparse.Namespace) -> Flags:
    """Return the settings that the user chose: by flags, by DATA and in --config, which win in that order."""
    given = {name: value for name, value in vars(args).items() if name in Settings.__dataclass_fields__}
    if (data := getattr(args, "data", None)) is not None:
        if "data_dir" in given:
            raise UsageError(f"both {data} and --data_dir {given['data_dir']} name the data", fix="Give one.")
        if not os.path.exists(os.path.expanduser(data)) and ("problem" in given or data.lower() in SWITCHES):
            fix = "A switch such as --learntop takes no value. If it is the data, check its path."
            raise UsageError(f"{data} is neither a flag's value nor a file or folder", fix=fix)
        given = {"preset": AUTO, "problem": "custom", "data_dir": data} | given
    if (path := getattr(args, "config", None)) is not None:
        given = not_overruled(read_flags(path), given) | given
    return given


def not_overruled(values: Mapping[str, Any], given: Mapping[str, Any]) -> Flags:
    """Return those of `values` that the `given` flags neither set nor lift."""
    overruled = {*given, *(LIFTS[name] for name in given if name in LIFTS)}
    return {name: value for name, value in values.items() if name not in overruled}


def settings_of(given: Mapping[str, Any]) -> Settings:
    """Return the settings of these flags. They win over the preset, and that over the recipe."""
    name = given.get("preset", "")
    if name not in ("", AUTO, *PRESETS):
        fix = f"{did_you_mean(str(name), [AUTO, *PRESETS])}Use one of {AUTO}, {', '.join(PRESETS)}."
        raise UsageError(f"--preset {name} is not known", fix=fix)
    values = not_overruled(PRESETS.get(name, {}), given) | dict(given)
    values = not_overruled(RECIPES.get(parse_value("recipe", values.get("recipe", "")), {}), values) | values
    if "n_levels" not in values and (name == AUTO or values.get("restore_path")):  # chosen later
        values["n_levels"] = default_levels(values)
    settings = Settings.from_json(values)
    check_problem(settings.problem)
    return settings


def default_levels(values: Mapping[str, Any]) -> int:
    """Return the default --n_levels, or fewer if --image_size cannot be halved so often."""
    size = Settings.from_json({"image_size": values.get("image_size"), "n_levels": 1}).known_size
    return min(Settings.n_levels, size.most_levels)


def changed_flags(settings: Settings) -> Flags:
    """Return the settings that differ from their preset's or recipe's, or else from their defaults."""
    preset = PRESETS.get(settings.preset, {})
    usual = Settings.from_json(not_overruled(RECIPES[settings.recipe], preset) | preset).to_json()
    return {name: value for name, value in settings.to_json().items() if value != usual[name]}


def as_command_line(values: Mapping[str, Any]) -> str:
    """Return settings as the flags that would give them."""
    words: list[str] = []
    for name, value in values.items():
        if value is not False:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return shlex.join(words)


def settings_from(args: argparse.Namespace) -> Settings:
    """Return the settings of parsed flags. `train.join` adds those of a stored run and of the auto preset."""
    return settings_of(given_flags(args))


def parse_flags(argv: Sequence[str], prog: str = "train.py") -> Flags:
    """Return the flags of a command line. Raises UsageError if it is wrong."""
    parser = Parser(prog=prog, description="Train Glow, alone or under mpiexec or srun.")
    add_training_flags(parser)
    return given_flags(parser.parse_args(argv))


def parse_settings(argv: Sequence[str], prog: str = "train.py") -> Settings:
    """Return the settings of a command line. Raises UsageError if it is wrong."""
    return settings_of(parse_flags(argv, prog))


def ignored_flags(settings: Settings, ranks: int) -> list[str]:
    """Return a sentence for each flag that was set, but can have no effect in this job."""
    reasons = {}
    if settings.global_batch:
        reasons["n_batch_train"] = "--global_batch sets the batch"
    if settings.restore_path:
        reasons["n_batch_init"] = "the weights come from --restore_path"
    if settings.n_levels == 1:
        reasons["overlap"] = "the model has one level"
    if ranks == 1:
        reasons["overlap"] = reasons["gradient_compression"] = "the job has one rank"
    if settings.dequantization != "variational":
        reasons["noise_depth"] = "it is for --dequantization variational"
    if settings.network != "residual":
        reasons["blocks"] = "it is for --network residual"
    if settings.flow_coupling != 2:
        reasons["components"] = "it is for --flow_coupling 2"
    for name in ("epochs_warmup", "epochs_full_valid", "epochs_full_sample"):
        if getattr(settings, LIFTS[name]) != getattr(Settings, LIFTS[name]):
            reasons[name] = f"--{LIFTS[name]} wins over it"
    if settings.inference:
        for name in ("epochs", "lr", "checkpoint_steps", "profile_steps", "max_minutes", "patience"):
            reasons[name] = "--inference does not train"
    changed = changed_flags(settings)
    return [f"--{name} has no effect: {reason}" for name, reason in reasons.items() if name in changed]
