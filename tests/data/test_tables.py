import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surroundlab import InputError, data

CLEAN_CSV = (
    "observer,center_contrast,surround_contrast,matched_contrast\nA,0.2,0.05,0.215\nB,0.4,0.8,0.3\n"
)
EXPECTED = [[0.2, 0.05, 0.215], [0.4, 0.8, 0.3]]
NUMERIC_COLUMNS = ["center_contrast", "surround_contrast", "matched_contrast"]
PERCENT_CSV = (
    "observer,center_contrast,surround_contrast,matched_contrast\nA,20,5,21.5\nB,40,80,30\n"
)


def read_csv_text(tmp_path, text, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return data.read_table(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        "Matches, spring term\n# observer, center_contrast: see notes\n\n" + CLEAN_CSV,
        "# " + CLEAN_CSV,
        CLEAN_CSV.replace("\n", "\n,,,\n\n") + "# done\n",
        CLEAN_CSV.replace("center_contrast", " Centre Contrast ").replace("observer", "OBSERVER"),
        CLEAN_CSV.replace("\nB", "\n" + CLEAN_CSV.splitlines()[0] + "\nB"),
        CLEAN_CSV.replace("\n", ",\n"),
        CLEAN_CSV + "Total,0.6,0.85,0.515\n",
        "# " + CLEAN_CSV.replace(",", " "),
        CLEAN_CSV.replace(
            "center_contrast,surround_contrast", "Contrast (centre),Contrast (surround)"
        ),
        PERCENT_CSV,
        PERCENT_CSV.replace("_contrast", " contrast (%)"),
        CLEAN_CSV.replace("0.05", "5%")
        .replace("0.8", "80 %")
        .replace("r_contrast", "r_contrast (fraction)")
        .replace("hed_contrast", "hed_contrast (fraction)"),
    ],
)
def test_read_table_handles_csv_dialects(tmp_path, text):
    table = read_csv_text(tmp_path, text)
    np.testing.assert_allclose(table.rows[NUMERIC_COLUMNS], EXPECTED)
    assert list(table.parse_labels("Observer")) == ["A", "B"]


def test_read_table_handles_irregular_rows_below_header_search_range(tmp_path):
    header, *rows = CLEAN_CSV.splitlines(True)
    irregular_rows = (
        " , , , \n# A,b,c,d\n" + header.upper() + "A , 0.2 ,0.05,0.215 ,\n B,0.4,0.8,0.3 \n"
    )
    table = read_csv_text(tmp_path, header + "".join(rows) * 150 + irregular_rows * 2)
    np.testing.assert_allclose(table.rows[NUMERIC_COLUMNS], EXPECTED * 152)
    assert list(table.rows["observer"]) == ["A", "B"] * 152
    assert table.rows.index[-1] == 311


def test_read_table_skips_workbook_title_and_notes_sheet(tmp_path):
    clean = read_csv_text(tmp_path, CLEAN_CSV).rows
    with pd.ExcelWriter(tmp_path / "book.xlsx") as workbook:
        pd.DataFrame(["read me"]).to_excel(workbook, sheet_name="notes")
        clean.to_excel(workbook, sheet_name="data", startrow=3, startcol=1, index=False)
    np.testing.assert_allclose(
        data.read_table(tmp_path / "book.xlsx").rows[NUMERIC_COLUMNS], EXPECTED
    )


def test_read_table_parses_percent_formatted_cells(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["Surround contrast (%)", "Threshold (%)"], [0.2, 0.01], [0.8, 0.025]):
        workbook.active.append(row)
    for row in workbook.active["A2:B3"]:
        for cell in row:
            cell.number_format = "0.0%"
    workbook.save(tmp_path / "book.xlsx")
    np.testing.assert_allclose(
        data.read_table(tmp_path / "book.xlsx").rows, [[0.2, 0.01], [0.8, 0.025]]
    )


