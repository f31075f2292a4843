"""The values, types, errors and limits of `derive` and `where` expressions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surroundlab import InputError, data
from surroundlab.data.tables import expression_values
from surroundlab.data.tables.expressions import Expression

NAN = np.nan
CELLS = pd.DataFrame(
    {
        "a": ["1", "1", "2", "3"],
        "b": ["1", "2", "2", "NA"],
        "_5": ["5", "6", "7", "8"],
        "key.name": ["1", "2.0", "space", "None"],
        "keys": ["['left']", '["right"]', "['left']", "[]"],
        "history": ["['up', 'left']", "['right']", "['left', 'up']", "[]"],
        "side": ["left", "left", "right", "right"],
        "answer": ["yes", "no", "yes", ""],
        "practice": ["TRUE", "FALSE", "false", ""],
        "target": ["0.7%", "20 %", "0", ""],
        "subject": ["007", "7", "010", "011"],
        "label": ["a&b", "`a`", "none", "NA"],
    },
    dtype=object,
)


def derive_values(text, cells=CELLS):
    return Expression("table", "derive", text, cells).derive_column().tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("_5", [5, 6, 7, 8]),
        ("_5 + `a`", [6, 7, 9, 11]),
        ("(a == 1) + (b == 1)", [2, 1, 0, NAN]),
        ("(a == 1) - (b == 2)", [1, 0, -1, NAN]),
        ("-(a == 1)", [-1, -1, 0, 0]),
        ("a == 3 or b == 1", [1, 0, 0, 1]),
        ("a > 1 & _5 < 8 | b == 1", [1, 0, 1, NAN]),
        ("1 < a <= 2", [0, 0, 1, 0]),
        ("`key.name` == a", [1, 0, 0, NAN]),
        ("`key.name` == 2", [0, 1, 0, NAN]),
        ("`key.name` != 'None'", [1, 1, 1, 0]),
        ("keys == side", [1, 0, 0, NAN]),
        ("keys == \"['left']\"", [1, 0, 1, NAN]),
        ("history.str[-1] == side", [1, 0, 0, NAN]),
        ("history.str.contains('up')", [1, 0, 1, NAN]),
        ("answer == 'yes'", [1, 0, 1, NAN]),
        ("not practice", [0, 1, 1, NAN]),
        ("target", [0.007, 0.2, 0, NAN]),
        ("target == 0.007", [1, 0, 0, NAN]),
        ("a / 10 + 0.2 <= 0.3", [1, 1, 0, 0]),
        ("subject == '7'", [0, 1, 0, 0]),
        ("subject + 1", [8, 8, 11, 12]),
        ("label == 'a&b' or label == '`a`'", [1, 1, 0, NAN]),
        ("b.fillna(0) + (answer == 'yes')", [2, 2, 3, NAN]),
        ("0.5 * b.notna()", [0.5, 0.5, 0.5, 0]),
        ("a not in [1, 3]", [0, 0, 1, 0]),
        ("b.isin([2, 99])", [0, 1, 1, NAN]),
        ("b.between(2, 3)", [0, 1, 1, NAN]),
        ("side.map({'left': 0, 'right': 90})", [0, 0, 90, 90]),
        ("a.replace(1, 0).where(a < 3, 9)", [0, 0, 2, 9]),
        ("a if side == 'left' else -a", [1, 1, -2, -3]),
        ("(a / a.max()).round(1)", [0.3, 0.3, 0.7, 1]),
        ("(a > 1).astype(int) + sqrt(4)", [2, 2, 3, 3]),
        ("a.shift(1)", [NAN, 1, 1, 2]),
        ("2 ** -1", [0.5] * 4),
    ],
)
def test_derive_computes_numbers(text, expected):
    np.testing.assert_allclose(derive_values(text), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("side + '_' + a", ["left_1", "left_1", "right_2", "right_3"]),
        ("subject + side.str[:1].str.upper()", ["007L", "7L", "010R", "011R"]),
        ("side.str.split('t').str[0]", ["lef", "lef", "righ", "righ"]),
        ("label", ["a&b", "`a`", "none", "NA"]),
    ],
)
def test_derive_computes_text(text, expected):
    assert derive_values(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("not practice", [1, 2, 3]),
        ("practice", [0]),
        ("~practice & a < 3", [1, 2]),
        ("b != 2", [0, 3]),
        ("b >= 1", [0, 1, 2]),
        ("keys != 'left'", [1, 3]),
    ],
)
def test_where_selects_rows(text, expected):
    is_selected = Expression("table", "where", text, CELLS).evaluate_rows()
    assert np.flatnonzero(is_selected).tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_7", "names _7"),
        ("a == side", "a never equals side"),
        ("a != _5", "a never equals _5"),
        ("side == 'Left'", "never 'Left'; it has 'left', 'right'"),
        ("side == 1", "side is never 1"),
        ("history == side", r"row 0, column history.*several items"),
        ("`key.name` * 2", "row 2, column key.name: 'space' is not a number"),
        ("side + 1", "'left' is not a number"),
        ("not a", "true or false; got 2"),
        ("9**9**9", "too large"),
        ("'a' * 10**10", "'a' is not a number"),
        ("side * 10**10", "is not a number"),
        ("[1] * 10**10", "is not a number"),
        ("a.repeat(10**10)", "not a supported operation"),
        ("side.str.zfill(10**10)", "not a supported operation"),
        ("sqrt(a, b)", "takes 1 argument"),
        ("a.fillna(0, inplace=True)", "inplace is not supported"),
    ],
)
def test_derive_reports_invalid_expression(text, message):
    with pytest.raises(InputError, match=message):
        derive_values(text)


@pytest.mark.parametrize("text", ["side + side + side", "side.str.replace('t', 'long text')"])
def test_derive_limits_text_size(monkeypatch, text):
    monkeypatch.setattr(expression_values, "MAX_BYTES", 40)
    with pytest.raises(InputError, match="the limit is 40"):
        derive_values(text)


@pytest.mark.parametrize(
    "template", ["a.to_csv({})", "a.values.tofile({})", "a.to_pickle({})", "open({}, 'w')"]
)
def test_expression_cannot_write_file(tmp_path, template):
    with pytest.raises(InputError, match="not a supported operation"):
        derive_values(template.format(repr(str(tmp_path / "output"))))
    assert not list(tmp_path.iterdir())


FORMULAS = st.recursive(
    st.sampled_from(["x", "y", "2", "0.5"]),
    lambda operands: st.builds(
        "({} {} {})".format, operands, st.sampled_from(["+", "-", "*", "<", ">=", "<="]), operands
    ),
    max_leaves=8,
)


@given(FORMULAS, st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9)), min_size=1))
def test_derive_agrees_with_python_in_each_row(formula, rows):
    cells = pd.DataFrame(rows, columns=["x", "y"]).astype(str).astype(object)
    assert derive_values(formula, cells) == [eval(formula, {"x": x, "y": y}) for x, y in rows]


def test_read_table_derives_contrast_from_percent_cells():
    frame = pd.DataFrame({"target": ["0.2%", "0.4%"], "correct": [0, 1]})
    table = data.read_table(frame, derive="center_contrast = target")
    assert table.rows["center_contrast"].tolist() == [0.002, 0.004]
