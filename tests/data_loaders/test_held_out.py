"""What is called validation was never trained on, nor was its twin, and a test set stays apart."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.data_loaders.helpers import convert, custom, opened, refusal, whole
from tests.data_loaders.originals import write_mnist
from tests.data_loaders.shards import numbered_images, numbers_of, write_split
from tfglow.config.settings import Settings
from tfglow.data_loaders import held_out, open_data, open_split
from tfglow.data_loaders.dataset import Dataset
from tfglow.data_loaders.in_memory import ArrayData
from tfglow.data_loaders.loading import open_source
from tfglow.data_loaders.splits import ArraySplit
from tfglow.engine.runtime import cache_dir
from tfglow.images.pictures import write_picture
from tfglow.system.communicator import SingleProcess

pytestmark = pytest.mark.quick
IMAGES = numbered_images(300)


def write(folder, numbers):
    for number in numbers:
        write_picture(Path(folder, f"{number:03d}.png"), IMAGES[number])
    return Path(folder)


def settings(data_dir, **flags):
    usual = dict(problem="custom", data_dir=str(data_dir), image_size=8, channels=3, n_levels=1)
    return Settings.from_json(usual | flags)


def numbers(data, split):
    return sorted(numbers_of(whole(data, split).images))


def evaluated(trained, fingerprint, split=None, data_dir=None):
    """The true name of the split that `evaluate` measures, and its images' numbers."""
    wanted = settings(data_dir) if data_dir else trained
    data, name = open_split(wanted, SingleProcess(), split, trained=trained, trained_on=fingerprint)
    return name, numbers(data, name)


def in_memory(train, validation=None, trained_on=None, **flags):
    splits = [
        None if each is None else ArraySplit("a", each, np.zeros(len(each), int))
        for each in (train, validation)
    ]
    wanted = settings("", **flags)
    return Dataset(ArrayData(*splits).open(wanted, SingleProcess(), None, trained_on), wanted)


def test_keys_never_change():
    assert held_out.key_of(np.arange(12, dtype=np.uint8).reshape(2, 2, 3)) == 0.7411322967284766


def test_a_picture_keeps_its_side_whatever_happens_to_the_folder():
    held = set(numbers(open_data(settings(write("a", range(200)))), "validation"))
    assert 10 < len(held) < 30
    Path("a/000.png").unlink()
    write("a/new", range(200, 300))
    for path in Path("a").glob("1*.png"):
        Image.open(path).save(path.with_name(f"renamed {path.stem}.bmp"))
        path.unlink()
    shutil.move("a", "b")
    now = set(numbers(open_data(settings("b")), "validation"))
    assert now & set(range(200)) == held - {0} and now - held
    assert set(numbers(open_data(settings("b", augment="crop")), "validation")) == now


def test_a_large_jpeg_keeps_its_side_at_any_size():
    Path("a").mkdir()
    for number in range(30):
        picture = Image.new("L", (256, 256), 8 * number)
        picture.paste(Image.fromarray(IMAGES[number, ..., 0]))
        picture.save(f"a/{number}.jpg")
    small, large = (whole(open_data(settings("a", image_size=size)), "validation").images for size in (8, 64))
    assert len(small) > 1 and np.array_equal(small[:, -1, -1], large[:, -1, -1])


@pytest.mark.parametrize("form", ["folder", "npy", "shards", "array"])
def test_twins_stay_on_one_side_and_removing_images_moves_none(form):
    def sides(images, name):
        if form == "array":
            data = in_memory(images)
        elif form == "npy":
            np.save(f"{name}.npy", images)
            data = open_data(settings(f"{name}.npy"))
        else:
            if form == "shards":
                write_split(Path(name), "train", images)
            for place, image in enumerate(images if form == "folder" else ()):
                write_picture(f"{name}/{place}.png", image)
            data = open_data(settings(name))
        return numbers(data, "train"), numbers(data, "validation")

    train, held = sides(np.concatenate([IMAGES[:80], IMAGES[:80]]), "twice")
    assert held and not set(train) & set(held) and len(train + held) == 160
    assert set(sides(IMAGES[5:80], "fewer")[1]) == set(held) - set(range(5))


def test_a_twin_of_a_training_picture_does_not_validate(capsys):
    write("a/train", range(10)), write("a/val", range(8, 14)), write("a/test", [0, 13, 20])
    data = open_data(settings("a"))
    assert [numbers(data, split) for split in data.splits[:3]] == [[*range(1, 10)], [10, 11, 12], [0, 13, 20]]
    assert data.split_size("all") == 19 and "2 validation pictures have a twin" in capsys.readouterr().err
    assert numbers(in_memory(IMAGES[:10], IMAGES[8:14]), "validation") == [10, 11, 12, 13]