def test_columns_argument_distinguishes_parenthesized_suffixes(tmp_path):
    table = read_csv_text(
        tmp_path, "size,Rate (early),Rate (late)\n1,5,6\n", columns={"response": "rate (late)"}
    )
    assert table.rows["response"].item() == 6


def test_columns_argument_maps_custom_headers(tmp_path):
    table = read_csv_text(
        tmp_path, "Patch;Hz\n1;5\n2;7\n", columns={"diameter": "patch", "response": "HZ"}
    )
    assert table.rows.to_numpy().tolist() == [[1, 5], [2, 7]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n" + CLEAN_CSV.replace("0.8", "o.8"), "row 4, column surround_contrast: 'o.8'"),
        (CLEAN_CSV.replace("0.4", ""), "row 3, column center_contrast: '' is missing"),
        (CLEAN_CSV.replace("0.4", "-0.4"), "row 3.*negative"),
        (CLEAN_CSV.replace("0.05", "5").replace("0.8", "80"), "percent or a fraction"),
        ("surround_contrast,threshold\n0,0.5\n10,0.7\n40,0.9\n", "percent or a fraction"),
        (CLEAN_CSV + "C,40,0.1,0.3\nC,0.1,0.1,0.3\n", "percent or a fraction"),
        ("diameter;response\n1;1,234\n2;1,500\n", "thousands"),
        ("diameter,response\n0,5,12\n", "row 2.*decimal comma"),
        ("diameter,response\n1,5,12\n2,5,13\n", "row 2.*decimal comma"),
        ("diameter\tresponse\n0.5\t4\t1\n2\t6\t1\n", "row 2: has 3 cells.*header has 2"),
        ("unit,diameter,response\na,1,2\na\0,2,3\n", "row 3: has a NUL character"),
        ("diameter,response\n1,2\n2,4\nTotal,17\n", "row 4, column diameter: 'Total'"),
        ("diameter,response\n1,2\n2,4\n3,5\nn.d.,4\n", "row 5, column diameter"),
        ("diameter,response,Response\n1,2,3\n", "both give response"),
        ("surround_contrast,Threshold (dB)\n10,3\n40,6\n", "is in decibels"),
        ("", "has no rows"),
        ("diameter,response\n", "no rows"),
        (CLEAN_CSV.replace("A", "Zoë").encode("cp1252"), "`encoding`"),
    ],
)
def test_read_table_rejects_invalid_file_with_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_csv_text(tmp_path, text)


def test_contrast_argument_resolves_ambiguous_scale(tmp_path):
    table = read_csv_text(
        tmp_path, "surround_contrast,threshold\n0,0.5\n40,0.9\n", contrast="percent"
    )
    np.testing.assert_allclose(table.rows["threshold"], [0.005, 0.009])


def test_read_table_reports_rows_without_measurement(tmp_path):
    table = read_csv_text(tmp_path, "diameter,response\n1,2\n2,NA\n3,4\n")
    assert len(table.rows) == 2
    assert table.notes == ("Rows without a measurement were excluded (1): 3.",)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=8), st.booleans())
def test_read_table_parses_either_decimal_mark(values, uses_comma):
    cells = [repr(value).replace(".", "," if uses_comma else ".") for value in [0.25, *values]]
    rows = data.read_table(pd.DataFrame({"diameter": 1, "response": cells})).rows
    assert list(rows["response"][1:]) == values


R_TABLE = '"diameter" "response"\n"1" 0.5 4\n"7" 1 9\n"3" 2 6\n'


@pytest.mark.parametrize(
    "text",
    [
        R_TABLE,
        R_TABLE.replace(" ", ","),
        R_TABLE.replace(" ", ";").replace(".", ","),
        R_TABLE.replace('"', "").replace("7", "2").replace(" ", "\t"),
        "diameter response\na 0.5 4\nb 1 9\nc 2 6\n",
    ],
)
def test_read_table_reads_r_layout_with_row_names(tmp_path, text):
    rows = read_csv_text(tmp_path, text).rows
    assert rows[["diameter", "response"]].to_numpy().tolist() == [[0.5, 4], [1, 9], [2, 6]]


