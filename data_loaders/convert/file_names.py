"""Cleaning and sorting the names that people write, and matching a table's file names to pictures."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

from tfglow.images.finding import SUFFIXES

Parts = tuple[str, ...]

_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\0\ufeff\u200b\u200e\u200f]")


def clean(text: str) -> str:
    """Remove invisible marks, collapse white space, and compose accents."""
    text = text.encode(errors="surrogateescape").decode(errors="backslashreplace")  # names in an ASCII locale
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def folded(text: str) -> str:
    """Return text for comparing: without letter case, full-width forms or a final full stop."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """Return a sort key by which 2 comes before 10."""
    pieces = re.split(r"([0-9]+)", folded(name))
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else (0, p) for i, p in enumerate(pieces)], name


def has_picture_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def file_key(path: str) -> str:
    """Return a file's name for comparing: without its folder, its extension or letter case."""
    return _any_extension(_parts(path)[-1:])[0]


def match_files(pictures: Sequence[str], listed: Sequence[str]) -> list[int]:
    """Return, for each picture, the index of the listed name that means it, or -1.

    Paths are compared from their ends, longest first: as written, then in any letter case, then without
    the extension. A name that could mean two pictures means neither.
    """
    waiting = {name: _parts(name) for name in pictures}
    offered = {number: _parts(name) for number, name in enumerate(listed)}
    folders = {folded(folder) for parts in waiting.values() for folder in parts[:-1]}
    found: dict[str, int] = {}
    spellings: tuple[Callable[[Parts], Parts], ...] = (tuple, _any_case, _any_extension)
    for spell in spellings:
        ours = {name: spell(parts) for name, parts in waiting.items() if name not in found}
        if not ours:
            break
        taken = set(found.values())
        theirs = {number: spell(parts) for number, parts in offered.items() if number not in taken}
        found |= _match_tails(ours, theirs, folders)
    return [found.get(name, -1) for name in pictures]


def _match_tails(ours: dict[str, Parts], theirs: dict[int, Parts], folders: set[str]) -> dict[str, int]:
    found = {}
    for depth in range(min(max(map(len, side.values()), default=0) for side in (ours, theirs)), 0, -1):
        groups: dict[Parts, tuple[list[str], list[int]]] = defaultdict(lambda: ([], []))
        for name, parts in ours.items():
            groups[parts[-depth:]][0].append(name)
        for number, parts in theirs.items():
            # A row for cats/1.jpg must not fall to dogs/1.jpg; one for a folder that is not here may.
            if len(parts) == depth or (len(parts) > depth and folded(parts[-depth - 1]) not in folders):
                groups[parts[-depth:]][1].append(number)
        for names, numbers in groups.values():
            if len(names) == len(numbers) == 1:
                found[names[0]] = numbers[0]
                del ours[names[0]], theirs[numbers[0]]
    return found


def _parts(name: str) -> Parts:
    return tuple(part for part in re.split(r"[/\\]", clean(name)) if part not in ("", ".")) or ("",)


def _any_case(parts: Parts) -> Parts:
    return tuple(map(folded, parts))


def _any_extension(parts: Parts) -> Parts:
    *folders, name = _any_case(parts)
    stem = name.rpartition(".")[0] if has_picture_suffix(name) else name
    return (*folders, stem.lstrip("0") if stem.isdecimal() else stem)  # spreadsheets drop leading zeros
