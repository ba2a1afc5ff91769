"""The real tensorflow-datasets, downloading small files from a server on this machine."""

import functools
import http.server
import os
import socket
import threading

import numpy as np
import pytest

from tests.data_loaders.helpers import contents, convert, opened, refusal, whole
from tests.data_loaders.originals import CIFAR_TRAIN, MNIST_TRAIN, labels_of, write_cifar, write_mnist
from tests.data_loaders.ranks import open_on_ranks
from tests.data_loaders.shards import numbers_of
from tests.support import run_python
from tfglow.data_loaders import tfds
from tfglow.images.pictures import write_picture

# TFDS knows the checksums and the counts of the full files.
ACCEPT_SMALL_FILES = """
import sys
if any("tfds_worker" in word for word in sys.orig_argv):
    from tensorflow_datasets.core import dataset_builder, download
    from tensorflow_datasets.image_classification import mnist
    download.checksums.get_all_url_infos = dict
    dataset_builder.DatasetBuilder.url_infos = None
    mnist._TRAIN_EXAMPLES, mnist._TEST_EXAMPLES = 30, 10
"""


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Serve both datasets, and list the paths that are asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    folder = write_cifar(write_mnist(tmp_path / "served"))
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        monkeypatch.setenv("TFGLOW_MIRROR", f"http://127.0.0.1:{server.server_port}")
        yield asked
        server.shutdown()


@pytest.fixture
def small_files(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(ACCEPT_SMALL_FILES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


@pytest.mark.mpi
def test_one_rank_downloads_cifar10_and_a_prepared_copy_needs_no_network(requests, small_files, tmp_path):
    result, [report] = open_on_ranks(2, "--problem cifar10")
    assert requests == ["/cifar-10-binary.tar.gz"]
    assert result.output.count("the other ranks wait") == 1
    own_archive = opened("cifar10", "--data_dir", tmp_path / "served")
    assert report["fingerprint"] == own_archive.fingerprint
    (tmp_path / ".tfds").rename(tmp_path / "moved")
    for folder in ("moved", "moved/cifar10/3.0.2"):
        prepared = opened("cifar10", "--data_dir", tmp_path / folder)
        np.testing.assert_array_equal(whole(prepared).images, CIFAR_TRAIN)
    assert len(requests) == 1


def test_mnist_and_any_dataset_by_name(requests, small_files, tmp_path):
    np.testing.assert_array_equal(whole(opened("mnist")).images[:, 2:30, 2:30, :1], MNIST_TRAIN)
    data = opened("tfds:mnist")
    assert (data.image_shape, data.n_train, data.n_validation, data.n_classes) == ((32, 32, 3), 29, 1, 10)
    assert data.split_size("test") == 10
    images, labels, _ = whole(data)
    inner = images[:, 2:30, 2:30, :1]
    np.testing.assert_array_equal(inner, MNIST_TRAIN[numbers_of(inner)])
    np.testing.assert_array_equal(labels, labels_of(inner))
    assert convert("tfds:mnist", tmp_path / "out")["images"] == {"train": 29, "validation": 1, "test": 10}
    assert len(requests) == 4


OWN_DATASET = """
import numpy as np, tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils
assert gcs_utils._is_gcs_disabled, "tfds_worker.py counts on this of the pinned release"

class Swatches(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    def _info(self):
        features = {"photo": tfds.features.Image(), "tone": tfds.features.ClassLabel(names=["dark", "light"])}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))
    def _split_generators(self, _):
        return {"train": self._generate_examples()}
    def _generate_examples(self):
        for i in range(10):
            yield i, {"photo": np.full((9 + i, 20, 3), 25 * i, np.uint8), "tone": i // 5}

config = tfds.download.DownloadConfig(try_download_gcs=False)
Swatches(file_format="array_record").download_and_prepare(download_config=config)
"""


def test_a_users_own_dataset_of_varying_sizes_in_array_records(tmp_path):
    (tmp_path / "swatches.py").write_text(OWN_DATASET)
    made = run_python(tmp_path / "swatches.py", env={"NO_GCE_CHECK": "true"})
    assert made.returncode == 0, made.output
    data = opened("tfds:swatches")
    assert (data.image_shape, data.class_names, data.n_train) == ((256, 256, 3), ("dark", "light"), 8)
    images, labels, _ = whole(data)
    np.testing.assert_array_equal(labels, images[:, 9, 9, 0] // 125)


def test_a_wrong_download_is_refused_and_not_kept_as_data(requests, tmp_path):
    assert "wrong checksum" in refusal(opened, "cifar10")
    assert not any("tfrecord" in name for name in contents(tmp_path / ".tfds"))


def test_offline_it_says_where_to_put_the_files():
    message = refusal(opened, "cifar10")
    for part in ("Connection refused", "cifar-10-binary.tar.gz", "--data_dir", "--preset quickstart"):
        assert part in message


def test_a_server_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(tfds, "CONNECT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("TFGLOW_MIRROR", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "no answer" in refusal(opened, "mnist")


def test_wrong_names_are_refused():
    assert "cifar100" in refusal(opened, "tfds:cifar1000")
    assert "not the name of a dataset" in refusal(opened, "tfds:somewhere:else")


def test_a_metadata_package_too_new_for_protobuf_gets_its_fix(tmp_path, monkeypatch):
    broken = tmp_path / "packages" / "tensorflow_metadata"
    broken.mkdir(parents=True)
    (broken / "__init__.py").write_text("raise ImportError(\"cannot import name 'runtime_version'\")")
    monkeypatch.setenv("PYTHONPATH", str(broken.parent), prepend=os.pathsep)
    assert "pip install 'tensorflow-metadata<1.17'" in refusal(opened, "cifar10")


def test_nothing_is_downloaded_into_a_folder_of_pictures(tmp_path):
    write_picture(tmp_path / "mine/a.png", np.zeros((8, 8, 3), np.uint8))
    assert "holds other data than beans" in refusal(opened, "tfds:beans", "--data_dir", "mine")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["a.png"]
