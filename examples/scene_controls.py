"""What do photographs contribute? Each far pool is calibrated with its own best parameters."""

from dataclasses import replace

import numpy as np
from common import parse_arguments

from surroundlab import data, experiments, observer_fitting, observers, report
from surroundlab.base.parameters import ModelFactory, Parameter
from surroundlab.models import subunits
from surroundlab.models.scene import compute_ring_fractions

options = parse_arguments(__doc__, "scene-controls")
datasets = data.V1_DATASETS[3:4] if options.small else data.V1_DATASETS
scene = observers.load_observer("scene").population


def make_parametric(far_tuning=2.0, **values):
    """Return `scene` with an isotropic far pool of the tuning ``exp(far_tuning cos 2 dt)``."""
    units = scene.with_parameters(**values)
    tuning = subunits.make_orientation_weights(far_tuning)[:, :, None, None]
    rings = compute_ring_fractions(units.parameters["far_width"].value)[:, None]
    far = tuning * rings * np.ones_like(units.far) / len(subunits.ORIENTATIONS)
    return replace(units, name="parametric", far=far)


parameters = {**scene.parameters, "far_tuning": Parameter((1, 4), (0, 20), small=0.5, value=2.0)}
candidates = [
    observers.Observer(ModelFactory(make_parametric, parameters).create_population(), "exact")
]
names = ["scene", "scene-isotropic", "scene-scrambled", "scene-untuned", "fitted", "flexible"]
candidates += map(observers.load_observer, names[:1] if options.small else names)
calibrated = []
for candidate in candidates:
    # The refits' intervals would take longer than the calibration.
    observer = replace(candidate, replicates=None, control=None)
    fix = {name: 5.0 for name in observer.parameters if name == "far_width"}
    result = observer_fitting.calibrate(observer, datasets, fix=fix, held_out=False)
    print(observer.name, result["mean_r2"].item(), result["value"].to_series().round(2).to_dict())
    calibrated.append(observers.calibrated_observer(result, observer, name=observer.name))
ranking = experiments.rank_observers(calibrated, datasets)
data.save_table(report.ranking_table(ranking), options.out / "ranking.csv")
report.ranking_figure(ranking).savefig(options.out / "scene-controls.png")
print(ranking["r2"].to_pandas().round(2).to_string())
