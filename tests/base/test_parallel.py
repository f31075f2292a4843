import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surroundlab import running
from surroundlab.base.files import compute_fingerprint
from surroundlab.base.parallel import map_work, sum_work


@given(st.lists(st.integers(-100, 100), min_size=1, max_size=90))
def test_map_work_and_sum_work_match_serial_results(items):
    assert list(map_work(lambda x: 2 * x, items, parallel=True)) == [2 * x for x in items]
    assert sum_work(lambda x: 2 * x, items) == 2 * sum(items)


def test_map_work_resumes_only_with_the_same_key(tmp_path):
    calls = []

    def compute_square(x):
        if x == 3 and 3 not in calls:
            calls.append(3)
            raise KeyboardInterrupt
        calls.append(x)
        return np.array(x * x)

    with running(checkpoints=tmp_path):
        with pytest.raises(KeyboardInterrupt):
            list(map_work(compute_square, range(5), key=compute_fingerprint))
        assert list(map_work(compute_square, range(5), key=compute_fingerprint)) == [0, 1, 4, 9, 16]
        assert calls == [0, 1, 2, 3, 3, 4]
        list(map_work(compute_square, [0], key=lambda x: compute_fingerprint(x, "changed")))
    assert calls[-1] == 0
