"""Say what a model, a run or a folder of shards is."""

import dataclasses
from pathlib import Path
from typing import Any

from tfglow.checkpoints import read_model
from tfglow.checkpoints.checkpoint import MANIFEST, read_checkpoint
from tfglow.checkpoints.store import Store
from tfglow.cli import _options as options
from tfglow.communicator import SingleProcess
from tfglow.config import Scope, Settings
from tfglow.data_loaders.dataset import SPLITS
from tfglow.data_loaders.shards.folder import find_sets, listing, read_manifest
from tfglow.data_loaders.shards.index import index_shards
from tfglow.errors import UsageError, short_list
from tfglow.files import strict_json
from tfglow.flags import LATER_FLAGS, as_command_line
from tfglow.images import walk_pictures
from tfglow.progress import tell
from tfglow.training.logs import STEPS, VALIDATIONS, read_records
from tfglow.training.run import stored_flags
from tfglow.units import PICTURES, Units

Facts = dict[str, Any]

NOT_TRAINED = ("/shuffle/indices", "/shuffle/indices_inverse", "/invconv/P", "/invconv/sign_S")


def add_arguments(parser: options.Parser) -> None:
    options.add_path(parser, "path", "MODEL_OR_DATA", "a run's folder, a checkpoint, an export or shards")
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")


def run(args: options.Args) -> None:
    path: Path = args.path
    if find_sets(path, "train"):
        facts = _shards(path)
    elif (path / "checkpoints").is_dir():
        facts = _run(path)
    elif categories := [name for name in listing(path) if find_sets(path / name, "train")]:
        raise UsageError(
            f"{path} has its shards in subfolders", fix=f"Give one of them: {short_list(categories)}."
        )
    elif _holds_only_pictures(path):
        raise UsageError(
            f"{path} holds pictures, not a model or shards",
            fix="`tfglow convert` makes shards of them, and `tfglow train` takes them as they are.",
        )
    else:
        facts = _model(path)
    facts = {"path": str(path)} | facts
    print(
        strict_json(facts)
        if args.json
        else "\n".join(f"{name + ':':<14}{text}" for name, text in _lines(facts))
    )


def _holds_only_pictures(path: Path) -> bool:
    has_weights = any(
        name.endswith((".safetensors", ".index")) or name.startswith("step-") for name in listing(path)
    )
    return path.is_dir() and not has_weights and any(walk_pictures(path))


def _shards(root: Path) -> Facts:
    manifest, sets = read_manifest(root, tell), list[Facts]()
    for shards in (each for split in SPLITS for each in find_sets(root, split)):
        shards.require_complete()
        counts = list(map(len, index_shards(shards, SingleProcess(), Settings.pmap)))
        manifest.check_counts(dict(zip(shards.paths, counts, strict=True)))
        shapes = sorted(shards.first_shapes(shards=4, each=4))
        size = sum(path.stat().st_size for path in shards.paths)
        sets.append(
            {
                "split": shards.split,
                "images": sum(counts),
                "shapes": shapes,
                "shards": len(counts),
                "bytes": size,
            }
        )
    largest = {each["split"]: each for each in sets}
    shapes = largest["train"]["shapes"]
    return {
        "kind": "shards",
        "image_shape": shapes[0] if len(shapes) == 1 else None,
        "images": {split: each["images"] for split, each in largest.items()},
        "n_classes": len(manifest.classes),
        "classes": manifest.classes,
        "attributes": manifest.attributes,
        **_values(manifest.units or PICTURES),
        "sets": sets,
    }


def _values(units: Units) -> Facts:
    return {"value_type": units.dtype, "value_range": [units.low, units.high]}


def _run(logdir: Path) -> Facts:
    flags, has_checkpoint = stored_flags(logdir)
    facts = (
        _model(logdir) if has_checkpoint or not flags else _described(Settings.from_json(flags)) | {"step": 0}
    )
    logged = read_records(logdir / STEPS)
    validations = [record for record in read_records(logdir / VALIDATIONS) if record.get("loss") is not None]
    return facts | {
        "kind": "run",
        "best": facts.get("best") or min(validations, key=lambda record: record["loss"], default=None),
        "last_logged_step": logged[-1]["step"] if logged else 0,
        "checkpoints": [path.name for path in Store(logdir / "checkpoints").steps()],
    }


def _model(path: Path) -> Facts:
    stored = read_model(path)
    is_checkpoint = (stored.source / MANIFEST).is_file()
    trained = (array for name, array in stored.weights.items() if not name.endswith(NOT_TRAINED))
    return _described(stored.settings) | {
        "kind": "checkpoint" if is_checkpoint else "export" if stored.source.is_file() else "2018 checkpoint",
        "classes": stored.all_class_names(),
        "weights": sum(array.size for array in trained),
        "ema": stored.averaged,
        "step": stored.step,
        "best": read_checkpoint(stored.source, groups=()).extra.get("best") or None
        if is_checkpoint
        else None,
        "schedule": dataclasses.asdict(stored.schedule),
    }


def _described(settings: Settings) -> Facts:
    config = settings.model_config()
    *lower, top = config.level_shapes()
    return {
        "image_shape": config.image_shape,
        "n_bits": config.n_bits,
        **_values(config.units),
        "latent_shapes": [*((height, width, channels // 2) for height, width, channels in lower), top],
        "n_classes": config.n_classes,
        "settings": settings.to_json(),
    }


def _lines(facts: Facts) -> list[tuple[str, str]]:
    def shapes(many: list[tuple[int, ...]]) -> str:
        return short_list("x".join(map(str, shape)) for shape in many)

    lines = [(facts["kind"], facts["path"])]
    if (units := Units(facts["value_type"], *facts["value_range"])) != PICTURES:
        lines.append(("values", str(units)))
    if facts["kind"] == "shards":
        for each in facts["sets"]:
            stored = f"in {each['shards']} shards of {each['bytes'] / 2**20:,.1f} MiB in all"
            lines.append((each["split"], f"{each['images']:,} images of {shapes(each['shapes'])}, {stored}"))
        return lines + [
            (name, short_list(facts[name], 40) or "none named") for name in ("classes", "attributes")
        ]
    lines.append(("images", f"{shapes([facts['image_shape']])}, {facts['n_bits']}-bit"))
    lines.append(("latents", shapes(facts["latent_shapes"])))
    names = f" ({short_list(facts['classes'], 40)})" if facts.get("classes") else ""
    lines.append(("classes", f"{facts['n_classes'] or 'none'}{names}"))
    if "weights" in facts:
        lines.append(("weights", f"{facts['weights']:,}{' (their EMA)' if facts['ema'] else ''}"))
    lines.append(("step", str(facts["step"])))
    if best := facts["best"]:
        held_out = f"{best['n_examples']:,} validation images"
        lines.append(("best", f"{best['bits_x']:.4f} bits/dim on {held_out}, at step {best['step']}"))
    if "checkpoints" in facts:
        lines.append(("checkpoints", short_list(facts["checkpoints"]) or "none yet"))
    settings, defaults = Settings.from_json(facts["settings"]), Settings().to_json()
    others = {
        name: value
        for name, value in settings.to_json(Scope.RUN, Scope.JOB).items()
        if value != defaults[name]
    }
    model = {
        name: value
        for name, value in settings.to_json(Scope.MODEL).items()
        if name not in LATER_FLAGS or value != defaults[name]
    }
    return [
        *lines,
        ("model", as_command_line(model)),
        ("training", as_command_line(others)),
    ]
