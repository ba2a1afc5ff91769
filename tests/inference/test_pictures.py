"""`tfglow sample` and `tfglow interpolate`, and where commands write."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageSequence

from tests.inference.models import command, make_model, pixels, random_images, write_folder
from tfglow.checkpoints import read_model
from tfglow.checkpoints.arrays import checksum
from tfglow.errors import DataError, UsageError
from tfglow.images.pictures import grid


def test_a_grid_and_single_files_hold_the_same_samples(conditional_model, conditional, here):
    flags = ["--temperature", 0.5, "--seed", 3, "--class", 2]
    command(
        "sample", conditional_model, *flags, "-n", 6, "--columns", 3, "--zoom", 2, "--out", "new/grid.png"
    )
    command("sample", conditional_model, *flags, "-n", 4, "--batch_size", 1, "--out", "single")
    expected = conditional.sample(6, 0.5, 2, seed=3)
    assert_array_equal(pixels("new/grid.png"), grid(expected, 3).repeat(2, 0).repeat(2, 1))
    assert_array_equal([pixels(path) for path in sorted((here / "single").iterdir())], expected[:4])


def test_the_command_samples_in_bfloat16_when_asked(model, glow, here):
    command("sample", model, "-n", 40, "--precision", "bfloat16", "--out", "grid.png")
    assert_array_equal(pixels("grid.png"), grid(glow.sample(40, precision="bfloat16")))


def test_a_strip_passes_through_each_picture(model, glow, here):
    images = random_images(3)
    write_folder(here, images)
    command("interpolate", model, "2.png", "0.png", "1.png", "--steps", 2, "--out", "strip.png")
    frames = np.stack(np.split(pixels("strip.png"), 7, axis=1))
    assert_array_equal(frames[::3], images[[2, 0, 1]])
    assert np.abs(frames.astype(int) - glow.interpolate(images[[2, 0, 1]], 2)).max() <= 1


def test_a_grey_oblong_model_makes_a_gif_that_loops(here):
    images = random_images(2, (4, 8, 1))
    model = make_model("grey", image_size="4x8", channels=1)
    command("interpolate", model, write_folder(here / "in", images), "--steps", 3, "--loop", "--out", "a.gif")
    with Image.open("a.gif") as gif:
        frames = [np.asarray(frame.convert("L")) for frame in ImageSequence.Iterator(gif)]
    assert len(frames) == 9
    assert_array_equal(frames[::4], images[[0, 1, 0], ..., 0])


@pytest.mark.quick
@pytest.mark.parametrize(
    "words",
    [
        "sample MODEL --out mine.png",
        "sample MODEL --out .",
        "encode MODEL mine.png --out mine.png",
        "decode MODEL z.npz --out mine.png",
        "interpolate MODEL mine.png mine.png --out mine.png",
        "attributes MODEL --labels --out mine.png",
        "manipulate MODEL mine.png --attributes a.npz --set a=1 --out .",
        "score MODEL mine.png --out mine.png",
        "score MODEL mine.png --out new.csv --histogram mine.png",
        "classify MODEL mine.png --out mine.png",
        "restore MODEL ../other/a.png --noise 5 --out .",
        "score MODEL ../other/a.png --out new.csv --maps .",
        "export MODEL mine.png",
        "export MODEL . --format savedmodel",
        "export MODEL . --format openai",
    ],
)
def test_no_command_replaces_a_file_unasked(words, model, here):
    (here / "mine.png").write_text("mine")
    with pytest.raises(UsageError, match="--overwrite"):
        command(*(model if word == "MODEL" else word for word in words.split()))
    assert [(path.name, path.read_text()) for path in here.iterdir()] == [("mine.png", "mine")]


@pytest.mark.quick
def test_save_replaces_even_an_earlier_export_only_when_asked(glow, conditional, here):
    glow.save("model")
    with pytest.raises(UsageError, match="overwrite=True"):
        conditional.save("model")
    assert checksum(read_model("model").weights) == glow.fingerprint()
    conditional.save("model", overwrite=True)
    assert checksum(read_model("model").weights) == conditional.fingerprint()


def test_overwrite_replaces_only_what_it_writes(model, here):
    for name in ("000000.png", "mine.png"):
        (here / name).write_text("mine")
    command("sample", model, "-n", 1, "--out", ".", "--overwrite")
    assert pixels("000000.png").shape == (8, 8, 3) and (here / "mine.png").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sample -n 0 --out a.png", "not a whole number from 1 to 10,000,000"),
        ("sample --temperature nan --out a.png", "not a finite number"),
        ("sample --label 1 --out a.png", "has no classes"),
        ("sample -n 9999999 --out a.png", "Give a folder"),
        ("sample -n 10000000000 --out a", "from 1 to 10,000,000"),
        ("sample --zoom 100000 --out a", "from 1 to 1,024"),
        ("sample --columns 10000000000 --out a.png", "from 1 to 1,000,000"),
        ("sample -n 9000 --columns 9000 --out a.jpg", "a JPEG cannot hold 8 by 72,000"),
        ("encode 0.png --batch_size 10000000000 --out a.npz", "from 1 to 1,000,000"),
        ("interpolate 0.png 0.png --steps 10000000000 --out a", "from 0 to 100,000"),
        ("manipulate 0.png --attributes a.npz --set a=1 --steps 10000000000 --out a", "from 1 to 100,000"),
        ("score 0.png --draws 10000000000 --out a.csv", "from 1 to 100,000"),
        ("evaluate --draws 10000000000", "from 1 to 100,000"),
        ("attributes --labels --n_y 10000000000 --out a.npz", "from 2 to 1,000,000"),
        ("sample --out a.mp4", "End it in .png"),
        ("sample --out 0.png/a.png", "not a writable folder"),
        ("interpolate 0.png --out a.png", "the only picture"),
        ("interpolate 0.png 1.png --out a.png", "1.png does not exist"),
        ("interpolate 0.png 0.png --label 1 --out a.png", "has no classes"),
        ("interpolate 0.png 0.png 0.png --label 1 --label 2 --out a.png", "2 classes for 3 pictures"),
        ("manipulate 0.png --attributes a.npz --set smile --out a.png", "NAME=STRENGTH"),
        ("attributes --with 0.png --out a.npz", "Add --without"),
        ("score 0.png --out a.csv --histogram a.txt", "cannot hold the chart"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(words, message, model, here):
    write_folder(here, random_images(1))
    name, *rest = words.split()
    with pytest.raises((UsageError, DataError), match=message):
        command(name, model, *rest)
    assert [path.name for path in here.iterdir()] == ["0.png"]


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ("sample -n 1 --columns 2 --seed 1 --temperature 0 --out a", "--columns --seed"),
        ("sample -n 1 --batch_size 2 --out a.png", "--batch_size"),
        ("sample -n 3 --columns 2 --out a.gif", "--columns"),
        ("sample -n 4 --columns 2 --seed 1 --out a.gif", ""),
        ("interpolate 0.png 1.png --fps 5 --out a.png", "--fps"),
        ("interpolate 0.png 1.png --fps 60 --out a.gif", "--fps"),
        ("decode z.npy --any_model --out a.png", "--any_model"),
        ("attributes --with 0.png --without 1.png --split validation --out a.npz", "--split"),
        ("attributes --labels --split validation --fit pad -n 999 --out a.npz", "--fit -n"),
        ("attributes --labels -n 40 --without 1.png --column c --out a.npz", "--without --column"),
    ],
)
def test_a_flag_without_effect_is_named(words, flags, model, here, capsys):
    write_folder(here, random_images(2))
    np.save("z.npy", np.zeros((1, 192), np.float32))
    name, *rest = words.split()
    command(name, model, *rest)
    assert re.findall(r"warning: (\S+) .*has no effect", capsys.readouterr().err) == flags.split()


@pytest.mark.parametrize(("channels", "shown"), [(2, 1), (5, 3)])
def test_a_model_that_is_neither_grey_nor_rgb_says_what_pictures_cannot_hold(channels, shown, here, capsys):
    model = make_model("odd", channels=channels)
    command("sample", model, "-n", 4, "--out", "a.png")
    assert f"pictures show only {shown} of the {channels} channels" in capsys.readouterr().err
    assert pixels("a.png").shape == (16, 16, shown)
    for name in ("encode", "score", "interpolate"):
        with pytest.raises(DataError, match=f"takes {channels} channels"):
            command(name, model, "a.png", "a.png", "--out", "out")
    assert not (here / "out").exists()
