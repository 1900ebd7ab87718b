"""Any loop gives PyTorch's results. drawn_loops.py runs more seeds by hand."""

import pytest
from drawn_loops import check_loop


@pytest.mark.parametrize("seed", range(60))
def test_a_drawn_loop(seed):
    check_loop(seed)
