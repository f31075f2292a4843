"""What `read_table` uses and what it excludes add up to its input, and only data exclude a row."""

from collections import Counter
from datetime import UTC, datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import io, stats

from surroundlab import InputError, data
from surroundlab.data.output_directory import OutputDirectory

pytestmark = pytest.mark.filterwarnings("ignore:The chararray class:DeprecationWarning")
ROW_KINDS = st.lists(st.sampled_from(["data", "data", "unmeasured", "filtered"]), max_size=8)
TEXT_ROWS = {"blank": [], "comment": ["# a note"], "header": ["diameter", "response", "valid"]}


def make_frame(kinds):
    """Return a row for each of `kinds`, whose diameter is its 1-based number."""
    numbers = np.arange(1.0, len(kinds) + 1)
    kinds = np.array(kinds)
    return pd.DataFrame(
        {
            "diameter": numbers,
            "response": np.where(kinds == "unmeasured", np.nan, 10 * numbers),
            "valid": 1.0 * (kinds != "filtered"),
        }
    )


def get_items(table, kind, *, is_used=None):
    frame = table.record.to_frame()
    frame = frame[frame["kind"] == kind]
    return Counter(frame["item"][[is_used in (None, not cause) for cause in frame["cause"]]])


def write_mat(path, frame):
    io.savemat(path, {"trials": frame.to_records(index=False), "z": [1j, 2j], "unset": []})
    return [*(f"trials.{name}" for name in frame), "z", "unset"]


def write_mat_73(path, frame):
    content = {**{name: frame[name].to_numpy() for name in frame}, "z": np.array([1j, 2j])}
    pytest.importorskip("hdf5storage").savemat(str(path), content, format="7.3")
    return list(content)


def write_npz(path, frame):
    np.savez(path, **frame, z=[1j, 2j])
    return [*frame, "z"]


def write_npy(path, frame):
    np.save(path, frame.to_records(index=False))
    return [f"a.{name}" for name in frame]


def write_parquet(path, frame):
    pytest.importorskip("pyarrow")
    frame.to_parquet(path)
    return []


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.mat", write_mat),
        ("a.mat", write_mat_73),
        ("a.npz", write_npz),
        ("a.npy", write_npy),
        ("a.parquet", write_parquet),
    ],
)
@settings(max_examples=6)
@given(ROW_KINDS)
def test_record_partitions_binary_file(tmp_path_factory, name, write, kinds):
    kinds, path = ["data", "data", *kinds], tmp_path_factory.mktemp("binary") / name
    frame = make_frame(kinds)
    variables = write(path, frame)
    table = data.read_table(path, where="valid == 1")
    expected = [number for number, kind in enumerate(kinds, 1) if kind == "data"]
    assert table.rows["diameter"].tolist() == expected
    assert get_items(table, "row", is_used=True) == Counter(expected)
    assert get_items(table, "row") == Counter(range(1, len(kinds) + 1))
    assert get_items(table, "column") == Counter(list(frame))
    assert get_items(table, "variable") == Counter(variables)
    assert get_items(table, "file") == Counter([name])


def write_rows(path, rows):
    if path.suffix != ".xlsx":
        separator = {".csv": ";", ".tsv": "\t"}[path.suffix]
        path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
        return []
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.create_sheet("notes").append(["Read me"])
    workbook.create_sheet("old").sheet_state = "hidden"
    workbook.save(path)
    return workbook.sheetnames


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx"])
@settings(max_examples=12)
@given(
    st.lists(st.sampled_from(["data", "unmeasured", "filtered", *TEXT_ROWS]), max_size=10),
    st.booleans(),
)
def test_record_partitions_spreadsheet(tmp_path_factory, name, kinds, has_total):
    kinds = ["title", "header", "data", *kinds, "data"]
    frame, special_rows = make_frame(kinds), {**TEXT_ROWS, "title": ["Size tuning"]}
    rows = [
        special_rows.get(kind, row)
        for kind, row in zip(kinds, frame.astype(object).fillna("").values.tolist(), strict=True)
    ]
    if has_total:
        rows.append(["Gesamt", frame["response"][~np.isin(kinds, list(special_rows))].sum(), ""])
    path = tmp_path_factory.mktemp("spreadsheet") / name
    sheets = write_rows(path, rows)
    table = data.read_table(path, where="valid == 1")
    expected = [number for number, kind in enumerate(kinds, 1) if kind == "data"]
    assert table.rows["diameter"].tolist() == expected
    assert get_items(table, "row", is_used=True) == Counter(expected)
    assert get_items(table, "row") == Counter(range(1, len(rows) + 1))
    assert get_items(table, "column") == Counter(list(frame))
    assert get_items(table, "variable") == Counter(sheets)


@settings(max_examples=3)
@given(ROW_KINDS)
def test_record_partitions_nwb_file(tmp_path_factory, kinds):
    pynwb = pytest.importorskip("pynwb")
    kinds, path = ["data", *kinds], tmp_path_factory.mktemp("nwb") / "a.nwb"
    session = pynwb.NWBFile("sizes", "one", datetime(2020, 1, 1, tzinfo=UTC))
    for name in ("diameter", "valid"):
        session.add_trial_column(name, name)
    session.add_epoch(0.0, 100.0)
    session.add_invalid_time_interval(200.0, 201.0)
    for start, response, valid in make_frame(kinds).to_numpy():
        session.add_trial(start, start + 0.5, diameter=start, valid=valid)
        if np.isnan(response):
            session.add_invalid_time_interval(start + 0.1, start + 0.2)
    session.add_unit(spike_times=[1.2], waveform_mean=np.ones(30))
    with pynwb.NWBHDF5IO(path, "w") as file:
        file.write(session)
    table = data.read_table(path, where="valid == 1")
    expected = [number for number, kind in enumerate(kinds, 1) if kind == "data"]
    assert table.rows["diameter"].tolist() == expected
    assert get_items(table, "row") == Counter(range(1, len(kinds) + 1))
    assert get_items(table, "variable") == Counter(["trials", "epochs", "invalid_times"])
    columns = [*session.trials.colnames, *session.units.colnames, "unit", "spike_count"]
    assert get_items(table, "column") == Counter(columns)
    assert get_items(table, "column", is_used=False) == Counter(["waveform_mean"])


