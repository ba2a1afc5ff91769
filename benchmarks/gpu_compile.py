"""What a training step would cost an A100, by XLA's own output for one. Needs no GPU.

    .venv/bin/python benchmarks/gpu_compile.py --preset cifar10 --global_batch 64 [--json] [--dump DIR]

It takes the flags of train.py, and gives the whole batch to one rank of a job. The counts are the compiler's,
without autotuning. The time is an estimate: each launch takes the longest of its bytes at 1.6 TB/s, its
products at 120 TFLOP/s (240 in bfloat16), and 3 microseconds. JAX is installed into an environment of its
own, in the cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from environments import python_with

from tfglow.config.flags import Parser, add_training_flags, resolve_arguments
from tfglow.config.settings import Settings
from tfglow.engine import xla
from tfglow.engine.runtime import start_tensorflow
from tfglow.errors import TfglowError

SUMMED = ("launches", "traffic_gb", "tflop", "estimated_ms", "products_alone_ms")
ROW = "| {name} | {runs} | {launches:,} | {traffic_gb:.1f} | {estimated_ms:.1f} | {products_alone_ms:.1f} |"


def write_programs(settings: Settings, folder: Path) -> tuple[str, dict[str, Any]]:
    """Write NAME.pb for each program. Returns the plan, and the programs."""
    start_tensorflow()
    from gpu_export import Exporter

    exporter = Exporter(settings)
    plan = exporter.plan(settings)
    programs = exporter.programs(plan)
    folder.mkdir(parents=True, exist_ok=True)
    for name, program in programs.items():
        (folder / f"{name}.pb").write_bytes(program.hlo)
    return plan.describe(), programs


def measure(settings: Settings, folder: Path, python: Path) -> dict[str, Any]:
    flags = xla.as_text(xla.GPU_FLAGS) + os.environ.get("XLA_FLAGS", "")
    plan, exported = write_programs(settings, folder)
    command = [python, Path(__file__).with_name("hlo_cost.py"), *(folder / f"{name}.pb" for name in exported)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"XLA_FLAGS": flags})
    if result.returncode:
        sys.exit(f"compiling for an A100 failed:\n{result.stderr}")
    programs = {}
    for (name, program), once in zip(exported.items(), json.loads(result.stdout), strict=True):
        programs[name] = once | {key: program.runs * once.get(key, 0) for key in SUMMED}
        programs[name] |= {"runs": program.runs, "gradient_gb": program.gradient_bytes / 1e9}
    sums = {key: round(sum(each[key] for each in programs.values()), 2) for key in SUMMED}
    return {**sums, "plan": plan, "programs": programs}


def main() -> None:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="keep each program there, as NAME.pb")
    parser.add_argument("--jax_python", type=Path, help="a Python that has requirements-jax.txt already")
    add_training_flags(parser)
    args = parser.parse_args()
    settings = resolve_arguments(args).settings
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(settings, args.dump or Path(scratch), args.jax_python or python_with("jax"))
    if args.json:
        print(json.dumps(figures))
        return
    print(figures["plan"], end="\n\n")
    print("| program | runs | launches | traffic, GB | estimate, ms | products alone, ms |")
    print("|---|---|---|---|---|---|")
    for name, each in figures["programs"].items():
        print(ROW.format(name=name, **each))
    print(ROW.format(name="the step", runs="", **figures))


if __name__ == "__main__":
    try:
        main()
    except TfglowError as error:
        print(error.report(), file=sys.stderr)
        sys.exit(error.status)
