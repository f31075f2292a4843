"""Texture synthesis, beside plenoptic's documented recipe, to that recipe's final loss."""

import json
import time
from pathlib import Path

from benchmarks.cases import SHARED, Case, time_without_answer
from surroundlab import data, stimuli


def load_source(size):
    """Return a source image: ``brick-320`` is scikit-image's brick, cropped to 320 px."""
    from surroundlab.stimuli.texture_synthesis import prepare_texture_source

    name, _, side = size.partition("-")
    paths = [*data.sample_photographs(), *SHARED.glob("data/textures/*.pgm")]
    files = {path.stem: path for path in paths}
    return prepare_texture_source(files[name], int(side))


def time_plenoptic(size):
    import plenoptic
    import torch

    image = torch.tensor(load_source(size), dtype=torch.float32)[None, None]
    plenoptic.set_seed(0)
    start = time.perf_counter()
    model = plenoptic.models.PortillaSimoncelli(image.shape[-2:])
    loss = plenoptic.loss.portilla_simoncelli_loss_factory(model, image)
    metamer = plenoptic.Metamer(image, model, loss_function=loss)
    options = {
        "max_iter": 10,
        "max_eval": 10,
        "history_size": 100,
        "line_search_fn": "strong_wolfe",
        "lr": 1,
    }
    metamer.setup(optimizer=torch.optim.LBFGS, optimizer_kwargs=options)
    metamer.synthesize(100)
    return time.perf_counter() - start, loss(model(metamer.metamer), model(image)).item()


def time_synthesis(size):
    import plenoptic  # noqa: F401  Importing is excluded from both sides' times.

    image, target_loss = load_source(size), json.loads(Path("baseline.json").read_text())
    start = time.perf_counter()
    (family,) = stimuli.synthesize_textures(
        image, steps=1000, tolerance=0.98 * target_loss, device="cpu"
    )
    return time.perf_counter() - start, family["loss"].item()


def make_sides(device, side):
    def time_samples(count):
        import plenoptic  # noqa: F401

        grass = data.sample_textures()[1]
        return time_without_answer(
            lambda: stimuli.synthesize_textures(grass, count, size=side, device=device)
        )

    def make_command(count):
        grass = data.sample_textures()[1]
        return ["textures", grass, "--size", side, "--samples", count, "--device", device]

    return {"ours": time_samples, "command": make_command}


SOURCES = ("metal-256", "text-256", "gravel-256", "brick-320", "grass-320", "gravel-320")
CASES = [
    Case(
        "textures",
        SOURCES,
        "px",
        time_synthesis,
        time_plenoptic,
        lambda actual, expected: f"loss {actual:.2g} against {expected:.2g}",
        needs_shared=True,
    ),
    Case("texture-samples", (1, 10), "of 256 px", **make_sides("cpu", 256)),
    Case("gpu-textures", (1, 15), "of 320 px", **make_sides("cuda", 320), needs_gpu=True),
]
