"""Patches on instances, classes and modules leave each as they found it."""

import copy
import math
import pickle
import traceback

import pytest

from memguard.patches import Patches


class Base:
    def double(self, number):
        return 2 * number

    decorated = lambda self, number: 2 * number  # noqa: E731 (Its name is not that of its attribute.)


class Child(Base):
    pass


def plus_one(original, *args):
    return original(*args) + 1


@pytest.mark.parametrize("target", ["instance", Child, Base])
def test_a_method(target):
    child = Child()
    target = child if target == "instance" else target
    before = dict(vars(target))
    with Patches() as patches:
        patches.wrap(target, "double", plus_one)
        patches.set(target, "factor", 2)
        assert (child.double(3), child.double.__name__, child.factor) == (7, "double", 2)
    assert child.double(3) == 6
    assert vars(target) == before


def test_a_function_of_a_module():
    with Patches() as patches:
        patches.wrap(math, "isqrt", plus_one)
        assert math.isqrt(9) == 4
    assert math.isqrt(9) == 3


def test_a_later_wrapper_outlives_ours():
    child = Child()
    with Patches() as patches:
        patches.wrap(child, "double", plus_one)
        ours = child.double
        child.double = lambda number: -ours(number)
        assert child.double(3) == -7
    assert child.double(3) == -6


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("name", ["double", "decorated", "own"])
def test_a_copy_has_the_original(duplicate, name):
    child = Child()
    child.own = Base().double
    with Patches() as patches:
        patches.wrap(child, name, plus_one)
        patches.wrap(child, name, plus_one)
        assert getattr(duplicate(child), name)(3) == 6


def test_only_the_wrapper_shows_in_a_traceback():
    with Patches() as patches:
        patches.wrap(child := Child(), "double", plus_one)
        with pytest.raises(TypeError) as raised:
            child.double(None)
    assert [frame.name for frame in traceback.extract_tb(raised.tb)][1:] == ["plus_one", "double"]
