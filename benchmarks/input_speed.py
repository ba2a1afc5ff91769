"""Images a second that one core feeds, beside a plain TFRecordDataset on the same shards.

    python benchmarks/input_speed.py

Both read from the page cache, check checksums, shuffle, and deliver batches with dequantisation noise.
Rates are per second of this process's processor time, so other load on the machine matters little.
"""

import argparse
import dataclasses
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tfglow.config.architecture import Size
from tfglow.config.settings import Settings
from tfglow.data_loaders import augment, open_data
from tfglow.data_loaders.shards.folder import resolution, shard_name
from tfglow.data_loaders.shards.records import Record, encode
from tfglow.engine.runtime import start_tensorflow
from tfglow.system.threads import prefetch

SHARDS = 8
CASES = [  # stored side, asked side, images, batch, target in images/s
    (32, 32, 40_000, 64, 5000),
    (256, 256, 1000, 8, 300),
    (256, 96, 1000, 8, None),
]


def write_shards(root: Path, side: int, count: int, shards: int = SHARDS) -> None:
    random = np.random.default_rng(0)
    records = [encode(Record(random.integers(0, 256, (side, side, 3), np.uint8), i)) for i in range(50)]
    for split, files, each in (("train", shards, count // shards), ("validation", 1, 10)):
        (root / split).mkdir(parents=True)
        for number in range(files):
            with (root / split / shard_name(split, resolution(side, side), number, files)).open("wb") as file:
                file.writelines(itertools.islice(itertools.cycle(records), each))


def ours(root: Path, side: int, batch: int) -> Iterator[object]:
    data = open_data(
        dataclasses.replace(Settings(problem="custom"), data_dir=str(root), image_size=Size(side, side))
    )
    return prefetch(data.train_batch, (range(start, start + batch) for start in itertools.count(0, batch)))


def plain(root: Path, stored: int, side: int, batch: int) -> Iterator[object]:
    import tensorflow as tf

    schema = {"data": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([1], tf.int64)}

    def parse(records: tf.Tensor) -> tuple[tf.Tensor, ...]:
        fields = tf.io.parse_example(records, schema)
        images = tf.reshape(tf.io.decode_raw(fields["data"], tf.uint8), [batch, stored, stored, 3])
        if side != stored:
            images = tf.cast(tf.image.resize(images, [side, side], "area") + 0.5, tf.uint8)
        return images, fields["label"], tf.random.uniform([batch, side, side, 3], 0, 1 / 256)

    records = tf.data.TFRecordDataset(sorted(map(str, (root / "train").iterdir())))
    return iter(records.repeat().shuffle(4 * batch).batch(batch).map(parse).prefetch(2))


def augmented(function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Iterator[object]:
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (64, 32, 32, 3), np.uint8)
    return (function(images, random.random((64, 7))) for _ in itertools.count())


def rate(batches: Iterator[object], batch: int, seconds: float) -> float:
    next(batches)
    start, count = time.process_time(), 0
    while (spent := time.process_time() - start) < seconds:
        next(batches)
        count += batch
    return count / spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each figure")
    seconds = parser.parse_args().seconds
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    start_tensorflow()
    print("| images | tfglow | TFRecordDataset | ratio | target |\n|---|---|---|---|---|")
    for stored, side, count, batch, target in CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TFGLOW_CACHE"] = folder
            write_shards(root := Path(folder), stored, count)
            mine, theirs = (
                rate(b, batch, seconds) for b in (ours(root, side, batch), plain(root, stored, side, batch))
            )
        name = f"{side}x{side}" + (f" from {stored}x{stored}" if stored != side else "")
        print(f"| {name} | {mine:,.0f} | {theirs:,.0f} | {mine / theirs:.2f} | {target or ''} |", flush=True)
    for level, function in ((1, augment.shift), (2, augment.distort)):
        print(f"--dal {level} alone, 32x32: {rate(augmented(function), 64, seconds):,.0f} images/s")


if __name__ == "__main__":
    main()
