"""Opening data under mpiexec as training does, but without TensorFlow. `{rank}` in a flag is the rank."""

import json
import sys

from tests.support import run_python
from tfglow.cluster import Job
from tfglow.cluster.mpi import find_placement
from tfglow.config.flags import parse_flags
from tfglow.data_loaders import cache, check_data, open_data
from tfglow.system.communicator import share

BATCH = 11


def open_on_ranks(ranks, *commands, **options):
    """The finished process, and a report on each command line."""
    result = run_python("-m", "tests.data_loaders.ranks", *commands, ranks=ranks, **options)
    return result, [json.loads(line) for line in result.stdout.splitlines()]


def summary(data, batches):
    images = [cache.digest(*parts) for batch in batches for parts in zip(*batch, strict=True)]
    return {"fingerprint": data.fingerprint, "shape": list(data.image_shape), "images": images}


def main(commands):
    rank = find_placement().rank
    every = [parse_flags(command.format(rank=rank).split()).settings for command in commands]
    with Job() as job:
        world = job.join()
        world.require_agreement({"data": world.together(lambda: check_data(every[0]))})
        for settings in every:
            data = open_data(settings, world)
            batches = world.allgather(data.train_batch(share(BATCH, world.rank, world.size)))
            if world.rank == 0:
                print(json.dumps(summary(data, batches)))


if __name__ == "__main__":
    main(sys.argv[1:])
