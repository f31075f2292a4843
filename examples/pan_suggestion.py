"""Pan et al.'s suggestion: does normalization learned from photographs make a CNN more like V1?"""

from dataclasses import replace

import numpy as np
import torch
from common import parse_arguments

from surroundlab import cnn_probe, data, experiments, report
from surroundlab.experiments.estimates import Measured
from surroundlab.report import style

options = parse_arguments(__doc__, "pan-suggestion", images=True)
paths = data.find_images(options.images) or data.sample_photographs()
ROW_NAMES = ["size-suppression", "end-zones", "low-contrast-widening", "divisive"]
ROWS = [row for row in experiments.PHENOMENA if row.name in ROW_NAMES]
EXPERIMENTS = ["orientation", "position", "peak-shift", "contrast"]
HIGH_C50 = 0.5  # Above the low contrast of 17%, so that only the high one saturates.

if options.small:  # This only checks that the steps run, so one convolution replaces VGG16.
    torch.manual_seed(0)
    small_network = torch.nn.Sequential(torch.nn.Conv2d(1, 8, 11))
    network = cnn_probe.load_network(small_network, input_size=48, mean=0.5, std=0.1)
    unit_counts, preset, paths = {"L1": 4}, "quick", paths[:2]
else:
    network = cnn_probe.load_network("vgg16")
    unit_counts, preset = {"L5": 64, "L7": 40}, "paper"


def simulate_end_zones(normalized, tuning):
    """Return a positive control, whose pools are the two positions past the stripes' ends."""
    pool = np.zeros_like(normalized.pool)
    for unit, degrees in zip(tuning["unit"].values, tuning["orientation"].values, strict=True):
        angle = np.deg2rad(np.nan_to_num(degrees))
        up, right = round(2 * np.sin(angle)), round(2 * np.cos(angle))
        ends = [2 - up, 2 + up], [2 + right, 2 - right]
        pool[unit, 0][ends] = normalized.pool[unit].sum() / 2
    return replace(normalized, pool=pool)


def extend_diameters(diameter, settings):
    """Return `settings` with six more diameters, up to `diameter`."""
    extra_diameters = np.linspace(settings.diameters[-1], diameter, 7)[1:]
    return replace(settings, diameters=(*settings.diameters, *extra_diameters))


def measure_layer(name, unit_count):
    """Measure the unmodified layer and its normalized variants, on the same units."""
    layer = cnn_probe.probe(network, name)
    units = np.sort(np.random.default_rng(0).permutation(len(layer.labels))[:unit_count])
    base_settings = experiments.grating_settings(layer.field, preset)

    def measure_column(label, population, settings=base_settings):
        # Units are included by the same sizes in pixels, whatever the variant's field diameter.
        fractions = np.multiply(
            base_settings.field_range, layer.field.diameter / population.field.diameter
        )
        tuning = experiments.run_experiments(
            replace(population, name=f"{name}{label}"),
            EXPERIMENTS,
            settings=replace(settings, field_range=fractions),
            units=units,
        )
        return Measured(tuning)

    plain = measure_column("", layer)
    within_channel = cnn_probe.normalize_layer(layer, paths)
    across_channels = cnn_probe.normalize_layer(layer, paths, partners=7)
    flexible = cnn_probe.flexible_layer(layer, paths)
    print(f"{name}: median prior of a shared mixer {np.median(flexible.shared_prior):.2f}")
    wide_settings = extend_diameters(flexible.field.diameter, base_settings)
    return [
        plain,
        measure_column("+norm", within_channel),
        measure_column("+channels", across_channels),
        measure_column(f"+channels, c50 {HIGH_C50}", across_channels.at_c50(HIGH_C50)),
        measure_column(
            "+simulated ends", simulate_end_zones(within_channel.at_c50(HIGH_C50), plain.result)
        ),
        measure_column(", wide stimuli", layer, wide_settings),
        measure_column("+flexible, wide stimuli", flexible, wide_settings),
    ]


columns = [
    column for name, unit_count in unit_counts.items() for column in measure_layer(name, unit_count)
]
board = experiments.scoreboard(columns, phenomena=ROWS)
table = report.scoreboard_table(board)
data.save_table(table, options.out / "scoreboard.csv")
print(table.dropna(subset="value").iloc[:, :7].round(2).to_string(index=False))

figure, axes = style.make_panels(
    1, len(ROW_NAMES), size=(2.7, 0.6 + 0.24 * len(columns)), sharey=True
)
positions = np.arange(board.sizes["observer"])
for name, ax in zip(ROW_NAMES, axes[0], strict=True):
    row = board.sel(phenomenon=name)
    ax.hlines(positions, row["low"], row["high"], style.BLACK, label="95% interval over units")
    ax.plot(row["value"], positions, "o", color=style.BLACK, markersize=4)
    low, high = float(row["accepted_low"]), float(row["accepted_high"])
    high = high if np.isfinite(high) else 1.1 * max(low, ax.get_xlim()[1])
    ax.axvspan(low, high, color=style.SKY, alpha=0.25, label="as in V1")
    style.label_axes(ax, x=name.replace("-", " "))
axes[0, 0].set_yticks(positions, board["observer"].values)
axes[0, 0].invert_yaxis()
style.add_legend(figure)
figure.savefig(options.out / "pan-suggestion.png")
