import numpy as np
import pytest

from evalsvc.engine.sorting import sort_rows

VALUES = {
    "uniform": lambda rng, n: rng.random(n),
    "ties": lambda rng, n: rng.integers(-3, 3, n) * 0.5 * rng.choice([1, -1], n),
    "equal": lambda rng, n: np.full(n, 0.25),
    "last bits": lambda rng, n: np.append(0.5 + rng.integers(0, 999, n - 1) * 2.0**-53, -1e308),
    "every magnitude": lambda rng, n: rng.normal(size=n) * 10.0 ** rng.integers(-320, 308, n),
}


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("count", "groups"), [(1, 1), (13, 1), (500, 7), (70_000, 1), (70_000, 900)]
)
@pytest.mark.parametrize("kind", VALUES)
def test_equals_numpy_stable_sort(kind, count, groups, descending):
    rng = np.random.default_rng(count)
    value, group = VALUES[kind](rng, count), rng.integers(groups, size=count, dtype=np.int32)
    rows = rng.permutation(count).astype(np.int32)
    expected = rows[np.lexsort(((-value if descending else value)[rows], group[rows]))]
    assert np.array_equal(sort_rows(rows, group, groups, value, descending=descending), expected)
