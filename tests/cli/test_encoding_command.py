"""``fit-encoding``, and ``fit`` with a column of images."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from surroundlab import data, observers

MODEL_SOURCE = """
from surroundlab import Field, FunctionPopulation, base

def pixels():
    compute_maps = lambda images: base.FeatureMaps(images[:, None], 1, (0, 0))
    return FunctionPopulation(None, Field.square(8), compute_feature_maps=compute_maps)
"""
ARRAYS = "fit-encoding --images images --responses responses.npy --model my.py:pixels --out o"


@pytest.fixture(autouse=True)
def recording_files(tmp_path, rng):
    images = rng.integers(256, size=(40, 10, 10), dtype=np.uint8)
    names = [f"images/{index}.png" for index in range(40)]
    (tmp_path / "images").mkdir()
    for name, image in zip(names, images, strict=True):
        Image.fromarray(image).save(tmp_path / name)
    responses = np.stack([images[:, 2, 7], images[:, 6, 3]]) + rng.normal(size=(2, 40))
    np.save(tmp_path / "responses.npy", responses)
    table = {
        "cell": np.repeat(["=a", "$b_$"], 40),
        "image": names * 2,
        "response": responses.ravel(),
    }
    pd.DataFrame(table).to_csv(tmp_path / "table.csv", index=False)
    (tmp_path / "my.py").write_text(MODEL_SOURCE)


def test_arrays_and_fit_with_a_table_give_one_result(run_command, tmp_path):
    assert run_command(ARRAYS) == 0
    assert run_command("fit table.csv --by cell --model my.py:pixels --folds 5 --out t") == 0
    actual, expected = (pd.read_csv(tmp_path / name / "encoding.csv") for name in "ot")
    assert actual[["field_row", "field_column"]].values.tolist() == [[2, 7], [6, 3]]
    pd.testing.assert_frame_equal(actual.drop(columns="unit"), expected.drop(columns="unit"))
    assert expected["unit"].tolist() == ["'=a", "$b_$"]
    assert data.load_result("t/fit.nc").attrs["kind"] == "encoding"
    assert observers.load_observer("t@my.py:pixels").population.labels == ["=a", "$b_$"]
    Image.new("L", (10, 10)).save("images/0.png")
    assert "other inputs or settings" in run_command(ARRAYS)
    assert "other inputs" in run_command(
        "fit table.csv --by cell --model my.py:pixels --folds 5 --out t"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{ARRAYS} --response-axes image,unit", "--response-axes unit,image,repeat"),
        (f"{ARRAYS} --where 'image > 1'", "--where has no effect"),
        (f"{ARRAYS} --groups missing.txt", "missing.txt"),
        ("fit table.csv --by cell --model my.py:pixels rog", "takes no equation"),
        ("fit table.csv --by cell --model my.py:pixels --fix gain=1", "only --by, --folds"),
    ],
)
def test_errors_name_options(run_command, line, message):
    assert message in run_command(line)
