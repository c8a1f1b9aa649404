"""`pack`: files become recipes over shared pieces, and older tensors differences from newer.

Differences point from old to new, so the newest entry reads fastest, and expiring old entries
frees their space without touching the rest.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from blake3 import blake3
from zlib_ng.zlib_ng import crc32

from runstow.store.core import locking, objects, views
from runstow.store.core.batch import Batch
from runstow.store.core.caches import Cache
from runstow.store.core.packed import pieces, planes, recipes
from runstow.store.core.packed.pieces import BLOCK_BYTES, Index
from runstow.store.core.packed.reader import PackedSource, check_piece
from runstow.store.core.packed.recipes import Recipe, Segment
from runstow.store.core.root import GRACE_SECONDS, Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, NotFoundError, describe
from runstow.store.history import refs
from runstow.store.maintenance import reachability
from runstow.store.packs.chains import Chains
from runstow.store.system import disk, threads
from runstow.store.system.paths import is_within
from runstow.store.system.source import Source, digest_of, open_file
from runstow.store.tensors.formats import detect

_LEAST_FILE_BYTES = 16 << 10
_LEAST_TENSOR_BYTES = 16 << 10
_LEAST_PROSPECT_BYTES = 64 << 10
_SAMPLE_BYTES = 128 << 10
_PAYS_BELOW = 0.97


@dataclass
class Packed:
    files: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    problems: list[str] = field(default_factory=list)


class _Cut(NamedTuple):
    """The ranges of a file that make one piece: a tensor, or with no name, all that is left."""

    name: str | None
    width: int
    ranges: list[tuple[int, int]]

    @property
    def size(self) -> int:
        return sum(length for _, length in self.ranges)

    def read(self, source: Source, start: int, length: int) -> bytes:
        parts = []
        for offset, size in self.ranges:
            if start < size and length:
                parts.append(source.read(offset + start, taken := min(length, size - start)))
                length -= taken
            start = max(0, start - size)
        return b"".join(parts)


def _cuts(source: Source) -> list[_Cut]:
    contents = detect.read_if_sound(source)
    cuts, rest, at = [], [], 0
    for tensor in sorted(contents.tensors if contents else (), key=lambda t: (t.offset, -t.size)):
        if tensor.member is None and tensor.size >= _LEAST_TENSOR_BYTES and tensor.offset >= at:
            width = next(w for w in reversed(pieces.WIDTHS) if tensor.item_bytes % w == 0)
            cuts.append(_Cut(tensor.name, width, [(tensor.offset, tensor.size)]))
            rest += [(at, tensor.offset - at)] if tensor.offset > at else []
            at = tensor.offset + tensor.size
    rest += [(at, source.size - at)] if source.size > at else []
    return [*cuts, *([_Cut(None, 1, rest)] if rest else [])]


class _File(ExitStack):
    """A stored file, plain or packed, with the piece that each of its cuts is or will be."""

    def __init__(self, root: Root, digest: str) -> None:
        super().__init__()
        self.digest, self.is_new = digest, not root.has("packs", digest)
        self.source = self.enter_context(objects.open_blob(root, digest))
        self._root = root

    @functools.cached_property
    def cuts(self) -> list[tuple[_Cut, str]]:
        def hashed(cut: _Cut) -> tuple[_Cut, str]:
            hasher = blake3()
            for offset, length in cut.ranges:
                for block in self.source.blocks(offset, length):
                    hasher.update(block)
            return cut, hasher.hexdigest()

        if self.is_new:
            return list(threads.in_parallel(hashed, _cuts(self.source), threads.cores()))
        segments = recipes.read(self._root, self.digest).segments
        starts = dict(
            zip(
                itertools.accumulate((s.length for s in segments), initial=0),
                segments,
                strict=False,
            )
        )
        found = ((cut, starts.get(cut.ranges[0][0])) for cut in _cuts(self.source))
        return [(cut, s.piece) for cut, s in found if s and (s.offset, s.length) == (0, cut.size)]

    def recipe(self) -> Recipe:
        placed = []
        for cut, piece in self.cuts:
            insides = itertools.accumulate((length for _, length in cut.ranges), initial=0)
            placed += [
                (at, Segment(piece, inside, n))
                for (at, n), inside in zip(cut.ranges, insides, strict=False)
            ]
        return Recipe(self.digest, [segment for _, segment in sorted(placed)])


class _Task(NamedTuple):
    piece: str
    cut: _Cut
    base: str | None = None
    base_cut: _Cut | None = None


def _write_pieces(
    batch: Batch, source: Source, newer: Source | None, tasks: list[_Task]
) -> Iterator[tuple[_Task, str, int]]:
    """Encode on all cores, across the borders of pieces. Yields each piece's temp and its size."""

    def encode(job: tuple[_Task, int]) -> tuple[int, list[bytes]]:
        task, start = job
        data = task.cut.read(source, start, BLOCK_BYTES)
        base = task.base_cut.read(newer, start, BLOCK_BYTES) if newer and task.base_cut else None
        return crc32(data), planes.compress(data, base, task.cut.width)

    jobs = ((task, start) for task in tasks for start in range(0, task.cut.size, BLOCK_BYTES))
    groups = iter(lambda: list(itertools.islice(jobs, 4)), [])
    results = threads.in_parallel(lambda group: list(map(encode, group)), groups, threads.cores())
    encoded = itertools.chain.from_iterable(results)
    for task in tasks:
        temp, blocks = batch.temp(), []
        with disk.new_file(temp, 0o600, batch.guard, sync=False) as sink:
            for crc, frames in itertools.islice(encoded, -(-task.cut.size // BLOCK_BYTES)):
                blocks.append([crc, *map(sink.write, frames)])
            sink.write(
                pieces.index_bytes(
                    Index(task.piece, task.cut.size, task.cut.width, task.base, blocks)
                )
            )
            batch.finish(sink.fd, sink.size)
            sink.hurry()
        yield task, temp, sink.size


def _sample_ratio(cut: _Cut, source: Source, base: tuple[_Cut, Source] | None = None) -> float:
    step = max(_SAMPLE_BYTES, cut.size // 3 // _SAMPLE_BYTES * _SAMPLE_BYTES)
    plain = packed = 0
    for start in range(0, cut.size, step)[:3]:
        data = cut.read(source, start, _SAMPLE_BYTES // 2)
        other = base[0].read(base[1], start, len(data)) if base else None
        plain, packed = (
            plain + len(data),
            packed + sum(map(len, planes.compress(data, other, cut.width))),
        )
    return packed / plain


class Packer:
    def __init__(
        self, root: Root, everything: bool, margin_bytes: int = 0, wait: float | None = None
    ) -> None:
        self._wait = wait
        self._root, self._everything, self._margin = root, everything, margin_bytes
        self._unpaying = set(Cache[Any](root, "unpaying").read() or ())
        self._done: set[str] = set()
        self.result = Packed()

    @functools.cached_property
    def _chains(self) -> Chains:
        return Chains(self._root)

    def run(self, prefix: str = "") -> Packed:
        root = self._root
        with locking.lock(root, "pack", wait=self._wait), locking.lock(root, "pieces"):
            everyone = list(refs.each(root, pins=True))
            plain = reachability.Reachable(root)
            for tip in () if self._everything else (t for ref in everyone for t in ref.tips(True)):
                plain.add(tip.hash or "", tip.kind)
            for digest in () if self._everything else views.leased(root, GRACE_SECONDS):
                plain.add(digest, objects.kind_of(root, digest))
            for ref in everyone:
                if is_within(ref.name, prefix):
                    for series in _series(root, ref):
                        self._pack_series(
                            [d for d in series if d not in plain.hashes or self._is_packed(d)],
                            plain.hashes,
                        )
            Cache[Any](root, "unpaying").write(
                sorted(d for d in self._unpaying if objects.kind_of(root, d))
            )
        return self.result

    def _is_packed(self, digest: str) -> bool:
        return self._root.has("packs", digest)

    def _pack_series(self, digests: list[str], stay_plain: set[str]) -> None:
        """A file stays plain until the next older one is packed, which reads it as its base."""
        newer: _File | None = None
        for digest in digests:
            if digest in self._unpaying or not objects.kind_of(self._root, digest):
                continue
            file = None
            try:
                file = _File(self._root, digest)
                if file.is_new or (newer and newer.is_new):
                    self._pack(file, newer)
            except (DamageError, NotFoundError) as error:
                self.result.problems += (
                    [describe(error)] if objects.kind_of(self._root, digest) else []
                )
            if file and self._is_packed(digest):
                file, newer = newer, file
                if file and file.digest not in stay_plain:
                    self._drop_plain(file.digest)
            if file:
                file.close()
        if newer:
            newer.close()
            if newer.digest not in stay_plain:
                self._drop_plain(newer.digest)

    def _tasks(self, file: _File, newer: _File | None) -> list[_Task]:
        chains, tasks = self._chains, dict[str, _Task]()
        neighbours = (
            {(c.name, c.width, c.size): (c, p) for c, p in newer.cuts if c.name} if newer else {}
        )
        for cut, piece in file.cuts:
            is_stored = piece in chains.bases and self._root.has("pieces", piece)
            if piece in tasks or (is_stored and (file.is_new or chains.bases[piece])):
                continue
            base_cut, base = neighbours.get((cut.name or "", cut.width, cut.size)) or (None, "")
            if newer and base_cut and chains.allows(piece, base) and self._fits(base, cut):
                alone = _sample_ratio(cut, file.source)
                if _sample_ratio(cut, file.source, (base_cut, newer.source)) < 0.99 * alone:
                    tasks[piece] = _Task(piece, cut, base, base_cut)
                    chains.link(piece, base)  # at once, so that the file's next link sees it
            if not is_stored:
                tasks.setdefault(piece, _Task(piece, cut))
        return list(tasks.values())

    def _fits(self, base: str, cut: _Cut) -> bool:
        """Equal bytes may have been stored first as a tensor of another width."""
        with open_file(self._root.object_path("pieces", base)) as source:
            return pieces.read_index(source, base).width == cut.width

    def _pack(self, file: _File, newer: _File | None) -> None:
        size = file.source.size
        is_opaque = file.is_new and len(cuts := _cuts(file.source)) == 1 and cuts[0].name is None
        if size < _LEAST_FILE_BYTES or (
            is_opaque and _sample_ratio(cuts[0], file.source) > _PAYS_BELOW
        ):
            self._unpaying |= {file.digest} if size >= _LEAST_FILE_BYTES else set()
            return
        sound = {piece for _, piece in file.cuts if piece in self._chains.bases}
        tasks = self._tasks(file, newer)
        try:
            self._write(file, newer, tasks, sound, is_opaque)
        finally:
            for task in tasks:  # not every planned link was made
                self._chains.reread(task.piece)

    def _write(
        self, file: _File, newer: _File | None, tasks: list[_Task], sound: set[str], is_opaque: bool
    ) -> None:
        root, size = self._root, file.source.size
        with Batch(root, lambda n: disk.require_space(root.path, n, self._margin)) as batch:
            staged, growth, linked = {}, 0, []
            for task, temp, stored in _write_pieces(
                batch, file.source, newer.source if newer else None, tasks
            ):
                old = disk.lstat(root.object_path("pieces", task.piece))
                if old and task.piece in sound and stored >= old.st_size:
                    continue
                staged[task.piece], growth = temp, growth + stored - (old.st_size if old else 0)
                batch.stage("pieces", task.piece, temp)
                linked.append(task)
            if file.is_new:
                data = recipes.encode(file.recipe())
                growth += len(data)
                # Tensors that save nothing alone may yet be shared with, or be the base of, others.
                has_prospects = not is_opaque and size >= _LEAST_PROSPECT_BYTES
                if growth + 4096 * len(staged) > size * _PAYS_BELOW and not has_prospects:
                    self._unpaying.add(file.digest)
                    return
                batch.stage_bytes("packs", file.digest, data)
            # A piece that replaces another is read back first, as no plain copy is left of it.
            recipe = file.recipe() if file.is_new else recipes.read(root, file.digest)
            if staged or file.is_new:
                with closing(PackedSource(root, recipe, staged)) as packed:
                    if digest_of(packed) != file.digest:
                        raise objects.damaged(root, file.digest)
            for piece in {s.piece for s in recipe.segments} | {t.base for t in linked if t.base}:
                if piece not in staged:
                    batch.count_on("pieces", piece)
            batch.commit()
        self._done.add(file.digest)
        self.result.bytes_after += growth

    def _drop_plain(self, digest: str) -> None:
        root = self._root
        if not (status := disk.lstat(path := root.object_path("blobs", digest))):
            return
        try:
            if digest not in self._done:  # its packer was killed, or it was put again
                objects.check_pack(root, digest)
                objects.sync_names(root, Node("", "file", digest))
        except (DamageError, NotFoundError) as error:
            self.result.problems.append(describe(error))
            return
        with locking.sweeping(root):
            if self._is_packed(digest):
                disk.remove(path)
                self.result.files += 1
                self.result.bytes_before += status.st_size


def _series(root: Root, ref: refs.Ref) -> Iterable[list[str]]:
    """For the ref's file, or each path in its trees, the hashes that it has had, newest first."""
    series: dict[str, dict[str, None]] = defaultdict(dict)
    for move in ref.moves():
        if move.hash and not move.expired:
            with suppress(NotFoundError, DamageError):
                members = (
                    objects.walk(root, move.hash) if move.kind == "tree" else [("", move.node)]
                )
                for path, node in members:
                    if node and node.kind == "file" and node.size >= _LEAST_FILE_BYTES:
                        series[path][node.hash] = None
    return map(list, series.values())


def cut_again(root: Root, digest: str, piece: str) -> None:
    """Replace a damaged piece from the plain blob `digest`, whose recipe names it."""
    ranges, at = dict[int, tuple[int, int]](), 0
    for segment in recipes.read(root, digest).segments:
        ranges |= {segment.offset: (at, segment.length)} if segment.piece == piece else {}
        at += segment.length
    with Batch(root) as batch, objects.open_blob(root, digest) as source:
        own = [ranges[offset] for offset in sorted(ranges)]
        width = next((cut.width for cut in _cuts(source) if cut.ranges == own), 1)
        for _, temp, _ in _write_pieces(
            batch, source, None, [_Task(piece, _Cut(None, width, own))]
        ):
            check_piece(root, piece, {piece: temp})
            batch.stage("pieces", piece, temp)
        batch.commit()
