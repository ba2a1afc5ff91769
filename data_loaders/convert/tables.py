"""Tables that give pictures their classes or attributes. Rows and columns that are not used are named."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfglow.config.architecture import MAX_CLASSES
from tfglow.data_loaders.convert.file_names import (
    clean,
    file_key,
    folded,
    has_picture_suffix,
    match_files,
    natural_order,
)
from tfglow.data_loaders.convert.table_files import SAVE_AGAIN, Row, read_rows
from tfglow.errors import DataError, short_list
from tfglow.system.progress import tell

_SAMPLE_ROWS = 200
_FILE_COLUMNS = ("file", "filename", "filepath", "path", "image", "imageid", "imagename", "img", "id", "name")
_CLASS_COLUMNS = ("class", "label", "category", "classname", "classid", "labels", "target", "y")
_TOTALS = ("total", "totals", "grandtotal", "sum")
_UNKNOWN = re.compile(r"|-|\?|n/a|nan|null|-?inf(inity)?|#[a-z/0!?]+[!?a]")
_ANSWERS = dict.fromkeys(("yes", "y", "true", "t", "ja", "wahr", "oui", "vrai"), True)
_ANSWERS |= dict.fromkeys(("no", "n", "false", "f", "nein", "falsch", "non", "faux"), False)


@dataclass(frozen=True)
class Table:
    """One row for each picture."""

    path: Path
    files: list[str]
    lines: list[int]
    values: dict[str, Sequence[str]]  # by column, without that of the file names

    def rows_of(self, pictures: Iterable[str | os.PathLike[str]]) -> np.ndarray:
        """Return each picture's row, or -1 where the table has none."""
        return np.array(match_files([os.fspath(picture) for picture in pictures], self.files), np.int64)

    def column(self, name: str | None, usual: Sequence[str] = ()) -> str:
        """Return the column of this name, however it is spelled. With no name: a usual or the only one."""
        if name in self.values:
            return name
        by_key = {_key(column): column for column in self.values}
        for key in [_key(name)] if name else usual:
            if key in by_key:
                if not name and len(self.values) > 1:
                    others = short_list((column for column in self.values if column != by_key[key]), 40)
                    tell(f"{self.path}: the {usual[0]} is in the column {by_key[key]}, not in {others}.")
                return by_key[key]
        if not name and len(self.values) == 1:
            return next(iter(self.values))
        raise DataError(
            f"{self.path} has no column named {name or ' or '.join(usual[:2])}",
            f"its columns: {short_list(self.values, 40)}",
            fix="Name one of these.",
        )

    def classes(self, column: str | None = None) -> tuple[list[str], np.ndarray]:
        """Return the classes' names, and each row's class. Numbers stand for themselves; names are sorted."""
        column = self.column(column, _CLASS_COLUMNS)
        cells = self.values[column]
        counts = Counter(cells)
        unknown = [cell for cell in counts if _UNKNOWN.fullmatch(folded(cell))]
        self.refuse(column, [cell for cell in unknown if cell != "-" or "+" not in counts], "a class")
        numbers = {cell: _number(cell) for cell in counts}
        share = sum(counts[cell] for cell in counts if numbers[cell] is not None) / len(cells)
        if set(numbers.values()) == {-1, 1}:
            names, labels = ["-1", "1"], {cell: int(number == 1) for cell, number in numbers.items()}
        elif share <= 0.75:
            names, labels = self._named_classes(counts)
        else:
            labels = {cell: int(n) for cell, n in numbers.items() if n is not None and n.is_integer()}
            wrong = [cell for cell in counts if not 0 <= labels.get(cell, -1) < MAX_CLASSES]
            self.refuse(column, wrong, f"a class number from 0 to {MAX_CLASSES - 1:,}")
            names = numbered_classes(labels.values(), self.path)
        return names, np.array([labels[cell] for cell in cells], np.int64)

    def attributes(self, names: Sequence[str] | None = None) -> tuple[list[str], np.ndarray]:
        """Return names, and bool `[rows, names]`. With no names: every yes/no column, sorted by name."""
        columns = [self.column(name) for name in names or ()]
        for column in () if names else sorted(self.values, key=natural_order):
            if _is_yes_no(self.values[column]):
                columns.append(column)
            else:
                stray = next(cell for cell in self.values[column] if _answer(cell) is None)
                tell(f"{self._place(column, stray)} is not yes or no, so the column is no attribute.")
        if not columns:
            raise DataError(
                f"{self.path} has no column of yes/no values",
                f"its columns: {short_list(self.values, 40)}",
                fix="Write 1 and 0, 1 and -1, yes and no, or true and false.",
            )
        return columns, np.stack([self._answers(column) for column in columns], axis=1)

    def refuse(self, column: str, wrong: Sequence[str], expected: str) -> None:
        """Raise for the first of these cells, if there are any."""
        if wrong:
            raise DataError(f"{self._place(column, wrong[0])} is not {expected}", fix="Correct the cell.")

    def _place(self, column: str, cell: str) -> str:
        row = self.values[column].index(cell)
        shown = repr(cell) if cell else "an empty cell"
        return f"{self.path}, line {self.lines[row]} ({self.files[row]}), column {column}: {shown}"

    def _named_classes(self, counts: Counter[str]) -> tuple[list[str], dict[str, int]]:
        """Number the names. Cat and cat are one class, under the commoner spelling; A and a are two."""
        keys = {cell: folded(cell) if len(cell) > 1 else cell for cell in counts}
        spelling = {keys[cell]: cell for cell in sorted(counts, key=lambda c: (counts[c], c == keys[c], c))}
        names = sorted(spelling.values(), key=natural_order)
        merged = [f"{cell!r} as {spelling[key]!r}" for cell, key in keys.items() if spelling[key] != cell]
        if merged:
            tell(f"{self.path}: taking the class {short_list(merged)}.")
        letters = [name for name in names if name != name.lower() and name.lower() in names]
        if letters:
            tell(f"{self.path}: {letters[0]} and {letters[0].lower()} are two classes, being single letters.")
        numbers = {keys[name]: number for number, name in enumerate(names)}
        return names, {cell: numbers[key] for cell, key in keys.items()}

    def _answers(self, column: str) -> np.ndarray:
        counts = Counter(self.values[column])
        answers = {cell: _answer(cell) for cell in counts}
        wrong = [cell for cell, answer in answers.items() if answer is None]
        self.refuse(column, wrong, "yes or no (1 or 0, 1 or -1, true or false)")
        if {0, -1} <= set(map(_number, counts)):  # there, 0 usually means "not known"
            zeros = [cell for cell in counts if _number(cell) == 0]
            self.refuse(column, zeros, "yes or no, in a column that also has -1")
        return np.fromiter(map(answers.get, self.values[column]), bool)


