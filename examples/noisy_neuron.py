"""How much of the gradient method's suppression does CMA-ES find in a noisy simulated neuron?"""

import numpy as np
from common import parse_arguments

from surroundlab import experiments, models
from surroundlab.report import style

options = parse_arguments(__doc__, "noisy-neuron")
RUN_COUNT, STEPS, PRESENTATIONS = (1, 30, 200) if options.small else (10, 500, 2000)
DIAMETER = 12

neuron = models.gabor_units(
    period=6, orientations=[45], pool=models.gaussian_pool(), reach=4, c50=0.3
)
settings = experiments.VisualizationSettings(steps=STEPS, jitter=0, diameter=DIAMETER)
gradient_result = experiments.visualize(neuron, [0], settings).isel(unit=0)
max_suppression = 1 - float(
    gradient_result["response"].sel(goal="suppressive") / gradient_result["center_response"]
)
print(f"The gradient method suppresses the response by {max_suppression:.0%}.")

figure, axes = style.make_panels(1, 3, size=(3.2, 3.0))
for spikes, color in ((5, style.VERMILION), (20, style.BLUE)):
    runs = [
        experiments.search_surround(
            neuron,
            0,
            gradient_result["center_picture"].values,
            DIAMETER,
            presentations=PRESENTATIONS,
            spikes=spikes,
            seed=seed,
        )
        for seed in range(RUN_COUNT)
    ]
    fractions = np.array([(1 - run["response"].values) / max_suppression for run in runs])
    final_fractions = fractions[:, -1]
    print(
        f"With {spikes} spikes per trial, CMA-ES reaches {np.median(final_fractions):.0%} of that "
        f"({final_fractions.min():.0%} to {final_fractions.max():.0%})."
    )
    axes[0, 0].plot(
        runs[0]["presentations"],
        np.median(fractions, 0),
        color=color,
        label=f"{spikes} spikes per trial",
    )
style.label_axes(axes[0, 0], x="presentations", y="fraction of the gradient's suppression")
axes[0, 0].legend(frameon=False)
style.show_image(
    axes[0, 1], gradient_result["picture"].sel(goal="suppressive").values[..., 0], "by gradient"
)
style.show_image(axes[0, 2], runs[0]["picture"].values, "by CMA-ES")
figure.savefig(options.out / "noisy-neuron.png")
