import threading

import pytest

from tfglow.system.threads import prefetch

pytestmark = pytest.mark.quick


def test_prefetch_keeps_order_and_raises_in_place():
    results = prefetch(lambda number: 12 // number, [4, 3, 0, 2], workers=3)
    assert [next(results), next(results)] == [3, 4]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_prefetch_takes_few_items_ahead_and_ends_its_threads():
    items, before = iter(range(1000)), set(threading.enumerate())
    results = prefetch(str, items, ahead=2)
    assert next(results) == "0"
    [worker] = set(threading.enumerate()) - before
    results.close()
    worker.join(30)
    assert next(items) == 3 and not worker.is_alive()
