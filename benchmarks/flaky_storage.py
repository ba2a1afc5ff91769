"""train.py for the soak test, which sets $TFGLOW_SOAK to a folder, the number of a launch, and a pause.

Reads of shards fail with EIO while that folder holds a file named `storage-down`. After each step, every
rank notes there a checksum of each image that the step was given.
"""

import errno
import json
import os
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfglow import train
from tfglow.cluster.launcher import briefing
from tfglow.system import files

FOLDER, LAUNCH, PAUSE = json.loads(os.environ["TFGLOW_SOAK"])
sound_pread, plain_train = os.pread, train.Training.train


def pread(descriptor: int, length: int, offset: int) -> bytes:
    flag = Path(FOLDER, "storage-down")
    if flag.exists():
        flag.with_suffix(".noticed").touch()
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    return sound_pread(descriptor, length, offset)


def train_and_note_images(training: train.Training) -> int:
    take_step, rank = training.learner.take_step, training.world.rank
    notes = Path(FOLDER, f"images-{LAUNCH}-{briefing().attempt}-{rank}.jsonl").open("w", buffering=1)  # noqa: SIM115

    def take_noted_step(batches: Iterator[Any], lr: float) -> Any:
        checksums: list[int] = []

        def noted() -> Iterator[Any]:
            batch = next(batches)
            for part in batch.micro_batches:
                checksums.extend(map(zlib.crc32, part.images.numpy()[part.shares.numpy() > 0]))
            yield batch

        result = take_step(noted(), lr)
        print(json.dumps([training.metrics.step + 1, checksums]), file=notes)
        time.sleep(PAUSE)
        return result

    training.learner.take_step = take_noted_step  # type: ignore[method-assign]
    return plain_train(training)


if __name__ == "__main__":
    files.RETRY_SECONDS = (0.1, 0.2, 0.3, 0.4)  # to give up within the test's short --hang_timeout
    os.pread = pread  # type: ignore[assignment]
    train.Training.train = train_and_note_images  # type: ignore[method-assign, assignment]
    train.main(sys.argv[1:])
