"""Yao's question: is a pool that photographs make anisotropic at odds with human thresholds?"""

from dataclasses import replace

import numpy as np
import pandas as pd
from common import parse_arguments
from scipy import optimize

from surroundlab import data, experiments, fitting, models, observers, stimuli
from surroundlab.data.published import AREA_EFFECT, HUMAN_DISPLAY, THRESHOLDS
from surroundlab.models.subunits import ORIENTATIONS
from surroundlab.report import style
from surroundlab.statistics.inference import compute_bootstrap_interval

options = parse_arguments(__doc__, "yao-question", images=True, people=True)
paths = data.find_images(options.images) or data.sample_photographs()
fit_options = {"places": 1000, "resamples": 3} if options.small else {"resamples": 100}
scene = fitting.fit_scene(paths[:5] if options.small else paths, **fit_options)
MEASURES = {
    "annulus": "threshold, annulus / alone",
    "collinearity": "collinear / flanking",
    "area": "annulus / half its area",
    "area-excess": "the same, of the ratios minus 1",
}
HUMAN_VALUES = {"collinearity": 1, "area": AREA_EFFECT, "area-excess": AREA_EFFECT}
LAYOUTS = ("annulus", "end", "side", "collinear", "flanking")


def add_interval(value, draws, groups):
    return float(value), *compute_bootstrap_interval(np.asarray(draws), groups, signed=True)


def compute_elongation():
    """Return each ring's weight fraction, ends minus flanks, minus the scrambled control's."""

    def compute_excess(prefix):
        differences = []
        for weight in (scene[f"{prefix}weight"], scene[f"null_{prefix}weight"]):
            fraction = weight.sum(["scale", "turn"]) / weight.sum(["scale", "turn", "place"])
            differences.append(fraction.sel(place="ends") - fraction.sel(place="flanks"))
        rings = {
            ring: (differences[0] - differences[1]).sel(pool=ring)
            for ring in ("inner", "middle", "outer")
        }
        return {**rings, "inner minus outer": rings["inner"] - rings["outer"]}

    values, draws = compute_excess(""), compute_excess("resampled_")
    rows = {name: add_interval(values[name], draws[name], scene.attrs["groups"]) for name in values}
    return pd.DataFrame(rows, ["value", "low", "high"]).T


def compute_pool_ratios(observer, unit):
    """Return ratios of a unit's pool energy between layouts, independent of c50 and readout."""

    def compute_ratios(population, units):
        tuning = experiments.preferred_grating(observer.population, units=[unit])
        period, angle = tuning["period"].item(), tuning["orientation"].item()
        display = stimuli.Display(population.field, period, angle)
        images = np.array([display.draw_background(stimuli.Surround(name, 1)) for name in LAYOUTS])
        if isinstance(population, models.SubunitUnits):
            # The far pool of each refit's subunit at the unit's orientation.
            weights = population.far[units // 4, 3 * unit].reshape(
                len(units), len(ORIENTATIONS), -1
            )
            energies = population.stages.filters.energies(images).reshape(
                len(images), len(ORIENTATIONS), -1
            )
            pools = np.einsum("ior,uor->iu", energies[..., -weights.shape[-1] :], weights)
        else:
            _, pools = population.energies(images, units)
        annulus, end, side, collinear, flanking = pools
        half = (end * side * collinear * flanking) ** 0.25
        return {"collinearity": collinear / flanking, "area-excess": annulus / half}

    unit_count, total_count = len(observer.population.labels), len(observer.replicates.labels)
    estimates = compute_ratios(observer.population, np.array([unit]))
    draws = compute_ratios(observer.replicates, np.arange(unit, total_count, unit_count))
    return {
        name: (estimates[name].item(), *compute_bootstrap_interval(draws[name], observer.groups))
        for name in estimates
    }


def measure_thresholds(observer, readout):
    """Return `MEASURES` for Petrov & McKee's oblique target. A person uses its first unit's."""
    result = experiments.simulate_layouts(replace(observer, control=None), readout=readout)
    estimates = {}
    for name in MEASURES:
        is_effect = name in result["effect"]
        variable = "effect_ratio" if is_effect else "threshold_ratio"
        selected = result.sel({"effect" if is_effect else "layout": name})
        estimates[name] = [selected[f"{variable}_{s}"].item() for s in ("median", "low", "high")]
    return estimates


