"""train.py with a network that goes wrong on one rank, set off from outside by a file in $FAULTS.

wrong-RANK   its output is a twentieth too large
nan-RANK     its output is NaN
slow-RANK    each of its calls takes 15 ms longer
crash-0      rank 0 is interrupted after a step
link-0       what rank 0 sends goes at 2 MB/s; needs benchmarks/slow_link.c preloaded
"""

import ctypes
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfglow import train
from tfglow.model import Linear
from tfglow.training import pace


def is_set(fault):
    return Path(os.environ["FAULTS"], f"{fault}-{os.environ.get('OMPI_COMM_WORLD_RANK')}").exists()


def factor():
    if is_set("slow"):
        time.sleep(0.015)
    return np.float32(np.nan if is_set("nan") else 1.05 if is_set("wrong") else 1)


class Faulty(NamedTuple):
    first: Linear
    last: Linear

    @classmethod
    def create(cls, new, inputs, width, outputs):
        return cls(new.hidden("first", inputs, width, size=3), new.output("last", width, outputs))

    def evaluate(self, z):
        output = self.last.convolve(self.first.convolve(z, tf.nn.relu))
        return output * tf.ensure_shape(tf.numpy_function(factor, [], tf.float32), [])


def set_off(record):
    """Make the files that $SET_OFF names, as STEP:FILE, once that step is logged."""
    for order in os.environ.get("SET_OFF", "").split():
        step, name = order.split(":")
        if record["step"] == int(step):
            Path(os.environ["FAULTS"], name).touch()
    if is_set("crash"):
        raise KeyboardInterrupt
    if is_set("link"):
        ctypes.c_double.in_dll(ctypes.CDLL(None), "link_bytes_per_second").value = 2e6


if os.environ.get("IGNORE_CROWDING"):  # by the tests that run beside this one
    pace.CROWDED_SHARE = float("inf")
train.main(sys.argv[1:], network=Faulty, callbacks=[set_off])