def test_r_row_names_are_units_of_wide_table(tmp_path):
    table = read_csv_text(tmp_path, '"0.5" "2"\n"a" 4 9\n"b" 1 3\n', wide="diameter")
    actual = table.rows[["unit", "diameter", "response"]].to_numpy().tolist()
    assert actual == [["a", 0.5, 4], ["b", 0.5, 1], ["a", 2, 9], ["b", 2, 3]]


def test_read_table_reads_cell_above_csv_module_limit(tmp_path):
    limit = csv.field_size_limit()
    table = read_csv_text(tmp_path, f"size,rate,note\n1,2,{'x' * (limit + 1)}\n2,3,y\n")
    assert list(map(len, table.rows["note"])) == [limit + 1, 1]
    assert csv.field_size_limit() == limit


def test_read_table_keeps_unnamed_and_repeated_columns(tmp_path):
    rows = read_csv_text(tmp_path, ",size,rate,x,x\non,1,2,a,b\noff,1,3,c,d\n").rows
    assert rows[["column1", "x", "column5"]].to_numpy().tolist() == [
        ["on", "a", "b"],
        ["off", "c", "d"],
    ]


def test_parse_labels_rejects_nul_character():
    table = data.read_table(pd.DataFrame({"unit": ["a", "a\0"], "size": 1, "rate": 2}))
    with pytest.raises(InputError, match=r"row 1, column unit.*NUL"):
        table.parse_labels("unit")


@pytest.mark.parametrize(
    "options", [{"sheet": "a"}, {"variable": "a"}, {"contrast": "percent"}, {"array_axes": "a,b"}]
)
def test_read_table_rejects_unconsumed_argument(tmp_path, options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}`"):
        read_csv_text(tmp_path, "size,rate\n1,2\n", **options)
    with pytest.raises(InputError, match=f"`{next(iter(options))}`"):
        data.read_table(pd.DataFrame({"size": [1], "rate": 2}), **options)


def test_level_column_keeps_its_log_unit():
    frame = pd.DataFrame({"logContrast": [-2, -1], "correct": [0, 1]})
    table = data.read_table(frame, measure="correct", level="logContrast")
    assert table.parse_numbers("logContrast").tolist() == [-2, -1]
    with pytest.raises(InputError, match="log units"):
        data.read_table(frame, measure="correct")


@pytest.mark.parametrize(
    "columns",
    [
        {"correct (%)": [55, 97.5]},
        {"correct": ["55%", "98%"]},
        {"correct (fraction)": [0.55, 0.98]},
    ],
)
def test_proportion_of_trials_becomes_count(columns):
    table = data.read_table(pd.DataFrame({"contrast": [0.1, 0.2], "n_trials": 40, **columns}))
    assert table.rows["correct"].tolist() == [22, 39]
    assert "correct" not in table.units


def test_run_length_is_not_trial_count_of_each_row():
    frame = pd.DataFrame({"contrast": 0.1, "nTrials": 4, "correct": [1, 0, 1, 1]})
    assert data.read_table(frame).rows["n_trials"].tolist() == [1] * 4
    with pytest.raises(InputError, match="n_trials = 1"):
        data.read_table(frame[:3])


def test_derived_copy_keeps_unit_of_header():
    frame = pd.DataFrame({"target (%)": [0.2, 0.8], "rate": 1})
    table = data.read_table(frame, derive="center_contrast = target")
    assert table.rows["center_contrast"].tolist() == [0.002, 0.008]


def test_read_table_rejects_encoding_for_binary_file(tmp_path):
    np.savez(tmp_path / "a.npz", size=[1, 2], rate=[3, 4])
    with pytest.raises(InputError, match="`encoding` is for text files"):
        data.read_table(tmp_path / "a.npz", encoding="cp1252")
