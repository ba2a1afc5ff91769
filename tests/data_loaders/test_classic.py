import gzip
import os
import pickle
import shutil
import struct

import numpy as np
import pytest

from tests.data_loaders.helpers import opened, refusal, whole
from tests.data_loaders.originals import (
    CIFAR_TEST,
    CIFAR_TRAIN,
    DEBIAN_FASHION_MNIST,
    MNIST_TEST,
    MNIST_TRAIN,
    labels_of,
    write_cifar,
    write_mnist,
    write_tar,
)
from tfglow.data_loaders import classic
from tfglow.data_loaders.convert import sources


@pytest.mark.skipif(not DEBIAN_FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_comes_from_debians_package():
    data = opened("fashion_mnist", "--n_test", 2000)
    assert (data.n_train, data.n_validation, data.image_shape) == (60_000, 2000, (32, 32, 3))
    assert data.validation_batch(range(5)).labels.tolist() == [9, 2, 1, 1, 6]
    assert not data.train_batch(range(64)).images[:, :2].any()  # never shifted


@pytest.mark.quick
def test_mnist_is_padded_and_repeated(tmp_path):
    flags = ("--data_dir", write_mnist(tmp_path))
    images, labels, _ = whole(opened("mnist", *flags))
    padded = np.pad(MNIST_TRAIN, ((0, 0), (2, 2), (2, 2), (0, 0)))
    np.testing.assert_array_equal(images, padded.repeat(3, axis=3))
    np.testing.assert_array_equal(labels, labels_of(MNIST_TRAIN))
    bare = opened("mnist", *flags, "--channels", 1, "--image_size", 28)
    np.testing.assert_array_equal(whole(bare, "validation").images, MNIST_TEST)
    halved = whole(opened("mnist", *flags, "--channels", 1, "--image_size", 16)).images
    np.testing.assert_allclose(halved, padded.reshape(-1, 16, 2, 16, 2, 1).mean(axis=(2, 4)), atol=0.5)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["binary", "python"])
@pytest.mark.parametrize("unpacked", [False, True])
def test_cifars_own_archives_need_no_network(tmp_path, kind, unpacked):
    write_cifar(tmp_path / "archive", kind)
    if unpacked:
        shutil.unpack_archive(tmp_path / f"archive/cifar-10-{kind}.tar.gz", tmp_path / "data")
    data = opened("cifar10", *([] if unpacked else ["--data_dir", tmp_path / "archive"]))
    np.testing.assert_array_equal(whole(data).images, CIFAR_TRAIN)
    np.testing.assert_array_equal(whole(data, "validation").labels, labels_of(CIFAR_TEST))


@pytest.mark.quick
def test_damaged_archives_are_named_and_pickles_run_nothing(tmp_path):
    os.truncate(write_mnist(tmp_path) / "t10k-images-idx3-ubyte.gz", 900)
    assert "t10k-images-idx3-ubyte.gz cannot be read" in refusal(opened, "mnist", "--data_dir", tmp_path)
    write_tar(tmp_path / "cifar-10-python.tar.gz", {"test_batch": pickle.dumps(os.getcwd)})
    assert "refers to posix.getcwd" in refusal(opened, "cifar10", "--data_dir", tmp_path)
    os.truncate(write_cifar(tmp_path) / "cifar-10-binary.tar.gz", 50_000)
    assert "cifar-10-binary.tar.gz cannot be read" in refusal(opened, "cifar10", "--data_dir", tmp_path)


@pytest.mark.quick
def test_sizes_in_headers_and_archives_are_not_believed(tmp_path, monkeypatch):
    images = write_mnist(tmp_path) / "train-images-idx3-ubyte.gz"
    images.write_bytes(struct.pack(">4I", 2051, 2**32 - 1, 28, 28))
    assert "disagrees with its header" in refusal(opened, "mnist", "--data_dir", tmp_path)
    for module in (classic, sources):
        monkeypatch.setattr(module, "MAX_MEMBER_BYTES", 10_000)
    images.write_bytes(gzip.compress(bytes(20_000)))
    assert "more than the limit" in refusal(opened, "mnist", "--data_dir", tmp_path)
    assert "more than the limit" in refusal(opened, "cifar10", "--data_dir", write_cifar(tmp_path))