def read_table(
    path: Path, pictures: Iterable[str | os.PathLike[str]] = (), rows: list[Row] | None = None
) -> Table:
    """Read a table file, or its `rows`. Titles and totals are passed over, but no row of `pictures`."""
    rows = read_rows(path) if rows is None else rows
    header, file_column = _find_header(rows, path)
    known = {file_key(os.fspath(picture)) for picture in pictures}
    body = _one_per_file(rows, header, file_column, known, path)
    taken = {header.line, *(row.line for row in body)}
    passed = [f"{row.line} ({' '.join(row.cells).strip()[:40]})" for row in rows if row.line not in taken]
    if passed:
        tell(f"{path}: passing over titles, units, totals or repeats, in line {short_list(passed)}.")
    if not body:
        raise DataError(f"{path} has no rows below its header", fix=SAVE_AGAIN)
    columns = list(zip(*(row.cells for row in body), strict=True))
    values: dict[str, Sequence[str]] = {}
    for number, (name, cells) in enumerate(zip(header.cells, columns, strict=True)):
        if name in values:
            raise DataError(f"{path} has two columns named {name}", fix="Rename one of them.")
        if any(header.cells) and not name and number < file_column and any(cells):  # as pandas and R write
            tell(f"{path}: column {number + 1} has no name, and is passed over as a count of the rows.")
        elif number != file_column and (name or any(cells)):
            values[name or f"column {number + 1}"] = cells
    if not values:
        raise DataError(f"{path} has no column beside the file names", fix=SAVE_AGAIN)
    return Table(path, list(columns[file_column]), [row.line for row in body], values)


def sidecar_table(sidecars: dict[str, bytes]) -> Table | None:
    """Return the classes that come with a dataset, or None if it states that it has none.

    They are in StyleGAN's dataset.json, Tiny ImageNet's val_annotations.txt, or WebDataset's .cls files.
    """
    if all(name.endswith(".cls") for name in sidecars):
        cells = [clean(content.decode(errors="replace")) for content in sidecars.values()]
        files = [name.removesuffix(".cls") for name in sidecars]
        return Table(Path("*.cls"), files, [1] * len(files), {"class": cells})
    if len(sidecars) > 1:
        raise DataError(f"there are several files of them ({short_list(sidecars, 3)})")
    [(name, content)] = sidecars.items()
    rows = [Row(line, cells[:2]) for line, cells in read_rows(Path(name), content)]  # then come boxes
    return read_table(Path(name), rows=rows) if rows else None


def plain_cell(cell: str) -> str:
    """Return a cell for comparing: a whole number without its point, or text without letter case."""
    number = _number(cell)
    return str(int(number)) if number is not None and number.is_integer() else folded(cell)


