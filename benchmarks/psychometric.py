"""Psychometric functions: their speed on Mannion's staircases, and simulations."""

import lazy_loader
import numpy as np

from benchmarks.cases import SHARED, Case, time_calls
from surroundlab import data, fitting

pd = lazy_loader.load("pandas")
BY = ["i_subj_curr", "i_onset", "i_ori"]


def load_staircases(function_count):
    """Load `function_count` staircases. Beyond the 96 real ones, each is an 80% subsample."""
    table = pd.read_csv(SHARED / "data/labs/mannion.csv")
    copies = [
        table.sample(frac=0.8, random_state=index).assign(i_subj_curr=table[BY[0]] + 100 * index)
        for index in range(1, function_count // 96)
    ]
    table = pd.concat([table, *copies]).sort_values(BY, kind="stable", ignore_index=True)
    return table[table.groupby(BY).ngroup() < function_count]


def time_surroundlab(function_count):
    table = data.read_table(load_staircases(function_count))
    seconds, fit = time_calls(
        lambda: fitting.fit_psychometric(table, "contrast", "correct", guess=0.25, by=BY)
    )
    return seconds, fit["threshold"].values.tolist()


def fit_with_psignifit(x, hits, trials):
    import psignifit

    counts = np.column_stack([x, hits, trials])
    fit = psignifit.psignifit(counts, experiment_type="4AFC", sigmoid="weibull")
    return fit.parameter_estimate["threshold"]


def fit_with_scipy(x, hits, trials):
    """Fit by maximum likelihood, and run 200 bootstrap refits that start from the estimate."""
    from scipy import optimize

    def predict(p):
        return 0.25 + (0.75 - p[2]) * (1 - 0.5 ** np.exp(np.minimum(p[1] * (x - p[0]), 50)))

    def fit_counts(hits, start):
        def compute_loss(p):
            return -(hits @ np.log(predict(p)) + (trials - hits) @ np.log(1 - predict(p)))

        return optimize.minimize(compute_loss, start, bounds=[(-8, 1), (0.2, 40), (1e-6, 0.1)]).x

    best, rng = fit_counts(hits, [np.average(x, weights=trials), 3, 0.02]), np.random.default_rng(0)
    np.quantile(
        [fit_counts(rng.binomial(trials, predict(best)), best) for _ in range(200)], [0.025, 0.975]
    )
    return best[0]


def make_baseline(fit_log_threshold):
    """Return a baseline that fits at most 96 functions, and extrapolates its time to more."""

    def fit_rows(rows):
        hits, trials = rows[["sum", "size"]].to_numpy().T
        return fit_log_threshold(np.log(rows["contrast"].to_numpy()), hits, trials)

    def time_baseline(function_count):
        sample_size = min(function_count, 96)
        counts = (
            load_staircases(sample_size).groupby([*BY, "contrast"])["correct"].agg(["sum", "size"])
        )
        tables = [rows.reset_index() for _, rows in counts.groupby(BY)]
        seconds, log_thresholds = time_calls(lambda: list(map(fit_rows, tables)))
        return seconds * function_count / sample_size, np.exp(log_thresholds).tolist()

    return time_baseline


def compare_thresholds(actual, expected):
    errors = np.abs(np.divide(actual[: len(expected)], expected) - 1)
    return f"median {np.median(errors):.1%}, at most {errors.max():.0%} apart"


def make_command(function_count):
    load_staircases(function_count).to_csv("table.csv", index=False)
    columns = ["--level", "contrast", "--outcome", "correct", "--by", ",".join(BY)]
    return ["psychometric", "table.csv", *columns, "--guess", 0.25]


def measure_contrast_false_positives(count, subject_count, censored_fraction, seed=0):
    """Return the rate of p < 0.05 for each kind of contrast, where no effect exists.

    Two groups have log thresholds in two conditions, with a correlation of 0.5 between them. The
    expected `censored_fraction` of thresholds lies above the tested range.
    """
    from scipy.special import ndtri

    from surroundlab.fitting.censoring import estimate_censored_effect

    rng, limit, p_values = np.random.default_rng(seed), ndtri(1 - censored_fraction), []
    for _ in range(count):
        values = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], (2, subject_count))
        bounds = np.stack([np.minimum(values, limit), np.where(values > limit, np.inf, values)], -1)
        changes = bounds[:, :, 1] - bounds[:, :, 0, ::-1]
        samples = changes[:1], bounds[:, :, 0], changes
        p_values.append([estimate_censored_effect(*sample).p for sample in samples])
    return pd.Series(np.mean(np.less(p_values, 0.05), 0), ["within", "between", "interaction"])


def fit_constant_stimuli(count, relative_spread, guess, seed=0):
    """Return a fit of `count` functions, each 7 levels by 40 trials, and the true thresholds."""
    from scipy.special import ndtr

    rng, levels = np.random.default_rng(seed), np.linspace(1, 2, 7)
    thresholds = rng.uniform(1.3, 1.7, count)
    p = ndtr((levels - thresholds[:, None]) / relative_spread)
    p = 0.01 + 0.98 * p if guess is None else guess + 0.98 * (1 - guess) * p
    table = pd.DataFrame({"run": np.arange(count).repeat(7), "level": np.tile(levels, count)})
    table = table.assign(hits=rng.binomial(40, p).ravel(), n_trials=40)
    options = {"guess": guess, "choices": guess is None, "shape": "normal", "axis": "linear"}
    return fitting.fit_psychometric(table, "level", "hits", by="run", **options), thresholds


def measure_spread_coverage(count, relative_spread, guess, seed=0):
    """Return the coverages and the false positive rates, among the estimated functions."""
    fit, thresholds = fit_constant_stimuli(count, relative_spread, guess, seed)
    rates = {
        "threshold": (fit["low"] <= thresholds) & (thresholds <= fit["high"]),
        "spread": (fit["spread_low"] <= relative_spread) & (relative_spread <= fit["spread_high"]),
        "fit_p": fit["fit_p"] < 0.05,
        "bias": np.abs(fit["bias"] - 0.5) > 0,
    }
    rates = pd.DataFrame(rates)[fit["status"].values == "estimated"]
    return pd.Series({**rates.mean(), "estimated": len(rates)})


CASES = [
    Case(
        "psychometric",
        (96, 960),
        "functions",
        time_surroundlab,
        make_baseline(fit_with_scipy),
        compare_thresholds,
        make_command,
        needs_shared=True,
    ),
    Case(
        "psychometric-psignifit",
        (96,),
        "functions",
        time_surroundlab,
        make_baseline(fit_with_psignifit),
        compare_thresholds,
        needs_shared=True,
        needs_peer="psignifit",
    ),
]
