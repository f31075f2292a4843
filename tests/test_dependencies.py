"""Every library that the package imports is declared."""

import ast
import configparser
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]


def normalize_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_setup_declares_every_imported_library():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    lists = config["options"]["install_requires"], config["options.extras_require"]["dev"]
    declared = set(map(normalize_name, " ".join(lists).split()))
    modules = set()
    for path in (ROOT / "surroundlab").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    libraries = modules - sys.stdlib_module_names - {"surroundlab"}
    assert {"numpy", "torch"} <= libraries
    distributions = packages_distributions()
    undeclared = [
        name for name in libraries if declared.isdisjoint(map(normalize_name, distributions[name]))
    ]
    assert undeclared == []
