"""Train a model, alone or under mpiexec or srun."""

import argparse

from tfglow.config.flags import add_training_flags, resolve_arguments
from tfglow.train import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_flags(parser)


def run(args: argparse.Namespace) -> None:
    train(resolve_arguments(args))
