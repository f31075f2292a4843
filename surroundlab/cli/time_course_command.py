"""``surroundlab time-course``."""

from typing import Annotated, Any

import typer

from surroundlab.cli import options
from surroundlab.cli.options import OutputOptions, ReadingOptions

FILE_PATTERNS = ("time-course.nc", "latency.csv", "population.csv", "traces.csv", "psth.csv")


def run_time_course(
    tables: options.Tables,
    time: Annotated[
        str | None,
        typer.Option(help="The column or axis of times. For NWB, the column of stimulus onsets."),
    ] = None,
    by: Annotated[list[str] | None, typer.Option(help="The columns that identify a unit.")] = None,
    stimulus: Annotated[
        str, typer.Option(help="The column whose largest level suppresses.")
    ] = "diameter",
    measure: Annotated[str | None, typer.Option(help="The column of counts or rates.")] = None,
    bin_width: Annotated[
        float | None, typer.Option(help="For NWB spike times, in seconds.", show_default="0.005")
    ] = None,
    window: Annotated[str | None, typer.Option(help="The times to use, as START:STOP.")] = None,
    seed: options.Seed = 0,
    *,
    reading: ReadingOptions,
    output: OutputOptions,
) -> None:
    """Draw PSTHs, and measure the onsets of the response and of surround suppression."""
    from surroundlab import fitting, report
    from surroundlab.cli.job import start_job
    from surroundlab.data.tables.table_files import find_tables
    from surroundlab.report.time_course_report import tabulate_population, tabulate_units

    settings: dict[str, Any] = {"by": by, "stimulus": stimulus, "measure": measure, "seed": seed}
    settings |= {"bin_width": bin_width, **reading.parse_arguments()}
    settings["window"] = None if window is None else options.parse_range("--window", window)
    inputs = [time, settings, tables, *find_tables(tables)]
    with start_job("Time course", inputs, FILE_PATTERNS, output) as job:
        result = fitting.measure_time_course(tables, time, **settings)
        job.out.save_file("time-course.nc", result)
        job.out.save_file("latency.csv", tabulate_units(result))
        job.out.save_file("population.csv", tabulate_population(result))
        job.out.save_file("traces.csv", tabulate_units(result, "time"))
        job.out.save_file("psth.csv", tabulate_population(result, "level", "time"))
        job.sections.append(report.time_course_section(result))
