"""`sample-tokens`: its inputs, an output that is whole or absent, and answers from the store."""

import os
import re
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import yaml

from runstow.store.api import PathLike, Store
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.history import publishing, refs, search
from runstow.store.history.entry import Move
from runstow.store.producers import holds
from runstow.store.repository import NewEntry
from runstow.store.system import disk
from runstow.store.system.paths import is_within, path_key
from runstow.store.system.source import read_small
from runstow.store.writers import sampling
from runstow.store.writers.sampling import Options, Rule

_OURS = re.compile(r"tokens\.npy|metadata\.json|epoch_[0-9]+")
_MAX_REPORT_CHARS = 500_000


class Sampled(NamedTuple):
    report: str
    hash: str | None = None
    was_stored: bool = False


def sample_tokens(
    tokenized_path: PathLike,
    output_path: PathLike,
    prefix_config_path: PathLike | None = None,
    *,
    seed: int = 0,
    epochs: int = 10,
    context_size: int = 4097,
    min_resp_length: int = 2,
    ref: str | None = None,
    store: Store | None = None,
) -> Sampled:
    """`tokenized_path` is a directory or a spec. With `ref`, no request is computed twice."""
    if min(epochs, context_size) < 1 or seed < 0:
        raise InputError("epochs and context_size must be 1 or more, and seed 0 or more")
    rules = _rules(os.fspath(prefix_config_path)) if prefix_config_path else []
    options = Options(seed, epochs, context_size, min_resp_length, rules)
    store, given, output = (
        store or Store(),
        os.fspath(tokenized_path),
        os.path.realpath(output_path),
    )
    target = None if ref is None else refs.Ref(store._root, ref)
    _require_replaceable(output)
    if os.path.isdir(given):
        source: str | None = os.path.realpath(given)
        if is_within(output, str(source)):
            raise InputError(f"{output} is inside the input")
        digest = search.identify(store._root, str(source), follow_links=True).hash if target else ""
    else:
        try:
            source, digest = None, store.hash(given)
        except (NotFoundError, InputError) as error:
            raise NotFoundError(f"{given} is no directory, and no spec: {error}") from None
    request = options._asdict() | {"input": digest, "rules": [rule._asdict() for rule in rules]}
    with _swapping(output) as fresh:
        if target and (earlier := _answer(store, target, request, fresh, output)):
            return Sampled(earlier.record.get("report", ""), earlier.hash, was_stored=True)
        os.mkdir(fresh)
        report = sampling.sample(source or str(store.resolve(f"blake3:{digest}")), fresh, options)
    if not target:
        return Sampled(report)
    fields = refs.note("", request) | {"from": [{"spec": source or given, "hash": digest}]}
    return Sampled(
        report, _record(target, output, output, fields | {"report": report[:_MAX_REPORT_CHARS]})
    )


def _record(ref: refs.Ref, path: str, output: str, fields: dict[str, Any]) -> str:
    """Another request gets its own entry, even if it gives the bytes that the ref holds."""
    name = os.path.basename(output)
    entry = NewEntry(ref, fields | {"source": output}, name=name, differs_in=["meta"])
    return publishing.publish(ref.root, path, entry).node.hash


def _answer(
    store: Store, ref: refs.Ref, request: dict[str, Any], fresh: str, output: str
) -> Move | None:
    with suppress(NotFoundError, DamageError):  # then it is computed, which heals it too
        for move in store._ref(f"ref:{ref.name}").moves():
            if move.hash and not move.expired and move.record["meta"] == request:
                store.get(f"blake3:{move.hash}", fresh)
                for name in sorted(os.listdir(fresh), key=lambda name: name == "metadata.json"):
                    os.utime(f"{fresh}/{name}")  # readers of this layout expect metadata.json last
                fields: dict[str, Any] = {
                    key: move.record[key]
                    for key in ("meta", "from", "report")
                    if key in move.record
                }
                _record(ref, fresh, output, fields)
                return move
    return None


def _require_replaceable(output: str) -> None:
    if os.path.lexists(output) and not os.path.isdir(output):
        raise InputError(f"{output} is not a directory")
    if os.path.ismount(output):
        raise InputError(f"{output} is a mount point, which can't be swapped; name a folder in it")
    odd = [name for name in disk.list_names(output) if not _OURS.fullmatch(name)]
    for epoch in (
        name for name in disk.list_names(output) if name.startswith("epoch_") and name not in odd
    ):
        odd += [
            f"{epoch}/{n}"
            for n in os.listdir(f"{output}/{epoch}")
            if n[:-4] not in sampling.COLUMNS
        ]
    if disk.list_names(output) == ["metadata.json"]:
        odd.append("metadata.json alone")
    if odd:
        raise InputError(
            f"{output} holds {min(odd)}, which is no part of a token dataset; it is not replaced"
        )


@contextmanager
def _swapping(output: str) -> Iterator[str]:
    """Yields a path to fill, which then takes the place of `output` in one step."""
    parent = os.path.dirname(output)
    work = f"{parent}/{disk.TEMP_PREFIX}{path_key(os.path.basename(output))}"
    disk.make_dirs(work)
    with holds.gate(work, wait=0):
        try:
            for name in ("new", "old"):
                disk.remove(f"{work}/{name}")
            yield f"{work}/new"
            _require_replaceable(output)
            if old := disk.lstat(output):
                with suppress(PermissionError):
                    os.chown(f"{work}/new", -1, old.st_gid)
                os.chmod(f"{work}/new", stat.S_IMODE(old.st_mode))
            disk.swap_in(f"{work}/new", output, f"{work}/old")
            disk.sync_path(parent)
        finally:
            with suppress(OSError):
                disk.remove(work)


def _rules(path: str) -> list[Rule]:
    try:
        items = yaml.safe_load(read_small(os.path.realpath(path), 1 << 20)) or []
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}"
        ) from None
    if not isinstance(items, list):
        raise InputError(f"{path} must be a list of items, each with a prefix")
    return [_rule(item, f"{path}: item {number}") for number, item in enumerate(items, 1)]


def _rule(item: Any, where: str) -> Rule:
    if not isinstance(item, dict) or not isinstance(item.get("prefix"), str):
        raise InputError(f"{where}: prefix: it must be there, and be text")
    for key in item.keys() - Rule._fields:
        warnings.warn(f"{where}: {key}: no such key; it is ignored", stacklevel=2)
    values = {key: item[key] for key in Rule._fields if item.get(key) is not None}
    for key in values.keys() & {"max_per_file", "repeat"}:
        text = str(values[key]) if isinstance(values[key], int | float | str) else ""
        if not re.fullmatch(r"[0-9][0-9_]{0,24}(\.0*)?", text):
            raise InputError(f"{where}: {key}: it must be a whole number from 0")
        values[key] = int(text.partition(".")[0].replace("_", ""))
    if values.get("long_context", "drop") not in ("drop", "truncate"):
        raise InputError(f"{where}: long_context: it must be drop or truncate")
    return Rule(**values)
