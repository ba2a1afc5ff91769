"""A picture of another size than the model's is taken whole, and comes back at its own size."""

import csv
import itertools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tfglow
from tests.inference.models import command, make_model, pixels, random_images, write_folder
from tests.support import GOLDEN
from tfglow.errors import DataError, UsageError
from tfglow.inference import framing

WIDE = random_images(1, (8, 20, 3), low=100, high=156)[0]


@pytest.fixture(scope="module")
def patch_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("patches") / "model", augment="crop")


def column(path, name):
    return [float(row[name]) for row in csv.DictReader(Path(path).read_text().splitlines())]


@pytest.mark.quick
def test_the_windows_answer_for_each_pixel_once_and_the_centre_is_one_of_them():
    for size in itertools.product([4, 5, 9, 12, 13], [6, 7, 18, 31]):
        places, counts = np.arange(size[0] * size[1]).reshape(size), np.zeros(size)
        windows = list(framing.windows(size, (4, 6), "cover"))
        for window in windows:
            assert places[window.seen].shape == (4, 6)
            assert_array_equal(places[window.seen][window.own_in_view], places[window.own])
            counts[window.own] += 1
        top, left = (size[0] - 4) // 2, (size[1] - 6) // 2
        assert (counts == 1).all() and np.s_[top : top + 4, left : left + 6] in [each.own for each in windows]


@pytest.mark.quick
@pytest.mark.parametrize("fit", ["cover", "pad", "tile"])
@pytest.mark.parametrize("size", [(32, 64), (50, 21), (5, 7)])
def test_a_frame_returns_to_its_pictures_size_and_place(fit, size):
    ramp = np.add.outer(np.linspace(0, 1, size[0]), np.linspace(0, 1, size[1])).astype(np.float32)
    back = framing.at_own_size(framing.frame_of(ramp[..., None], (16, 16, 1), fit)[..., 0], size, fit)
    assert back.shape == size and np.median(np.abs(back - ramp)) < 0.05


def test_a_model_of_patches_scores_all_the_tiles(patch_model, here):
    glow = tfglow.load(patch_model)
    expected = glow.bits_per_dim([WIDE[:, left : left + 8] for left in (0, 8, 12)]).mean()
    write_folder(here / "in", [WIDE, WIDE[:4, :4]])
    command("score", patch_model, "in", "--out", "scores.csv")
    enlarged = glow.bits_per_dim(WIDE[None, :4, :4].repeat(2, 1).repeat(2, 2))[0]
    assert_allclose(column("scores.csv", "bits_per_dim"), [expected, enlarged], rtol=1e-5)
    assert_allclose(glow.score(glow.read_pictures("in/0.png")).bits_per_dim, [expected], rtol=1e-5)


def test_what_lies_beside_the_centre_is_scored_and_mapped(model, glow, here):
    spoiled = WIDE.copy()
    spoiled[2:6, :3] = 255
    write_folder(here / "in", [each.repeat(2, 0).repeat(2, 1) for each in (WIDE, spoiled)])
    command("score", model, "in", "--out", "whole.csv", "--maps", "maps")
    views = glow.bits_per_dim([WIDE[:, left : left + 8] for left in (0, 6, 12)])
    clean, marked = column("whole.csv", "bits_per_dim")
    assert clean == pytest.approx(np.average(views, weights=[6, 8, 6]), rel=1e-5) and marked > clean
    maps = np.load("maps/0.npy"), np.load("maps/1.npy")
    assert maps[0].shape == (16, 40) and maps[0].min() > 0
    assert np.abs(maps[1] - maps[0])[:, :6].mean() > 0.1
    assert_allclose(maps[1][:, 14:], maps[0][:, 14:], rtol=1e-4)

    command("score", model, "in", "--out", "centre.csv", "--maps", "same", "--fit", "crop")
    assert_allclose(column("centre.csv", "bits_per_dim"), [views[1]] * 2, rtol=1e-5)
    assert_allclose(np.load("same/1.npy"), maps[1], rtol=1e-4)


def test_classify_weighs_all_the_tiles(conditional):
    tiles = [WIDE[:, left : left + 8] for left in (0, 8, 12)]
    product = conditional.classify(tiles).astype(float).prod(axis=0)
    assert_allclose(conditional.classify(WIDE[None])[0], product / product.sum(), atol=1e-3)


@pytest.mark.parametrize("size", [(20, 50), (6, 5)])
def test_restore_keeps_the_size_and_the_pixels_outside_the_mask(model, here, size):
    [picture], hole = random_images(1, (*size, 3), low=100, high=156), np.zeros(size, bool)
    hole[1:4, :2] = True
    write_folder(here, [picture, np.uint8(hole[..., None])], ["part.png", "mask.png"])
    command("restore", model, "part.png", "--mask", "mask.png", "--steps", 4, "--out", "filled")
    assert_array_equal((pixels("filled/part.png") != picture).any(axis=2), hole)
    command("restore", model, "part.png", "--noise", 60, "--steps", 4, "--out", "denoised")
    assert pixels("denoised/part.png").shape == picture.shape
    with pytest.raises(DataError, match="has not converged"):
        command("restore", model, "part.png", "--noise", 1, "--steps", 4, "--out", "unfinished")


def test_encode_refuses_what_it_would_have_to_change_until_it_is_asked(model, here, capsys):
    write_folder(here / "in", [WIDE[:, :8], WIDE])
    with pytest.raises(UsageError, match=r"in/1.png is 8x20, and the model takes 8x8\n.*--fit crop"):
        command("encode", model, "in", "--out", "z.npz")
    with pytest.raises(UsageError, match="is in colour, and the model is grey"):
        command("encode", make_model("grey", channels=1), "in/0.png", "--out", "z.npz")
    command("encode", model, "in", "--fit", "crop", "--out", "z.npz")
    assert "1 of the pictures cropped about the centre" in capsys.readouterr().err
    command("decode", model, "z.npz", "--out", "out")
    assert_array_equal(pixels("out/1.png"), WIDE[:, 6:14])


def test_a_model_of_patches_encodes_pictures_of_any_size_exactly(patch_model, here):
    pictures = [WIDE, random_images(1, (19, 9, 3))[0], WIDE[:, :8]]
    command("encode", patch_model, write_folder(here / "in", pictures), "--out", "z.npz", "--batch_size", 4)
    command("decode", patch_model, "z.npz", "--out", "out", "--batch_size", 4)
    for index, picture in enumerate(pictures):
        assert_array_equal(pixels(f"out/{index}.png"), picture, strict=True)
    with pytest.raises(UsageError, match="differ in size"):
        command("decode", patch_model, "z.npz", "--out", "grid.png")
    stored = dict(np.load("z.npz"))
    np.savez("cut.npz", **stored | {"z": stored["z"][1:]})
    with pytest.raises(DataError, match=r"z has 9 rows, and .* have 10 tiles"):
        command("decode", patch_model, "cut.npz", "--out", "cut")


def test_version_2_files_still_work(here):
    """The latents are of two pictures side by side. The direction leads from one to the other, as class 2."""
    case, formats = GOLDEN / "conditional", Path(__file__).parent / "formats"
    images = np.load(case / "expected.npz")["x"]
    command("decode", case, formats / "latents-v2.npz", "--out", "both.png")
    assert_array_equal(pixels("both.png"), np.hstack(images[:2]))
    edited = tfglow.load(case).manipulate(images[:1], formats / "attributes-v2.npz", {"second": 1})
    assert_array_equal(edited, images[1:2])
