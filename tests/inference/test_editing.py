"""`tfglow attributes` and `tfglow manipulate`."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tfglow
from tests.data_loaders.shards import write_split
from tests.inference.models import command, make_model, pixels, random_images, write_folder
from tests.support import GOLDEN
from tfglow.errors import DataError, UsageError
from tfglow.images.pictures import grid
from tfglow.inference import Attributes

IMAGES = np.concatenate([random_images(4, low=40, high=80), random_images(3, low=140, high=180)])
LIGHT = np.arange(7) >= 4
ODD = np.arange(7) % 2 == 1


@pytest.fixture(scope="module")
def expected(glow):
    return glow.attributes(IMAGES, {"light": LIGHT, "odd": ODD})


def found(model, *flags):
    command("attributes", model, *flags, "--out", "a.npz", "--overwrite", "--batch_size", 3)
    attributes = Attributes.load("a.npz")
    return dict(zip(attributes.names, attributes.directions, strict=True))


def test_from_two_folders(model, expected, here, capsys):
    write_folder(here / "light", IMAGES[LIGHT])
    write_folder(here / "dark", IMAGES[~LIGHT])
    directions = found(model, "--with", "light", "--without", "dark", "--json")
    assert_allclose(directions["light"], expected.directions[0], atol=1e-5)
    length = pytest.approx(np.linalg.norm(expected.directions[0]), rel=1e-4)
    printed = json.loads(capsys.readouterr().out)
    assert printed == {"attributes": [{"name": "light", "with": 3, "without": 4, "length": length}]}


def test_from_a_table_in_any_order(model, expected, here, capsys):
    write_folder(here / "in", [*IMAGES, IMAGES[0]])  # the last is not in the table
    rows = [f"{i}.png;{2 * LIGHT[i] - 1};1;{'odd' if ODD[i] else 'even'}" for i in reversed(range(7))]
    rows.append("gone.png;1;1;odd")
    (here / "table.csv").write_text("\r\n".join(["file;light;all;kind", *rows]), encoding="utf-8-sig")

    directions = found(model, "--table", "table.csv", "--pictures", "in")
    messages = capsys.readouterr().err
    assert list(directions) == ["light"] and "none does: all" in messages
    assert "no row for them: in/7.png" in messages and "have no picture: gone.png" in messages
    assert_allclose(directions["light"], expected.directions[0], atol=1e-5)

    directions = found(model, "--table", "table.csv", "--column", "kind", "--only", "odd")
    assert list(directions) == ["odd"]
    assert_allclose(directions["odd"], expected.directions[1], atol=1e-5)


def test_from_the_labels_and_attr_of_shards(model, expected, here):
    attr = [[int(light), int(odd), *[0] * 38] for light, odd in zip(LIGHT, ODD, strict=True)]
    write_split(here / "data", "train", IMAGES, 2, labels=LIGHT, attributes=attr)
    write_split(here / "data", "validation", IMAGES)

    by_attr = found(model, "--attr", "--problem", "celeba", "--data_dir", "data")
    assert list(by_attr) == ["5_o_Clock_Shadow", "Arched_Eyebrows"]
    assert_allclose(list(by_attr.values()), expected.directions, atol=1e-5)

    by_label = found(model, "--labels", "--problem", "custom", "--data_dir", "data", "--n_y", 2)
    assert_allclose([by_label["1"], -by_label["0"]], [expected.directions[0]] * 2, atol=1e-5)

    with pytest.raises(DataError, match="no attr"):
        found(model, "--attr", "--problem", "celeba", "--data_dir", "data", "--split", "validation")


def test_edits_as_a_grid_of_steps_and_as_files(model, glow, expected, here):
    expected.save("a.npz")
    dark = IMAGES[:2]
    write_folder(here / "in", dark)
    flags = [model, "in", "--attributes", "a.npz", "--set", "light=1", "--set", "odd=-1"]
    command("manipulate", *flags, "--steps", 2, "--out", "grid.png")
    command("manipulate", *flags, "--out", "out")

    steps = [glow.manipulate(dark, expected, {"light": share, "odd": -share}) for share in (0, 0.5, 1)]
    assert_allclose(pixels("grid.png"), grid(np.concatenate(np.stack(steps, axis=1)), 3), atol=1)
    assert_array_equal(pixels("grid.png")[:, :8], grid(dark, 1))
    assert_allclose([pixels("out/0.png"), pixels("out/1.png")], steps[2], atol=1)


def test_directions_of_another_model_or_of_one_name_are_refused(model, expected, here):
    expected.save("a.npz")
    write_folder(here / "in", IMAGES[:1])
    flags = ["in", "--attributes", "a.npz", "--set", "light=1", "--out", "a.png"]
    with pytest.raises(DataError, match="npz belongs to another model"):
        command("manipulate", make_model("other", seed=1), *flags)
    with pytest.raises(UsageError, match="two attributes are named light"):
        command("manipulate", model, *flags, "--attributes", "a.npz")


def test_a_version_1_file_still_turns_one_picture_into_another():
    """Its one direction was made from just these two."""
    case = GOLDEN / "conditional"
    images = np.load(case / "expected.npz")["x"]
    attributes = Path(__file__).parent / "formats" / "attributes-v1.npz"
    assert_array_equal(tfglow.load(case).manipulate(images[:1], attributes, {"second": 1}), images[1:2])
