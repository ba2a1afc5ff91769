"""`--augment`, and the look at the data that the auto preset takes."""

import numpy as np
import pytest

from tfglow.config.settings import Settings
from tfglow.data_loaders import open_data
from tfglow.data_loaders.loading import own_shape
from tfglow.errors import DataError, UsageError
from tfglow.images.pictures import write_picture
from tfglow.system.communicator import SingleProcess

pytestmark = pytest.mark.quick


def settings(**values):
    return Settings.from_json({"n_levels": 1} | values)


def ramp(height, width):
    """A picture whose every pixel holds its own row and column."""
    return np.stack([*np.indices((height, width)), np.zeros((height, width))], axis=-1).astype(np.uint8)


def test_flips_and_turns_depend_on_the_position_alone_and_spare_validation():
    plain = open_data(settings(problem="synthetic", image_size=8))
    turned = open_data(settings(problem="synthetic", image_size=8, augment="rotate90, flip"))
    before, after = plain.train_batch(range(100)), turned.train_batch(range(100))
    kinds = set()
    for old, new in zip(before.images, after.images, strict=True):
        eight = [np.rot90(each, turns) for each in (old, old[:, ::-1]) for turns in range(4)]
        kinds.add([np.array_equal(each, new) for each in eight].index(True))
    assert len(kinds) == 8 and np.array_equal(before.noise, after.noise)
    assert np.array_equal(turned.train_batch(range(37, 60)).images, after.images[37:60])
    assert np.array_equal(turned.validation_batch(range(9)).images, plain.validation_batch(range(9)).images)


@pytest.mark.parametrize("kind", ["folder", "array"])
def test_patches_are_cut_at_the_pictures_own_scale(tmp_path, kind, capsys):
    for number in range(10):
        write_picture(tmp_path / "folder" / f"{number}.png", ramp(12, 20 if number else 7))
    np.save(tmp_path / "array.npy", [ramp(12, 20)] * 10)
    source = str(tmp_path / ("array.npy" if kind == "array" else "folder"))
    data = open_data(settings(problem="custom", data_dir=source, image_size=8, augment="crop"))
    images = data.train_batch(range(2000)).images  # all are one picture, whose last 8 columns validate
    assert np.array_equal(images - images[:, :1, :1], [ramp(8, 8)] * 2000)
    assert {tuple(image[0, 0, :2]) for image in images} == set(np.ndindex(5, 5))
    assert np.array_equal(data.train_batch(range(500, 520)).images, images[500:520])
    assert ("0.png: at 12x7 it is smaller than a patch" in capsys.readouterr().err) == (kind == "folder")
    with pytest.raises(DataError, match="smaller --image_size"):
        open_data(settings(problem="custom", data_dir=source, image_size=16, augment="crop"))


def test_an_augmentation_that_cannot_work_is_named(capsys):
    with pytest.raises(UsageError, match="Did you mean flip"):
        settings(augment="flips")
    with pytest.raises(UsageError, match="square"):
        settings(augment="rotate90", image_size="8x16")
    with pytest.raises(UsageError, match="--image_size"):
        open_data(settings(problem="custom", augment="crop"))
    open_data(settings(problem="synthetic", augment="crop"))
    assert "crop has no effect" in capsys.readouterr().err


def test_one_coloured_picture_makes_the_set_colour(tmp_path):
    for number in range(99):
        write_picture(tmp_path / f"{number:02d}.png", np.full((10 + number % 3, 20, 3), number, np.uint8))
    (tmp_path / "broken.png").write_bytes(b"no picture")
    folder = settings(problem="custom", data_dir=str(tmp_path))
    assert own_shape(folder, SingleProcess()) == (11, 20, 1)
    write_picture(tmp_path / "97.png", ramp(11, 20))
    assert own_shape(folder, SingleProcess()) == (11, 20, 3)
