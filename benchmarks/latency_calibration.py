"""Coverage and false-positive rates of `measure_time_course`, on simulated spike counts.

Run it as ``python -m benchmarks.latency_calibration``.
"""

import numpy as np
import xarray as xr

from surroundlab import fitting

DIAMETERS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_SUMMATION = np.array([0.3, 0.7, 1, 1, 1, 1])[:, None]
_SURROUND = np.array([0, 0, 0, 0.4, 0.8, 1])[:, None]


def simulate_counts(
    unit_count, trial_count, *, width=5, rate=100, delay=20, index=0.6, rise=0, gain_sd=0, seed=0
):
    """Return counts in bins of `width` ms, of units that respond at 50 ms with `rate` spikes/s.

    A fraction `index` of the largest size's response is removed `delay` ms later. Both effects rise
    linearly for `rise` ms, and reach 20% at those times. Each trial's gain has the SD `gain_sd`.
    """
    rng, times = np.random.default_rng(seed), np.arange(-100, 400)

    def make_ramp(onset):
        return np.clip((times + 0.5 - onset) / (rise or 1e-9) + 0.2, 0, 1)

    rates = 5 + rate * (_SUMMATION * make_ramp(50) - index * _SURROUND * make_ramp(50 + delay))
    means = rates.reshape(len(DIAMETERS), -1, width).sum(2) / 1000
    gains = rng.lognormal(0, gain_sd, (unit_count, trial_count, len(DIAMETERS), 1))
    coords = {"diameter": list(DIAMETERS), "time_ms": times[::width]}
    return xr.DataArray(rng.poisson(gains * means), coords, ("unit", "trial", *coords))


def measure_populations(count, unit_count, trial_count, **options):
    """Return the result for `count` populations of `unit_count` units each."""
    counts = simulate_counts(count * unit_count, trial_count, **options)
    counts.coords["condition"] = "unit", np.repeat(np.arange(count), unit_count)
    return fitting.measure_time_course(counts, "time_ms", by="unit")


def describe_recovery(result, prefix, delay, width):
    value, low, high = (result[f"{prefix}delay{end}"].values for end in ("", "_low", "_high"))
    has_value = np.isfinite(value)
    error = value[has_value] - delay
    coverage = ((low <= delay) & (delay <= high))[has_value].mean()
    return (
        f"found {has_value.mean():.0%}, median error {np.median(error):g}, within one bin "
        f"{(np.abs(error) <= width).mean():.0%}, coverage {coverage:.1%}"
    )


def main():
    for unit_count, trial_count, options in (
        (10, 20, {"rate": 40}),
        (10, 20, {"width": 1, "rise": 30}),
        (10, 50, {}),
        (3, 50, {"rise": 30, "gain_sd": 0.4}),
        (10, 50, {"width": 10, "delay": 33}),
        (10, 200, {"delay": 18}),
    ):
        result = measure_populations(60, unit_count, trial_count, **options)
        print(f"{unit_count} units, {trial_count} trials, {options}")
        for prefix in ("", "population_"):
            truth = options.get("delay", 20), options.get("width", 5)
            print(f"  {prefix or 'unit_'}delay: {describe_recovery(result, prefix, *truth)}")
    for trial_count, options in ((5, {}), (20, {"rate": 10}), (20, {"gain_sd": 0.4})):
        result = measure_populations(200, 10, trial_count, index=0, width=10, **options)
        rates = [float(result[name].notnull().mean()) for name in ("delay", "population_delay")]
        print(f"No suppression, {trial_count} trials, {options}: units and populations {rates}")
    result = measure_populations(200, 10, 20, rate=0, width=10)
    print(f"No response: {float(result['response_onset'].notnull().mean())}")


if __name__ == "__main__":
    main()
