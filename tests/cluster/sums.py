"""Sums the same numbers many times, with each rank late by chance, on GPUs that are only pretended."""

import hashlib
import json
import random
import time

import numpy as np

from tests.cluster import nvml
from tfglow.cluster import Job
from tfglow.engine.runtime import claim_process, start_tensorflow

claim_process()
with Job() as job:
    world = job.join()
    start_tensorflow()
    import tensorflow as tf

    pinned = []
    nvml.install(setattr, [nvml.card(number) for number in range(4)])
    tf.config.list_physical_devices = lambda kind: [f"{kind}:{number}" for number in range(4)]
    tf.config.list_logical_devices = lambda kind=None: pinned
    tf.config.set_visible_devices = lambda devices, kind: pinned.extend(devices)
    collectives = world.start_collectives(deterministic=True)

    def numbers(rank):
        return [
            np.random.default_rng([rank, n]).normal(size=n).astype("float32") for n in (3, 500, 9001, 70000)
        ]

    def late(tensor):
        return tf.numpy_function(lambda x: time.sleep(random.random() / 200) or x, [tensor], tf.float32)

    @tf.function
    def add_up(tensors):
        first, second = [late(each) for each in tensors[:2]], [late(each) for each in tensors[2:]]
        return collectives.sum(first, "level 1") + collectives.sum(second, "level 2")

    mine = [tf.constant(each) for each in numbers(world.rank)]
    sums = [np.concatenate(add_up(mine)) for _ in range(30)]
    exact = sum(np.concatenate(numbers(rank)).astype("float64") for rank in range(world.size))

    def error_of(work):
        try:
            with collectives.reporting_failures():
                work()
        except Exception as error:
            return type(error).__name__

    @tf.function
    def fails_after_a_sum(tensor):
        (total,) = collectives.sum([tensor], "losses")
        with tf.name_scope("losses"):
            return tf.debugging.check_numerics(total / 0, "not Horovod's fault")

    def horovod_gives_up():
        from horovod.common.exceptions import HorovodInternalError

        raise HorovodInternalError("ncclAllReduce failed")

    found = {
        "errors": [
            error_of(lambda: collectives.sum([tf.ones(1 + world.rank)], "uneven")),
            error_of(horovod_gives_up),
            error_of(lambda: fails_after_a_sum(tf.ones(2))),
            error_of(lambda: 1 / 0),
        ],
        "digests": sorted({hashlib.sha256(each.tobytes()).hexdigest() for each in sums}),
        "error": float(abs(sums[0] - exact).max()),
        "pinned": pinned,
        "nccl": collectives.uses_nccl,
        "free": collectives.free_memory(),
        "sent": float(world.from_rank_0(lambda: np.full(10**6, 7.0 + world.rank)).sum()),
    }
    everyone = world.allgather(found)
    if world.rank == 0:
        print(json.dumps(everyone))
