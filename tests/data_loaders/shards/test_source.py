import numpy as np
import pytest

from tests.data_loaders.helpers import custom, opened, refusal, whole
from tests.data_loaders.shards import numbered_images, numbers_of, write_shards, write_split
from tests.support import ROOT, run_python
from tfglow.config.architecture import Size
from tfglow.config.settings import Settings
from tfglow.data_loaders import open_data
from tfglow.data_loaders.shards import source

VERSION_1 = ROOT / "tests" / "data_loaders" / "version_1"


def test_shards_written_by_tensorflow_are_read(tf, tmp_path):
    def integers(values):
        return tf.train.Feature(int64_list=tf.train.Int64List(value=values))

    images = numbered_images(3)
    for split, attr in (("train", [1, -1] * 20), ("validation", [])):
        (tmp_path / split).mkdir()
        with tf.io.TFRecordWriter(str(tmp_path / split / f"{split}-r03-s-0000-of-0001.tfrecords")) as writer:
            for label, image in enumerate(images):
                data = tf.train.Feature(bytes_list=tf.train.BytesList(value=[image.tobytes()]))
                feature = dict(shape=integers(image.shape), data=data, label=integers([label * 300]))
                features = tf.train.Features(feature=feature | dict(attr=integers(attr)))
                writer.write(tf.train.Example(features=features).SerializeToString())
    data = opened("celeba", "--data_dir", tmp_path, "--image_size", 8)
    np.testing.assert_array_equal(whole(data).images, images)
    assert whole(data).labels.tolist() == [0, 300, 600]
    assert data.split_attributes("train", range(3)).tolist() == [[True, False] * 20] * 3
    assert data.split_attributes("validation", range(3)) is None
    assert data.attribute_names[31] == "Smiling"


def test_the_first_version_of_converted_data_still_opens():
    data = custom(VERSION_1)
    assert (data.class_names, data.attribute_names) == (("cat", "dog"), ("smiling",))
    assert (data.image_shape, data.n_train, data.n_validation) == ((2, 2, 3), 3, 1)
    assert data.fingerprint == "f55f4f56b6586968952d4868/own"


def test_checking_and_reading_import_no_tensorflow(tmp_path):
    code = (
        "import sys; from tests.data_loaders.helpers import custom;"
        "custom(sys.argv[1]).train_batch(range(4)); print('tensorflow' in sys.modules)"
    )
    assert run_python("-c", code, write_shards(tmp_path)).stdout == "False\n"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("problem", "folder"), [("celeba", "celeba-tfr"), ("imagenet-oord", "mnt/host/imagenet-oord-tfr")]
)
def test_unpacked_archives_are_found(tmp_path, monkeypatch, problem, folder):
    write_shards(tmp_path / "data" / folder, train=5)
    assert opened(problem, "--image_size", 8).n_train == 5
    assert opened(problem, "--image_size", 8, "--data_dir", tmp_path / "data").n_train == 5
    write_shards(tmp_path / "shared" / folder, train=7)
    monkeypatch.setenv("TFGLOW_DATA", str(tmp_path / "shared"))
    assert opened(problem, "--image_size", 8).n_train == 7


@pytest.mark.quick
def test_absent_data_says_where_it_looked_and_how_to_get_it(tmp_path):
    (tmp_path / "data/celeba-tfr/train").mkdir(parents=True)
    (tmp_path / "data/celeba-tfr/train/faces.tfrecord").touch()
    message = refusal(opened, "celeba")
    for part in (
        str(tmp_path / "data"),
        "train-rRR-s-IIII-of-NNNN",
        "faces.tfrecord",
        "tar -xf celeba-tfr.tar",
    ):
        assert part in message
    assert "https://openaipublic.azureedge.net/glow-demo/data/celeba-tfr.tar" in message


@pytest.mark.quick
def test_lsun_names_its_categories(tmp_path):
    write_shards(tmp_path / "data/lsun-tfr/tower")
    assert "Add --category tower" in refusal(opened, "lsun")
    assert "no category towers" in refusal(opened, "lsun", "--category", "towers")
    assert opened("lsun", "--category", "tower", "--image_size", 8).n_train == 24


