"""Checking all that is stored, and telling harmless leftovers from damage."""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field

from runstow.store.core import locking, objects, scratch, views
from runstow.store.core.packed import pieces, recipes
from runstow.store.core.root import Root
from runstow.store.errors import (
    DamageError,
    InputError,
    NotFoundError,
    ObjectDamageError,
    PieceDamageError,
)
from runstow.store.history import search
from runstow.store.maintenance import damage, usage
from runstow.store.maintenance.reachability import Marks
from runstow.store.system import disk, threads
from runstow.store.system.text import shell_word

_MAX_SPECS = 1000
_ABSENT = "it is not in the store"
# These errors say nothing about an object's bytes.
_NOT_DAMAGE = (errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_GROUP_BYTES = 32 << 20
# Opening an object takes about as long as hashing this much.
_OPENING_COST_BYTES = 4096
_MANY_OBJECTS = 100

# A group has the area and the hash of each object that one thread checks in one go.
_Group = list[tuple[str, str]]


@dataclass
class Problem:
    """One damaged or missing thing, with the refs that it affects.

    `what` is a hash, a log or a ref. `state` is damaged, missing, healed, quarantined or marked.
    """

    state: str
    kind: str
    what: str
    why: str
    refs: list[str] = field(default_factory=list)


@dataclass
class Verified:
    """What `verify` has checked, and what it has found."""

    objects: int = 0
    bytes: int = 0
    # Leftovers are unfinished writes and objects that nothing names. gc takes them.
    leftovers: int = 0
    problems: list[Problem] = field(default_factory=list)

    @property
    def is_sound(self) -> bool:
        return all(problem.state not in ("damaged", "missing") for problem in self.problems)


def check_object(root: Root, area: str, digest: str) -> str | None:
    """Why an object is damaged, if it is. One that gc has taken meanwhile is not."""
    try:
        _read_back(root, area, digest)
    except (DamageError, NotFoundError, InputError, OSError) as error:
        if isinstance(error, OSError) and error.errno in _NOT_DAMAGE:
            raise
        if isinstance(error, InputError):
            # Since the store was opened, it may have got a feature that this version can't read.
            root.read_header()
        if os.path.lexists(root.object_path(area, digest)):
            return _cause(error, area)
    return None


def _read_back(root: Root, area: str, digest: str) -> None:
    if area == "trees":
        objects.read_tree(root, digest)
    elif area == "pieces":
        # The reader loads numpy, which a store without packs never needs.
        from runstow.store.core.packed.reader import check_piece

        check_piece(root, digest)
    elif area == "blobs" or not root.has("blobs", digest):
        objects.check_blob(root, digest)
    else:
        objects.check_pack(root, digest)


def _cause(error: Exception, area: str) -> str:
    """The error as a problem's `why`, which gives neither the object's own name nor advice."""
    if isinstance(error, PieceDamageError) and area == "packs":
        return error.summary
    if isinstance(error, ObjectDamageError):
        return error.why
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    cause, _, _advice = str(error).partition("; ")
    return cause


def verify(root: Root) -> tuple[Verified, Marks]:
    """Hash every object, and check that all is here that the logs and repairs name."""
    result = _check_objects(root)
    broken_packs = [problem.what for problem in result.problems if problem.kind == "pack"]
    result.problems += piece_problems(root, broken_packs)
    with ExitStack() as stack:
        if os.access(root.path, os.W_OK):
            views.drop_damaged(root)
            stack.enter_context(locking.keeping(root))
        marks = Marks(root).add_all()
        present = {digest for area in objects.AREAS for digest in objects.each(root, area)}
        result.problems += _missing_objects(marks, present)
        result.leftovers = sum(not marks.keeps(digest) for digest in present)
        result.leftovers += len(list(scratch.leftovers(root)))
    _name_refs(root, result.problems)
    result.problems += _log_problems(marks)
    damaged = {problem.what for problem in result.problems}
    damage.note(root, damaged)
    objects.clear_suspects(root, still_damaged=damaged)
    result.bytes += usage.area_bytes(root, "pieces")
    return result, marks


def _check_objects(root: Root) -> Verified:
    """Hash the blobs, trees and packs, on several threads."""
    result = Verified()
    listed = [(area, digest) for area in objects.AREAS for digest in objects.each(root, area)]
    one_at_a_time = threading.Lock()

    def check(group: _Group) -> list[Problem]:
        problems = []
        # Small objects are all interpreter time, for which threads would only fight.
        with one_at_a_time if len(group) > _MANY_OBJECTS else nullcontext():
            for area, digest in group:
                why = check_object(root, area, digest)
                if why:
                    problems.append(Problem("damaged", area.removesuffix("s"), digest, why))
        return problems

    for problems in threads.in_parallel(check, _groups(root, listed, result), 2 * threads.cores()):
        result.problems += problems
    return result


def _groups(root: Root, listed: _Group, totals: Verified) -> Iterator[_Group]:
    """The objects in groups, counted into `totals`. A hand-over costs more than a small hash."""
    group = []
    group_bytes = 0
    for area, digest in listed:
        status = disk.lstat(root.object_path(area, digest))
        size = status.st_size if status else 0
        totals.objects += 1
        totals.bytes += size
        group.append((area, digest))
        group_bytes += size + _OPENING_COST_BYTES
        # A pack's own size says nothing about how much there is to decode.
        if area == "packs" or group_bytes > _GROUP_BYTES:
            yield group
            group = []
            group_bytes = 0
    yield group


def piece_problems(root: Root, broken_packs: list[str]) -> Iterator[Problem]:
    """The pieces that have broken these packs."""
    return problems_among(root, recipes.needed_pieces(root, broken_packs, lenient=True))


def problems_among(root: Root, piece_hashes: set[str]) -> Iterator[Problem]:
    """The pieces that are at fault themselves, rather than through a base among these."""
    faults = {}
    for digest in sorted(piece_hashes):
        if not root.has("pieces", digest):
            faults[digest] = Problem("missing", "piece", digest, _ABSENT)
            continue
        why = check_object(root, "pieces", digest)
        if why:
            faults[digest] = Problem("damaged", "piece", digest, why)
    for digest, problem in faults.items():
        bases = pieces.with_bases(root, {digest}, lenient=True) - {digest}
        if bases.isdisjoint(faults):
            yield problem


def _missing_objects(marks: Marks, present: set[str]) -> Iterator[Problem]:
    """What entries and repairs need, and the store lacks also at a second look."""
    for digest in sorted(marks.needed.hashes - present):
        if not objects.kind_of(marks.root, digest):
            kind = "tree" if digest in marks.needed.unreadable else "blob"
            yield Problem("missing", kind, digest, _ABSENT)
    for digest in sorted(marks.held.keys() - marks.needed.hashes - present):
        if not objects.kind_of(marks.root, digest):
            why = f"repair {marks.held[digest]} set it aside, and can't be undone without it"
            yield Problem("missing", "blob", digest, why)


def _log_problems(marks: Marks) -> Iterator[Problem]:
    for line, ref in marks.bad_lines.items():
        why = f"it {str(line).removeprefix(line.path).strip()}"
        yield Problem("damaged", "log", line.path, why, [ref.name] if ref else [])
    for ref in marks.headless:
        why = f"its newest entry is lost; choose one with `runstow tag {shell_word(ref.name)} HASH`"
        yield Problem("missing", "head", ref.name, why)


def _name_refs(root: Root, problems: list[Problem]) -> None:
    """Fill in each problem's `refs`. A piece gets those of the packs that it has broken."""
    specs: dict[str, list[str]] = {problem.what: [] for problem in problems}
    for digest, holder in search.holders(root, set(specs)):
        if not holder.entry.expired and len(specs[digest]) < _MAX_SPECS:
            specs[digest].append(holder.spec)
    packs = [problem.what for problem in problems if problem.kind == "pack"]
    for digest in packs:
        for piece in recipes.needed_pieces(root, [digest], lenient=True):
            if piece in specs and piece != digest:
                specs[piece] += specs[digest]
    for problem in problems:
        problem.refs = specs[problem.what]
