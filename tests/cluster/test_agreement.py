import pytest

from tfglow.cluster.agreement import Failure, find_differences, merge_failures, name_ranks
from tfglow.errors import DataError

pytestmark = pytest.mark.quick


def test_many_ranks_are_named_briefly():
    hosts = {rank: f"n{rank // 8}" for rank in range(256)}
    assert name_ranks([0, 1, 2, 3, 5, 9], hosts) == "ranks 0-3, 5 on n0; rank 9 on n1"
    assert name_ranks(range(256), hosts).endswith("ranks 56-63 on n7; and 24 more hosts")


def test_different_failures_make_one_message():
    failures = {
        1: DataError("no shards", "in /a", fix="Copy them."),
        3: DataError("cut short", "b.tfrecords"),
    }
    merged = merge_failures(
        {rank: Failure.of(e) for rank, e in failures.items()}, {1: "a", 3: "b"}, 4
    ).error()
    assert isinstance(merged, DataError) and merged.shared  # so the ranks wait for rank 0's last save
    assert merged.report().splitlines() == [
        "error: 2 of 4 ranks failed",
        "  rank 1 on a: no shards",
        "    in /a",
        "  rank 3 on b: cut short",
        "    b.tfrecords",
        "  Copy them.",
    ]


def test_differences_in_data_and_versions_are_named_and_cut_short():
    shards = {f"shard-{number}": "9 bytes" for number in range(500)}
    ranks = [{"versions": {"numpy": "2.4"}, "data": shards}, {"versions": {"numpy": "1.26"}, "data": {}}]
    text = str(find_differences(ranks, {0: "a", 1: "b"}).error())
    for words in ("versions and data", "1.26: rank 1 on b", "shard-0 is", "nothing: rank 1 on b", "489 more"):
        assert words in text
    assert find_differences([ranks[0]] * 2, {}) is None
