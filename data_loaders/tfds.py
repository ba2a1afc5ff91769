"""Datasets from tensorflow-datasets. A worker prepares them; their files are read here, without it."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tfglow.config.problems import Loader, get_problem
from tfglow.data_loaders import cache
from tfglow.data_loaders.convert.folders import SPLIT_NAMES
from tfglow.data_loaders.convert.sources import Item, Pictures, reading
from tfglow.data_loaders.dataset import data_homes
from tfglow.data_loaders.shards import records
from tfglow.data_loaders.shards.reader import ShardFile
from tfglow.errors import DataError, UsageError
from tfglow.system.communicator import Communicator
from tfglow.system.progress import Progress, tell

CONNECT_SECONDS = 12
_NAME = re.compile(r"[A-Za-z]\w*(/[\w.+-]+)?(:[0-9*.]+)?", re.ASCII)
_WORKER = Path(__file__).with_name("tfds_worker.py")
# Newer ones need protobuf 5 without saying so, and TensorFlow 2.17 holds it at 4.
_OLDER_METADATA = "With TensorFlow 2.17, run: pip install 'tensorflow-metadata<1.17'"
_NO_DEVICES_NO_CLOUD = {"CUDA_VISIBLE_DEVICES": "", "NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}


@dataclass(frozen=True)
class Prepared:
    """A dataset on disk, as TFDS describes it."""

    name: str
    file_format: str
    files: dict[str, list[str]]
    counts: dict[str, int]
    image_key: str
    shape: list[int | None]
    label_key: str
    classes: list[str]

    @property
    def paths(self) -> list[Path]:
        return [Path(file) for files in self.files.values() for file in files]

    def examples(self, split: str) -> Iterator[tuple[bytes, int]]:
        """Yield each encoded image and its label, in the stored order."""
        count = 0
        for file in self.files[split]:
            for number, payload in enumerate(_payloads(Path(file), self.file_format)):
                try:
                    fields = records.parse(payload)
                    label = fields[self.label_key].int64_list.value[0] if self.classes else 0
                    yield fields[self.image_key].bytes_list.value[0], label
                except (records.BadRecord, IndexError):
                    raise DataError(f"{file}, record {number}: it has no image, or no label") from None
                count += 1
        if count != self.counts[split]:
            folder = Path(self.files[split][0]).parent
            raise DataError(
                f"{folder} has {count:,} of its {self.counts[split]:,} {split} examples",
                fix="Delete the folder, so that it is prepared again.",
            )


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        fix = "Write tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:1.0.0."
        raise UsageError(f"tfds:{name} is not the name of a dataset", fix=fix)


def prepare(name: str, data_dir: str, comm: Communicator, is_taken: bool = False) -> Prepared:
    """Find the dataset on disk, or download it. This rank does so alone.

    If --data_dir `is_taken` by pictures, only a dataset that is built from files fetched by hand goes there.
    """
    check_name(name)
    request = _request(name, data_dir)
    place = cache.entry("tfds", request)
    stored = cache.load_arrays(place, name)  # the worker's last result, since it is slow to start
    if stored:
        facts, signature = json.loads(str(stored["facts"]))
        with suppress(DataError):  # the files are gone
            if signature == cache.signature(Prepared(**facts).paths):
                return Prepared(**facts)
    prepared = Prepared(**_run_worker(request | {"is_taken": is_taken}, comm))
    facts = json.dumps([vars(prepared), cache.signature(prepared.paths)])
    cache.save_arrays(place, name, {"facts": np.array(facts)})
    return prepared


def other_data(name: str, data_dir: str) -> DataError:
    """Return the error for a --data_dir that holds the user's own data, and not this dataset."""
    return DataError(
        f"--data_dir {data_dir} holds other data than {name}",
        fix="To use what is there, give --problem custom. Or leave --data_dir out, or name an empty folder.",
    )


def is_in(name: str, data_dir: str) -> bool:
    """Return whether --data_dir holds, or is, a folder in which the dataset has been prepared."""
    home, name = data_homes(data_dir)[0], re.split("[/:]", name)[0]
    is_its_own = home.name == name or (name in home.parts and os.path.exists(home / "dataset_info.json"))
    folders = [home] if is_its_own else [home / name, home / "tensorflow_datasets" / name]
    patterns = ("dataset_info.json", "*/dataset_info.json", "*/*/dataset_info.json")
    return any(any(folder.glob(pattern)) for folder in folders for pattern in patterns)


