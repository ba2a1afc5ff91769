"""Check and time a training step's XLA programs on a GPU machine that has JAX, but no TensorFlow.

    .venv/bin/python benchmarks/gpu_replay.py bundle FILE --preset cifar10 --global_batch 64
    python benchmarks/gpu_replay.py run FILE [--json]

`bundle` takes the flags of train.py and needs no GPU. It writes the programs, in float32 and bfloat16, with a
sample of the CPU's gradient; weights and images come from a seed. `run` needs only this folder and JAX,
and uses JAX's default device. If normflows is installed, it is timed on the same device.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import time
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from timing import median_seconds

MAX_BUNDLE_BYTES = 32 * 2**20
SAMPLED = 512  # values of each weight's gradient
# The loss's error in bits/dim, and the worst weight's relative error. A GPU rounds float32 products to TF32.
TOLERANCES = {"float32": (2e-3, 0.05), "bfloat16": (2e-2, 0.25)}
LOSSES = "losses"
PEER_FLAGS = ("width", "depth", "n_levels", "flow_coupling")
Arrays = dict[str, Any]


# What both sides make from the seed


def seeded(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def make_weight(name: str, shape: list[int]) -> np.ndarray:
    """Like a fresh weight, but nowhere zero, so that every gradient is tried."""
    random = seeded(name)
    if "/shuffle/" in name:
        return random.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1)
    if name.endswith("/invconv/W"):
        value = np.linalg.qr(random.standard_normal(shape))[0]
    elif name.endswith("/invconv/P"):
        value = np.broadcast_to(np.eye(shape[-1]), shape)
    elif name.endswith("/invconv/sign_S"):
        value = np.ones(shape)
    else:
        deviation = 0.05 if name.endswith(("/l_1/W", "/l_2/W")) else 0.002
        value = deviation * random.standard_normal(shape, np.float32)
    return value.astype(np.float32)


def make_images(about: Mapping[str, Any]) -> Arrays:
    random, shape = seeded("images"), [about["images"], *about["image_shape"]]
    return {
        "images": random.integers(0, 256, shape, np.uint8),
        "labels": random.integers(0, max(1, about["n_classes"]), shape[0]),
        "noise": random.random(shape, np.float32) / 2 ** about["n_bits"],
    }


def digest(sums: Mapping[str, Any]) -> dict[str, list[float]]:
    """The losses, and a sample of each gradient."""
    samples = {}
    for name, value in sums.items():
        flat = np.asarray(value).ravel()
        samples[name] = (flat if flat.size <= SAMPLED else seeded(name).choice(flat, SAMPLED)).tolist()
    return samples


# With TensorFlow


def write_bundle(path: Path, flags: list[str]) -> None:
    from tfglow.config.flags import parse_flags
    from tfglow.engine import xla
    from tfglow.engine.runtime import start_tensorflow

    settings = parse_flags(flags, "gpu_replay.py bundle FILE").settings
    start_tensorflow()
    from gpu_export import Exporter

    from tfglow.training.plan import forward_flops

    exporter = Exporter(settings)
    config, weights = exporter.glow.config, exporter.glow.store.by_name
    about = {
        "images": exporter.images,
        "image_shape": config.image_shape,
        "n_bits": config.n_bits,
        "n_classes": config.n_classes,
        "flops": 3 * exporter.images * forward_flops(config),
        "peer": {name: getattr(settings, name) for name in PEER_FLAGS},
        "weights": {name: weight.shape.as_list() for name, weight in weights.items()},
        "xla_flags": xla.as_text(xla.GPU_FLAGS),
        "steps": {},
    }
    for name, weight in weights.items():
        weight.assign(make_weight(name, weight.shape.as_list()))
    about["expected"] = digest(exporter.sums_on_this_device(settings, **make_images(about)))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as bundle:
        for precision in TOLERANCES:
            plan = exporter.plan(dataclasses.replace(settings, precision=precision))
            programs = exporter.programs(plan)
            signatures = {name: [each.inputs, each.outputs] for name, each in programs.items()}
            about["steps"][precision] = {"micro_batch": plan.micro_batch, "programs": signatures}
            for name, program in programs.items():
                bundle.writestr(f"{precision}/{name}.pb", program.hlo)
        bundle.writestr("about.json", json.dumps(about))
    size = path.stat().st_size
    print(f"wrote {path}: {size / 2**20:.1f} MiB")
    if size > MAX_BUNDLE_BYTES:
        sys.exit("error: that is over 32 MiB. Use a smaller --image_size.")


# With JAX


class Replay:
    """One precision's step. All arrays live in one dict, under the names that the programs use."""

    def __init__(self, bundle: zipfile.ZipFile, about: Mapping[str, Any], precision: str) -> None:
        import jax
        from hlo_module import load

        step = about["steps"][precision]
        self.signatures = step["programs"]
        self.programs = {name: load(bundle.read(f"{precision}/{name}.pb")) for name in self.signatures}
        self.parts = [name for name in self.programs if name == "top" or name.startswith("level_")]
        self.factorize = jax.jit(factorize)
        arrays: Arrays = {"rates": np.float32([1e-6, 1])}  # the step's size, and no clipping
        for name, shape in about["weights"].items():
            arrays[f"weights/{name}"] = arrays[f"average/{name}"] = weight = make_weight(name, shape)
            arrays[f"first_moment/{name}"] = arrays[f"second_moment/{name}"] = np.zeros_like(weight)
        self.arrays = {name: jax.numpy.array(value) for name, value in arrays.items()}
        images, count, size = make_images(about), about["images"], step["micro_batch"]
        self.micro_batches = []
        for slots in np.arange(-(-count // size) * size).reshape(-1, size):
            batch = {f"batch/{name}": value[slots % count] for name, value in images.items()}
            batch["batch/shares"] = ((slots < count) / count).astype(np.float32)
            self.micro_batches.append(jax.device_put(batch))

    def step(self) -> tuple[Arrays, np.ndarray]:
        """Take a step. Returns the sums that it used, and the losses and norm that it measured."""
        arrays = self.arrays | self.factorize({k: v for k, v in self.arrays.items() if _is_matrix(k)})
        for batch in self.micro_batches:
            arrays |= batch
            for part in self.parts:
                arrays |= (results := self._run(part, arrays))
                if batch is self.micro_batches[0]:
                    arrays |= {f"total/{name}": value for name, value in _under("sums/", results).items()}
                else:
                    arrays |= self._run(f"add_{part}", arrays)
            arrays = {name: value for name, value in arrays.items() if not name.startswith("memory/")}
        measured = np.asarray(self._run("measure", arrays)["measured"])
        self.arrays |= self._run("update", arrays)
        return _under("total/", arrays), measured

    def _run(self, program: str, arrays: Arrays) -> Arrays:
        inputs, outputs = self.signatures[program]
        return dict(zip(outputs, self.programs[program]([arrays[name] for name in inputs]), strict=True))


def factorize(matrices: Arrays) -> Arrays:
    """JAX's counterpart of `Glow.factorize`, which TensorFlow runs outside XLA."""
    import jax.numpy as jnp

    factors = {}
    for name, matrix in matrices.items():
        level, wide = name.removeprefix("weights/").removesuffix("/invconv/W"), matrix.astype(jnp.float64)
        factors[f"factors/{level}/log_abs_det"] = jnp.linalg.slogdet(wide)[1].astype(matrix.dtype)
        factors[f"factors/{level}/inverse"] = jnp.linalg.inv(wide).astype(matrix.dtype)
    return factors


def _is_matrix(name: str) -> bool:
    return name.startswith("weights/") and name.endswith("/invconv/W")


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): value for name, value in arrays.items() if name.startswith(prefix)}


