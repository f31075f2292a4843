import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from surroundlab.base import parallel
from surroundlab.data.output_directory import lock_directory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(parallel, "count_cores", lambda: 3)


@pytest.mark.parametrize("item_count", [0, 1, 2, 7])
def test_map_in_processes_keeps_order_and_uses_one_process_for_each_core(item_count):
    # No item finishes until as many processes as expected hold one.
    barrier = multiprocessing.get_context("fork").Barrier(max(min(item_count, 3), 1))

    def run_item(item):
        if item < barrier.parties:
            barrier.wait(60)
        return item, os.getpid(), bytes(200_000)

    results = parallel.map_in_processes(run_item, range(item_count))
    assert [item for item, *_ in results] == list(range(item_count))
    assert len({process_id for _, process_id, _ in results}) == min(item_count, 3)


def test_map_in_processes_falls_back_if_a_worker_dies_or_cannot_start(monkeypatch):
    parent_id = os.getpid()

    def multiply_by_two(item):
        if os.getpid() != parent_id:
            os.kill(os.getpid(), signal.SIGKILL)
        return 2 * item

    def raise_blocking_error():
        raise BlockingIOError

    assert parallel.map_in_processes(multiply_by_two, range(5)) == [0, 2, 4, 6, 8]
    monkeypatch.setattr(os, "fork", raise_blocking_error)
    assert parallel.map_in_processes(multiply_by_two, range(5)) == [0, 2, 4, 6, 8]


def test_map_in_processes_raises_worker_error_without_printing(capfd):
    with pytest.raises(ZeroDivisionError):
        parallel.map_in_processes(lambda item: 1 / item, [1, 0, 1])
    assert not capfd.readouterr().err


def test_workers_exit_with_killed_parent_and_release_lock(tmp_path):
    script = """
import os, pathlib, sys, time
from surroundlab.base import parallel
from surroundlab.data.output_directory import lock_directory
parallel.count_cores = lambda: 3
with lock_directory(pathlib.Path(sys.argv[1])):
    parallel.map_in_processes(lambda _: (os.write(1, b"."), time.sleep(600)), range(3))
"""
    command = subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE)
    assert command.stdout.read(3) == b"..."
    command.kill()
    # The pipe closes only when every process that inherited it has exited.
    assert command.communicate(timeout=60)[0] == b""
    time.sleep(0.5)
    with lock_directory(tmp_path):
        pass
