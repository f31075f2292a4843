"""Parsing and loading references: ``my_file.py:name`` and ``NETWORK=WEIGHTS@LAYER``."""

import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from surroundlab.base.errors import InputError, get_first_line

TRAINED, UNTRAINED = "trained", "untrained"
resolvers: dict[str, Callable[..., Any]] = {}
"""Functions of higher packages that lower ones call by name. ``surroundlab`` registers them."""
_loaded_files: set[str] = set()


def split_reference(text: object) -> tuple[Path, str] | None:
    """Split ``my_file.py:name`` into path and name. Return None if `text` has another form."""
    if not isinstance(text, str):
        return None
    if text.lower().endswith(".py"):
        raise InputError(f"{text}: add the name of what it defines, as in {text}:name")
    file, _, name = text.rpartition(":")
    if not file.lower().endswith(".py") or not name.isidentifier():
        return None
    return Path(file).expanduser(), name


def load_reference(text: str) -> Any:
    """Run the file of ``my_file.py:name``, and return what it defines under that name."""
    reference = split_reference(text)
    if reference is None:
        raise InputError(f"{text!r} must have the form my_file.py:name")
    path, name = reference
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    namespace = _run_file(path, path.resolve(), path.read_bytes())
    if name not in namespace:
        raise InputError(f"{path}: defines nothing named {name!r}")
    return namespace[name]


def call_factory(reference: str, /, **arguments: Any) -> Any:
    """Call the function ``my_file.py:name`` with `arguments`, and return its result."""
    factory = load_reference(reference)
    if not callable(factory):
        raise InputError(f"{reference}: must be a function, not {type(factory).__name__}")
    directory = str(Path(reference.rpartition(":")[0]).expanduser().resolve().parent)
    sys.path.insert(0, directory)
    try:
        return factory(**arguments)
    except Exception as error:
        message = describe_user_error(error) or f"{reference}: {describe_error(error)}"
        raise InputError(message) from error
    finally:
        sys.path.remove(directory)


@lru_cache(maxsize=8)
def _run_file(path: Path, resolved: Path, _content: bytes) -> dict[str, Any]:
    """Run a file and return its namespace. `_content` makes an edit invalidate the cache."""
    _loaded_files.add(str(path))
    directory = str(resolved.parent)
    sys.path.insert(0, directory)  # As for a script, sibling modules are importable.
    try:
        return runpy.run_path(str(path))
    except Exception as error:
        raise InputError(
            describe_user_error(error) or f"{path}: {describe_error(error)}"
        ) from error
    finally:
        sys.path.remove(directory)


def describe_error(error: BaseException) -> str:
    """Format an exception as a phrase, such as ``raised KeyError: 'a'``."""
    return f"raised {type(error).__name__}: {get_first_line(error)}"


def describe_user_error(error: BaseException) -> str | None:
    """Format `error` with its innermost line in a user's file, or return None if it has none."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if frame.filename in _loaded_files]
    if not user_frames:
        return None
    return f"{user_frames[-1].filename}, line {user_frames[-1].lineno}: {describe_error(error)}"


class LayerName(NamedTuple):
    """The parts of a layer's name. `weights` is ``trained``, ``untrained`` or a checkpoint."""

    network: str
    weights: str
    layer: str


def split_weights(text: str) -> tuple[str, str | None]:
    """Split ``NETWORK=WEIGHTS`` into its two parts. Either may be a path that contains ``=``.

    >>> split_weights("lr=1/net.py:build=epoch=3.ckpt"), split_weights("vgg16")
    (('lr=1/net.py:build', 'epoch=3.ckpt'), ('vgg16', None))
    """
    if re.fullmatch(rf"[^=]+-{UNTRAINED}", text):  # The form of `join_weights`.
        return text.removesuffix(f"-{UNTRAINED}"), UNTRAINED
    if match := re.fullmatch(r"(.*?\.py:\w+)(?:=(.*))?", text, re.IGNORECASE):
        return match[1], match[2]
    network, separator, weights = text.partition("=")
    if not separator or re.search(r"\.py$", text, re.IGNORECASE):
        return text, None
    return network, weights


