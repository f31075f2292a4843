"""``surroundlab fit-encoding``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from surroundlab.cli import options
from surroundlab.cli.options import ModelOptions, NetworkOptions, OutputOptions, ReadingOptions

_TABLES = ("encoding", "paired", "best_images", "suppression", "pool")
FILE_PATTERNS = ("fit.nc", *(f"{name}.csv" for name in _TABLES))


def run_fit_encoding(
    responses: Annotated[str, Option(help="A .npy or .npz array, or a table.")],
    model: Annotated[list[str], Option(help=options.OBSERVER_HELP)],
    images: Annotated[str | None, Option(help="A directory, a zip or an array.")] = None,
    response_axes: Annotated[str | None, Option(help="For an array: unit,image,repeat.")] = None,
    by: options.By = None,
    groups: Annotated[str | None, Option(help="A file or column of labels to hold out.")] = None,
    apertures: Annotated[str | None, Option(help="A file or column of diameters.")] = None,
    resize: Annotated[int | None, Option(help="The images' shorter side, in px.")] = None,
    luminance: Annotated[str | None, Option(help="The images' encoding: srgb or linear.")] = None,
    folds: Annotated[int, Option(help="Cross-validation folds.")] = 5,
    learn_normalization: Annotated[bool, Option(help="Learn one pool from all units.")] = False,
    units: options.UnitChoice = None,
    seed: options.Seed = 0,
    scheduler: options.Scheduler = None,
    *,
    parameters: ModelOptions,
    network_options: NetworkOptions,
    reading: ReadingOptions,
    output: OutputOptions,
) -> None:
    """Predict recorded responses to images from the feature maps of models and layers."""
    from surroundlab import data, fitting
    from surroundlab.cli import observer_loading
    from surroundlab.cli.job import start_job
    from surroundlab.fitting.encoding.recordings import is_array

    source, inputs = (responses, []) if is_array(responses) else reading.read_tables([responses])
    paths = [Path(text).expanduser() for text in (responses, groups, apertures) if text]
    files = data.find_images(images) if images else []
    inputs += [*filter(Path.is_file, paths), *files, [file.name for file in files]]
    inputs += [] if images or isinstance(source, str) else list_image_files(source)
    settings: dict[str, Any] = {"response_axes": response_axes, "by": by, "groups": groups}
    settings |= {"apertures": apertures, "resize": resize, "folds": folds, "seed": seed}
    settings |= {"luminance": luminance, "learn_normalization": learn_normalization}
    names = options.split_items(*model)
    observers = observer_loading.load_observers(names, units, parameters, seed, network_options)
    options.consume_options("--device")
    inputs += [settings, *observer_loading.list_observer_inputs(observers, names)]
    with start_job("Encoding models", inputs, FILE_PATTERNS, output, scheduler) as job:
        settings = settings | {"device": network_options.device}
        save_encoding(job, fitting.fit_encoding(images, source, observers, **settings))


def list_image_files(table: Any) -> list[Path]:
    """Return the existing files in a table's column ``image``."""
    from surroundlab.stimuli.designs import read_text_column

    return list(filter(Path.is_file, map(Path, read_text_column(table, "image").unique())))


def save_encoding(job: Any, fit: Any) -> None:
    """Save an encoding fit and its tables, and add its section to the page."""
    from surroundlab import report

    job.out.save_file("fit.nc", fit)
    for name, table in report.encoding_tables(fit).items():
        job.out.save_file(f"{name}.csv", table)
    job.sections.append(report.encoding_section(fit))
