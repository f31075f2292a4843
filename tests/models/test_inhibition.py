import numpy as np
import pytest
from scipy import ndimage

from surroundlab import data, experiments, models
from surroundlab.experiments.contour_detection import match_ground_truth
from surroundlab.models.inhibition import CELLS, VARIANTS
from tests import naive


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("cell", CELLS)
def test_inhibit_matches_direct_convolution(photographs, variant, cell):
    image, settings = photographs[1][:90, :101], models.Inhibition(2, variant=variant, cell=cell)
    expected = naive.inhibit(image, settings)
    actual = models.inhibit(image, settings).response
    assert np.mean(np.abs(actual - expected) < 1e-4 * expected.max()) > 0.999


@pytest.mark.parametrize("variant", VARIANTS)
def test_inhibit_cancels_uniform_energy_at_alpha_1(variant):
    settings = models.Inhibition(2.24, 1, variant, cell="complex")
    inhibited = models.inhibit(np.tile(np.cos(np.pi * np.arange(200) / 2), (200, 1)), settings)
    assert inhibited.energy[100, 100] == pytest.approx(1, abs=0.01)
    assert inhibited.response[100, 100] < 0.01


def test_flank_kernel_is_one_sided_and_normalized():
    flank = models.Inhibition(3, variant="flanks").make_surround_kernel(90)
    columns = np.flatnonzero(flank.any(0)) - len(flank) // 2
    assert columns.max() == -3
    assert flank.sum() == pytest.approx(1)


@pytest.mark.parametrize("cell", CELLS)
def test_detect_contours_gives_single_thin_boundary(cell):
    disc = np.hypot(*np.ogrid[-100:100, -100:100]) < 60
    boundary = disc ^ ndimage.binary_erosion(disc)
    result = experiments.detect_contours(1.0 * disc, models.Inhibition(cell=cell), truth=boundary)
    assert result["performance"] > 0.95
    assert result["contours"].sum() < 1.5 * boundary.sum()


def test_contour_score_tolerates_two_pixels():
    truth, detected = np.zeros((2, 20, 20), bool)
    truth[5, 5] = truth[15, 15] = detected[7, 7] = detected[15, 18] = True
    assert models.contour_score(detected, truth) == {
        "performance": 1 / 3,
        "correct": 1,
        "false_positives": 1,
        "false_negatives": 1,
    }


def test_inhibition_improves_real_contours(shared):
    directory = shared / "data/contours"
    pairs = match_ground_truth(data.find_images([directory]), directory)

    def compute_mean_score(settings):
        scores = [
            experiments.detect_contours(path, settings, truth=truth)["performance"]
            for path, truth in pairs.items()
        ]
        return np.mean(scores)

    assert len(pairs) == 20
    assert (
        compute_mean_score(models.Inhibition())
        > 0.35
        > 0.31
        > compute_mean_score(models.Inhibition(alpha=0))
    )


def test_contour_score_accepts_uint8_maps():
    line = np.eye(10, dtype=np.uint8) * 255
    assert models.contour_score(line, line)["performance"] == 1
