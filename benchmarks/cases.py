"""The definition of a benchmark case, with shared timers and inputs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from surroundlab import data

SHARED = Path(__file__).resolve().parents[2] / "shared"


@dataclass(frozen=True)
class Case:
    """A benchmark. Each function takes a size, and runs in a new process in a temporary directory.

    `ours` and `baseline` return their seconds and an answer; `check` describes the difference.
    `command` writes its inputs and returns the command's arguments. The side that runs second can
    read the other's answer in ``ours.json`` or ``baseline.json``.
    """

    name: str
    sizes: tuple
    unit: str
    ours: Callable | None = None
    baseline: Callable | None = None
    check: Callable | None = None
    command: Callable | None = None
    needs_shared: bool = False
    needs_gpu: bool = False
    needs_peer: str = ""
    ours_first: bool = False


def time_calls(function, budget=3.0):
    """Return the minimum time of the calls that fit in `budget` seconds, and the answer.

    A first call of up to five budgets is repeated, since it may have compiled a kernel.
    """
    times = []
    while sum(times) < budget * (5 if len(times) == 1 else 1) and len(times) < 30:
        start = time.perf_counter()
        answer = function()
        times.append(time.perf_counter() - start)
    return min(times), answer


def time_without_answer(function):
    """Return `time_calls` without the answer, for a case that has no baseline."""
    return time_calls(function)[0], None


def generate_mosaics(count, shape):
    """Yield distinct 8-bit images of any size, tiled from scikit-image's photographs."""
    rng = np.random.default_rng(0)
    tiles = [
        np.uint8(255 * data.read_image(path)[:256, :384]) for path in data.sample_photographs()
    ]
    for _ in range(count):
        indices = rng.integers(len(tiles), size=(shape[0] // 256 + 2, shape[1] // 384 + 2))
        mosaic = np.block([[tiles[i][:, :: rng.choice([1, -1])] for i in row] for row in indices])
        top, left = rng.integers(256, size=2)
        yield mosaic[top : top + shape[0], left : left + shape[1]]


def save_inputs(images, suffix=".png"):
    """Write images or arrays to a directory, and return its name."""
    import cv2

    Path("inputs").mkdir(exist_ok=True)
    for index, image in enumerate(images):
        (np.save if suffix == ".npy" else cv2.imwrite)(f"inputs/{index:04}{suffix}", image)
    return "inputs"


def describe_max_difference(ours, baseline):
    return f"differs by {np.abs(np.subtract(ours, baseline)).max():.1e}"
