"""The options that all examples take."""

import argparse
from pathlib import Path


def parse_arguments(description, name, *, images=False, table=False, people=False):
    parser = argparse.ArgumentParser(description=description)
    if images:
        parser.add_argument("images", nargs="*", help="by default, scikit-image's photographs")
    if table:
        parser.add_argument("table", nargs="?", help="by default, simulated units")
    if people:
        parser.add_argument("--people", nargs="+", default=[], help="directories of fits of scene")
    parser.add_argument(
        "--out", type=Path, default=Path("results") / name, help="its files are replaced"
    )
    parser.add_argument("--small", action="store_true", help="an approximate run of a few seconds")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    return options
