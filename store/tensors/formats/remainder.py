"""All that a file holds beside the values of its listed tensors, in a form to compare.

`diff` calls two files equal in all but their containers only on this proof.
"""

from typing import Any, NamedTuple

from blake3 import blake3

from runstow.store.system.source import Source
from runstow.store.tensors.formats import torchzip
from runstow.store.tensors.formats.digests import Digester
from runstow.store.tensors.formats.pickles import Call, Mapping
from runstow.store.tensors.formats.tensor import Contents
from runstow.store.tensors.formats.torchzip import TorchFile
from runstow.store.tensors.formats.zips import Zip


class Autograd(NamedTuple):
    """What torch saves about a tensor's part in training."""

    is_parameter: bool
    requires_grad: bool


class Remainder(NamedTuple):
    """What a file's pickle holds beside the values of its listed tensors."""

    digest: str | None  # None if there is no pickle, or a part of it was not read
    is_only_tensors: bool  # the file holds no more than any format could: tensors with names
    has_module_versions: bool = False  # as a state_dict has, in its attribute `_metadata`
    # By name, for parameters and tensors that require gradients. None unless it is a torch file.
    autograd: dict[str, Autograd] | None = None


def are_equal(one: Remainder, other: Remainder) -> bool:
    if one.digest is not None and one.digest == other.digest:
        return True
    # Like a safetensors header's metadata, the versions don't survive a change of container.
    if one.has_module_versions and other.has_module_versions:
        return False
    if one.autograd is not None and other.autograd is not None and one.autograd != other.autograd:
        return False
    return one.is_only_tensors and other.is_only_tensors


def read(source: Source, contents: Contents) -> Remainder:
    if contents.format != "torch":
        return Remainder(None, is_only_tensors=True)
    file = torchzip.load(Zip(source))
    digester = Digester(file, reads_storages=True)
    digest = digester.hexdigest(file.pickle.value)
    if not (file.pickle.is_exact and digester.is_complete):
        return Remainder(None, is_only_tensors=False)
    return _classify(file, digest)


def _classify(file: TorchFile, digest: str) -> Remainder:
    """Find out whether the pickle is just a tensor, or dicts and lists of tensors."""
    holds_more = Remainder(digest, is_only_tensors=False)
    if not file.has_exact_names:
        return holds_more
    stack = [file.pickle.value]
    visited: set[int] = set()
    has_module_versions = False
    autograd: dict[str, Autograd] = {}
    while stack:
        item = stack.pop()
        if tensor := _listed_tensor(file, item):
            flags = _autograd_of(item)
            if flags.is_parameter or flags.requires_grad:
                autograd[file.names[id(tensor.args)]] = flags
            continue
        if not isinstance(item, dict | list | tuple) or id(item) in visited:
            return holds_more
        if not item and item is not file.pickle.value:  # no tensor's name records that it is there
            return holds_more
        visited.add(id(item))
        if isinstance(item, Mapping) and item.state is not None:
            if not isinstance(item.state, dict) or item.state.keys() != {"_metadata"}:
                return holds_more
            has_module_versions = True
        if isinstance(item, Mapping) and item.args:
            return holds_more
        if isinstance(item, dict) and not all(map(torchzip.is_kept_in_names, item)):
            return holds_more
        stack.extend(item.values() if isinstance(item, dict) else item)
    return Remainder(
        digest, is_only_tensors=True, has_module_versions=has_module_versions, autograd=autograd
    )


def _listed_tensor(file: TorchFile, item: Any) -> Call | None:
    """The listed tensor that `item` is, or wraps as a parameter."""
    if isinstance(item, Call) and item.name == torchzip.PARAMETER and item.args:
        item = item.args[0]
    return item if isinstance(item, Call) and id(item.args) in file.names else None


def _autograd_of(call: Call) -> Autograd:
    is_parameter = call.name == torchzip.PARAMETER
    # (data, requires_grad, ...) or (storage, offset, shape, strides, requires_grad, ...)
    position = 1 if is_parameter else 4
    requires_grad = len(call.args) > position and call.args[position] is True
    return Autograd(is_parameter, requires_grad)


def digest_extras(source: Source, contents: Contents) -> dict[str, str]:
    """A digest of each part of the file that no reader interprets, by its label."""
    archive = Zip(source) if any(extra.member for extra in contents.extras) else None
    digests: dict[str, str] = {}
    for extra in contents.extras:
        holder = archive.open(extra.member) if archive and extra.member is not None else source
        hasher = blake3()
        for block in holder.blocks(extra.offset):
            hasher.update(block)
        digests[torchzip.unused_name(extra.label, digests)] = hasher.hexdigest()
    return digests
