import pandas as pd
import pytest

from benchmarks.latency_calibration import simulate_counts
from surroundlab import report


@pytest.mark.parametrize("rate", [4000, 0])
def test_time_course_writes_latencies(run_command, tmp_path, capsys, rate):
    counts = simulate_counts(1, 10, width=25, delay=50, rate=rate)
    table = counts.to_dataframe("spikes").reset_index()
    table.assign(unit="$a_" + table["unit"].astype(str) + "^$").to_csv("a.csv", index=False)
    assert run_command("time-course a.csv --time time_ms --by unit --out o") == 0
    latencies = pd.read_csv("o/latency.csv")
    assert latencies["unit"][0] == "$a_0^$"
    if rate:
        assert (latencies[["response_onset", "suppression_onset"]] == [50, 100]).all(axis=None)
        assert "a delay of 50 [" in capsys.readouterr().out
    else:
        assert latencies["suppression_onset"].isna().all()
        assert report.write_report("page.html", tmp_path / "o/time-course.nc").is_file()