def calibrate_far_gain():
    """Return the far gain that reproduces the measured threshold in an abutting surround."""
    observer = observers.fitted_observer(scene)
    design = {**HUMAN_DISPLAY, "surround_contrast": [0, 0.25]}

    def compute_error(log_gain):
        person = experiments.Person(observer.with_parameters(far_gain=np.exp(log_gain)))
        alone, surrounded = person.thresholds(design)[0]
        return min(surrounded, 1) / alone - THRESHOLDS.y[0]

    return {"far_gain": np.exp(optimize.brentq(compute_error, 0, np.log(999), xtol=0.01))}


parameter_sets = {"calibrated on V1": {}}
if not options.small:
    parameter_sets["calibrated on people"] = calibrate_far_gain()
for directory in options.people:
    medians = data.load_result(f"{directory}/fit.nc")["best_fit"].sel(model="scene").median("group")
    parameters = medians.sel(parameter=["c50", "far_gain", "far_width"]).to_series()
    parameter_sets[f"fitted to {directory.rpartition('/')[2]}"] = parameters.to_dict()
elongation = compute_elongation()
print(parameter_sets, elongation.round(2), sep="\n")
data.save_table(elongation.rename_axis("ring").reset_index(), options.out / "elongation.csv")

pools = {"scene": scene}
if not options.small:
    # Unlike the scene model's, these weights are fitted separately for each orientation.
    gabors = fitting.fit_weights(paths, basis="gabor", window=17, gap=3)
    pools["Yao's, with a gap"] = fitting.assess_weights(
        gabors, paths, resamples=100, held_out=False
    )
effects = {}
for source, transform in (("images", lambda fit: fit), ("scrambled", observers.scrambled_fit)):
    for name, fit in pools.items():
        observer = observers.fitted_observer(transform(fit))
        units = {"45°": 1} if name == "scene" else {"45°": 1, "135°": 3, "0°": 0, "90°": 2}
        for angle, unit in units.items():
            effects[f"pool of {name}, {angle}", source] = compute_pool_ratios(observer, unit)
    for name, parameters in parameter_sets.items():
        observer = observers.fitted_observer(transform(scene), **parameters)
        single_unit, person = replace(observer, units=[1]), replace(observer, units=[1, 2, 3, 0])
        effects[f"{name}: one unit", source] = measure_thresholds(single_unit, "unit")
        effects[f"{name}: a person", source] = measure_thresholds(person, "person")
rows = [
    (*key, name, *estimate)
    for key, estimates in effects.items()
    for name, estimate in estimates.items()
]
table = pd.DataFrame(rows, columns=["model", "source", "measure", "value", "low", "high"])
data.save_table(table, options.out / "effects.csv")
print(table.round(2).to_string())

names = list(dict.fromkeys(table["model"]))
figure, (axes,) = style.make_panels(
    1, len(MEASURES), size=(2.9, 1.2 + 0.26 * len(names)), sharey=True
)
for (measure, label), ax in zip(MEASURES.items(), axes, strict=True):
    for shift, source, color in ((-0.14, "images", style.BLUE), (0.14, "scrambled", style.GRAY)):
        subset = table[(table["measure"] == measure) & (table["source"] == source)]
        positions = subset["model"].map(names.index) + shift
        ax.hlines(positions, subset["low"], subset["high"], color)
        ax.plot(subset["value"], positions, "o", color=color, markersize=4, label=source)
    if measure in HUMAN_VALUES:
        ax.axvline(HUMAN_VALUES[measure], color=style.VERMILION, linestyle=":", label="human")
    if measure == "collinearity":
        ax.set_xlim(left=0.2)
    if measure in ("annulus", "collinearity"):
        style.set_log_axis(ax, "x")
    ax.set_yticks(np.arange(len(names)), names)
    style.label_axes(ax, x=label)
axes[0].invert_yaxis()
style.add_legend(figure, axes[1].get_legend_handles_labels()[0])
figure.savefig(options.out / "yao-question.png")
