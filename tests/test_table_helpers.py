"""The faster replacements of `DataFrame.assign` and `Series.isin`, against those methods."""

import numpy as np
import pandas as pd
import pytest

from earthpv_qgis.survey.schema import assign_columns, is_in


@pytest.mark.parametrize("index", [[], [2, 0, 1], [5, 5, 7]])
def test_assign_columns_equals_assign(index):
    values = np.arange(len(index))
    table = pd.DataFrame({"first": values, "second": "text", "third": values > 0}, index)
    original = table.copy()
    columns = pd.DataFrame({"added": "new", "second": values / 2}, index)
    actual = assign_columns(table, columns)
    pd.testing.assert_frame_equal(actual, table.assign(**columns))
    actual.loc[:, "first"] = -1
    pd.testing.assert_frame_equal(table, original)


@pytest.mark.parametrize("container", [list, set, pd.Series, pd.Index])
@pytest.mark.parametrize("candidates", [[], ["b", "z"]])
def test_is_in_equals_isin(container, candidates):
    values = pd.Series(["a", "b", None, "b"], [3, 1, 2, 0], name="building_id")
    pd.testing.assert_series_equal(is_in(values, container(candidates)), values.isin(candidates))
