"""What code that shares work among ranks may ask of them, without knowing about MPI."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from types import SimpleNamespace
from typing import Protocol, TypeVar

T = TypeVar("T")


class Phase(Enum):
    """What a rank is doing. The watchdog gives each phase a deadline that fits it."""

    CHECKING = "checking the data"
    JOINING = "joining the other ranks"
    IMPORTING = "starting TensorFlow"
    PROBING = "the first allreduce"
    DOWNLOADING = "downloading"
    INDEXING = "indexing the data"
    RESTORING = "reading the checkpoint"
    COMPILING = "compiling"
    STEPPING = "training"
    VALIDATING = "validating"
    SAMPLING = "drawing samples"
    SAVING = "saving"
    EXITING = "exiting"


class Communicator(Protocol):
    """The ranks of a job. All ranks must make the calls that pass values in the same order."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    def allgather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""

    def broadcast(self, value: T | None) -> T:
        """Rank 0's value, of any size."""

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If it raises a TfglowError on any, all raise one that names them."""

    def from_rank_0(self, read: Callable[[], T]) -> T:
        """Run `read` on rank 0 only. Every rank gets its result, or raises its TfglowError."""
        return self.broadcast(self.together(lambda: read() if self.rank == 0 else None))

    def agree(self, **mine: float) -> SimpleNamespace:
        """Return the largest value that any rank gave for each name. So a flag is set if any rank set it."""
        everyone = self.allgather(mine)
        return SimpleNamespace(**{name: max(each[name] for each in everyone) for name in mine})

    def phase(self, phase: Phase, detail: str = "") -> AbstractContextManager[None]:
        """Work under this phase's deadline; the enclosing phase comes back afterwards."""

    def progress(self, detail: str = "") -> None:
        """Restart the current phase's deadline. Cheap, and safe from any thread."""

    def say(self, text: str) -> None:
        """Tell the user once, from rank 0, on standard error."""


class SingleProcess(Communicator):
    """A communicator of one process, with no watchdog."""

    rank, size, local_rank, local_size = 0, 1, 0, 1

    def allgather(self, value: T) -> list[T]:
        return [value]

    def broadcast(self, value: T | None) -> T:
        return value  # type: ignore[return-value]

    def together(self, work: Callable[[], T]) -> T:
        return work()

    def phase(self, phase: Phase, detail: str = "") -> AbstractContextManager[None]:
        return nullcontext()

    def progress(self, detail: str = "") -> None:
        pass

    def say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


def share(count: int, rank: int, size: int) -> range:
    """This rank's slice of `count` items. Slices are contiguous and differ in length by at most one."""
    each, extra = divmod(count, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def in_turns(comm: Communicator, work: Callable[[], T]) -> T:
    """Run `work` on rank 0, then on one rank of each host, then on the rest.

    So it is done once for each disk, even where file locks do not reach across hosts; later turns find
    the result in place.
    """
    my_turn = 0 if comm.rank == 0 else 1 if comm.local_rank == 0 else 2
    turns = [comm.together(work if turn == my_turn else lambda: None) for turn in range(3)]
    return turns[my_turn]  # type: ignore[return-value]
