"""Calling the product inside the test's process, which is quicker than starting it."""

import json
import random
import tracemalloc
from contextlib import contextmanager

import pytest

from tfglow import cli
from tfglow.config.flags import parse_flags
from tfglow.data_loaders import check_data, open_data
from tfglow.data_loaders.shards.reader import ShardFile
from tfglow.errors import TfglowError


def opened(problem, *flags):
    settings = parse_flags(["--problem", problem, "--n_levels", "1", *map(str, flags)]).settings
    check_data(settings)
    return open_data(settings)


def custom(data_dir, *flags):
    return opened("custom", "--data_dir", data_dir, *flags)


def whole(dataset, split="train"):
    return dataset.split_batch(split, range(dataset.split_size(split)))


def refusal(function, *args, **options):
    """The message of the clean error, with status 2, that the call must raise."""
    with pytest.raises(TfglowError) as caught:
        function(*args, **options)
    assert caught.value.status == 2
    return str(caught.value)


def convert(source, out, *flags):
    """Convert to 8x8, unless the flags say otherwise. Returns the manifest."""
    cli.run(["convert", str(source), str(out), "--image_size", "8", "--workers", "1", *map(str, flags)])
    return json.loads((out / "dataset.json").read_text())


def records_in(root, split="*"):
    return [r for path in sorted(root.glob(f"{split}/*.tfrecords")) for r in ShardFile(path).records()]


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def mutations(data, count):
    """Yield seeded copies of `data`, each with some bytes changed, cut out or repeated."""
    chance = random.Random(0)
    for _ in range(count):
        start = chance.randrange(len(data))
        end = start + chance.choice([1, 1, 2, 8, 100, len(data)])
        piece = data[start:end]
        others = [b"", piece * 2, chance.randbytes(len(piece)), b"\xff" * len(piece), b"9" * len(piece)]
        yield data[:start] + chance.choice([*others, bytes([piece[0] ^ 1]) + piece[1:]]) + data[end:]


@contextmanager
def little_memory(most=2**24):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()
