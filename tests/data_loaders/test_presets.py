"""Every preset of the paper, under two ranks, on data laid out as it is published.

Training them all takes minutes, so only one is trained unless TFGLOW_TEST_ALL_PRESETS=1.
"""

import math
import os

import pytest

from tests.data_loaders.originals import write_cifar
from tests.data_loaders.ranks import open_on_ranks
from tests.data_loaders.shards import photographs, write_split
from tests.support import read_lines, run_train
from tfglow.config.presets import PRESETS

pytestmark = pytest.mark.mpi

# folder: the numbers of training and validation shards, and the shapes in each set
PUBLISHED = {
    "celeba-tfr": ((120, 40), [[(256, 256)]]),
    "mnt/host/imagenet-oord-tfr": ((2000, 80), [[(32, 32)], [(64, 64)]]),
    "mnt/host/imagenet-tfr": ((2000, 80), [[(32, 32)], [(64, 64)]]),
    "lsun-tfr/tower": ((2560, 1), [[(256, 256)]]),
    "lsun_realnvp-tfr/tower": ((2560, 1), [[(96, 128), (144, 96)]]),
}
PAPER = [name for name in PRESETS if PRESETS[name]["problem"] != "fashion_mnist"]
SMALL = "--width 4 --depth 1 --global_batch 3 --n_batch_init 8 --max_steps 2 --n_test 3 --sample_grid 1"


def publish(home, problem):
    """All shards of a set are links to one, which keeps thousands of them small."""
    if problem == "cifar10":
        return write_cifar(home)
    [folder] = (folder for folder in PUBLISHED if f"{problem}-tfr" in folder.split("/"))
    counts, sets = PUBLISHED[folder]
    for shapes in sets:
        images = [image for shape in shapes for image in photographs(3, (*shape, 3))]
        labels = [999, 0, 500] if problem == "imagenet" else None
        for split, count in zip(("train", "validation"), counts, strict=True):
            [one] = write_split(home / f".{problem}", split, images, labels=labels)
            (home / folder / split).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                name = one.name.replace("0000-of-0001", f"{number:04d}-of-{count:04d}")
                (home / folder / split / name).symlink_to(one)
    return home


def flags_of(preset):
    return ["--preset", preset, *(["--category", "tower"] if preset.startswith("lsun") else [])]


def test_two_ranks_read_every_presets_data(tmp_path):
    for problem in {PRESETS[preset]["problem"] for preset in PAPER}:
        publish(tmp_path / "data", problem)
    commands = [" ".join(flags_of(preset)) for preset in PAPER]
    result, reports = open_on_ranks(2, *commands, env={"TFGLOW_DATA": str(tmp_path / "data")})
    sides = [PRESETS[preset]["image_size"] for preset in PAPER]
    assert [report["shape"] for report in reports] == [[side, side, 3] for side in sides], result.output
    assert result.stderr.count("downsampling those of 256x256") == 2


@pytest.mark.parametrize(
    "preset", PAPER if os.environ.get("TFGLOW_TEST_ALL_PRESETS") else ["imagenet32-conditional"]
)
def test_a_preset_trains(tmp_path, preset):
    home = publish(tmp_path / "data", PRESETS[preset]["problem"])
    flags = [*flags_of(preset), *SMALL.split(), "--logdir", tmp_path / "run"]
    result = run_train(*flags, ranks=2, env={"TFGLOW_DATA": str(home)})
    assert result.returncode == 0, result.output
    validation = read_lines(tmp_path / "run/test.txt")[-1]
    assert validation["n_examples"] == 3 and math.isfinite(validation["bits_x"])
    assert (validation["bits_y"] > 0) == preset.endswith("conditional")
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 2
