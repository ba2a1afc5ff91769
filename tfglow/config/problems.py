"""The table of datasets that `--problem` can name. To add one, add a row."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tfglow.errors import UsageError, did_you_mean

TFDS_PREFIX = "tfds:"


class Loader(Enum):
    """How a problem's images are read."""

    IDX = auto()  # MNIST's files, held in memory
    CIFAR = auto()  # CIFAR-10's files, held in memory
    SHARDS = auto()
    CUSTOM = auto()  # shards, or pictures that are converted into the cache
    TFDS = auto()  # converted into the cache
    SYNTHETIC = auto()


@dataclass(frozen=True)
class Problem:
    """What is known about a dataset before it is opened."""

    name: str
    loader: Loader
    size: int | None = None  # the default --image_size; None takes it from the data
    n_classes: int = 0  # the 2018 program's n_y; 0 where there are no real classes
    class_names: tuple[str, ...] = ()
    attribute_names: tuple[str, ...] = ()
    augmentations: tuple[str, ...] = ()  # functions of data_loaders/augment.py, for --dal 1 and 2
    random_crop: bool = False
    categories: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()  # where it may lie, below --data_dir
    file_sets: tuple[tuple[str, ...], ...] = ()  # IDX and CIFAR: each holds the whole dataset
    stored_shape: tuple[int, ...] = ()  # IDX and CIFAR: of the images in those files
    system_folder: str = ""  # where a system package installs those files
    archive_url: str = ""
    tfds_name: str = ""
    sources: str = ""  # where to get the dataset's own files, if those are read too
    paper_preset: str = ""  # named at the start, where the defaults are far from the paper's experiment


def mnist_like(name: str, classes: str, **facts: Any) -> Problem:
    """Return the row of a dataset that is published as MNIST is: four idx files of 28x28 grey images."""
    parts = ("images-idx3", "labels-idx1")
    files = tuple(f"{split}-{part}-ubyte" for split in ("train", "t10k") for part in parts)
    packed, dotted = tuple(f"{file}.gz" for file in files), tuple(f.replace("-idx", ".idx") for f in files)
    facts = dict(folders=(name,), file_sets=(packed, files, dotted, (f"{name}.npz",)), tfds_name=name) | facts
    names = tuple(classes.split(","))
    return Problem(name, Loader.IDX, 32, len(names), names, stored_shape=(28, 28, 1), **facts)


def sharded(name: str, size: int | None, **facts: Any) -> Problem:
    """Return the row of a dataset that is published as an archive of shards, as those of 2018 are."""
    facts.setdefault("archive_url", f"https://openaipublic.azureedge.net/glow-demo/data/{name}-tfr.tar")
    return Problem(name, Loader.SHARDS, size, folders=(f"{name}-tfr", name, f"{name}-reshard-tfr"), **facts)


CIFAR_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_LSUN_CATEGORIES = ("bedroom", "church_outdoor", "tower")
_CELEBA_SOURCES = """\
CelebA-HQ, as in the paper: CelebAMask-HQ.zip, from https://github.com/switchablenorms/CelebAMask-HQ
CelebA: img_align_celeba.zip, list_eval_partition.txt and list_attr_celeba.txt, from
  https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html; or Kaggle's jessicali9530/celeba-dataset"""
# fmt: off
_CELEBA_ATTRIBUTES = (
    "5_o_Clock_Shadow", "Arched_Eyebrows", "Attractive", "Bags_Under_Eyes", "Bald", "Bangs", "Big_Lips",
    "Big_Nose", "Black_Hair", "Blond_Hair", "Blurry", "Brown_Hair", "Bushy_Eyebrows", "Chubby", "Double_Chin",
    "Eyeglasses", "Goatee", "Gray_Hair", "Heavy_Makeup", "High_Cheekbones", "Male", "Mouth_Slightly_Open",
    "Mustache", "Narrow_Eyes", "No_Beard", "Oval_Face", "Pale_Skin", "Pointy_Nose", "Receding_Hairline",
    "Rosy_Cheeks", "Sideburns", "Smiling", "Straight_Hair", "Wavy_Hair", "Wearing_Earrings", "Wearing_Hat",
    "Wearing_Lipstick", "Wearing_Necklace", "Wearing_Necktie", "Young",
)
_ROWS = (
    mnist_like(
        "mnist", "0,1,2,3,4,5,6,7,8,9", augmentations=("shift",), folders=("mnist", "MNIST", "MNIST/raw"),
    ),
    mnist_like(
        "fashion_mnist", "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
        folders=("fashion_mnist", "fashion-mnist", "fashion", "FashionMNIST/raw"),
        system_folder="/usr/share/datasets/fashion-mnist",
    ),
    Problem(
        "cifar10", Loader.CIFAR, 32, n_classes=10, stored_shape=(32, 32, 3), tfds_name="cifar10",
        class_names=_CIFAR_CLASSES,
        augmentations=("shift", "distort"),
        folders=("", "cifar10", "cifar-10", "cifar-10-batches-bin", "cifar-10-batches-py"),
        file_sets=(
            ("cifar-10-binary.tar.gz",), ("cifar-10-python.tar.gz",),
            tuple(f"{name}.bin" for name in CIFAR_BATCHES), CIFAR_BATCHES,
        ),
    ),
    Problem("synthetic", Loader.SYNTHETIC, 32, attribute_names=("contrasty", "bright")),
    sharded("imagenet-oord", 64, n_classes=1000),
    sharded("lsun_realnvp", 64, categories=_LSUN_CATEGORIES, random_crop=True),
    sharded("imagenet", 256, n_classes=1000),
    sharded(
        "celeba", 256, attribute_names=_CELEBA_ATTRIBUTES, sources=_CELEBA_SOURCES, paper_preset="celeba256",
    ),
    sharded("lsun", 256, categories=_LSUN_CATEGORIES),
    Problem("custom", Loader.CUSTOM),
)
# fmt: on
PROBLEMS = {row.name: row for row in _ROWS}


def get_problem(name: str) -> Problem:
    """Return the row of a problem. An unknown name, as from a fork of the 2018 program, means shards."""
    if name.startswith(TFDS_PREFIX):
        return Problem(name, Loader.TFDS, tfds_name=name.removeprefix(TFDS_PREFIX))
    return PROBLEMS.get(name) or sharded(name, None, archive_url="")


def check_problem(name: str) -> None:
    """Raise UsageError unless `--problem` takes this name."""
    if name in PROBLEMS or get_problem(name).tfds_name:
        return
    known = [*PROBLEMS, f"{TFDS_PREFIX}NAME"]
    raise UsageError(
        f"--problem {name} is not known", fix=f"{did_you_mean(name, known)}Use one of {', '.join(known)}."
    )
