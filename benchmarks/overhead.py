"""Where a small job's time goes: imports, drawing, and a first run's compiling and training."""

import json
import re
import sys
import time

from benchmarks.processes import run_python

PHOTOGRAPH = "photograph.png"
JOBS = (
    "--help",
    f"fit-weights {PHOTOGRAPH}",
    "layouts",
    "fit table.csv",
    "fit matches.csv",
    "fit table.csv --model scene",
    "psychometric trials.csv --level level --outcome answer --guess 0.5",
    "fit-scene photograph.png",
    "predict scene --design table.csv",
    f"contours {PHOTOGRAPH}",
    "compare normalization",
    "probe resnet18.tv_in1k --layers layer1 --quick --device cpu",
)


def write_inputs(directory):
    from surroundlab import data
    from tests import synthetic

    synthetic.simulate_matches(1).table(1, 0).to_csv(directory / "matches.csv", index=False)
    synthetic.simulate_staircases(1, 100, 0, 0.5).to_csv(directory / "trials.csv", index=False)
    (directory / PHOTOGRAPH).write_bytes(data.sample_photographs()[2].read_bytes())
    rows = (f"{size},{size / (1 + size**2):.2f}" for size in (0.1, 0.2, 0.4, 0.7, 1, 2, 3, 5, 9))
    (directory / "table.csv").write_text("\n".join(["diameter,response", *rows]))


def measure_overhead(job, directory):
    """Return the job, its time and memory, and the seconds of imports, drawing and a first run."""
    write_inputs(directory)
    arguments = ["-m", "surroundlab", *job.split()]
    cache = dict.fromkeys(["NUMBA_CACHE_DIR", "SURROUNDLAB_CACHE"], str(directory / "cache"))
    first_run, *later_runs = (run_python(arguments, directory, cache) for _ in range(3))
    fastest_run = min(later_runs, key=lambda run: run.seconds)
    import_log = run_python(["-X", "importtime", *arguments], directory, cache).errors
    imports = sum(map(int, re.findall(r"^import time: +(\d+)", import_log, re.M))) / 1e6
    drawing = run_python(["-m", __name__, *job.split()], directory, cache).output.splitlines()[-1]
    durations = imports, json.loads(drawing), max(first_run.seconds - fastest_run.seconds, 0)
    return [job, fastest_run.cost, *(f"{seconds:.1f} s" for seconds in durations)]


def print_drawing_time():
    """Run the command in ``sys.argv``, and print the seconds spent writing its page."""
    from surroundlab.cli import app, job

    write_page, seconds = job._write_page, []

    def time_write(*arguments, **options):
        start = time.perf_counter()
        write_page(*arguments, **options)
        seconds.append(time.perf_counter() - start)

    job._write_page = time_write
    app.app(sys.argv[1:], standalone_mode=False)
    print(sum(seconds))


if __name__ == "__main__":
    print_drawing_time()
