"""Small files in the formats in which MNIST and CIFAR-10 are published."""

import gzip
import io
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np

from tests.data_loaders.shards import numbered_images
from tfglow.config.problems import PROBLEMS

DEBIAN_FASHION_MNIST = Path(PROBLEMS["fashion_mnist"].system_folder)
MNIST_TRAIN, MNIST_TEST = numbered_images(30, (28, 28, 1)), numbered_images(10, (28, 28, 1), first=30)
CIFAR_TRAIN, CIFAR_TEST = numbered_images(30, (32, 32, 3)), numbered_images(6, (32, 32, 3), first=30)


def labels_of(images):
    return (images.reshape(len(images), -1)[:, 1] % 10).astype(np.uint8)


def write_mnist(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, images in (("train", MNIST_TRAIN), ("t10k", MNIST_TEST)):
        pixels = struct.pack(">4I", 2051, len(images), 28, 28) + images.tobytes()
        labels = struct.pack(">2I", 2049, len(images)) + labels_of(images).tobytes()
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return folder


def write_cifar(folder, kind="binary"):
    batches = {f"data_batch_{i + 1}": part for i, part in enumerate(np.split(CIFAR_TRAIN, 5))}
    files = {"cifar-10-batches-bin/batches.meta.txt": "".join(f"class{i}\n" for i in range(10)).encode()}
    for name, images in (batches | {"test_batch": CIFAR_TEST}).items():
        rows, labels = images.transpose(0, 3, 1, 2).reshape(len(images), -1), labels_of(images)
        if kind == "binary":
            files[f"cifar-10-batches-bin/{name}.bin"] = np.column_stack([labels, rows]).tobytes()
        else:
            files[f"cifar-10-batches-py/{name}"] = pickle.dumps({"data": rows, "labels": labels.tolist()}, 2)
    folder.mkdir(parents=True, exist_ok=True)
    write_tar(folder / f"cifar-10-{kind}.tar.gz", files)
    return folder


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path
