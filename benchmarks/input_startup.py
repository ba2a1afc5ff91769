"""Time and memory from opening shards to the first batch, as the number of records grows.

    python benchmarks/input_startup.py

Each start is a fresh process, and the shards are in the page cache. The second finds the cached index.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

from input_speed import write_shards

from tfglow.config.settings import Settings
from tfglow.data_loaders import check_data, open_data

RECORDS_A_SHARD = 1000


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def start(root: str) -> tuple[float, float]:
    """Seconds of processor time, and the growth of peak memory in MiB."""
    settings = Settings(problem="custom", data_dir=root)
    before, began = resident_mib("VmRSS"), time.process_time()
    check_data(settings)
    open_data(settings).train_batch(range(64))
    return time.process_time() - began, resident_mib("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image_size", type=int, default=32, help="at 32, a million records take 3.2 GB")
    side = parser.parse_args().image_size
    print("| records | first start | second start |\n|---|---|---|")
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TFGLOW_CACHE"] = folder
            write_shards(Path(folder), side, count, shards=count // RECORDS_A_SHARD)
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                starts = [pool.apply(start, (folder,)) for _ in range(2)]
        print(f"| {count:,} |", *(f"{seconds:.2f} s, {mib:.0f} MiB |" for seconds, mib in starts), flush=True)


if __name__ == "__main__":
    main()
