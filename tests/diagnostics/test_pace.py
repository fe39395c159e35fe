import pytest

from memguard.diagnostics.pace import Pace


def summary(*groups):
    """Each group is (tens of steps, seconds, bytes, is the shape new, did the allocator retry)."""
    pace = Pace()
    for count, seconds, step_bytes, is_new_shape, retried in groups:
        for _ in range(int(10 * count)):
            pace.add(seconds, step_bytes, is_new_shape=is_new_shape, retried=retried)
    return pace.summary()


def test_new_shapes_and_retries_are_priced_apart():
    assert summary((10, 0.1, 100, False, False), (5, 0.3, 100, True, False), (5, 0.5, 100, False, True)) == [
        "50 steps had a shape not seen before: +200.0 ms each, +20% of step time.",
        "50 steps had allocator retries: +400.0 ms each, +40% of step time.",
    ]


def test_retries_are_not_charged_for_the_new_shapes_that_brought_them():
    shapes, retries = summary((9, 0.1, 100, False, False), (3, 0.15, 100, False, True), (6, 1.15, 100, True, True))
    assert shapes.startswith("60 steps had a shape not seen before: +1000.0 ms each")
    assert retries.startswith("90 steps had allocator retries: +50.0 ms each")


def test_retries_are_priced_when_no_shape_ever_repeats():
    (line,) = summary((9, 0.2, 100, True, False), (3, 0.3, 100, True, True))
    assert line.startswith("30 steps had allocator retries: +100.0 ms each")


@pytest.mark.parametrize("size", [10, 400])
def test_a_step_is_compared_with_a_usual_one_of_its_size(size):
    def usual(size):
        return 0.05 + size / 1000

    repeats = [(5, usual(other), other, False, False) for other in (100, 200)]
    (line,) = summary(*repeats, (4, usual(size) + 0.08, size, True, False))
    assert "+80.0 ms each" in line


def test_a_new_shape_counts_as_one_even_with_a_retry():
    pace = Pace()
    pace.add(1.0, 100, is_new_shape=True, retried=True)
    assert pace.new_shapes == 1


@pytest.mark.parametrize(
    "groups",
    [
        [],
        [(0.2, 3, 100, True, False), (9, 0.1, 100, False, False)],
        [(9, 0.3, 100, True, False), (0.2, 0.1, 100, False, False)],
        [(9, 0.0, 0, True, False), (9, 0.0, 0, False, False)],
    ],
)
def test_too_little_evidence_gives_no_figure(groups):
    assert summary(*groups) == []


def test_a_short_runs_warm_up_is_not_told():
    assert summary((9, 0.01, 100, False, False), (5, 0.012, 100, True, False)) == []


@pytest.mark.parametrize("seconds", [0.09, 0.1, 0.101])
def test_a_cost_that_hardly_shows_is_not_told(seconds):
    assert summary((900, 0.1, 100, False, False), (400, seconds, 100, True, False)) == []
