import shlex
import sys

import pytest

from surroundlab.cli.app import main

NETWORK_SOURCE = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 8, 7), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 6, 7))
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """A function that runs a command in `tmp_path`, and returns 0 or its error message.

    Its first argument is split as by a shell, and the others are appended unchanged.
    """
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NETWORK_SOURCE)

    def run_main(line, *arguments):
        monkeypatch.setattr(sys, "argv", ["surroundlab", *shlex.split(line), *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code

    return run_main
