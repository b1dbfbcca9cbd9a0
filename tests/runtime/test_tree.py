"""The shape of the merge tree, on which repeatable bits depend."""

from types import SimpleNamespace

import pytest

from streamscale.runtime.executor import Branches, Threads, merge_in_tree


def test_neighbours_merge_first_and_the_rest_joins_from_below():
    assert merge_in_tree("abcdefg", tuple, 2) == ((("a", "b"), ("c", "d")), (("e", "f"), "g"))


@pytest.mark.parametrize("fan_in", [2, 3, 8])
def test_bundled_tasks_merge_in_the_same_tree(fan_in):
    job = SimpleNamespace(name="nest", fan_in=fan_in, run=str, merge=tuple)
    branches = Branches(job)
    for count in range(140):
        tasks, shares = [(number, 1) for number in range(count)], []
        bundled = Threads(2).map_reduce(branches, branches.bundle(tasks), shares.append)
        assert bundled == merge_in_tree(map(str, range(count)), tuple, fan_in)
        assert sum(shares) == count
