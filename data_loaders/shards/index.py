"""The index of the records in a set of shards. Ranks build it together, and it is cached."""

import os
from collections import defaultdict

import numpy as np

from tfglow.data_loaders import cache
from tfglow.data_loaders.shards.folder import ShardSet
from tfglow.data_loaders.shards.reader import map_shards
from tfglow.errors import SAME_DATA_FIX, DataError, short_list
from tfglow.system.communicator import Communicator, Phase, share
from tfglow.system.progress import Progress


def index_shards(shards: ShardSet, comm: Communicator, threads: int) -> list[np.ndarray]:
    """Return `ShardFile.index` of every shard, the same on all ranks.

    Ranks that see the very same files divide them. Ranks with another copy index that copy, so that
    a difference between copies is found.
    """
    with comm.phase(Phase.INDEXING, str(shards.folder)):
        place = cache.entry("record-indexes", os.path.realpath(shards.folder), shards.rr)
        stamps = map_shards(lambda file: cache.stamp(file.status), shards.paths, threads)
        signature = comm.together(lambda: cache.digest(shards.names, list(stamps)))
        stored = cache.load_arrays(place, signature)
        cached = np.split(stored["records"], stored["ends"][:-1]) if stored else []
        signatures, have = zip(*comm.allgather((signature, bool(cached))), strict=True)
        peers = [rank for rank in range(comm.size) if signatures[rank] == signature]
        mine = share(len(shards.names), peers.index(comm.rank), len(peers))
        part = comm.together(lambda: cached[mine.start : mine.stop] or _scan(shards, mine, comm, threads))

        copies = defaultdict[str, set[tuple[str, str]]](set)  # the names and digests of each copy's shards
        digests = [(shards.names[i], cache.digest(index)) for i, index in zip(mine, part, strict=True)]
        for copy, found in comm.allgather((signature, digests)):
            copies[copy].update(found)
        comm.together(lambda: _require_same(shards, copies[signature], copies[signatures[0]]))
        if all(have):
            return cached
        parts = comm.allgather(part if signature == signatures[0] else [])
        whole = [index for part in parts for index in part]
        ends = np.cumsum([len(index) for index in whole])
        if not cached and not cache.save_arrays(place, signature, dict(ends=ends, records=np.vstack(whole))):
            comm.say(f"The index cannot be kept in {place.parent}; set TFGLOW_CACHE for a faster start.")
        return whole


def _scan(shards: ShardSet, numbers: range, comm: Communicator, threads: int) -> list[np.ndarray]:
    paths = shards.paths[numbers.start : numbers.stop]
    indexes = []
    with Progress(f"Indexing {shards.folder}", len(paths), "shards", show=comm.rank == 0) as progress:
        for index in map_shards(lambda file: file.index(comm.progress), paths, threads):
            indexes.append(index)
            progress.advance()
            comm.progress(f"{len(indexes)} of {len(paths)} shards in {shards.folder}")
    return indexes


def _require_same(shards: ShardSet, ours: set[tuple[str, str]], theirs: set[tuple[str, str]]) -> None:
    different = sorted({name for name, _ in ours ^ theirs})
    if different:
        summary = f"the shards in {shards.folder} differ from those of rank 0"
        raise DataError(summary, f"different: {short_list(different)}", fix=SAME_DATA_FIX)
