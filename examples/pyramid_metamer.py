"""A metamer and the extreme eigendistortions of a normalized pyramid, with plenoptic."""

import plenoptic
import torch
from common import parse_arguments

from surroundlab import data, fitting, models
from surroundlab.report import style

options = parse_arguments(__doc__, "pyramid-metamer", images=True)
photographs = options.images or data.sample_photographs()[2 : 3 if options.small else None]
model = models.PyramidNormalization(fitting.fit_pyramid(photographs))
side, steps = (32, 10) if options.small else (96, 500)
pixels = data.read_image(data.sample_photographs()[2])[80:, 170:][:side, :side]
image = torch.tensor(pixels)[None, None]

torch.manual_seed(0)
metamer = plenoptic.Metamer(image, model)
metamer.setup(
    optimizer=torch.optim.LBFGS,
    optimizer_kwargs={"lr": 1, "max_iter": 5, "line_search_fn": "strong_wolfe"},
)
metamer.synthesize(steps, stop_criterion=1e-12)
distortion = plenoptic.Eigendistortion(image, model)
distortion.synthesize("power", max_iter=steps)
inverse = model.invert(model(image), pixels.shape)
print(f"The inverse differs by {(inverse - image).abs().max():.1e} at most.")

most, least = (0.5 + 0.5 * d[0] / d.abs().max() for d in distortion.eigendistortions)
panels = {"image": image, "metamer": metamer.metamer, "most visible": most, "least visible": least}
figure, axes = style.make_wrapped_panels(len(panels), size=(2.4, 2.6))
for ax, (title, panel) in zip(axes, panels.items(), strict=True):
    style.show_image(ax, panel.detach().squeeze().numpy(), title)
figure.savefig(options.out / "pyramid-metamer.png")
