"""Calibrate the scene model, read as a person, on human contrast matches and thresholds."""

import numpy as np
from common import parse_arguments
from scipy import optimize

from surroundlab import experiments, observers
from surroundlab.data.published import HUMAN_DISPLAY, MATCHES, THRESHOLDS
from surroundlab.experiments.gratings.preferred import remove_signature
from surroundlab.report import style

options = parse_arguments(__doc__, "human-parameters")
scene = observers.load_observer("scene").population
preferred = remove_signature(experiments.preferred_grating(scene))
BOUNDS = {"c50": (1e-3, 0.3), "far_gain": (1e-3, 30), "excess_exponent": (0.05, 0.6)}
ERRORS = 0.02, 0.2  # Of a log match and of a log threshold, which weight the two curves.


def simulate_ratios(log_values):
    """Return the matches and the thresholds, each relative to those without a surround."""
    values = {
        name: np.clip(np.exp(v), *BOUNDS[name]) for name, v in zip(BOUNDS, log_values, strict=True)
    }
    person = experiments.Person(scene.with_parameters(**values), places=1, preferred=preferred)
    matched = {"center_contrast": 0.8, "surround_contrast": 0.8, "surround_orientation": MATCHES.x}
    detected = {"surround_contrast": [0, 0.25, 0.25], "surround_orientation": [0, *THRESHOLDS.x]}
    matches = person.matches(HUMAN_DISPLAY | matched)[0].clip(max=1) / 0.8
    alone, *surrounded = person.thresholds(HUMAN_DISPLAY | detected)[0].clip(max=1)
    return matches, np.divide(surrounded, alone)


def compute_residuals(log_values):
    curves = zip(simulate_ratios(log_values), (MATCHES, THRESHOLDS), ERRORS, strict=True)
    return np.concatenate([np.log(ratios / curve.y) / error for ratios, curve, error in curves])


solution = optimize.least_squares(
    compute_residuals,
    np.log([0.01, 0.1, 0.4]),
    bounds=np.log([*BOUNDS.values()]).T,
    diff_step=0.01,
    ftol=1e-3,
    max_nfev=1 if options.small else 30,
)
print(dict(zip(BOUNDS, np.exp(solution.x).round(4).tolist(), strict=True)))
figure, (axes,) = style.make_panels(1, 2)
for ax, curve, ratios in zip(axes, (MATCHES, THRESHOLDS), simulate_ratios(solution.x), strict=True):
    print(curve.name, ratios.round(2), "measured:", curve.y)
    ax.plot(curve.x, ratios, label="calibrated")
    ax.plot(curve.x, curve.y, "o", color=style.BLACK, markerfacecolor="white", label="measured")
    style.label_axes(ax, curve.title, curve.x_label, curve.y_label)
style.add_legend(figure)
figure.savefig(options.out / "human-parameters.png")
