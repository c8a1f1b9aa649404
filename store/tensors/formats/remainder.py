"""All that a file holds beside the values of its listed tensors, in a form to compare.

`diff` calls two files equal in all but their containers only on this proof.
"""

from typing import Any, NamedTuple

from blake3 import blake3

from runstow.store.system.source import Source
from runstow.store.tensors.formats import keypaths, torchpickle, torchzip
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

    digest: str | None  # It is None if there is no pickle, or a part of it was not read.
    is_only_tensors: bool  # The file holds no more than any format could: tensors with names.
    has_module_versions: bool = False  # A state_dict has them, in its attribute `_metadata`.
    # By name, for parameters and tensors that require gradients. None unless it is a torch file.
    autograd: dict[str, Autograd] | None = None


def are_equal(one: Remainder, other: Remainder) -> bool:
    """Whether two files are proven to hold the same beside the values of their tensors."""
    if one.digest is not None and one.digest == other.digest:
        return True
    # Like a safetensors header's metadata, the versions don't survive a change of container.
    if one.has_module_versions and other.has_module_versions:
        return False
    if one.autograd is not None and other.autograd is not None and one.autograd != other.autograd:
        return False
    return one.is_only_tensors and other.is_only_tensors


def read(source: Source, contents: Contents) -> Remainder:
    """Digest what a file holds beside its tensors. Only a torch file can hold anything."""
    if contents.format != "torch":
        return Remainder(digest=None, is_only_tensors=True)
    file = torchzip.load(Zip(source))
    digester = Digester(file, reads_storages=True)
    digest = digester.hexdigest(file.pickle.value)
    if not (file.pickle.is_exact and digester.is_complete):
        return Remainder(digest=None, is_only_tensors=False)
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
        tensor = _listed_tensor(file, item)
        if tensor is not None:
            flags = Autograd(
                is_parameter=item.name == torchpickle.PARAMETER,
                requires_grad=torchpickle.requires_grad(item),
            )
            if flags.is_parameter or flags.requires_grad:
                autograd[file.names[id(tensor.args)]] = flags
            continue
        if id(item) in visited or not _is_bare_container(item):
            return holds_more
        # No tensor's name records that an empty container is there.
        if not item and item is not file.pickle.value:
            return holds_more
        visited.add(id(item))
        if isinstance(item, Mapping) and item.state is not None:
            has_module_versions = True
        parts = item.values() if isinstance(item, dict) else item
        stack.extend(parts)
    return Remainder(
        digest, is_only_tensors=True, has_module_versions=has_module_versions, autograd=autograd
    )


def _is_bare_container(item: Any) -> bool:
    """Whether this is a list, a tuple or a dict that the names of its tensors fully describe.

    The one thing more that it may have is a state_dict's module versions.
    """
    if not isinstance(item, dict):
        return isinstance(item, list | tuple)
    if isinstance(item, Mapping):
        has_only_versions = isinstance(item.state, dict) and item.state.keys() == {"_metadata"}
        if item.args or not (item.state is None or has_only_versions):
            return False
    return all(keypaths.is_kept_in_names(key) for key in item)


def _listed_tensor(file: TorchFile, item: Any) -> Call | None:
    """The listed tensor that `item` is, or wraps as a parameter."""
    if isinstance(item, Call) and item.name == torchpickle.PARAMETER and item.args:
        item = item.args[0]
    if isinstance(item, Call) and id(item.args) in file.names:
        return item
    return None


def digest_extras(source: Source, contents: Contents) -> dict[str, str]:
    """A digest of each part of the file that no reader interprets, by its label."""
    archive = None
    if any(extra.member for extra in contents.extras):
        archive = Zip(source)
    digests: dict[str, str] = {}
    for extra in contents.extras:
        holder = source
        if archive is not None and extra.member is not None:
            holder = archive.open(extra.member)
        hasher = blake3()
        for block in holder.blocks(extra.offset):
            hasher.update(block)
        digests[keypaths.unused_name(extra.label, digests)] = hasher.hexdigest()
    return digests