@pytest.mark.parametrize("count", [2, 3, 5, 8, 60])
def test_evaluation_never_validates_on_what_was_trained_on_as_pictures_are_removed(count):
    trained = settings(write("a", range(count)))
    first = open_data(trained)
    train, held = numbers(first, "train"), numbers(first, "validation")
    assert train and held
    if len(train) > 1:
        Path(f"a/{train[0]:03d}.png").unlink()
    assert evaluated(trained, first.fingerprint) == ("validation", held)
    for number in held:
        Path(f"a/{number:03d}.png").unlink()
    assert "may have been trained on" in refusal(evaluated, trained, first.fingerprint)
    assert open_data(trained, trained_on=first.fingerprint).n_validation == 0
    assert evaluated(trained, first.fingerprint, "all") == ("all", train[len(train) > 1 :])


def test_a_trained_picture_that_is_moved_into_val_does_not_validate():
    write("a/train", range(10)), write("a/val", range(10, 13))
    fingerprint = open_data(settings("a")).fingerprint
    shutil.move("a/train/003.png", "a/val")
    write("a/val", [13])
    assert evaluated(settings("a"), fingerprint) == ("validation", [10, 11, 12, 13])


def test_other_data_is_measured_whole_unless_it_has_splits():
    trained = settings(write("a", range(40)))
    first = open_data(trained)
    write("testset", range(100, 150)), write("split/train", range(50, 60)), write("split/val", [60, 61])
    convert("testset", Path("shards"))
    for place in ("testset", "shards"):
        assert evaluated(trained, first.fingerprint, data_dir=place) == ("all", [*range(100, 150)])
    assert evaluated(trained, first.fingerprint, data_dir="split") == ("validation", [60, 61])
    assert "has no split 'test'" in refusal(evaluated, trained, first.fingerprint, "test")
    shutil.move("a", "moved")
    assert evaluated(trained, first.fingerprint, data_dir="moved") == (
        "validation",
        numbers(first, "validation"),
    )


@pytest.mark.parametrize("good", ["train/good", "good", "."])
def test_a_test_folder_is_used_only_when_asked_for_and_then_whole(good):
    write(f"a/{good}", range(40)), write("a/test/good", range(40, 45)), write("a/test/crack", range(45, 60))
    trained = settings("a", n_test=2)
    data = open_data(trained)
    assert sorted(numbers(data, "train") + numbers(data, "validation")) == [*range(40)]
    assert sorted(numbers_of(data.calibration_batch(20).images)) == numbers(data, "validation")
    assert data.class_names == () and "20 test images are set aside" in data.describe()
    assert evaluated(trained, data.fingerprint, "test") == ("test", [*range(40, 60)])
    write("a/test/crack", [60])
    assert open_data(trained).fingerprint == data.fingerprint


def test_the_2018_flags_validate_on_the_test_set_under_its_name_and_nothing_is_chosen_by_it():
    write_mnist(Path("data/mnist"))
    as_in_2018, trained = opened("mnist", "--n_test", 4), Settings(problem="mnist")
    assert (as_in_2018.n_train, as_in_2018.validation_count) == (30, "4 of the 10 test images")
    assert np.array_equal(as_in_2018.calibration_batch(30).images, whole(as_in_2018).images)
    data, name = open_split(
        trained, SingleProcess(), None, trained=trained, trained_on=as_in_2018.fingerprint
    )
    assert (name, data.split_size(name)) == ("test", 10)
    for flags in (["--patience", 3], ["--calibrate"], ["--preset", "auto"]):
        choosing = opened("mnist", *flags)
        assert choosing.validation_name == "validation" and choosing.n_train + choosing.n_validation == 30
        assert np.array_equal(whole(choosing, "test").images, whole(data, "test").images)
    assert open_data(trained, trained_on=choosing.fingerprint).n_train == choosing.n_train < 30
    tuned = open_source(Settings(problem="mnist", patience=3), SingleProcess(), None, as_in_2018.fingerprint)
    assert tuned.validates_on_test  # or it would validate on what the first model was trained on


