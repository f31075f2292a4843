"""``surroundlab textures``."""

from typing import Annotated

import typer

from surroundlab.base.errors import InputError
from surroundlab.cli import options
from surroundlab.cli.options import OutputOptions

FILE_PATTERNS = ("textures-*.nc", "textures.csv", "samples/*")


def run_textures(
    images: Annotated[
        list[str] | None,
        typer.Argument(help="Files, directories or globs.", show_default="scikit-image's textures"),
    ] = None,
    samples: Annotated[int, typer.Option(help="Samples per source image.")] = 1,
    size: Annotated[int, typer.Option(help="Crop sources to at most this side in px.")] = 320,
    steps: Annotated[int, typer.Option(help="Maximum loss evaluations per sample.")] = 300,
    tolerance: Annotated[float, typer.Option(help="A sample stops at this loss.")] = 0.002,
    device: options.Device = None,
    seed: options.Seed = 0,
    scheduler: options.Scheduler = None,
    *,
    output: OutputOptions,
) -> None:
    """Synthesize Portilla-Simoncelli textures, each with its spectrally matched noise."""
    from surroundlab import data, report, stimuli
    from surroundlab.base.files import sanitize_filename
    from surroundlab.cli.job import start_job
    from surroundlab.data.images import encode_png

    paths = data.find_images(images) if images else data.sample_textures()
    options.consume_options("--device")
    # `samples` is excluded, so that a larger number extends a finished run.
    inputs = [size, steps, tolerance, seed, *paths]
    with start_job(
        "Textures", inputs, FILE_PATTERNS, output, scheduler, keep_checkpoints=True
    ) as job:
        for saved_path in [] if output.overwrite else output.out.glob(FILE_PATTERNS[0]):
            if data.load_result(saved_path).sizes["sample"] > samples:
                raise InputError(
                    f"{saved_path}: holds more samples; choose another --out, or add --overwrite"
                )
        families = stimuli.synthesize_textures(
            paths, samples, size=size, steps=steps, tolerance=tolerance, seed=seed, device=device
        )
        filenames: dict[str, list[str]] = {"texture": [], "noise": []}
        for number, (path, family) in enumerate(zip(paths, families, strict=True), 1):
            job.save_numbered("textures", number, path.stem, family)
            stem = f"{number}-{sanitize_filename(path.stem)}"
            for kind, names in filenames.items():
                for sample, image in enumerate(family[kind].values):
                    names.append(f"samples/{stem}-{sample}-{kind}.png")
                    job.out.save_file(names[-1], encode_png(image, bits=16))
        table = report.textures_table(families)
        table.insert(3, "file", filenames["texture"])
        table.insert(4, "noise_file", filenames["noise"])
        job.out.save_file("textures.csv", table)
        job.sections.append(report.textures_section(families))
