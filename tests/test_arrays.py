"""The quick searches for NaN and infinity agree with NumPy's, however an array lies in memory."""

import numpy as np
import pytest

from clpool.network.arrays import all_finite, has_nan

VIEWS = {
    "whole": lambda x: x,
    "rows apart": lambda x: x[::2],
    "parts of rows": lambda x: x[:, 1:3],
    "transposed": lambda x: x.T,
    "one column": lambda x: x[:, 2, 1],
    "repeated": lambda x: np.broadcast_to(x[2], (3, 4, 5)),
    "empty": lambda x: x[:0, 1:3],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_they_find_what_is_in_a_view_and_nothing_beside_it(view, dtype):
    for value in 0, np.nan, np.inf, -np.inf, np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal:
        for place in (0, 0, 0), (1, 0, 4), (2, 2, 1), (5, 3, 4):
            array = np.ones((6, 4, 5), dtype)
            array[place] = value
            assert has_nan(view(array)) == np.isnan(view(array)).any()
            assert all_finite(view(array)) == np.isfinite(view(array)).all()
