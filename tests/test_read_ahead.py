"""The queue that reads ahead."""

import threading
from itertools import count, repeat, takewhile

import pytest

from dgd.read_ahead import ReadAhead


def test_results_keep_their_order_when_a_later_one_ends_first():
    second_is_done = threading.Event()

    def read(item):
        assert item or second_is_done.wait(60)
        second_is_done.set()
        return -item

    with ReadAhead(read, range(5), depth=2) as results:
        assert list(results) == [0, -1, -2, -3, -4]


def test_no_more_than_the_depth_is_taken_ahead():
    with ReadAhead(str, items := count(), depth=3) as results:
        assert next(iter(results)) == "0"
    assert next(items) == 4


@pytest.mark.parametrize("depth", [0, 3])
def test_items_may_be_skipped_or_unexpected(depth):
    with ReadAhead(str.upper, "abcdef", depth) as results:
        assert "".join(map(results.get, "acazdf")) == "ACAZDF"


def test_one_thread_can_drive_a_generator():
    values = (value for value in range(1, 50))
    with ReadAhead(lambda each: next(each, None), repeat(values), depth=2, threads=1) as results:
        assert list(takewhile(bool, results)) == list(range(1, 50))


def test_an_error_is_raised_in_its_turn():
    found = []
    with pytest.raises(ValueError, match="'x'"), ReadAhead(int, "12x4", depth=4) as results:
        found.extend(results)
    assert found == [1, 2]
