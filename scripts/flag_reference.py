"""Write docs/flags.md from the command-line parsers. A test fails while that page is stale."""

import argparse
import dataclasses
from collections.abc import Iterable
from pathlib import Path

from tfglow.cli import COMMANDS, command_parser
from tfglow.config.settings import Scope, Settings

PAGE = Path(__file__).resolve().parent.parent / "docs" / "flags.md"
INTRODUCTION = """\
# Flag reference

Generated from the code by `python scripts/flag_reference.py`. Any unambiguous prefix of a flag works, but
write flags in full in scripts: a later flag may share the prefix. Every command takes `--verbose`.
`python train.py` is `tfglow train`.
"""
SCOPES = {
    Scope.MODEL: "The model: fixed for a run's folder",
    Scope.RUN: "Also fixed for a run's folder",
    Scope.JOB: "May change when a run is resumed",
    Scope.RANK: "May also differ between ranks",
}
SCOPE_OF = {field.name: field.metadata["scope"] for field in dataclasses.fields(Settings)}


def table(actions: Iterable[argparse.Action]) -> str:
    rows = ["| argument | meaning |", "|---|---|"]
    for action in actions:
        value = action.metavar or "|".join(map(str, action.choices or [action.dest.upper()]))
        words = [", ".join(action.option_strings), "" if action.nargs == 0 else str(value)]
        cells = f"`{' '.join(filter(None, words))}`", (action.help or "") % vars(action)
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(rows) + "\n"


def section(command: str) -> list[str]:
    parser = command_parser(command)
    actions = [each for each in parser._actions if each.dest != "help" and each.help != argparse.SUPPRESS]
    parts = [f"## tfglow {command}\n", f"{parser.description}\n"]
    if command == "train":
        parts.append(table(each for each in actions if each.dest not in SCOPE_OF))
        for scope, title in SCOPES.items():
            parts += [f"### {title}\n", table(each for each in actions if SCOPE_OF.get(each.dest) is scope)]
    elif command == "bench":
        shared = {each.dest for each in command_parser("train")._actions}
        own = table(each for each in actions if each.dest not in shared)
        parts += [f"It takes all the flags of `tfglow train`. {parser.epilog}\n", own]
    elif any(each.dest != "verbose" for each in actions):
        parts.append(table(each for each in actions if each.dest != "verbose"))
    return parts


def render() -> str:
    return "\n".join([INTRODUCTION, *(part for command in COMMANDS for part in section(command))])


if __name__ == "__main__":
    PAGE.write_text(render())
