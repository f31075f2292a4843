import numpy as np
import pytest

from surroundlab import Field, FunctionPopulation, InputError


@pytest.mark.parametrize(
    ("images", "units", "message"),
    [
        (np.zeros((1, 8, 8), np.uint8), None, "255"),
        (np.zeros((1, 9, 8)), None, "shape"),
        (np.zeros((1, 8, 8)), [1], "units 0 to 0"),
    ],
)
def test_function_population_rejects_invalid_images_and_units(images, units, message):
    population = FunctionPopulation(lambda batch: batch.mean((1, 2))[:, None], Field.square(8))
    with pytest.raises(InputError, match=message):
        population.respond(images, units)


def test_function_population_takes_a_string_as_one_label():
    population = FunctionPopulation(lambda batch: batch[:, 0, :1], Field.square(8), "corner")
    assert list(population.labels) == ["corner"]
    assert population.respond(np.zeros((2, 8, 8))).shape == (2, 1)