def numbered_classes(labels: Iterable[int], place: object, say: Callable[[str], None] = tell) -> list[str]:
    """Return the names of the classes from 0 to the highest label, and say which are empty."""
    used = set(labels)
    names = [str(number) for number in range(max(used) + 1)]
    empty = [name for name in names if int(name) not in used]
    if empty:
        say(
            f"{place}: class numbers are kept, so {len(empty):,} of the {len(names):,} classes are empty: "
            f"{short_list(empty, 3)}. To avoid that, number them from 0 without gaps."
        )
    return names


def _find_header(rows: list[Row], path: Path) -> tuple[Row, int]:
    """Return the header, whose cells are empty if there is none, and the column of file names."""
    sample = [row for row in rows[:_SAMPLE_ROWS] if _filled(row) > 1]
    naming = [row for row in sample if any(map(has_picture_suffix, row.cells))]
    counts = Counter(n for row in naming for n, cell in enumerate(row.cells) if has_picture_suffix(cell))
    files = sorted(number for number in counts if 2 * counts[number] > max(counts.values()))
    naming = [row for row in naming if any(map(has_picture_suffix, row.cells[files[0] : files[0] + 1]))]
    width = _filled(naming[0]) if naming else 0
    for row in sorted(sample, key=_filled, reverse=True) if files else sample:  # "Name" may start a title
        keys = {_key(cell): number for number, cell in enumerate(row.cells) if number in files or not files}
        usual = [keys[key] for key in _FILE_COLUMNS if key in keys]
        if usual and len(row.cells) >= width:
            return row, usual[0]
    if not naming:
        raise DataError(
            f"{path} has no column of file names beside another one" if rows else f"{path} is empty",
            fix="Give it a column named file, with one row for each picture.",
        )
    first = naming[0]
    above = [row for row in rows if row.line < first.line]
    above = [row for row in above if len(row.cells) == len(first.cells) or not row.cells[0].startswith("# ")]
    line, cells = max(reversed(above), key=_filled, default=Row(0, []))
    if len(cells) == width - 1 and files[0] == 0:  # CelebA and R give the first column no name
        cells = ["", *cells]
    if len(cells) < width:
        line, cells = 0, [""] * max(len(row.cells) for row in rows)
    return Row(line, cells), files[0]


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _one_per_file(rows: list[Row], header: Row, file_column: int, known: set[str], path: Path) -> list[Row]:
    """Return the rows below the header, at its width, without units, totals and repeats."""
    width, kept = len(header.cells), dict[str, Row]()
    for row in rows:
        cells = (row.cells + [""] * width)[:width]
        name = cells[file_column]
        if row.line <= header.line:
            continue
        if not has_picture_suffix(name) and not (name and file_key(name) in known):
            is_units = not kept and not name and all(_number(cell) is None for cell in cells)
            is_total = _key(next(filter(None, row.cells))) in _TOTALS
            if is_units or is_total or _filled(row) == 1 or cells == header.cells:
                continue
        place = f"{path}, line {row.line}"
        if any(row.cells[width:]):
            fix = "Put quotation marks around a value that holds the separator."
            raise DataError(f"{place}: it has more cells than the header's {width}", fix=fix)
        if not name:
            raise DataError(f"{place}: it has no file name", fix="Add one, or delete the row.")
        first = kept.setdefault(name, Row(row.line, cells))
        if first.cells != cells:
            summary = f"{path}, lines {first.line} and {row.line}: {name} has two different rows"
            raise DataError(summary, fix="Keep one.")
    return list(kept.values())


def _is_yes_no(cells: Sequence[str]) -> bool:
    """Return whether a column is meant to be yes/no, so that a stray cell is an error."""
    counts = Counter(filter(None, cells))
    answers = sum(count for cell, count in counts.items() if _answer(cell) is not None)
    has_other_numbers = any(_answer(cell) is None and _number(cell) is not None for cell in counts)
    is_sex = {folded(cell) for cell in counts} == {"f", "m"}
    return answers > (0.9 if has_other_numbers else 0.5) * counts.total() and not is_sex


def _answer(cell: str) -> bool | None:
    number = _number(cell)
    return number > 0 if number is not None and number in (1, 0, -1) else _ANSWERS.get(folded(cell))


def _number(cell: str) -> float | None:
    text = re.sub(r",(0{1,2})$", r".\1", folded(cell).replace("\N{MINUS SIGN}", "-").removeprefix("'"))
    if not re.fullmatch(r"[-+]?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?", text):
        return None
    return float(text) if math.isfinite(float(text)) else None


def _key(name: str) -> str:
    return "".join(filter(str.isalnum, folded(name)))
