"""The ``surroundlab`` command."""

import atexit
import errno
import gc
import io
import logging
import os
import re
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from surroundlab.base.constants import MAX_PIXELS, VERSION
from surroundlab.base.errors import InputError, SurroundlabError, get_first_line
from surroundlab.base.references import describe_user_error
from surroundlab.cli import (
    calibrate_command,
    compare_command,
    contours_command,
    demo_command,
    encoding_command,
    fit_command,
    layouts_command,
    options,
    photograph_commands,
    predict_command,
    probe_command,
    psychometric_command,
    simulate_command,
    textures_command,
    time_course_command,
    visualize_command,
)
from surroundlab.cli.messages import command_options, translate_arguments, translate_warnings
from surroundlab.cli.options import expand_option_groups, track_options

_COMMA_SEPARATED_OPTIONS = ("layers", "layer", "experiments", "sweeps", "units")


class Command(TyperCommand):
    """A command that parses ``--model rog dog`` as two models, and rejects repeated options."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option in self.params:
            if option.name in ("model", "against") and option.multiple:
                args = _insert_model_flags(args, option.opts[0])
        _, _, parsed_options = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(parsed_options).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                # "experiments" is a list of names in one command, and a number in another.
                is_list = option.name in _COMMA_SEPARATED_OPTIONS and not isinstance(
                    option.default, int
                )
                hint = "give it once, with commas between its values" if is_list else "give it once"
                raise InputError(f"{option.opts[0]} was given {count} times; {hint}")
        command_options.set({flag for option in self.params for flag in option.opts})
        flags = [option for option in parsed_options if isinstance(option, TyperOption)]
        track_options({option.opts[0]: option.rich_help_panel for option in flags})
        return super().parse_args(ctx, args)


def _insert_model_flags(args: list[str], flag: str) -> list[str]:
    """Expand ``--model rog dog`` to ``--model rog --model dog``."""
    expanded_args: list[str] = []
    for argument in args:
        if expanded_args[-2:-1] == [flag] and _is_model_name(argument):
            expanded_args.append(flag)
        expanded_args.append(argument)
    return expanded_args


def _is_model_name(argument: str) -> bool:
    """Return whether an argument that follows a model is a model, not an option or a table."""
    if argument.lower() in re.split(r", | or ", options.MODELS) or ".py:" in argument:
        return True
    path = Path(argument)
    if path.exists():
        return path.suffix == ".nc" or (path / "report.html").exists()
    return "@" in argument or bool(re.fullmatch(r"\w[\w,-]*", argument))


app = typer.Typer(
    help="Center-surround interactions in images, models, networks and lab data.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo_command.run_demo,
    "fit-weights": photograph_commands.run_fit_weights,
    "fit-scene": photograph_commands.run_fit_scene,
    "fit-mixture": photograph_commands.run_fit_mixture,
    "layouts": layouts_command.run_layouts,
    "fit": fit_command.run_fit,
    "fit-encoding": encoding_command.run_fit_encoding,
    "psychometric": psychometric_command.run_psychometric,
    "time-course": time_course_command.run_time_course,
    "simulate": simulate_command.run_simulate,
    "contours": contours_command.run_contours,
    "probe": probe_command.run_probe,
    "visualize": visualize_command.run_visualize,
    "textures": textures_command.run_textures,
    "predict": predict_command.run_predict,
    "compare": compare_command.run_compare,
    "calibrate": calibrate_command.run_calibrate,
}
for _name, _command in _COMMANDS.items():
    app.command(_name, cls=Command)(expand_option_groups(_name, _command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(VERSION)
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Declare the options that precede a command. Typer reads only the signature."""


def _silence_library_warnings() -> None:
    """Silence third-party warnings. Those that matter are raised as `InputError` elsewhere."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    # Pillow reads most formats' sizes, and warns below MAX_PIXELS. OpenCV checks the others.
    warnings.filterwarnings("ignore", module="PIL")
    # Matplotlib attributes its warnings to the calling module.
    warnings.filterwarnings(
        "ignore", category=UserWarning, module=r"matplotlib|surroundlab\.report"
    )
    # Dask sets its logger's level on import, so its child loggers are disabled instead.
    for library in ("tifffile", "matplotlib", "distributed.client", "distributed.comm", "tornado"):
        logging.getLogger(library).handlers = [logging.NullHandler()]
        logging.getLogger(library).propagate = False


def _configure_garbage_collector() -> None:
    """Make full collections rare: libraries and figures create many long-lived objects."""
    threshold0, threshold1, _ = gc.get_threshold()
    gc.set_threshold(threshold0, threshold1, 1000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    """Skip the collection at exit, since the operating system frees the memory faster."""
    if "triton" not in sys.modules:  # Triton, which torch loads, would report them as leaks.
        gc.freeze()


@contextmanager
def _use_default_sigint() -> Iterator[None]:
    """Let Ctrl-C terminate the process immediately, even in compiled code.

    No cleanup is needed, since files are written atomically and finished tasks are checkpointed.
    """
    has_python_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if has_python_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if has_python_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def main() -> None:
    """Run a command. Print an error that the user can correct as one line, with no traceback."""
    _silence_library_warnings()
    _configure_garbage_collector()
    os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_PIXELS))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A console may not encode all of Unicode.
    try:
        with _use_default_sigint(), translate_warnings():
            app(prog_name="surroundlab")
    except SurroundlabError as error:
        message = translate_arguments(str(error))
    except OSError as error:
        message = (
            f"{error.filename}: {error.strerror}"
            if error.filename
            else error.strerror or get_first_line(error)
        )
        if error.errno == errno.ENOSPC:
            message += "; free disk space, and run the same command to resume"
    except MemoryError:
        message = "out of memory; use smaller inputs or fewer units"
    except Exception as error:
        message = describe_user_error(error) or ""
        if not message:
            raise  # A bug in surroundlab, so the traceback is useful.
    else:
        return
    sys.exit(f"error: {' '.join(message.splitlines())}")
