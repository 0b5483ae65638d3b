import numpy as np
import pandas as pd
import pytest
from comparisons import assert_allclose, assert_array_equal, assert_frame_equal

each_comparison = pytest.mark.parametrize("compare", [assert_allclose, assert_array_equal])


@each_comparison
def test_two_failed_results_do_not_agree(compare):
    with pytest.raises(AssertionError, match="NaN in a comparison"):
        compare([1.0, np.nan], [1.0, np.nan])


@each_comparison
def test_an_expected_nan_must_be_there_and_in_its_place(compare):
    compare([1.0, np.nan], [1.0, np.nan], nan_expected=True)
    for other in ([1.0, 2.0], [np.nan, 1.0]):
        with pytest.raises(AssertionError):
            compare(other, [1.0, np.nan], nan_expected=True)


def test_tables_of_failed_results_do_not_agree():
    whole, part, failed = (pd.DataFrame({"x": [1, 2], "y": y}) for y in (1.0, [1, np.nan], np.nan))
    assert_frame_equal(whole, whole)
    assert_frame_equal(part, part, nan_expected=True)
    for table, expected in [(part, False), (whole, True), (failed, False), (failed, True)]:
        with pytest.raises(AssertionError, match="NaN"):
            assert_frame_equal(table, table, nan_expected=expected)
