import os

import numpy as np
import pytest

from tests.data_loaders.convert.test_convert import PETS, png, write_pictures
from tests.data_loaders.helpers import custom, refusal
from tests.data_loaders.shards import write_shards
from tfglow.config.architecture import Size
from tfglow.config.settings import Settings
from tfglow.data_loaders import cache, open_data
from tfglow.data_loaders.shards.folder import Manifest, write_manifest

pytestmark = pytest.mark.quick


def conversions(tmp_path):
    return list(tmp_path.glob(".cache/converted/*/*/train"))


@pytest.mark.parametrize(("name", "flags"), [("pets", []), ("pets", ["--image_size", 8]), ("a.npy", [])])
def test_a_models_own_settings_find_the_conversion_that_it_was_trained_on(tmp_path, capsys, name, flags):
    write_pictures(tmp_path / "pets", PETS[10:14])
    np.save(tmp_path / "a.npy", np.zeros((4, 28, 28), np.uint8))
    first = custom(name, *flags)
    assert "is converted once" in capsys.readouterr().err
    stored = Settings(problem="custom", data_dir=name).for_data(first.image_shape, first.n_classes)
    assert open_data(stored, trained_on=first.fingerprint).fingerprint == first.fingerprint
    assert "convert" not in capsys.readouterr().err and len(conversions(tmp_path)) == 1


def test_the_converters_warnings_are_repeated_from_the_cache(tmp_path, capsys):
    folder = write_pictures(tmp_path / "pets", [*PETS[10:14], "loose.png"])
    (folder / "cat/broken.png").write_bytes(png(0)[:40])
    for _ in range(2):
        assert custom(folder, "--image_size", 8).class_names == ()
        said = capsys.readouterr().err
        assert said.count("not taken as classes") == 1 and said.count("skipped.txt") == 1
    assert "is converted" not in said
    assert "--ycond needs labels" in refusal(custom, folder, "--image_size", 8, "--ycond", "--n_y", 2)


@pytest.mark.parametrize("typed", [(Size(8, 8), 0), (Size(8, 8), 3), (None, 0)])
def test_a_conversion_by_the_first_converter_serves_only_the_model_trained_on_it(tmp_path, capsys, typed):
    folder = write_pictures(tmp_path / "pets")
    old = tmp_path / ".cache/converted" / f"v1-{cache.digest(os.path.realpath(folder), *typed)}" / "signature"
    write_manifest(write_shards(old, classes=3), Manifest(("00000", "00001", "00002")))
    settings = Settings(problem="custom", data_dir=str(folder), image_size=Size(8, 8), channels=3)
    fingerprint = custom(old).fingerprint.removesuffix("/own")
    for trained_on in (None, "", "other data"):
        assert open_data(settings, trained_on=trained_on).class_names == ("cat", "dog")
    resumed = open_data(settings, trained_on=fingerprint)
    assert (resumed.fingerprint, resumed.n_classes) == (fingerprint, 3)
    assert f"this model was trained on: {old}" in capsys.readouterr().err
