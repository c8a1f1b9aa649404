"""`sample-tokens`: its inputs, an output that is whole or absent, and answers from the store."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from runstow.store import api, naming
from runstow.store.api import PathLike, Store
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.producers import tokens
from runstow.store.repository import Move, NewEntry, Record, Repository, entry_fields
from runstow.store.system import disk, holds
from runstow.store.system.paths import is_within, path_key
from runstow.store.writers import prefix_rules, sampling
from runstow.store.writers.sampling import Options

_MAX_REPORT_CHARS = 500_000
# What a new entry takes over from the one that answered its request.
_REUSED_FIELDS: tuple[str, ...] = ("meta", "from", "report")


class Sampled(NamedTuple):
    """The coverage report. With a ref, also the hash, and whether the store had the dataset."""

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
    """Sample epochs over tokenized tasks, and replace `output_path` with the dataset.

    `tokenized_path` is a directory or a spec. With `ref`, no request is computed twice.
    """
    if min(epochs, context_size) < 1 or seed < 0:
        raise InputError("epochs and context_size must be 1 or more, and seed 0 or more")
    rules = []
    if prefix_config_path:
        rules = prefix_rules.read_rules(os.fspath(prefix_config_path))
    options = Options(seed, epochs, context_size, min_resp_length, rules)
    store = store or Store()
    output = os.path.realpath(output_path)
    results = None if ref is None else _Results(store, ref, output)
    _require_replaceable(output)
    source = _Input(store, os.fspath(tokenized_path), output)
    if results is None:
        with _swapping(output) as fresh:
            return Sampled(_compute(source, fresh, options))

    input_hash = source.hash()
    request = _request(options, input_hash)
    with _swapping(output) as fresh:
        earlier = results.fetch(request, fresh)
        if earlier:
            return Sampled(earlier.record.get("report", ""), earlier.hash, was_stored=True)
        report = _compute(source, fresh, options)
    fields = entry_fields("", request)
    fields["from"] = [{"spec": source.spec, "hash": input_hash}]
    fields["report"] = report[:_MAX_REPORT_CHARS]
    return Sampled(report, results.publish(output, fields))


class _Input:
    """The tokenized tasks, in a directory or in the store. `spec` is the real path, or the spec."""

    def __init__(self, store: Store, given: str, output: str) -> None:
        self._store = store
        self._stored_hash: str | None = None
        if os.path.isdir(given):
            self.spec = os.path.realpath(given)
            if is_within(output, self.spec):
                raise InputError(f"{output} is inside the input; name a folder outside it")
            return
        self.spec = given
        try:
            self._stored_hash = store.hash(given)
        except (NotFoundError, InputError) as error:
            raise NotFoundError(f"{given} is neither a directory nor a spec: {error}") from None

    def hash(self) -> str:
        """The hash of the content. For a directory, this reads all of it."""
        return self._stored_hash or Repository.of(self._store).content.hash_of_folder(self.spec)

    def folder(self) -> str:
        """Where the tasks can be read."""
        if self._stored_hash is None:
            return self.spec
        return str(self._store.resolve(f"blake3:{self._stored_hash}"))


class _Results:
    """A ref whose entries are sampled datasets, each with its request as its meta."""

    def __init__(self, store: Store, ref: str, output: str) -> None:
        self._store = store
        self._repository = Repository.of(store)
        self._ref = self._repository.ref(naming.to_change(api.root_of(store), ref))
        self._output = output

    def publish(self, path: str, fields: Record) -> str:
        """Store the dataset at `path` under the output's name. Returns its hash."""
        entry = NewEntry(
            self._ref,
            fields | {"source": self._output},
            name=os.path.basename(self._output),
            # Another request gets its own entry, even if it gives the bytes that the ref holds.
            differs_in=["meta"],
        )
        return self._repository.publish(path, entry).node.hash

    def fetch(self, request: Record, folder: str) -> Move | None:
        """If the request was answered before, copy that dataset to `folder` and move the ref."""
        # What is missing or damaged is computed again, which also heals it.
        with suppress(NotFoundError, DamageError):
            for move in api.history(self._store, f"ref:{self._ref.name}"):
                if move.hash and not move.expired and move.record["meta"] == request:
                    self._reuse(move, folder)
                    return move
        return None

    def _reuse(self, move: Move, folder: str) -> None:
        self._store.get(f"blake3:{move.hash}", folder)
        # Readers of this layout expect metadata.json to be the newest file.
        for name in sorted(os.listdir(folder), key=lambda name: name == tokens.METADATA):
            os.utime(f"{folder}/{name}")
        record = move.record
        fields = {key: record[key] for key in _REUSED_FIELDS if key in record}
        self.publish(folder, fields)


def _request(options: Options, input_hash: str) -> Record:
    """All that decides the dataset's bytes, as JSON."""
    request = options._asdict()
    request["rules"] = [rule._asdict() for rule in options.rules]
    request["input"] = input_hash
    return request


def _compute(source: _Input, folder: str, options: Options) -> str:
    """Sample into a new folder. Returns the report."""
    os.mkdir(folder)
    return sampling.sample(source.folder(), folder, options)


def _require_replaceable(output: str) -> None:
    """Only a token dataset, or a part of one, is ever replaced."""
    if os.path.lexists(output) and not os.path.isdir(output):
        raise InputError(f"{output} is not a directory")
    if os.path.ismount(output):
        raise InputError(f"{output} is a mount point, which can't be swapped; name a folder in it")
    foreign = _foreign_files(output)
    if foreign:
        raise InputError(
            f"{output} holds {min(foreign)}, which is not part of a token dataset,"
            " so it is not replaced; move that away, or name another folder"
        )


def _foreign_files(output: str) -> list[str]:
    """What a sampler would not have written in this folder."""
    names = disk.list_names(output)
    if names == [tokens.METADATA]:
        return [f"{tokens.METADATA} alone"]
    foreign = []
    for name in names:
        if tokens.is_epoch(name):
            inside = os.listdir(f"{output}/{name}")
            foreign += [f"{name}/{file}" for file in inside if file not in tokens.INDEX_FILES]
        elif name not in (tokens.TOKENS, tokens.METADATA):
            foreign.append(name)
    return foreign


@contextmanager
def _swapping(output: str) -> Iterator[str]:
    """Yields a path to fill, which then takes the place of `output` in one step."""
    parent, name = os.path.split(output)
    work = f"{parent}/{disk.TEMP_PREFIX}{path_key(name)}"
    new = f"{work}/new"
    old = f"{work}/old"
    disk.make_dirs(work)
    with holds.gate(work, wait=0):
        try:
            disk.remove(new)
            disk.remove(old)
            yield new
            _require_replaceable(output)
            _copy_group_and_mode(output, new)
            disk.swap_in(new, output, old)
            disk.sync_path(parent)
        finally:
            with suppress(OSError):
                disk.remove(work)


def _copy_group_and_mode(model: str, path: str) -> None:
    status = disk.lstat(model)
    if status is None:
        return
    with suppress(PermissionError):
        os.chown(path, -1, status.st_gid)
    os.chmod(path, stat.S_IMODE(status.st_mode))
