"""Reading CSV, text in columns, .xlsx and StyleGAN's JSON as rows of clean text."""

import csv
import functools
import io
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tfglow.data_loaders.convert.file_names import clean
from tfglow.errors import DataError, short_list
from tfglow.system.files import decode_text, os_errors
from tfglow.system.progress import tell

MAX_TABLE_BYTES = 2**29
SAVE_AGAIN = "Save it as CSV in UTF-8, with one row for each picture."
_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 50
_PAIR_TYPES = ([str, int], [str, float], [str, str])
_SHEET_ROWS = 2**20  # the most that Excel has


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path, data: bytes | None = None) -> list[Row]:
    """Return the rows of a file that hold anything. `data` is its content, if that is at hand."""
    if data is None:
        with os_errors(DataError, "read the table", path), path.open("rb") as file:
            data = file.read(MAX_TABLE_BYTES + 1)
    _check_size(len(data), path)
    if data.startswith((b"\xd0\xcf\x11\xe0", b"MATLAB")):
        raise DataError(f"{path} is a .mat file, or an old or a locked Excel workbook", fix=SAVE_AGAIN)
    if data.startswith(b"PK\x03\x04"):
        raw = _workbook_rows(data, path)
    else:
        text = _text(data, path)
        is_json = path.suffix.lower() == ".json" or re.match(r'[\s\[]*\{\s*"', text)
        raw = _json_rows(text, path) if is_json else _text_rows(text, path)
    cleaned = functools.cache(clean)  # most cells repeat, and then share one string
    rows = (Row(line, list(map(cleaned, cells))) for line, cells in raw)
    return [row for row in rows if any(row.cells)]


def _check_size(size: int, path: Path) -> None:
    if size > MAX_TABLE_BYTES:
        raise DataError(f"{path} holds more than the limit of {MAX_TABLE_BYTES:,} bytes", fix=SAVE_AGAIN)


def _json_rows(text: str, path: Path) -> Iterable[tuple[int, list[str]]]:
    """Read `{"labels": [[FILE, CLASS], ...]}`, counting the pairs as lines."""
    try:
        content = json.loads(text)
        pairs = content.pop("labels") or []
        if not all(type(pair) is list and list(map(type, pair)) in _PAIR_TYPES for pair in pairs):
            raise TypeError
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}", fix="Correct it.") from error
    except (TypeError, KeyError, AttributeError) as error:
        raise DataError(f'{path} is not JSON like {{"labels": [["a.png", 0]]}}', fix=SAVE_AGAIN) from error
    if content:
        tell(f"{path}: only labels is read, not {short_list(content)}.")
    return enumerate([["file", "class"], *(list(map(str, pair)) for pair in pairs)]) if pairs else []


def _text(data: bytes, path: Path) -> str:
    try:
        text, encoding = decode_text(data)
    except UnicodeError as error:
        raise DataError(f"{path} cannot be read as text: {error}", fix=SAVE_AGAIN) from error
    if not encoding.startswith("utf"):
        assumed = encoding.removeprefix("sloppy-")
        tell(f"{path} is not UTF-8: reading it as {assumed}. If that is wrong, save it as UTF-8.")
    return text


def _text_rows(text: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text, newline=None).readlines()
    if lines and re.fullmatch(r'"?sep=.\s*"?\s*', lines[0], re.IGNORECASE):
        lines[0] = "\n"
    separator = _separator([line for line in lines if line.strip()][:_SAMPLE_LINES])
    if separator == " ":
        lines = [re.sub(r"\s", " ", line).strip() + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            if reader.line_num > start and lines[reader.line_num - 1].count('"') == 0:
                raise csv.Error("a quotation mark is never closed")
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {start}: {error}", fix=SAVE_AGAIN) from None


def _separator(lines: list[str]) -> str:
    """Return the mark that splits the most lines into equally many cells, or else a space.

    csv.Sniffer is misled by titles, and by apostrophes in a cell.
    """
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines]

    def agreement(mark: str) -> tuple[int, int]:
        counts = [line.count(mark) for line in unquoted]
        return max(((counts.count(count), count) for count in counts if count), default=(0, 0))

    best = max(_SEPARATORS, key=agreement)
    found = sum(best in line for line in unquoted)
    return best if 2 * found > len(lines) or found == sum(len(line.split()) > 1 for line in lines) else " "


def _workbook_rows(data: bytes, path: Path) -> Iterable[tuple[int, list[str]]]:
    """Read the first visible sheet that has more than one column."""
    import openpyxl

    try:
        _check_size(sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()), path)
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs state them wrongly
                values = itertools.islice(sheet.values, _SHEET_ROWS)
                rows = [["" if cell is None else str(cell) for cell in row] for row in values]
                if sheet.sheet_state == "visible" and any(sum(map(bool, row)) > 1 for row in rows):
                    if len(book.sheetnames) > 1:
                        others = short_list(name for name in book.sheetnames if name != sheet.title)
                        tell(f"{path}: only the sheet {sheet.title} is read, not {others}.")
                    return enumerate(rows, start=1)
    except Exception as error:  # openpyxl lets out whatever its zip and XML parsers raise
        raise DataError(f"{path} is not a readable .xlsx workbook: {error}", fix=SAVE_AGAIN) from error
    return []
