"""Running `map_work`'s items on a Dask cluster. Needs the ``cluster`` extra."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from weakref import WeakSet

from surroundlab.base.errors import SurroundlabError, get_first_line, require_extra

_CONNECT_TIMEOUT_SECONDS = 15
_POLL_INTERVAL_SECONDS = 2.0
_NO_WORKER_TIMEOUT_SECONDS = 30.0
_RESUME_HINT = "run the same command again to resume"
_clients_that_had_workers: WeakSet[Any] = WeakSet()


@contextmanager
def connect_client(scheduler: Any) -> Iterator[Any]:
    """Yield a client for the address `scheduler`, then close it. A client or None is passed on."""
    if not isinstance(scheduler, str):
        yield scheduler
        return
    require_extra("cluster")
    from distributed import Client

    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SurroundlabError(
            f"no Dask scheduler answers at {scheduler}: {get_first_line(error)}"
        ) from error
    with client:
        yield client


def map_on_cluster(client: Any, task: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """Yield ``task(item)`` for each item, in order. Dask reruns the items of a lost worker."""
    import cloudpickle
    from distributed import CancelledError, KilledWorker

    # As bytes, `task` is sent to each worker once, and the scheduler never deserializes it.
    pickled_task = cloudpickle.dumps(task)
    pickled_items = [cloudpickle.dumps(item) for item in items]
    lost_message = f"the Dask scheduler was lost; {_RESUME_HINT}"
    if client.status != "running":
        raise SurroundlabError(lost_message)
    task_future = client.submit(bytes, pickled_task, pure=False)
    pending = deque(client.map(_run_task, pickled_items, pickled_task=task_future, pure=False))
    try:
        while pending:
            yield _wait_for_result(client, pending.popleft())
    except KilledWorker as error:
        raise SurroundlabError(
            "one task killed several workers; they may need more memory"
        ) from error
    except (CancelledError, OSError, RuntimeError) as error:
        if client.status == "running" and not isinstance(error, CancelledError):
            raise  # The task itself raised this.
        raise SurroundlabError(lost_message) from error
    finally:
        if pending and client.status == "running":
            client.cancel(list(pending))


def _wait_for_result(client: Any, future: Any) -> Any:
    """Return the result of `future`. Wait for queued workers, but time out after the last exits."""
    polls_without_workers = transfer_retries = 0
    while True:
        try:
            # The wait covers the transfer too: a finished result is lost if its worker dies.
            result = future.result(_POLL_INTERVAL_SECONDS * (1 + transfer_retries))
            break
        except TimeoutError:
            if future.status == "error":
                raise  # The task's own.
        transfer_retries += future.status == "finished"  # A large result needs longer.
        if client.nthreads():
            _clients_that_had_workers.add(client)
            polls_without_workers = 0
        elif client in _clients_that_had_workers:
            polls_without_workers += 1
        if polls_without_workers * _POLL_INTERVAL_SECONDS >= _NO_WORKER_TIMEOUT_SECONDS:
            raise SurroundlabError(f"the Dask cluster has no workers left; {_RESUME_HINT}")
    _clients_that_had_workers.add(client)
    return result


def _run_task(pickled_item: bytes, pickled_task: bytes) -> Any:
    return _load_task(pickled_task)(pickle.loads(pickled_item))


@lru_cache(maxsize=1)
def _load_task(pickled_task: bytes) -> Callable[[Any], Any]:
    return pickle.loads(pickled_task)
