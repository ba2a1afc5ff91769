import io
import os
import sys

import pytest

from tfglow.system.progress import Progress, per_second, tell

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("rate", "shown"), [(1234.56, "1234.6"), (1, "1.0"), (0.0454, "0.045")])
def test_a_slow_rate_is_not_shown_as_zero(rate, shown):
    assert per_second(rate, "images") == f"{shown} images/s"


def test_only_a_result_that_cannot_be_shown_is_an_error(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as broken:
        monkeypatch.setattr(sys, "stderr", broken)
        tell("a warning")
        Progress("training", 2).advance(urgent=True)
        with pytest.raises(BrokenPipeError):
            tell("a result", broken)
