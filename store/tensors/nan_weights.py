"""Whether stored weights have a NaN. Each file is read once, and the answer is cached."""

import re
from typing import TypedDict

from runstow.store.core import objects
from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import InputError, RunstowError

# What a job saves beside its weights. A NaN there may be a placeholder, and spoils no model.
_STATE_WORDS = r"optim|optimi[sz]ers?|opt_state|schedulers?|scaler|rng|random_states?"
_STATE_WORD = re.compile(rf"(?<![a-z])(?:{_STATE_WORDS})(?![a-z])", re.IGNORECASE)
_STATE_FOLDER = re.compile(_STATE_WORDS, re.IGNORECASE)
_WEIGHTS_WORD = re.compile(r"model|weights|checkpoint|ckpt", re.IGNORECASE)
# A torch optimizer's state, under whatever key it was saved.
_OPTIMIZER_KEY = re.compile(r"(?:^|\.)(?:state\.[0-9]+\.|exp_avg|momentum_buffer)")


class _Answer(TypedDict):
    """What was found in one file. gc drops it when the object at `path` is gone."""

    path: str
    has_nan: bool


def has_nan(root: Root, node: Node) -> bool:
    """Whether a file, or any file in a tree, has such weights. What can't be read has none."""
    if node.type != "tree":
        return _is_spoilt(root, node.name, node)
    try:
        return any(_is_spoilt(root, path, member) for path, member in objects.walk(root, node.hash))
    except (RunstowError, OSError):
        return False


def _is_spoilt(root: Root, path: str, node: Node) -> bool:
    if node.kind != "file" or _is_state_file(path):
        return False
    cache = Cache[_Answer](root, "nans")
    answer = cache.read(node.hash)
    if answer:
        return answer["has_nan"]
    try:
        found = _read(root, node.hash)
    except (RunstowError, OSError):
        return False
    if found is None:
        return False
    area = "blobs" if root.has("blobs", node.hash) else "packs"
    cache.write(_Answer(path=root.object_path(area, node.hash), has_nan=found), node.hash)
    return found


def _is_state_file(path: str) -> bool:
    *folders, name = path.split("/")
    if any(map(_STATE_FOLDER.fullmatch, folders)):
        return True
    return bool(_STATE_WORD.search(name)) and not _WEIGHTS_WORD.search(name)


def _is_state_key(key: str) -> bool:
    return bool(_STATE_WORD.search(key) or _OPTIMIZER_KEY.search(key))


def _read(root: Root, digest: str) -> bool | None:
    """None for a file that is in no tensor format, which its first bytes show."""
    with objects.open_blob(root, digest) as source:
        # These load numpy, which a cached answer does not need.
        from runstow.store.tensors import nan_values
        from runstow.store.tensors.formats import detect

        try:
            contents = detect.read(source)
        except InputError:
            return False
        if contents is None:
            return None
        # One number alone is a metric, such as a `best_loss` that starts as NaN.
        tensors = (tensor for tensor in contents.tensors if tensor.elements > 1)
        weights = (tensor for tensor in tensors if not _is_state_key(tensor.name))
        return any(nan_values.has_nan(source, tensor) for tensor in weights)