def join_weights(network: str, weights: str) -> str:
    """Return the name that tables and figures use for `network` with `weights`."""
    if weights == TRAINED:
        return network
    return f"{network}-{UNTRAINED}" if weights == UNTRAINED else f"{network}={weights}"


def split_layer_name(name: str) -> LayerName | None:
    """Split the name of a probed layer. Return None for any other observer's name.

    >>> split_layer_name("vgg16-untrained@L5")
    LayerName(network='vgg16', weights='untrained', layer='L5')
    """
    source, _, layer = name.rpartition("@")
    if not source:
        return None
    network, weights = split_weights(source)
    return LayerName(network, weights or TRAINED, layer)


def shorten_names(names: Sequence[str]) -> list[str]:
    """Remove the directories from each path in `names`, except those that keep `names` distinct.

    Results and pages use these labels, since a directory would disclose the user's name. For
    example, ``/home/me/net.py:build=/home/me/1.pt@L2`` becomes ``net.py:build=1.pt@L2``.
    """
    tokens = {name: _split_at_paths(name) for name in names}
    groups: dict[str, list[str]] = {}
    for name in tokens:
        groups.setdefault(_join_shortened(tokens[name], [tokens[name]]), []).append(name)
    labels = {
        name: _join_shortened(tokens[name], [tokens[member] for member in group])
        for group in groups.values()
        for name in group
    }
    return [labels[name] for name in names]


class _Token(NamedTuple):
    """The parts of a name up to a delimiter. `directory` exists, or is empty."""

    directory: str
    text: str
    delimiter: str


def _split_at_paths(name: str) -> list[_Token]:
    """Split `name` at each ``=``, ``@`` and ``:`` that is not part of an existing directory."""
    tokens = []
    while name:
        prefixes = [name[: match.end()] for match in re.finditer(r"[/\\](?=[^/\\@])", name)]
        directories = [p for p in prefixes if Path(os.path.expanduser(p)).is_dir()]  # noqa: PTH111
        directory = max(directories, key=len, default="")
        text = re.split("[=@:]", name[len(directory) :])[0]
        end = len(directory) + len(text)
        tokens.append(_Token(directory, text, name[end : end + 1]))
        name = name[end + 1 :]
    return tokens


def _join_shortened(tokens: list[_Token], group: list[list[_Token]]) -> str:
    """Join `tokens`, shortening each path against those with its index in the names of `group`."""
    from surroundlab.base.files import shorten_paths  # It imports NumPy, which `--help` must not.

    label = ""
    for index, (directory, text, delimiter) in enumerate(tokens):
        if directory:
            paths = [member[index].directory + member[index].text for member in group]
            text = shorten_paths([directory + text, *paths])[0]
        label += text + delimiter
    return label


def shorten_source(source: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return an observer's arguments without the directories of a user's code or checkpoint.

    A checkpoint is then identified by its name and its ``checkpoint_digest``.
    """
    from surroundlab.base.files import hash_file

    if source and (checkpoint := get_checkpoint_path(source)) and checkpoint.is_file():
        source = source | {"checkpoint_digest": hash_file(checkpoint)}
    elif not source or ".py:" not in source["name"].lower():
        return source
    keys = source.keys() & {"name", "weights"}
    return source | {key: shorten_names([source[key]])[0] for key in keys}


def get_checkpoint_path(source: dict[str, Any]) -> Path | None:
    """Return the file of the weights in an observer's arguments, without any ``#KEY``."""
    layer = split_layer_name(source["name"])
    has_weights = layer and layer.weights not in (TRAINED, UNTRAINED)
    weights = layer.weights if layer and has_weights else source.get("weights")
    return Path(re.sub(r"#[^/\\]*$", "", weights)).expanduser() if weights else None