def errors(actual: Mapping[str, list], expected: Mapping[str, list]) -> tuple[float, float]:
    """The loss's error, and the largest relative error of a weight's gradient."""
    relative = [
        np.linalg.norm(np.subtract(actual[name], values)) / max(np.linalg.norm(values), 1e-30)
        for name, values in expected.items()
        if name != LOSSES
    ]
    return abs(actual[LOSSES][0] - expected[LOSSES][0]), float(np.max(relative))


def matmul_flops(precision: str) -> float:
    """The rate of one large product, on random numbers, as zeros draw less power and run faster."""
    import jax

    side = 1024 if jax.default_backend() == "cpu" else 8192
    matrix, product = jax.random.normal(jax.random.key(0), [side, side], precision), jax.jit(jax.numpy.matmul)
    product(matrix, matrix).block_until_ready()
    return 2 * side**3 / median_seconds(lambda: product(matrix, matrix).block_until_ready(), 10)


def replay(bundle: zipfile.ZipFile, about: Mapping[str, Any], precision: str, steps: int) -> dict[str, Any]:
    started = time.perf_counter()
    replayed = Replay(bundle, about, precision)
    sums, measured = replayed.step()
    finite = np.isfinite(measured).all()
    first_step = time.perf_counter() - started
    loss_error, gradient_error = errors(digest(sums), about["expected"])
    most_for_loss, most_for_gradient = TOLERANCES[precision]
    seconds, rate = median_seconds(replayed.step, steps), matmul_flops(precision)
    return {
        "passed": bool(loss_error <= most_for_loss and gradient_error <= most_for_gradient and finite),
        "loss_error": loss_error,
        "gradient_error": gradient_error,
        "first_step_seconds": first_step,
        "step_ms": 1e3 * seconds,
        "images_per_second": about["images"] / seconds,
        "matmul_tflops": rate / 1e12,
        "share_of_matmul": about["flops"] / seconds / rate,
    }