@pytest.mark.quick
def test_the_nearest_larger_shards_are_downsampled_by_area(tmp_path, capsys):
    for side in (4, 12, 32):
        write_shards(tmp_path, shape=(side, side, 3))
    images = whole(custom(tmp_path, "--image_size", 8)).images
    fine = numbered_images(24, (12, 12, 3)).repeat(2, axis=1).repeat(2, axis=2)
    np.testing.assert_allclose(images, fine.reshape(24, 8, 3, 8, 3, 3).mean(axis=(2, 4)), atol=0.501)
    assert "downsampling those of 12x12 by area" in capsys.readouterr().err
    assert custom(tmp_path).image_shape == (32, 32, 3)
    assert "Use --image_size 32" in refusal(custom, tmp_path, "--image_size", 64)


@pytest.mark.quick
def test_channels_follow_the_data_or_the_flag(tmp_path):
    write_shards(tmp_path, shape=(4, 8, 1))
    assert custom(tmp_path).image_shape == (4, 8, 1)
    colour = whole(custom(tmp_path, "--channels", 3)).images
    np.testing.assert_array_equal(colour, numbered_images(24, (4, 8, 1)).repeat(3, axis=3))


def test_lsun_realnvp_is_cropped_anywhere_by_position(tmp_path):
    images = [
        np.indices((*shape, 1))[:, ..., 0].transpose(1, 2, 0).astype(np.uint8)
        for shape in ((96, 128), (128, 96))
    ]
    for split in ("train", "validation"):
        write_split(tmp_path / "bedroom", split, images)
    data = opened("lsun_realnvp", "--data_dir", tmp_path, "--category", "bedroom")
    crops = data.train_batch(range(2000)).images
    corners = crops[:, 0, 0, :2]
    assert set(corners[:, 0]) == set(corners[:, 1]) == set(range(65))
    assert (crops[:, -1, -1, :2] == corners + 63).all()
    np.testing.assert_array_equal(data.train_batch(range(7, 9)).images, crops[7:9])
    assert "vary in size" in refusal(custom, tmp_path / "bedroom")


@pytest.mark.quick
def test_without_validation_shards_some_images_are_held_out(tmp_path, capsys):
    data = custom(write_shards(tmp_path, train=40, validation=0))
    train, held = (numbers_of(whole(data, split).images) for split in ("train", "validation"))
    assert len(held) == 1 and sorted(train + held) == list(range(40))
    assert "holding out 1" in capsys.readouterr().err
    assert "no validation shards" in refusal(opened, "celeba", "--data_dir", tmp_path)


@pytest.mark.quick
def test_one_image_fills_a_batch(tmp_path):
    data = custom(write_shards(tmp_path, train=1, validation=0, shards=(1, 1)), "--n_test", 50)
    assert numbers_of(data.train_batch(range(5)).images) == [0] * 5 and data.n_validation == 0
    assert numbers_of(data.calibration_batch(4).images) == [0]


@pytest.mark.quick
def test_the_fingerprint_follows_content_alone(tmp_path):
    first = custom(write_shards(tmp_path / "a")).fingerprint
    assert custom(write_shards(tmp_path / "b", shards=(5, 2)), "--seed", 3).fingerprint == first
    images = numbered_images(24)
    images[11, 4, 4, 1] ^= 1
    write_split(tmp_path / "a", "train", images, shards=3)
    assert custom(tmp_path / "a").fingerprint != first


@pytest.mark.quick
@pytest.mark.parametrize("flags", [["custom", "--n_y", 2], ["custom"], ["celeba"], ["imagenet-oord"]])
def test_ycond_is_refused_on_shards_without_labels(tmp_path, flags):
    message = refusal(opened, *flags, "--data_dir", write_shards(tmp_path), "--image_size", 8, "--ycond")
    assert "--ycond needs labels" in message and "24 of its 24 images" in message


@pytest.mark.quick
def test_a_model_that_was_trained_without_labels_still_gets_its_data(tmp_path, capsys):
    settings = Settings(
        problem="celeba", data_dir=str(write_shards(tmp_path)), image_size=Size(8, 8), ycond=True
    )
    assert open_data(settings, trained_on="").n_classes == 1
    assert "warning: --ycond needs labels" in capsys.readouterr().err


@pytest.mark.quick
@pytest.mark.parametrize("labels", [np.arange(64) % 2, np.arange(64) // 32])
def test_ycond_finds_labels_in_any_order_from_a_sample(tmp_path, monkeypatch, labels):
    monkeypatch.setattr(source, "LABEL_SAMPLE", 16)
    write_split(write_shards(tmp_path), "train", numbered_images(64), shards=3, labels=labels)
    assert custom(tmp_path, "--ycond", "--n_y", 2).n_classes == 2
