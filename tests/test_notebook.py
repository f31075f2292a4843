"""The representations that a notebook displays for the value of a cell."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from surroundlab import experiments, models, observers, report, statistics


@pytest.fixture(scope="module")
def units():
    return models.gabor_units(period=4, orientations=[45], pool=models.gaussian_pool(), reach=3)


def render_png(value):
    return np.array(Image.open(io.BytesIO(value._repr_png_())))


def test_repr_of_populations_and_observers_is_short(units, assessed):
    assert repr(units) == "<gabor: 1 unit, 39 px field>"
    for value in (
        observers.fitted_observer(assessed),
        models.linear_unit(),
        statistics.make_basis(),
    ):
        assert len(repr(value)) < 400


def test_plot_adds_legend_only_without_ax(units, assessed):
    tuning = experiments.orientation_tuning(units)
    standalone_ax = report.plot_orientation_tuning(tuning)
    assert render_png(standalone_ax).std() > 0
    assert len(standalone_ax.figure.legends[0].get_texts()) == 3
    assert not report.plot_orientation_tuning(tuning, ax=Figure().subplots()).figure.legends
    assert render_png(report.plot_weight_map(assessed, "vertical")).std() > 0


def test_layout_functions_accept_single_result(units):
    result = experiments.simulate_layouts(units, sweeps=["phase"])
    assert report.layouts_table(result).equals(report.layouts_table([result]))
    assert render_png(report.sweeps_figure(result)).std() > 0
