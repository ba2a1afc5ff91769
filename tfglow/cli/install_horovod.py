"""Build Horovod for this environment."""

import argparse
import sys
from pathlib import Path

from tfglow.errors import UsageError
from tfglow.system.progress import tell
from tfglow.tools.horovod_build.install import check, install
from tfglow.tools.horovod_build.source import ARCHIVE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", action="store_true", help="with NCCL; needs a CUDA 12 toolkit, but no GPU")
    parser.add_argument("--source", type=Path, metavar="FILE", help=f"a copy of {ARCHIVE} to build from")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--force", action="store_true", help="compile even if Horovod works or is cached")
    action.add_argument("--check", action="store_true", help="change nothing; fail unless it is ready")


def run(args: argparse.Namespace) -> None:
    if sys.platform != "linux":
        raise UsageError(
            "Horovod is built on Linux only", fix="Train in one process, or use the Docker image."
        )
    if args.check and args.source:
        tell("warning: --source has no effect with --check")
    found = check(args.gpu) if args.check else install(args.gpu, args.force, args.source)
    transport = "NCCL and MPI" if found.has_nccl else "MPI"
    print(f"Horovod {found.version} is ready, with {transport} ({found.mpi_libraries[0]})")
