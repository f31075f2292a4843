"""Fits to tables, and simulated designs."""

from itertools import product

import lazy_loader
import numpy as np

from benchmarks.cases import SHARED, Case, time_calls, time_without_answer
from surroundlab import data, fitting

pd = lazy_loader.load("pandas")  # A child's peak memory would include this process's imports.
DIAMETERS = np.geomspace(0.1, 9, 12).round(2)
TRUE_PARAMETERS = {"kc": 100, "ks": 2, "wc": 0.6, "ws": 2}


def make_size_table(unit_count):
    """Return the 64 recorded units, and then copies that each keep a random 80% of the trials."""
    table = pd.read_csv(SHARED / "data/tables/v1_size_tuning.csv")
    copies = [
        table.sample(frac=0.8, random_state=seed).assign(
            unit=lambda t, seed=seed: t["unit"] + f"/{seed}"
        )
        for seed in range(1, unit_count // 64)
    ]
    return pd.concat([table, *copies], ignore_index=True)


def make_rog_benchmark(resamples):
    def time_fits(unit_count):
        table = data.read_table(make_size_table(unit_count))
        seconds, fit = time_calls(
            lambda: fitting.fit_table(table, "rog", by="unit", resamples=resamples, folds=0)
        )
        return seconds, fit["r2"].sel(model="rog").sortby("group").values.tolist()

    return time_fits


def fit_with_scipy(table):
    from tests import naive

    means, rng = table.groupby(["unit", "diameter"])["response"].mean(), np.random.default_rng(0)
    curves = (means[unit] for unit in means.index.levels[0])
    return [naive.fit_rog_r2(curve.index.to_numpy(), curve.to_numpy(), rng) for curve in curves]


def time_rog_with_scipy(unit_count):
    table = make_size_table(unit_count)
    return time_calls(lambda: fit_with_scipy(table))


def prepare_fit_command(unit_count):
    make_size_table(unit_count).to_csv("table.csv", index=False)
    return ["fit", "table.csv", "--model", "rog", "--by", "unit"]


def write_rog_trials(rows):
    """Write `rows` noisy trials of 64 units to ``table.csv``."""
    design = pd.DataFrame(product(range(64), DIAMETERS), columns=["unit", "diameter"])
    trials = fitting.simulate_table(design, "rog", TRUE_PARAMETERS, repeats=rows // len(design))
    trials.round(2).to_csv("table.csv", index=False)
    return "table.csv"


def time_long_table(rows):
    file = write_rog_trials(rows)
    return time_without_answer(
        lambda: fitting.fit_table(file, "rog", by="unit", resamples=0, folds=0)
    )


def time_long_table_with_pandas(rows):
    file = write_rog_trials(rows)
    return time_without_answer(lambda: fit_with_scipy(pd.read_csv(file)))


def time_design_check(count):
    design = pd.DataFrame({"diameter": DIAMETERS})
    return time_without_answer(
        lambda: fitting.check_design(design, "rog", TRUE_PARAMETERS, experiments=count, repeats=10)
    )


def time_design_check_with_scipy(count):
    """Extrapolate the time from 20 experiments."""
    design = pd.DataFrame(product(range(20), DIAMETERS), columns=["unit", "diameter"])
    trials = fitting.simulate_table(design, "rog", TRUE_PARAMETERS, repeats=10)
    return time_calls(lambda: fit_with_scipy(trials))[0] * count / 20, None


def prepare_simulate_command(count):
    pd.DataFrame({"diameter": DIAMETERS}).to_csv("design.csv", index=False)
    values = [f"--set={name}={value}" for name, value in TRUE_PARAMETERS.items()]
    return ["simulate", "design.csv", "--model", "rog", *values, "--experiments", count]


def simulate_matches(observer_count):
    contrasts = (0.05, 0.1, 0.2, 0.4, 0.8)
    columns = ["observer", "center_contrast", "surround_contrast"]
    design = pd.DataFrame(product(range(observer_count), contrasts, contrasts), columns=columns)
    true_parameters = {"a": 2.2, "b": 2, "s": 0.1, "k": 0.3}
    return fitting.simulate_table(
        design, "normalization", true_parameters, measure="matched_contrast"
    )


def time_match_fits(observer_count):
    table = data.read_table(simulate_matches(observer_count))
    seconds, fit = time_calls(
        lambda: fitting.fit_table(table, "normalization", by="observer", resamples=0, folds=0)
    )
    return seconds, float(fit["deviance"].sel(model="normalization").sum())


def time_match_fits_with_scipy(observer_count):
    from scipy import optimize

    def compute_residuals(logs, center, surround, matched):
        """Solve for all rows' matches at once, by bisection."""
        a, b, s, k = np.exp(logs)
        level = center**a / (s**b + center**b + k * surround**b)
        guess, step = np.full(len(center), np.log(0.1)), np.log(1e4)
        for _ in range(45):
            step /= 2
            guess += step * np.sign(level - np.exp(a * guess) / (s**b + np.exp(b * guess)))
        return guess - np.log(matched)

    def minimize_squared_error(rows):
        starts = np.random.default_rng(0).uniform([0, 0, -4, -4], [1, 1, -0.7, 1], (8, 4))
        bounds = np.log([[0.2, 0.2, 1e-3, 1e-6], [8, 8, 10, 1e6]])
        columns = tuple(rows.to_numpy(float).T[-3:])
        fits = (
            optimize.least_squares(compute_residuals, x, bounds=bounds, args=columns)
            for x in starts
        )
        return 2 * min(result.cost for result in fits)

    names = ["center_contrast", "surround_contrast", "matched_contrast"]
    groups = [rows[names] for _, rows in simulate_matches(observer_count).groupby("observer")]
    return time_calls(lambda: sum(map(minimize_squared_error, groups)))


def prepare_matches_command(observer_count):
    simulate_matches(observer_count).to_csv("table.csv", index=False)
    return ["fit", "table.csv", "--by", "observer"]


CASES = [
    Case(
        "rog",
        (64, 640),
        "units",
        make_rog_benchmark(0),
        time_rog_with_scipy,
        lambda a, b: f"worst R² {np.subtract(a, b).min():+.1e}",
        prepare_fit_command,
        needs_shared=True,
    ),
    Case(
        "rog-bootstrap", (64,), "units, 1,000 refits", make_rog_benchmark(1000), needs_shared=True
    ),
    Case(
        "long-table",
        (100_000, 1_000_000),
        "rows",
        time_long_table,
        time_long_table_with_pandas,
        command=lambda rows: ["fit", write_rog_trials(rows), "--model", "rog", "--by", "unit"],
    ),
    Case(
        "matches",
        (2, 20),
        "observers",
        time_match_fits,
        time_match_fits_with_scipy,
        lambda a, b: f"{a / b:.5f} of its error",
        prepare_matches_command,
    ),
    Case(
        "simulate",
        (100, 1000),
        "experiments",
        time_design_check,
        time_design_check_with_scipy,
        command=prepare_simulate_command,
    ),
]