def peer_rates(about: Mapping[str, Any], precision: str, device: str, args: argparse.Namespace) -> Arrays:
    """normflows' images/s, eager and compiled, or why there is no figure."""
    height, width, channels = about["image_shape"]
    if height != width:
        return {"normflows": "not run: the images are not square"}
    flags = about["peer"] | dict(image_size=height, channels=channels, global_batch=about["images"])
    flags |= dict(precision=precision, device=device, steps=args.steps)
    command = [args.peer_python, Path(__file__).with_name("normflows_glow.py")]
    command += [f"--{name}={value}" for name, value in flags.items()]
    rates: Arrays = {}
    for name, more in {"normflows": [], "normflows_compiled": ["--compile"]}.items():
        result = subprocess.run([*command, *more], capture_output=True, text=True)
        if result.returncode:
            rates[name] = f"not run: {''.join(result.stderr.splitlines()[-1:])}"
        else:
            rates[name] = json.loads(result.stdout.splitlines()[-1])["train_images_per_second"]
    return rates


def run(args: argparse.Namespace) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # normflows needs the GPU's memory too
    with zipfile.ZipFile(args.file) as bundle:
        about = json.loads(bundle.read("about.json"))
        os.environ["XLA_FLAGS"] = about["xla_flags"] + os.environ.get("XLA_FLAGS", "")
        import jax

        jax.config.update("jax_enable_x64", True)
        device = jax.devices()[0]
        figures = {precision: replay(bundle, about, precision, args.steps) for precision in about["steps"]}
    for precision, each in figures.items():
        if not args.no_peer:
            each |= peer_rates(about, precision, "cpu" if device.platform == "cpu" else "cuda", args)
        rates = [value for name, value in each.items() if name.startswith("normflows")]
        if measured := [rate for rate in rates if isinstance(rate, float)]:
            each["ratio_to_normflows"] = each["images_per_second"] / max(measured)
    if args.json:
        print(json.dumps({"device": device.device_kind, **figures}))
    else:
        print(f"| {device.device_kind} | {' | '.join(figures)} |\n|---|---|---|")
        for key in dict.fromkeys(key for each in figures.values() for key in each):
            values = [each.get(key, "") for each in figures.values()]
            cells = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in values]
            print(f"| {key} | {' | '.join(cells)} |")
    if failed := [precision for precision, each in figures.items() if not each["passed"]]:
        sys.exit(f"error: in {' and '.join(failed)}, the loss or the gradient differs from the CPU's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    bundling, running = commands.add_parser("bundle"), commands.add_parser("run")
    bundling.add_argument("file", type=Path)
    bundling.add_argument("flags", nargs=argparse.REMAINDER, help="of train.py")
    running.add_argument("file", type=Path)
    running.add_argument("--steps", type=int, default=10, help="steps to time")
    running.add_argument("--json", action="store_true")
    running.add_argument("--peer_python", default=sys.executable, help="a Python that has normflows")
    running.add_argument("--no_peer", action="store_true", help="leave normflows out")
    args = parser.parse_args()
    if args.command == "bundle":
        write_bundle(args.file, args.flags)
    else:
        run(args)


if __name__ == "__main__":
    main()
