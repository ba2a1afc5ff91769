import random
import unicodedata
from contextlib import suppress

import openpyxl
import pytest

from tests.data_loaders.helpers import refusal
from tfglow.data_loaders.convert.file_names import match_files
from tfglow.data_loaders.convert.tables import read_table
from tfglow.errors import DataError

CLEAN = "file,class,smiling,glasses\na.jpg,cat,1,0\nb b.jpg,dog,0,1\ndé.png,cat,1,1\n"
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
BODY = "".join(ROWS)
MEANING = {
    "a.jpg": ("cat", [False, True]),
    "b b.jpg": ("dog", [True, False]),
    "dé.png": ("cat", [True, True]),
}


def each_line(change):
    return "".join(f"{change(line)}\n" for line in CLEAN.splitlines())


SAVED = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "western": CLEAN.replace(",", ";").encode("cp1252"),
    "split accents": unicodedata.normalize("NFD", CLEAN),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Pets of 2024, like a.jpg,,,\n,,,\n" + CLEAN,
    "remarks": "# Exported: 2018-04-05\n# Source: a, b, c and d\n" + CLEAN,
    "titles with commas": "By Ann, Bob\nParis, France\nMay 3, 2024\n" + CLEAN.replace(",", ";"),
    "savetxt": "# " + CLEAN.replace("file", "photo"),
    "two headers": "Details,,Values,\n" + CLEAN,
    "units": HEADER + ",,-,-\n" + BODY,
    "totals": CLEAN + "Total,,2,2\n,,,\n\n  \n",
    "joined": CLEAN + CLEAN,
    "fence": f"```csv\n{CLEAN}```\n",
    "quoted": each_line(lambda line: ", ".join(f'"{cell}"' for cell in line.split(","))),
    "reversed": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "trailing": each_line(lambda line: f"{line},"),
    "pandas": f",{HEADER}" + "".join(f"{number},{row}" for number, row in enumerate(ROWS)),
    "capitals": HEADER.upper() + BODY.replace("1", "TRUE").replace("0", "FALSE"),
    "decimals": CLEAN.replace(",", ";").replace("0", "0.0E+00").replace("1", "1,0"),
    "typed": CLEAN.replace("a.jpg,cat,1", "a.jpg, Cat. ,\N{FULLWIDTH DIGIT ONE}").replace("b b", "b\xa0b"),
}


def table_of(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / "t.csv")


def meaning(table):
    (classes, labels), (_, answers) = table.classes(), table.attributes()
    return {file: (classes[labels[row]], answers[row].tolist()) for row, file in enumerate(table.files)}


@pytest.mark.quick
@pytest.mark.parametrize("way", SAVED)
def test_a_table_means_the_same_however_it_was_saved(tmp_path, way):
    assert meaning(table_of(tmp_path, SAVED[way])) == MEANING


@pytest.mark.quick
def test_an_assumed_encoding_is_named(tmp_path, capsys):
    table_of(tmp_path, CLEAN.encode("utf-16"))
    assert capsys.readouterr().err == ""
    table_of(tmp_path, CLEAN.replace("dé", "кошка").encode("cp1251"))
    assert "is not UTF-8: reading it as windows-1252" in capsys.readouterr().err


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SAVED["title"], "line 1 (Pets of 2024"),
        (SAVED["units"], "line 2 (- -)"),
        (SAVED["totals"], "line 5 (Total"),
        (SAVED["joined"], "line 5 (file class"),
        (SAVED["pandas"], "column 1 has no name"),
        (SAVED["typed"], "taking the class 'Cat.' as 'cat'"),
        (CLEAN, "the class is in the column class, not in smiling, glasses"),
        ("file,class,ok,tick\na.jpg,0,ja,x\nb.jpg,1,nein,\n", "line 2 (a.jpg), column tick: 'x' is not"),
        ("file,class,n\na.jpg,0,1\nb.jpg,1,0\nc.jpg,1,11\n", "line 4 (c.jpg), column n: '11' is not"),
        ("file,class,ok\na.jpg,2019,1\nb.jpg,2020,0\n", "2,019 of the 2,021 classes are empty"),
        ("file,class,ok\na.jpg,A,1\nb.jpg,a,0\n", "A and a are two classes"),
        ('{"labels": [["a.png", 1]], "cameras": []}', "only labels is read, not cameras"),
    ],
)  # fmt: skip
def test_what_is_not_used_is_named(tmp_path, capsys, text, words):
    meaning(table_of(tmp_path, text))
    assert words in capsys.readouterr().err


@pytest.mark.quick
def test_yes_and_no_in_german_and_french(tmp_path):
    names, answers = table_of(tmp_path, "file,de,fr\na.jpg,Ja,non\nb.jpg,nein,oui\n").attributes()
    assert (names, answers.tolist()) == (["de", "fr"], [[True, False], [False, True]])


@pytest.mark.quick
def test_a_row_that_names_a_picture_is_no_total(tmp_path):
    (tmp_path / "t.csv").write_text("class,id\nsum,apple\nb,sum\nc,total\n,Totals\n")
    table = read_table(tmp_path / "t.csv", ["apple.png", "x/sum.png", "total.png"])
    assert (table.files, table.classes()[0]) == (["apple", "sum", "total"], ["b", "c", "sum"])


def test_a_workbook_is_read(tmp_path, capsys):
    book = openpyxl.Workbook()
    book.active.append(["About these pictures"])
    sheet = book.create_sheet()
    for row in (
        ["file", "class", "smiling", "glasses"],
        *([f, c, a[1], int(a[0])] for f, (c, a) in MEANING.items()),
    ):
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    assert meaning(read_table(tmp_path / "t.xlsx")) == MEANING
    assert "only the sheet Sheet1 is read, not Sheet" in capsys.readouterr().err


