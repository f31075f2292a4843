"""Readouts of ResNet-18's layer3 for 33 V4 units, and whole commands on V1 and V4 recordings.

The baselines run one of the five folds, and their times are multiplied by five. The answer is the
median R² in that fold.
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.cases import SHARED, Case, time_calls
from surroundlab import base, observers, running
from surroundlab.base.feature_maps import make_gaussian_weights
from surroundlab.fitting.encoding.readout import PENALTIES, ReadoutProblem
from surroundlab.fitting.encoding.recordings import read_recording

RECORDINGS = SHARED / "data/recordings"
V4_IMAGES, V4_RESPONSES = (
    RECORDINGS / "cowley_v4_images.zip",
    RECORDINGS / "cowley_v4_responses.npz",
)
FOLDS = np.random.default_rng(0).permutation(1200) % 5
IS_TEST = FOLDS == 0


def load_v4_maps():
    """Return maps ``[image, channel, row, column]`` and mean responses ``[image, unit]``."""
    recording = read_recording(V4_IMAGES, V4_RESPONSES, "unit,image,repeat", None, None, None)
    if not Path("maps.npy").exists():
        images = np.array([stored.values for _, stored in recording.images]) / np.float32(255)
        layer = observers.load_observer("resnet18.tv_in1k@layer3").population
        batches = np.split(images, 40)
        np.save(
            "maps.npy", np.vstack([base.compute_feature_maps(layer, b).values for b in batches])
        )
    return np.load("maps.npy"), recording.mean


def compute_median_r2(observed, predicted):
    return float(np.median(1 - ((observed - predicted) ** 2).mean(0) / observed.var(0)))


def time_readouts(_unit_count):
    maps, responses = load_v4_maps()
    np.save("stored.npy", maps.transpose(2, 3, 0, 1)[None].copy())
    with running(progress=False):
        seconds, fit = time_calls(
            ReadoutProblem([Path("stored.npy")], responses, FOLDS).fit_readouts
        )
    return seconds, compute_median_r2(responses[IS_TEST], fit["predicted"].values.T[IS_TEST])


def time_ridge_cv(unit_count):
    """Time `RidgeCV` at the 16 widest of our 114 sites, scaled to all. Most units choose those."""
    from sklearn.linear_model import RidgeCV

    maps, responses = load_v4_maps()
    best_scores, predicted = np.full(unit_count, -np.inf), np.empty_like(responses[IS_TEST])
    windows = make_gaussian_weights(7, np.arange(0, 7, 2), 2).astype("f4")
    pooled = np.einsum("icyx,ry,sx->rsic", maps, windows, windows, optimize=True)
    start = time.perf_counter()
    for features in pooled.reshape(-1, *maps.shape[:2]):
        training = features[~IS_TEST]
        ridge = RidgeCV(PENALTIES * len(training) * training.var(0).mean(), alpha_per_target=True)
        is_better = ridge.fit(training, responses[~IS_TEST]).best_score_ > best_scores
        best_scores[is_better] = ridge.best_score_[is_better]
        predicted[:, is_better] = ridge.predict(features[IS_TEST])[:, is_better]
    seconds = 5 * 114 / 16 * (time.perf_counter() - start)
    return seconds, compute_median_r2(responses[IS_TEST], predicted)


def time_gaussian_readout(unit_count, learning_rate=0.003, l1=0.01):
    """Time `FullGaussian2d` under Adam, until its validation loss has not fallen for 10 epochs.

    It reads one point, so its maps are first blurred by the width that most of our readouts have.
    """
    import torch
    from neuralpredictors.layers.readouts import FullGaussian2d

    torch.manual_seed(0)
    maps, responses = load_v4_maps()
    maps = ndimage.gaussian_filter(maps, 2, mode="constant", axes=(2, 3))
    x = torch.tensor((maps - maps.mean((0, 2, 3), keepdims=True)) / maps.std())
    y = torch.tensor((responses - responses.mean(0)) / responses.std(0), dtype=x.dtype)
    validation, training = torch.tensor(np.flatnonzero(~IS_TEST)).tensor_split([120])
    start, readout = time.perf_counter(), FullGaussian2d(x.shape[1:], unit_count, True, 0.1, 0.5)
    optimizer, losses = torch.optim.Adam(readout.parameters(), learning_rate), []
    while not losses or len(losses) - np.argmin(losses) <= 10:
        for batch in training[torch.randperm(len(training))].split(64):
            errors = ((readout.train()(x[batch]) - y[batch]) ** 2).mean(0)
            optimizer.zero_grad()
            (errors.sum() + l1 * readout.features.abs().sum()).backward()
            optimizer.step()
        with torch.no_grad():
            losses.append(((readout.eval()(x[validation]) - y[validation]) ** 2).mean().item())
            if losses[-1] == min(losses):
                predicted = readout(x[IS_TEST]).numpy()
    return 5 * (time.perf_counter() - start), compute_median_r2(y[IS_TEST].numpy(), predicted)


def describe_scores(ours, baseline):
    return f"median R² {ours:.3f}, against {baseline:.3f}"


def make_v4_command(_unit_count):
    files = ["--images", V4_IMAGES, "--responses", V4_RESPONSES]
    options = "--response-axes unit,image,repeat --resize 224 --model resnet18.tv_in1k@layer3"
    return ["fit-encoding", *files, *options.split()]


def make_v1_command(options, _unit_count):
    with np.load(RECORDINGS / "tang_v1.npz") as arrays:
        pictures, groups = arrays["pictures"], arrays["picture"]
        crops = zip(groups, arrays["corner"], strict=True)
        np.save("images.npy", [pictures[i, y : y + 160, x : x + 160] for i, (y, x) in crops])
    np.save("groups.npy", groups)
    files = ["--images", "images.npy", "--groups", "groups.npy"]
    return ["fit-encoding", *files, "--responses", RECORDINGS / "tang_v1.npz", *options.split()]


make_case = partial(Case, unit="units", needs_shared=True)
make_peer_case = partial(make_case, sizes=(33,), ours=time_readouts, check=describe_scores)
CASES = [
    make_peer_case("encoding-ridge", baseline=time_ridge_cv, needs_peer="sklearn"),
    make_peer_case(
        "encoding-gaussian", baseline=time_gaussian_readout, needs_peer="neuralpredictors"
    ),
    make_case("encoding-v4", (33,), command=make_v4_command),
    make_case(
        "encoding-v1", (613,), command=partial(make_v1_command, "--model vgg16@L5 --resize 80")
    ),
    make_case("encoding-v1-scene", (613,), command=partial(make_v1_command, "--model scene")),
]