def pictures(prepared: Prepared, by_position: bool = False) -> Pictures:
    """Return the training, validation and test splits for conversion. See `DataSettings.by_position`."""
    roles = {SPLIT_NAMES.get(split, ""): split for split in prepared.files}
    train = roles.get("train") or max(prepared.counts, key=lambda split: prepared.counts[split])
    used = {train: "train"}
    for role in [role for role in ("validation", "test") if role in roles][: 1 if by_position else 2]:
        has_labels = next(prepared.examples(roles[role]), (b"", -1))[1] >= 0  # withheld ones are -1
        if roles[role] != train and (has_labels or (role == "test" and not by_position)):
            used[roles[role]] = role

    def items() -> Iterator[Item]:
        examples = (example for split in used for example in prepared.examples(split))
        return (Item(number, image, label) for number, (image, label) in enumerate(examples))

    height, width, channels = prepared.shape
    return Pictures(
        f"tfds:{prepared.name}",
        names=[f"{split}[{number}]" for split in used for number in range(prepared.counts[split])],
        items=items,
        splits=[role for split, role in used.items() for _ in range(prepared.counts[split])],
        classes=prepared.classes,
        shape=(height, width, 1 if channels == 1 else 3) if height and width else None,
    )


def _payloads(path: Path, file_format: str) -> Iterator[bytes]:
    if file_format == "tfrecord":
        file = ShardFile(path)
        if file.status.st_size:
            yield from (file.payload(number, *frame) for number, frame in enumerate(file.frames()))
    elif file_format == "array_record":
        from array_record.python.array_record_module import ArrayRecordReader

        with reading(path):
            reader = ArrayRecordReader(str(path))
            yield from (reader.read() for _ in range(reader.num_records()))
    else:
        raise DataError(f"{path} is in the format {file_format}", fix="Use tfrecord or array_record.")


def _request(name: str, data_dir: str) -> dict[str, Any]:
    homes = data_homes(data_dir)
    usual = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser().absolute()
    search = [folder for home in homes for folder in (home, home / "tensorflow_datasets")]
    search += [home.parent for home in homes if home.name == name]
    use_given = data_dir and (not homes[0].exists() or os.access(homes[0], os.W_OK))
    if not use_given:  # a folder that cannot be written may still hold the files to prepare it from
        search.append(usual)
    return {
        "name": name,
        "search": [str(folder) for folder in search],
        "target": str(homes[0] if use_given else usual),
        "manual": str(homes[0]) if data_dir else None,
    }


def _run_worker(request: dict[str, Any], comm: Communicator) -> dict[str, Any]:
    # -P keeps this folder's modules from hiding libraries. Popen uses vfork, which MPI does not mind.
    command = [sys.executable, "-P", str(_WORKER), json.dumps(request), str(CONNECT_SECONDS)]
    pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stderr=log, env=os.environ | _NO_DEVICES_NO_CLOUD, **pipes) as worker,
    ):
        last = _show_progress(map(json.loads, worker.stdout or ()), request["name"], comm)
        if "result" in last:
            return last["result"]
        log.seek(0)
        tail = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    died = {"failure": "other", "reason": f"it ended with status {worker.returncode}: {tail}"}
    raise _failure(last or died, request)


def _show_progress(messages: Iterable[dict[str, Any]], name: str, comm: Communicator) -> dict[str, Any]:
    """Show the worker's progress. Return its result or its failure, or {} if it died."""
    shown = 0
    with ExitStack() as stack:
        for message in messages:
            comm.progress(name)
            if "result" in message or "failure" in message:
                return message
            if message.get("waiting") == 0:
                tell(f"Another process is downloading {name}; waiting for it.")
            if "started" in message:
                others = f" on rank {comm.rank}; the other ranks wait" if comm.size > 1 else ""
                tell(f"Downloading {name} into {message['started']}{others}.")
                progress = stack.enter_context(Progress(f"Downloading {name}", None, "MB"))
            if message.get("total"):
                done, total = message["done"] // 10**6, message["total"] // 10**6
                progress.advance(done - shown, f"of {total} MB" if done < total else "preparing the examples")
                shown = done
    return {}


def _failure(message: dict[str, str], request: dict[str, Any]) -> DataError:
    name, reason = request["name"], message["reason"]
    if message["failure"] == "taken":
        return other_data(name, request["manual"])
    if message["failure"] == "unknown":
        fix = f"{reason} The names are at https://www.tensorflow.org/datasets/catalog.".strip()
        return DataError(f"tensorflow-datasets has no dataset named {name}", fix=fix)
    if message["failure"] != "download":
        fix = _OLDER_METADATA if "runtime_version" in reason else ""
        return DataError(f"tensorflow-datasets cannot provide {name}", reason, fix=fix)
    url, known = message["url"], get_problem(name)
    files = url.rpartition("/")[2] if known.loader is not Loader.IDX else "its four .gz files"
    where = f"in {request['manual']}" if request["manual"] else "in a folder, and give that as --data_dir"
    return DataError(
        f"{name} is not on this machine, and cannot be downloaded",
        f"{url}: {reason}",
        fix=f"Fetch {files} elsewhere and put the download {where}.\n"
        "With no --data_dir, --preset quickstart needs no network after `apt install dataset-fashion-mnist`.",
    )
