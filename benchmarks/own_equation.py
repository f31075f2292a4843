"""User-defined four-parameter functions, fitted to the recorded units."""

import inspect
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import erf

from benchmarks.cases import Case, time_calls
from benchmarks.tables import make_size_table
from surroundlab import data, fitting


def compute_gain_control(diameter, kc=50.0, wc=0.5, ks=1.0, ws=2.0):
    return kc * erf(diameter / wc) ** 2 / (1 + ks * erf(diameter / ws) ** 2)


def compute_log_gaussian(diameter, baseline=1.0, gain=30.0, peak=1.0, width=1.0):
    return baseline + gain * np.exp(-(np.log(diameter / peak) ** 2) / (2 * width**2))


def time_fit_table(function, unit_count):
    table = data.read_table(make_size_table(unit_count))
    options = {"by": "unit", "resamples": 0, "folds": 0}
    seconds, fit = time_calls(lambda: fitting.fit_table(table, function, **options))
    return seconds, fit["r2"].sel(model=function.__name__).sortby("group").values.tolist()


def minimize_with_scipy(function, x, y, start):
    from scipy import optimize

    return 2 * optimize.least_squares(lambda p: function(x, *p) - y, start, bounds=(0, np.inf)).cost


def minimize_with_lmfit(function, x, y, start):
    import lmfit

    model = lmfit.Model(function)
    names = list(inspect.signature(function).parameters)[1:]
    hints = {name: {"value": value, "min": 0} for name, value in zip(names, start, strict=True)}
    return model.fit(y, model.make_params(**hints), diameter=x, nan_policy="propagate").chisqr


def time_baseline(minimize, function, unit_count):
    """Fit each unit from 8 starts within a factor of 4 of the defaults."""
    means = make_size_table(unit_count).groupby(["unit", "diameter"])["response"].mean()
    starts = np.array(function.__defaults__) * 4 ** np.random.default_rng(0).uniform(-1, 1, (8, 4))

    def compute_r2(curve):
        x, y = curve.index.to_numpy(), curve.to_numpy()
        return 1 - min(minimize(function, x, y, start) for start in starts) / (len(y) * y.var())

    return time_calls(lambda: [compute_r2(means[unit]) for unit in means.index.levels[0]])


def prepare_command(function, unit_count):
    make_size_table(unit_count).to_csv("table.csv", index=False)
    imports = "import numpy as np\nfrom scipy.special import erf\n"
    Path("my.py").write_text(imports + inspect.getsource(function))
    return ["fit", "table.csv", "--model", f"my.py:{function.__name__}", "--by", "unit"]


def compare_r2(actual, baseline):
    return f"worst R² {np.subtract(actual, baseline).min():+.1e}"


def make_case(name, sizes, function, minimize=minimize_with_scipy, peer=""):
    sides = partial(time_fit_table, function), partial(time_baseline, minimize, function)
    command = None if peer else partial(prepare_command, function)
    return Case(
        name, sizes, "units", *sides, compare_r2, command, needs_shared=True, needs_peer=peer
    )


CASES = [
    make_case("own-equation", (64, 640), compute_gain_control),
    make_case("own-equation-lmfit", (64,), compute_gain_control, minimize_with_lmfit, "lmfit"),
    make_case("log-gaussian", (64,), compute_log_gaussian),
]