@pytest.mark.quick
@pytest.mark.parametrize(
    "text",
    [
        "2\r\n5_o_Clock_Shadow Young \r\n000001.jpg -1  1\r\n000002.jpg  1 -1\r\n",
        "image_id,5_o_Clock_Shadow,Young\n000001.jpg,-1,1\n000002.jpg,1,-1\n",
    ],
)
def test_both_forms_of_celebas_attributes(tmp_path, text):
    table = table_of(tmp_path, text)
    names, answers = table.attributes()
    assert (table.files, names) == (["000001.jpg", "000002.jpg"], ["5_o_Clock_Shadow", "Young"])
    assert answers.tolist() == [[False, True], [True, False]]
    assert table.attributes(["5 o clock shadow"])[1].tolist() == [[False], [True]]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "names", "labels"),
    [
        ("a.jpg 3\nb.jpg 0\n", ["0", "1", "2", "3"], [3, 0]),
        ("id,label\n17,b10\n18,b9\n", ["b9", "b10"], [1, 0]),
        ("file,sign\n1.png,-\n2.png,+\n", ["+", "-"], [1, 0]),
        ("file,sign\n1.png,1\n2.png,-1\n", ["-1", "1"], [1, 0]),
        ('{"labels": [["0/a.png", 1], ["0/b.png", 0]]}', ["0", "1"], [1, 0]),
        ("file,letter\n1.png,a\n2.png,A\n", ["A", "a"], [1, 0]),
    ],
)
def test_classes_by_number_or_by_name(tmp_path, text, names, labels):
    found = table_of(tmp_path, text).classes()
    assert (found[0], found[1].tolist()) == (names, labels)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ('{"labels": [["a.png", 0],]}', "not valid JSON"),
        ('{"labels": {"a.png": 0}}', "is not JSON like"),
        (CLEAN.replace("dog,0", "dog,"), "line 3 (b b.jpg), column smiling: an empty cell"),
        (CLEAN.replace("dog,0", "dog,maybe"), "line 3 (b b.jpg), column smiling: 'maybe'"),
        (CLEAN.replace("dog", "#N/A"), "line 3 (b b.jpg), column class: '#N/A'"),
        (CLEAN.replace("dog", "-1").replace("cat", "0"), "line 3 (b b.jpg), column class: '-1'"),
        (CLEAN.replace("dog", "dog,wolf"), "line 3: it has more cells"),
        (CLEAN.replace("dog", '"dog'), "line 3: a quotation mark is never closed"),
        (CLEAN.replace("b b.jpg", ""), "line 3: it has no file name"),
        (CLEAN + "a.jpg,dog,1,0\n", "lines 2 and 5"),
        (CLEAN.replace("cat,1,1", "cat,-1,1"), "also has -1"),
        (CLEAN.encode("utf-16")[:-1], "cannot be read as text"),
    ],
)
def test_what_is_unclear_is_refused_by_line(tmp_path, content, message):
    assert message in refusal(lambda: meaning(table_of(tmp_path, content)))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("pictures", "listed", "rows"),
    [
        (["/home/x/cats/1.jpg", "/home/x/dogs/1.jpg"], ["dogs\\1.jpg", "./cats/1.jpg"], [1, 0]),
        (["a.jpg", "A.jpg", "b.PNG", "000007.png"], ["A.jpg", "a.jpg", "B.jpg", "7"], [1, 0, 2, 3]),
        (["new/e\u0301.png"], ["C:\\old\\é.png"], [0]),
        (["cats/1.jpg", "dogs/1.jpg"], ["1.jpg"], [-1, -1]),
        (["cats/2.jpg", "dogs/1.jpg"], ["cats/1.jpg", "cats/2.jpg"], [1, -1]),
    ],
)
def test_rows_find_their_pictures_and_no_others(pictures, listed, rows):
    assert match_files(pictures, listed) == rows


def test_each_row_of_a_cut_or_repeated_table_is_true_or_refused(tmp_path):
    chance, read = random.Random(0), 0
    for _ in range(300):
        lines = [HEADER, *chance.choices([*ROWS, HEADER, "\n", "Total,,2,2\n"], k=5)]
        text = "".join(lines)[: chance.choice([None, -chance.randint(1, 12)])]
        with suppress(DataError):
            table = table_of(tmp_path, text)
            (classes, labels), answers = table.classes(), table.attributes(["glasses", "smiling"])[1]
            found = {f: (classes[labels[row]], answers[row].tolist()) for row, f in enumerate(table.files)}
            assert set(found) == {file for file in MEANING if file in text}
            assert all(found[file] == MEANING[file] for file in found)
            read += 1
    assert 100 < read < 300


def test_fuzzed_tables_are_read_or_refused_cleanly(tmp_path):
    chance, read = random.Random(0), 0
    samples = [text if isinstance(text, bytes) else text.encode() for text in SAVED.values()]
    pieces = [
        b"",
        b'"',
        b",",
        b";",
        b"\n",
        b"\r",
        b"\t",
        b" ",
        b"\0",
        b"\xff",
        b"1e999",
        b"-1",
        b"x.jpg",
        b"PK\3\4",
    ]
    for _ in range(600):
        data = bytearray(chance.choice(samples))
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(data) + 1)
            data[at : at + chance.choice([0, 1, 5, 40])] = chance.choice(pieces)
        try:
            table = table_of(tmp_path, bytes(data))
            assert len(meaning(table)) == len(table.files) and table.rows_of(MEANING).max() < len(table.files)
            read += 1
        except DataError as error:
            assert "t.csv" in str(error)
    assert 30 < read < 570