def test_the_pages_of_a_stack_stay_on_one_side():
    Path("a").mkdir()
    for first in range(0, 300, 10):
        tifffile.imwrite(f"a/{first}.tif", IMAGES[first : first + 10])
    held = numbers(open_data(settings("a")), "validation")
    assert held and len(held) == 10 * len({number // 10 for number in held})


def test_a_lone_stack_validates_on_its_end_beyond_a_gap():
    tifffile.imwrite("stack.tif", IMAGES[:100])
    data = open_data(settings("stack.tif"))
    assert (numbers(data, "train"), numbers(data, "validation")) == ([*range(85)], [*range(90, 100)])
    assert numbers(data, "all") == [*range(100)]


def coordinates(height, width, mark=0):
    return np.stack([*np.indices((height, width)), np.full((height, width), mark)], axis=-1).astype(np.uint8)


def pixels(images):
    return set(map(tuple, images.reshape(-1, 3).tolist()))


@pytest.mark.parametrize("form", ["folder", "array"])
def test_a_lone_picture_validates_on_a_strip_that_no_training_patch_touches(form):
    def open_one(picture):
        write_picture("a/only.png", picture)
        return in_memory(picture[None], augment="crop") if form == "array" else custom("a", *crop)

    crop, picture = ["--image_size", 8, "--augment", "crop"], coordinates(20, 100)
    data = open_one(picture)
    assert pixels(data.train_batch(range(20000)).images) == pixels(picture[:, :90])
    assert pixels(data.validation_batch(range(data.n_validation)).images) == pixels(picture[:, 90:])
    assert pixels(data.calibration_batch(50).images) <= pixels(picture[:, 90:])
    assert open_one(coordinates(12, 15)).n_validation == 0


def test_validation_patches_cover_their_pictures():
    pictures = [coordinates(20, 30, 1), coordinates(9, 8, 2), coordinates(16, 64, 3)]
    write_picture("a/train/a.png", coordinates(16, 16))
    for number, picture in enumerate(pictures):
        write_picture(f"a/val/{number}.png", picture)
    data = open_data(settings("a", augment="crop"))
    assert data.validation_count == "30 validation patches" and data.split_size("train") == 4
    assert pixels(data.validation_batch(range(30)).images) == set().union(*map(pixels, pictures))
    some = open_data(settings("a", augment="crop", n_test=10)).validation_batch(range(10)).images
    assert {1, 3} <= set(some[:, 0, 0, 2].tolist())


# The fingerprints and validation images that the program gave while it split by position.
BY_POSITION = {
    "folder": ("2fed399fbb1f495c3e48c9ff", [22, 24, 8, 19]),
    "crop": ("2fed399fbb1f495c3e48c9ff", [22, 24, 8, 19]),
    "mvtec": ("310f752f087c4cbcde783649", [31, 30, 32]),
    "stack": ("33a8d72cd2d21b7a933c521a", [2, 31, 17, 27]),
    "shards": ("464caa5103213b2d8e3b7618", [0, 10, 20, 30]),
    "array": ("d4a6cd369458aa26d14ee3b4", [0, 10, 20, 30]),
}


def earlier_data(form):
    if form == "shards":
        write_split(Path("a"), "train", IMAGES[:40])
    elif form == "mvtec":
        write("a/train/good", range(30)), write("a/test/good", [30]), write("a/test/cut", [31, 32])
    elif form == "stack":
        Path("a").mkdir()
        tifffile.imwrite("a/stack.tif", IMAGES[:40])
    else:
        write("a", range(40))
    return settings("a", augment="crop" if form == "crop" else "")


@pytest.mark.parametrize("form", BY_POSITION)
def test_a_run_that_was_split_by_position_keeps_its_split(form):
    fingerprint, held = BY_POSITION[form]
    trained = earlier_data(form)
    data = (
        in_memory(IMAGES[:40], trained_on=fingerprint)
        if form == "array"
        else open_data(trained, trained_on=fingerprint)
    )
    assert data.fingerprint == fingerprint
    assert numbers_of(data.validation_batch(range(data.n_validation)).images) == held
    if form == "mvtec":
        assert data.validation_name == "test" and max(numbers_of(data.calibration_batch(20).images)) < 30
    elif form != "array":
        assert (
            open_source(trained, SingleProcess(), None, started_from=fingerprint).fingerprint == fingerprint
        )
        shutil.move("a", "moved")
        assert evaluated(trained, fingerprint, data_dir="moved") == ("validation", sorted(held))


def test_such_a_run_keeps_its_split_when_a_picture_is_removed_or_is_refused():
    (fingerprint, held), trained = BY_POSITION["folder"], earlier_data("folder")
    open_data(trained, trained_on=fingerprint)
    Path("a/000.png").unlink()
    open_data(trained)  # a new run
    assert evaluated(trained, fingerprint) == ("validation", sorted(held))
    assert evaluated(trained, fingerprint, "all") == ("all", [*range(1, 40)])
    shutil.rmtree(cache_dir())
    assert "may have been trained on" in refusal(evaluated, trained, fingerprint)