@settings(max_examples=12)
@given(st.lists(st.lists(st.booleans(), min_size=2, max_size=2), max_size=4))
def test_record_partitions_cells_of_wide_table(masks):
    is_missing = np.array([[False, False], *masks])
    frame = pd.DataFrame(np.where(is_missing, np.nan, 5), columns=["1", "2"])
    rows = data.read_table(frame, wide="diameter").record.to_frame().query("kind == 'row'")
    actual = rows.pivot(index="item", columns="source", values="cause") != ""
    np.testing.assert_array_equal(actual, is_missing)


def test_record_names_replaced_columns(tmp_path):
    (tmp_path / "ann.csv").write_text("who,size,diameter,rate,gain\nx,1,2,3,4\n")
    table = data.read_table(
        tmp_path,
        from_name="{who}",
        columns={"diameter": "size"},
        derive=["rate = 2 * rate", "gain = 1"],
    )
    assert get_items(table, "column", is_used=True) == Counter(["size", "rate"])
    assert get_items(table, "column", is_used=False) == Counter(["who", "diameter", "gain"])


def test_directory_skips_only_logged_outputs_and_prose(tmp_path):
    names = ["a.csv", "b.txt", "old/c.csv"]
    for out in (tmp_path, tmp_path / "old"):
        OutputDirectory(out, "job", [], overwrite=False).save_file("fit.csv", make_frame(["data"]))
    for number, name in enumerate(names):
        separator = "\t" if name.endswith(".txt") else ","
        (tmp_path / name).write_text(f"size,rate\n1,{number}\n".replace(",", separator))
    (tmp_path / "README.txt").write_text("Recorded in 2024\nby 2 people, at 57 cm\nsize, rate\n")
    (tmp_path / "a.psydat").touch()
    table = data.read_table(tmp_path)
    assert table.rows["response"].tolist() == [0, 1, 2]
    assert sum(get_items(table, "file", is_used=True).values()) == len(names)
    excluded = {name.rpartition("/")[2] for name in get_items(table, "file", is_used=False)}
    assert excluded == {"fit.csv", "README.txt", "a.psydat", ".surroundlab"}


def test_directory_with_only_outputs_is_read(tmp_path):
    OutputDirectory(tmp_path, "job", [], overwrite=False).save_file("a.csv", make_frame(["data"]))
    assert data.read_table(tmp_path).rows["response"].tolist() == [10]


def test_directory_rejects_same_name_in_two_formats(tmp_path):
    for name in ("a.csv", "a.txt"):
        (tmp_path / name).write_text("size,rate\n1,2\n")
    with pytest.raises(InputError, match="same data twice"):
        data.read_table(tmp_path)


def read_subjects(frame, is_transposed):
    """Return the subjects that remain of `frame`, which has a row for each."""
    if is_transposed:
        table = data.read_table(frame.T.rename_axis("diameter"), wide="unit")
    else:
        table = data.read_table(frame.rename_axis("subject"), wide="diameter")
    return table.rows["unit"].unique().tolist()


@pytest.mark.parametrize("is_transposed", [False, True])
@settings(max_examples=12)
@given(
    st.integers(0, 1000),
    st.permutations(["AB", "SD", "SE", "N", "Mean", "Total"]),
    st.lists(st.sampled_from(["Average", "S.D.", "SEM", "Summe"]), max_size=3, unique=True),
)
def test_only_statistics_of_other_subjects_are_excluded(is_transposed, seed, subjects, summaries):
    values = np.random.default_rng(seed).uniform(5, 50, (4, 5))
    frame = pd.DataFrame(values, subjects[:4], [0.5, 1, 2, 4, 8])
    statistics = {
        "Average": values.mean(0),
        "S.D.": stats.tstd(values),
        "SEM": stats.sem(values),
        "Summe": values.sum(0),
    }
    for label in summaries:
        frame.loc[label] = statistics[label]
    assert read_subjects(frame.round(2), is_transposed) == subjects[:4]


def test_unlabeled_row_that_may_match_by_chance_is_kept():
    frame = pd.DataFrame([[1, 2], [3, 6], [2, 4], [2, 4]], list("abcd"), [1, 2])
    assert read_subjects(frame, False) == list("abcd")


def test_hidden_rows_are_reported_and_can_be_excluded(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["size", "rate"], [1, 4], [2, 9], [3, 6]):
        workbook.active.append(row)
    workbook.active.row_dimensions[3].hidden = True
    workbook.save(tmp_path / "a.xlsx")
    table = data.read_table(tmp_path / "a.xlsx")
    assert table.rows["response"].tolist() == [4, 9, 6]
    assert "Hidden rows in the sheet Sheet of a.xlsx were read (1): 3." in table.notes[0]
    table = data.read_table(tmp_path / "a.xlsx", where=table.notes[0].split('"')[1])
    assert table.rows["response"].tolist() == [4, 6]
