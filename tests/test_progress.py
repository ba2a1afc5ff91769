import pytest

from tfglow.progress import per_second

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("rate", "shown"), [(1234.56, "1234.6"), (1, "1.0"), (0.0454, "0.045")])
def test_a_slow_rate_is_not_shown_as_zero(rate, shown):
    assert per_second(rate, "images") == f"{shown} images/s"
