"""A transformer's blocks on whole images, against forward hooks on a full pass."""

import time

import numpy as np

import surroundlab
from benchmarks.cases import Case
from surroundlab import stimuli

NETWORK = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
CENTER_TOKEN = 1 + 7 * 14 + 7
BATCH_SIZE = 8


def draw_test_gratings():
    """Return 96 images ``[image, row, column]``: 12 orientations x 8 phases at the center token."""
    field = surroundlab.Field((224, 224), (119.5, 119.5), 224, device="cpu")
    discs = stimuli.describe_gratings(period=8, diameter=32, orientation=np.arange(0, 180, 15))
    return stimuli.draw_gratings(field, discs).flatten(0, 1)


def time_best_of_two(function):
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        responses = function()
        seconds.append(time.perf_counter() - start)
    return min(seconds), np.array(responses)[..., :16].tolist()


def time_probe(size):
    """Time the responses, without setup. Layers run deepest first, as in the probe command."""
    network, images = surroundlab.cnn_probe.load_network(NETWORK), draw_test_gratings()
    layers = [
        surroundlab.cnn_probe.probe(network, name, rectify=False, device="cpu", fields="nominal")
        for name in size.split(",")
    ]
    return time_best_of_two(lambda: [units.respond(images).numpy() for units in layers[::-1]][::-1])


def time_forward_hooks(size):
    """Time one full pass, with a hook on each block."""
    import timm
    import torch

    network, images = timm.create_model(NETWORK, pretrained=True).eval(), draw_test_gratings()
    outputs = {name: [] for name in size.split(",")}
    for name, tokens in outputs.items():
        network.get_submodule(name).register_forward_hook(
            lambda _module, _inputs, output, tokens=tokens: tokens.append(output[:, CENTER_TOKEN])
        )

    def respond():
        for tokens in outputs.values():
            tokens.clear()
        with torch.inference_mode():
            for batch in images.split(BATCH_SIZE):
                network((batch[:, None].expand(-1, 3, -1, -1) - 0.5) / 0.5)
        return [torch.cat(tokens).numpy() for tokens in outputs.values()]

    return time_best_of_two(respond)


def describe_difference(actual, expected):
    return f"differs by {np.abs(np.subtract(actual, expected)).max() / np.abs(expected).max():.0e}"


CASES = [
    Case(
        "vit-blocks",
        ("blocks.2", "blocks.2,blocks.5,blocks.8"),
        "(96 images)",
        time_probe,
        time_forward_hooks,
        describe_difference,
    )
]
