"""Train a small network with and without divisive normalization, and score both against V1.

The task is to classify the orientation of a small patch at a random position in a grating of
another orientation, at any contrast. The images are synthetic.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from common import parse_arguments
from torch import nn

from surroundlab import cnn_probe, data, experiments, report
from surroundlab.report import style

options = parse_arguments(__doc__, "trained-normalization")
STEPS, SEEDS, TEST_COUNT = (5, [0], 64) if options.small else (1000, [0, 1, 2], 2000)
CHANNELS, SIZE, BATCH_SIZE = (4 if options.small else 16), 32, 64
PRESET = "quick" if options.small else "paper"
CONTRASTS = [0.02, 0.05, 0.12, 0.3, 0.8]
ROW_NAMES = [
    "size-suppression",
    "orientation-tuned-suppression",
    "low-contrast-widening",
    "divisive",
]
ROWS = [row for row in experiments.PHENOMENA if row.name in ROW_NAMES]


def draw_batch(contrasts, rng):
    """Return images ``[image, 1, row, column]`` in 0..1, and each patch's orientation / 45°."""
    count = len(contrasts)
    rows, columns = np.mgrid[:SIZE, :SIZE].astype(np.float32)

    def sample_uniform(low, high):
        return rng.uniform(low, high, (count, 1, 1)).astype(np.float32)

    def draw_grating(degrees):
        angle = np.deg2rad(degrees, dtype=np.float32)
        across = rows * np.cos(angle) + columns * np.sin(angle)
        return np.cos(2 * np.pi * across / sample_uniform(4, 8) + sample_uniform(0, 2 * np.pi))

    labels = rng.integers(4, size=count)
    orientation = 45 * labels[:, None, None]
    inside = np.hypot(rows - sample_uniform(10, 22), columns - sample_uniform(10, 22)) < 4
    pattern = np.where(
        inside, draw_grating(orientation), draw_grating(orientation + sample_uniform(30, 150))
    )
    noise = 0.005 * rng.standard_normal(pattern.shape, np.float32)
    images = 0.5 + 0.5 * contrasts[:, None, None] * pattern + noise
    return torch.tensor(images[:, None], dtype=torch.float32), torch.tensor(labels)


def build_network(normalized):
    # The convolutions are made first, so that a seed starts both networks at the same weights.
    conv1, conv2 = nn.Conv2d(1, CHANNELS, 7, 2), nn.Conv2d(CHANNELS, 2 * CHANNELS, 5)
    norm = cnn_probe.DivisiveNormalization(CHANNELS, sigma2=0.01) if normalized else nn.Identity()
    readout = [nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(2 * CHANNELS, 4)]
    return nn.Sequential(conv1, nn.ReLU(), norm, conv2, nn.ReLU(), *readout)


def train_network(normalized, seed):
    torch.manual_seed(seed)
    network, rng = build_network(normalized), np.random.default_rng(seed)
    optimizer = torch.optim.Adam(network.parameters(), 0.003)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        contrasts = np.exp(rng.uniform(np.log(CONTRASTS[0]), np.log(CONTRASTS[-1]), BATCH_SIZE))
        images, labels = draw_batch(contrasts, rng)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network((images - 0.5) / 0.25), labels).backward()
        optimizer.step()
        schedule.step()
    return network


@torch.no_grad()
def compute_accuracy(network, contrast):
    images, labels = draw_batch(np.full(TEST_COUNT, contrast), np.random.default_rng(1000))
    return (network((images - 0.5) / 0.25).argmax(1) == labels).float().mean().item()


scores, columns = [], []
for kind in ("plain", "normalized"):
    for seed in SEEDS:
        network = train_network(kind == "normalized", seed)
        scores += [
            (kind, seed, contrast, compute_accuracy(network, contrast)) for contrast in CONTRASTS
        ]
        layer = cnn_probe.probe(network, "L2", input_size=SIZE, mean=0.5, std=0.25)
        layer = replace(layer, name=f"{kind}, seed {seed}")
        columns.append(experiments.examine(layer, preset=PRESET, phenomena=ROWS))

scores = pd.DataFrame(scores, columns=["network", "seed", "contrast", "accuracy"])
board = experiments.scoreboard(columns, phenomena=ROWS)
table = report.scoreboard_table(board)
data.save_table(scores, options.out / "accuracy.csv")
data.save_table(table, options.out / "scoreboard.csv")
print(scores.pivot_table("accuracy", ["network", "seed"], "contrast").round(3))
print(table.dropna(subset="value").iloc[:, :7].round(2).to_string(index=False))

figure, ((task_ax, *row_axes),) = style.make_panels(1, 1 + len(ROW_NAMES), size=(2.6, 2.8))
colors = {"plain": style.BLUE, "normalized": style.VERMILION}
for (kind, seed), curve in scores.groupby(["network", "seed"], sort=False):
    label = kind if seed == SEEDS[0] else None
    task_ax.plot(curve["contrast"], curve["accuracy"], ".-", color=colors[kind], label=label)
task_ax.axhline(0.25, color=style.GRAY, linestyle=":", label="chance")
style.set_log_axis(task_ax, "x")
style.label_axes(task_ax, "the task", "contrast", "proportion correct")
for name, ax in zip(ROW_NAMES, row_axes, strict=True):
    row, positions = board.sel(phenomenon=name), np.arange(len(columns))
    point_colors = np.repeat(list(colors.values()), len(SEEDS))
    ax.vlines(positions, row["low"], row["high"], point_colors)
    ax.scatter(positions, row["value"], 16, point_colors)
    ax.set_xticks(positions, SEEDS * len(colors))
    style.label_axes(ax, name.replace("-", " "), "seed")
row_axes[0].set_ylabel("mean over units, 95% interval", fontsize=9)
style.add_legend(figure)
figure.savefig(options.out / "trained-normalization.png")
