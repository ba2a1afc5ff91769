"""Measure anomaly maps and restoration on photographs of textures, with generated defects and noise.

    python benchmarks/inspection.py [--minutes 5] [--textures NAME ...] [--work maps ...] [--folder DIR]

Each texture is cut into three bands: to train `--preset auto --augment crop,flip` on, to validate and
calibrate on, and to test on. With `--folder`, finished runs are not repeated.

The textures and the rival denoisers are scikit-image's. A rival is tuned on the test pictures themselves.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from quality import train
from scipy import ndimage
from skimage import data as samples
from skimage import restoration

import tfglow
from tfglow.images.pictures import write_picture
from tfglow.inference import LoadedGlow
from tfglow.inference.inspection import Roc

TEXTURES = ("brick", "grass", "gravel")
KINDS = ("scratch", "noise", "flat blob", "blur", "brightness", "other texture")
SIDE, BANDS = 128, (288, 384)  # the columns at which the validation and the test band start
STRIP = 96  # the width of a picture to train or validate on
REPEATS, NOISE = 3, 15


def bands(name: str) -> list[np.ndarray]:
    return np.split(getattr(samples, name)()[..., None], BANDS, axis=1)


def test_pictures(name: str) -> np.ndarray:
    return bands(name)[2].reshape(-1, SIDE, SIDE, 1)


def trained(name: str, minutes: float, folder: Path) -> Path:
    if not (folder / name).exists():
        for split, band in zip(("train", "validation"), bands(name), strict=False):
            for number, strip in enumerate(np.split(band, band.shape[1] // STRIP, axis=1)):
                write_picture(folder / name / split / f"{number}.png", strip)
    flags = f"{folder / name} --augment crop,flip --max_minutes {minutes}"
    return train(flags, folder, sorted(os.sched_getaffinity(0))) / "checkpoints" / "best"


def spoiled(
    picture: np.ndarray, kind: str, other: np.ndarray, random: np.random.Generator
) -> list[np.ndarray]:
    """Return the picture with one defect, and the defect's mask."""
    canvas, centre = Image.new("1", (SIDE, SIDE)), random.integers(24, SIDE - 24, 2)
    if kind == "scratch":
        angle = random.uniform(0, np.pi)
        reach = 22 * np.array([np.cos(angle), np.sin(angle)])
        ImageDraw.Draw(canvas).line([*(centre - reach), *(centre + reach)], fill=1, width=2)
    else:
        radii = random.integers(8, 15, 2)
        ImageDraw.Draw(canvas).ellipse([*(centre - radii), *(centre + radii)], fill=1)
    mask, values, sign = np.asarray(canvas), picture.astype(float), random.choice([-1, 1])
    defect = {
        "scratch": values + 60 * sign,
        "noise": values + random.normal(0, 25, values.shape),
        "flat blob": np.full_like(values, values[mask].mean()),
        "blur": ndimage.gaussian_filter(values, (2, 2, 0)),
        "brightness": values + 40 * sign,
        "other texture": other - other.mean() + values.mean(),
    }[kind]
    return [np.where(mask[..., None], defect, values).round().clip(0, 255).astype(np.uint8), mask]


def defects(name: str, kind: str, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng([seed, TEXTURES.index(name), KINDS.index(kind)])
    others = [picture for each in TEXTURES if each != name for picture in test_pictures(each)]
    pictures = np.repeat(test_pictures(name), REPEATS, axis=0)
    pairs = [spoiled(each, kind, others[random.integers(len(others))], random) for each in pictures]
    return np.stack([image for image, _ in pairs]), np.stack([mask for _, mask in pairs])


def measure_maps(models: dict[str, LoadedGlow]) -> None:
    def auroc(name: str, kind: str) -> float:
        (images, masks), roc = defects(name, kind), Roc()
        roc.add(models[name].anomaly_map(images), masks)
        return roc.area()

    areas = np.array([[auroc(name, kind) for name in models] for kind in KINDS])
    print(f"| pixel AUROC | {' | '.join(models)} | mean |\n{'|---' * (len(models) + 2)}|")
    for kind, row in zip([*KINDS, "mean"], [*areas, areas.mean(0)], strict=True):
        print(f"| {kind} | {' | '.join(f'{area:.3f}' for area in [*row, row.mean()])} |")


def psnr(images: np.ndarray, clean: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / np.mean(np.square(images.astype(float) - clean))))


def with_noise(clean: np.ndarray) -> np.ndarray:
    return (
        (clean + np.random.default_rng(0).normal(0, NOISE, clean.shape)).round().clip(0, 255).astype(np.uint8)
    )


def rivals(noisy: np.ndarray, clean: np.ndarray) -> list[float]:
    """Return the best PSNR of total variation and of non-local means."""
    planes, truth = noisy[..., 0].astype(float), clean[..., 0]
    variation = max(
        psnr(np.stack([restoration.denoise_tv_chambolle(each, weight) for each in planes]), truth)
        for weight in np.geomspace(2, 40, 20)
    )
    means = max(
        psnr(
            np.stack([restoration.denoise_nl_means(each, size, reach, h, sigma=NOISE) for each in planes]),
            truth,
        )
        for size in (3, 5, 7, 9)
        for reach in (3, 6, 11)
        for h in NOISE * np.array([0.4, 0.55, 0.7, 0.85, 1.0, 1.2])
    )
    return [variation, means]


def measure_restore(models: dict[str, LoadedGlow]) -> None:
    print(
        "| dB | noisy | total variation | non-local means | tfglow | its seconds |\n|---|---|---|---|---|---|"
    )
    for name, glow in models.items():
        clean = test_pictures(name)
        noisy, started = with_noise(clean), time.perf_counter()
        ours, seconds = psnr(glow.restore(noisy, NOISE), clean), time.perf_counter() - started
        figures = (f"{each:.2f}" for each in (psnr(noisy, clean), *rivals(noisy, clean), ours))
        print(f"| {name} | {' | '.join(figures)} | {seconds:.0f} |", flush=True)


def measure_memory(name: str, model: Path, folder: Path) -> None:
    print("| side | peak MiB | seconds |\n|---|---|---|")
    for side in (1024, 4096):
        write_picture(
            folder / "large.png", np.tile(getattr(samples, name)()[..., None], (side // 512, side // 512, 1))
        )
        outputs = ["--out", folder / "large.csv", "--maps", folder / "maps", "--overwrite"]
        command, started = (
            [sys.executable, "-m", "tfglow", "score", model, folder / "large.png"],
            time.perf_counter(),
        )
        process = subprocess.Popen([*command, *outputs], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command} failed")
        print(f"| {side} | {usage.ru_maxrss / 1024:.0f} | {time.perf_counter() - started:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=5.0, help="of training on each texture")
    parser.add_argument("--textures", nargs="+", choices=TEXTURES, default=TEXTURES)
    parser.add_argument("--work", nargs="*", choices=("maps", "restore", "memory"))
    parser.add_argument("--folder", type=Path, help="for the runs (default: a temporary folder)")
    args = parser.parse_args()
    folder = args.folder or Path(tempfile.mkdtemp(prefix="inspection-"))
    work = ("maps", "restore", "memory") if args.work is None else args.work
    paths = {name: trained(name, args.minutes, folder) for name in args.textures}
    if "memory" in work:  # first, as a child's peak counts the memory of its parent
        measure_memory(*next(iter(paths.items())), folder)
    if "maps" in work:
        measure_maps({name: tfglow.load(path) for name, path in paths.items()})
    if "restore" in work:
        measure_restore({name: tfglow.load(path) for name, path in paths.items()})


if __name__ == "__main__":
    main()
