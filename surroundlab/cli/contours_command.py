"""``surroundlab contours``."""

from pathlib import Path
from typing import Annotated

import typer

from surroundlab.cli.messages import print_message
from surroundlab.cli.options import OutputOptions

FILE_PATTERNS = ("contours.csv", "contours.nc", "maps/*")
_MAX_EXAMPLES = 6


def run_contours(
    images: Annotated[list[str], typer.Argument(help="Files, directories or globs.")],
    truth: Annotated[
        Path | None, typer.Option(help="Directory of ground truth, NAME_gt_binary.*.")
    ] = None,
    alpha: Annotated[
        float | None,
        typer.Option(help="Strength of inhibition; 0 is none.", show_default="by variant"),
    ] = None,
    variant: Annotated[str, typer.Option(help="flanks (Yao's), ring or oriented-ring.")] = "flanks",
    cell: Annotated[str, typer.Option(help="simple, or Yao's complex.")] = "simple",
    sigma: Annotated[float, typer.Option(help="The Gabor filter's SD in px.")] = 2.8,
    similarity: Annotated[
        float, typer.Option(help="Orientation tuning of the flanks, in degrees.")
    ] = 60,
    strong: Annotated[float, typer.Option(help="Fraction of pixels that seed contours.")] = 0.013,
    weak: Annotated[float, typer.Option(help="Low threshold / high threshold.")] = 0.05,
    *,
    output: OutputOptions,
) -> None:
    """Detect contours with surround inhibition, and score them against ground truth."""
    import pandas as pd

    from surroundlab import data, experiments, models, report
    from surroundlab.base.files import sanitize_filename, shorten_paths
    from surroundlab.base.parallel import map_work
    from surroundlab.cli.job import start_job
    from surroundlab.data.images import encode_png
    from surroundlab.data.results import as_result
    from surroundlab.experiments.contour_detection import match_ground_truth

    operator = models.Inhibition(sigma, alpha, variant.lower(), similarity, cell=cell.lower())
    truth_paths = match_ground_truth(data.find_images(images), truth)
    files = [path for pair in truth_paths.items() for path in pair if path]
    with start_job("Contours", [operator, strong, weak, *files], FILE_PATTERNS, output) as job:
        paths, rows, examples = list(truth_paths), [], {}
        names = dict(zip(paths, shorten_paths(paths), strict=True))
        results = map_work(
            lambda path: experiments.detect_contours(
                path, operator, truth=truth_paths[path], strong=strong, weak=weak
            ),
            paths,
            label="Detecting contours",
            parallel=True,
        )
        for number, (path, result) in enumerate(zip(paths, results, strict=True), 1):
            name = names[path]
            file = f"maps/{number}-{sanitize_filename(path.stem)}.png"
            job.out.save_file(file, encode_png(1.0 - result["contours"].values))
            scores = {str(key): score.item() for key, score in result.items() if not score.dims}
            rows.append({"image": name, "performance": float("nan"), **scores, "file": file})
            if number <= _MAX_EXAMPLES:
                examples[name] = data.read_image(path), result
        table, settings = pd.DataFrame(rows), data.settings_of(result)
        job.out.save_file("contours.csv", table)
        job.out.save_file(
            "contours.nc",
            as_result(table.set_index("image").to_xarray(), "contour-scores", settings),
        )
        job.sections.append(report.contours_section(table, examples, settings))
        if truth is not None:
            print_message(f"Mean P: {table['performance'].mean():.3f}")
