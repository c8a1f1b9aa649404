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
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.history import search
from runstow.store.maintenance import damage
from runstow.store.maintenance.reachability import Marks
from runstow.store.system import disk, threads
from runstow.store.system.text import shell_word

_MAX_SPECS = 1000


@dataclass
class Problem:
    """`what` is a hash, a log or a ref. `state`: damaged, missing, healed, quarantined, marked."""

    state: str
    kind: str
    what: str
    why: str
    refs: list[str] = field(default_factory=list)


@dataclass
class Verified:
    objects: int = 0
    bytes: int = 0
    # Harmless, and gc's to take: unfinished writes, and objects that nothing names.
    leftovers: int = 0
    problems: list[Problem] = field(default_factory=list)

    @property
    def is_sound(self) -> bool:
        return all(problem.state not in ("damaged", "missing") for problem in self.problems)


def check_object(root: Root, area: str, digest: str) -> str | None:
    """Why an object is damaged, if it is. One that gc has taken meanwhile is not."""
    try:
        if area == "trees":
            objects.read_tree(root, digest)
        elif area == "pieces":
            from runstow.store.core.packed.reader import check_piece

            check_piece(root, digest)
        elif area == "blobs" or not root.has("blobs", digest):
            objects.check_blob(root, digest)
        else:
            objects.check_pack(root, digest)
    except (DamageError, NotFoundError, InputError, OSError) as error:
        if getattr(error, "errno", None) in (
            errno.EACCES,
            errno.EMFILE,
            errno.ENFILE,
            errno.ENOMEM,
        ):
            raise  # that says nothing of its bytes
        if os.path.lexists(root.object_path(area, digest)):
            why = getattr(error, "strerror", None) or str(error).partition("; ")[0]
            return (
                why
                if area == "packs" and why.startswith("the piece")
                else why.partition(" is damaged: ")[2] or why
            )
    return None


def verify(root: Root) -> tuple[Verified, Marks]:
    result = Verified()
    listed = [(area, digest) for area in objects.AREAS for digest in objects.each(root, area)]
    groups, one_at_a_time = _groups(root, listed, result), threading.Lock()

    def check(group: list[tuple[str, str]]) -> list[Problem]:
        found = ((area, digest, check_object(root, area, digest)) for area, digest in group)
        # Small objects are all interpreter time, for which threads would only fight.
        with one_at_a_time if len(group) > 100 else nullcontext():
            return [
                Problem("damaged", area[:-1], digest, why) for area, digest, why in found if why
            ]

    for problems in threads.in_parallel(check, groups, 2 * threads.cores()):
        result.problems += problems
    result.problems += _piece_problems(root, [p.what for p in result.problems if p.kind == "pack"])
    with ExitStack() as stack:
        if os.access(root.path, os.W_OK):
            views.drop_damaged(root)
            stack.enter_context(locking.keeping(root))
        marks = Marks(root).add_all()
        present = {digest for area in objects.AREAS for digest in objects.each(root, area)}
        for digest in sorted(marks.needed.hashes - present):
            kind = "tree" if digest in marks.needed.unreadable else "blob"
            if not objects.kind_of(root, digest):
                result.problems.append(Problem("missing", kind, digest, "it is not in the store"))
        for digest in sorted(marks.held.keys() - marks.needed.hashes - present):
            if not objects.kind_of(root, digest):
                why = f"repair {marks.held[digest]} set it aside, and can't be undone without it"
                result.problems.append(Problem("missing", "blob", digest, why))
        result.leftovers = sum(not marks.keeps(d) for d in present) + len(
            list(scratch.leftovers(root))
        )
    _name_refs(root, result.problems)
    for line, ref in marks.bad_lines.items():
        why = f"it {str(line).removeprefix(line.path).strip()}"
        result.problems.append(Problem("damaged", "log", line.path, why, [ref.name] if ref else []))
    for ref in marks.headless:
        why = f"its newest entry is lost; choose one with `runstow tag {shell_word(ref.name)} HASH`"
        result.problems.append(Problem("missing", "head", ref.name, why))
    damage.note(root, damaged := {problem.what for problem in result.problems})
    objects.clear_suspects(root, still_damaged=damaged)
    result.bytes += sum(
        s.st_size
        for d in objects.each(root, "pieces")
        if (s := disk.lstat(root.object_path("pieces", d)))
    )
    return result, marks


def _groups(
    root: Root, listed: list[tuple[str, str]], result: Verified
) -> Iterator[list[tuple[str, str]]]:
    """Small objects go to a thread together: a hand-over costs more than hashing one."""
    group, size = [], 0
    for area, digest in listed:
        status = disk.lstat(root.object_path(area, digest))
        group.append((area, digest))
        size += (status.st_size if status else 0) + (1 << 30 if area == "packs" else 4096)
        result.objects += 1
        result.bytes += status.st_size if status else 0
        if size > 32 << 20:
            yield group
            group, size = [], 0
    yield group


def _piece_problems(root: Root, broken_packs: list[str]) -> Iterator[Problem]:
    """The pieces that are at fault themselves, rather than through their base."""
    named = {
        piece for digest in broken_packs for piece in recipes.pieces_of(root, digest, lenient=True)
    }
    faults = {}
    for digest in sorted(pieces.with_bases(root, named, lenient=True)):
        is_there = root.has("pieces", digest)
        if why := check_object(root, "pieces", digest) if is_there else "it is not in the store":
            faults[digest] = Problem("damaged" if is_there else "missing", "piece", digest, why)
    for digest, problem in faults.items():
        if not (pieces.with_bases(root, {digest}, lenient=True) - {digest}) & faults.keys():
            yield problem


def _name_refs(root: Root, problems: list[Problem]) -> None:
    hit: dict[str, list[str]] = {problem.what: [] for problem in problems}
    for digest, holder in search.holders(root, set(hit)):
        hit[digest] += (
            [] if holder.entry.expired or len(hit[digest]) >= _MAX_SPECS else [holder.spec]
        )
    packs = [problem.what for problem in problems if problem.kind == "pack"]
    for digest in packs:
        for piece in pieces.with_bases(
            root, recipes.pieces_of(root, digest, lenient=True), lenient=True
        ):
            if piece in hit and piece != digest:
                hit[piece] += hit[digest]
    for problem in problems:
        problem.refs = hit[problem.what]
