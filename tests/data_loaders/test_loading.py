import dataclasses

import numpy as np
import pytest

from tests.data_loaders.helpers import opened, refusal
from tests.data_loaders.originals import write_cifar, write_mnist
from tests.data_loaders.shards import write_shards
from tfglow.config.problems import PROBLEMS, mnist_like, sharded
from tfglow.config.settings import Settings
from tfglow.data_loaders import classic, open_data, problem_in
from tfglow.images.pictures import write_picture

pytestmark = pytest.mark.quick


@pytest.fixture
def home(tmp_path):
    write_shards(tmp_path / "data")
    write_mnist(tmp_path / "data/mnist")
    return write_cifar(tmp_path / "data")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("custom --dal 2", "custom has no augmentation"),
        ("custom --dal 0", "custom has no augmentation"),
        ("mnist --dal 2", "mnist has no augmentation beyond that of --dal 1"),
        ("custom --n_y 2", "the model has classes only with --ycond"),
        ("cifar10 --pmap 2", "cifar10 is not read from shards"),
    ],
)
def test_a_flag_that_can_have_no_effect_is_named(home, capsys, flags, reason):
    opened(*flags.split())
    assert capsys.readouterr().err == f"warning: {flags.partition(' ')[2]} has no effect: {reason}\n"


@pytest.mark.parametrize("flags", ["custom --pmap 2", "cifar10 --dal 2", "mnist --dal 0", "synthetic"])
def test_a_flag_that_has_an_effect_is_not(home, capsys, flags):
    opened(*flags.split())
    assert capsys.readouterr().err == ""


@pytest.fixture
def mine(tmp_path):
    write_picture(tmp_path / "mine/cats/a.png", np.zeros((8, 8, 3), np.uint8))
    np.save(tmp_path / "mine.npy", np.zeros((4, 8, 8), np.uint8))
    return tmp_path / "mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("mnist --data_dir mine", "mine holds other data than mnist"),
        ("cifar10 --data_dir mine", "mine holds other data than cifar10"),
        ("cifar10 --data_dir mine.npy", "mine.npy holds other data than cifar10"),
        ("celeba --data_dir mine", "no shards or pictures for --problem celeba"),
        ("synthetic --data_dir mine", "synthetic reads no files"),
        ("mnist --category tower", "mnist has no categories"),
    ],
)
def test_data_that_is_named_and_would_not_be_read_is_refused(home, mine, monkeypatch, flags, message):
    installed = dataclasses.replace(PROBLEMS["mnist"], system_folder=str(home / "mnist"))
    monkeypatch.setitem(PROBLEMS, "mnist", installed)
    assert message in refusal(opened, *flags.split())
    assert [path.name for path in mine.iterdir()] == ["cats"]


def test_a_stored_run_that_read_a_copy_outside_its_data_dir_still_does(home):
    fingerprint = opened("mnist").fingerprint.removesuffix("/own")
    stored = Settings(problem="mnist", data_dir="empty")
    assert open_data(stored, trained_on=fingerprint).fingerprint == fingerprint
    assert classic.is_in(PROBLEMS["mnist"], "data") and not classic.is_in(PROBLEMS["mnist"], "empty")


def test_a_data_dir_implies_the_problem_that_it_holds(home, mine):
    assert problem_in("data", "cifar10") == "cifar10" and problem_in("data/mnist", "mnist") == "mnist"
    assert problem_in("data", "celeba") == "celeba"
    for place, usual in (("mine", "cifar10"), ("mine.npy", "cifar10"), ("mine", "synthetic")):
        assert problem_in(place, usual) == "custom"
    assert problem_in("data", "fashion_mnist") == "custom"  # it holds shards
    assert "no such folder" in refusal(problem_in, "typo", "cifar10")


def test_one_row_of_the_table_adds_a_dataset(tmp_path, monkeypatch):
    for row in (mnist_like("kmnist", "o,ki,su,tsu,na,ha,ma,ya,re,wo"), sharded("faces", 8, archive_url="")):
        monkeypatch.setitem(PROBLEMS, row.name, row)
    write_mnist(tmp_path / "data/kmnist")
    write_shards(tmp_path / "data/faces-tfr")
    assert opened("kmnist").describe() == "kmnist: 30 training and 10 test images of 32x32x3, 10 classes"
    assert (opened("faces").n_train, opened("faces").image_shape) == (24, (8, 8, 3))
