"""Write docs/api.md from `tfglow.API` and the docstrings. A test fails while that page is stale."""

import inspect
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any

import tfglow

PAGE = Path(__file__).resolve().parent.parent / "docs" / "api.md"
INTRODUCTION = """\
# Python reference

These are the public names. Each is `tfglow.NAME`, and can also be imported from the module that is shown.
All other names are private. [Using a model](using.md) shows the common ones at work.

`python scripts/api_reference.py` writes this page from the list in `tfglow/__init__.py`.
"""
# The public members of these classes. Those of any other class are its own that have a docstring.
MEMBERS = {
    "Glow": ["forward", "inverse", "log_prob", "pixel_losses", "named_weights", "assign_named"],
    "Network": ["create", "evaluate"],
    "Layers": ["hidden", "output", "dense", "weight"],
    "Optimizer": ["new_state", "rates", "update"],
    "Linear": ["convolve"],
    "Settings": [],
    "ModelConfig": [],
}


def parameters(function: Callable[..., Any]) -> str:
    """Return the parameters as they are written in a call, without types."""
    if function is tfglow.Settings:
        return "(**flags)"
    shown = []
    for each in inspect.signature(function).parameters.values():
        is_plain = each.default is each.empty or isinstance(each.default, str | int | float | tuple | None)
        default = each.default if is_plain and not isinstance(each.default, Enum) else ...
        if each.name != "self":
            shown.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def members(kind: type) -> Iterator[str]:
    """Yield the names of a class's public methods and properties, but for those of a public base class."""
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("tfglow") or any(
            issubclass(each, base) for each in public_bases(kind)
        ):
            continue
        for name, member in vars(base).items():
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | property)
            if is_method and member.__doc__ and not name.startswith("_"):
                yield name


def public_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__[1:] if base.__name__ in tfglow.__all__]


def section(name: str, module: str) -> Iterator[str]:
    """Yield the paragraphs about one public name."""
    value = getattr(tfglow, name)
    is_error = inspect.isclass(value) and issubclass(value, BaseException)
    is_returned = name in ("LoadedGlow", "TrainableGlow")  # which users do not construct
    if module.startswith("tfglow.fitting"):  # which users need not know
        module = "tfglow"
    yield f"## {name}"
    yield f"`{module}.{name}{'' if is_error or is_returned else parameters(value)}`"
    yield inspect.cleandoc(value.__doc__)
    if not inspect.isclass(value):
        return
    for member_name in MEMBERS.get(name, dict.fromkeys(members(value))):
        member = getattr(value, member_name)
        heading = f"{member_name}{parameters(member) if callable(member) else ''}"
        yield f"- `{heading}`  \n  {' '.join((member.__doc__ or '').split())}".rstrip()


def render() -> str:
    paragraphs = [INTRODUCTION.rstrip()]
    for module, names in tfglow.API.items():
        for name in names:
            paragraphs += section(name, module)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
