"""`verify --repair`: damage goes to quarantine, and any source with the right hash heals it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from runstow.store.core import file_notes, ingest, locking, objects
from runstow.store.core.batch import Batch
from runstow.store.core.packed import pieces, recipes
from runstow.store.core.root import Root
from runstow.store.errors import RunstowError
from runstow.store.history import refs, search
from runstow.store.history.elsewhere import Elsewhere
from runstow.store.history.journal import Journal
from runstow.store.history.refs import Ref
from runstow.store.maintenance import quarantine, verify
from runstow.store.maintenance.reachability import Marks, Reachable
from runstow.store.maintenance.verify import Problem, Verified
from runstow.store.system import disk
from runstow.store.system.source import hash_file

_ROUNDS = 8


class RebuildPiece(Protocol):
    """Replaces a piece from the plain blob `digest`. Packing is a later layer, and supplies it."""

    def __call__(self, root: Root, digest: str, piece: str) -> None: ...


def repair(root: Root, elsewhere: Elsewhere | None, rebuild_piece: RebuildPiece) -> Verified:
    """Verify and heal in rounds, since a tree that is healed may show damage to its members."""
    tried: dict[tuple[str, str], Problem] = {}
    result, marks = verify.verify(root)
    for _ in range(_ROUNDS):
        new = [problem for problem in result.problems if (problem.kind, problem.what) not in tried]
        if not new:
            break
        with locking.lock(root, "pack"):
            _heal(root, new, elsewhere, rebuild_piece)
        _void_lines(root, marks)
        tried |= {(problem.kind, problem.what): problem for problem in new}
        result, marks = verify.verify(root)
    leftovers = _quarantine_leftover_pieces(root, is_sound=result.is_sound)
    left = {problem.what for problem in result.problems}
    for problem in tried.values():
        if problem.what not in left:
            _mark_solved(root, problem)
            result.problems.append(problem)
    reported = {problem.what for problem in result.problems}
    result.problems += [problem for problem in leftovers if problem.what not in reported]
    return result


def _quarantine_leftover_pieces(root: Root, *, is_sound: bool) -> list[Problem]:
    """Move aside the unreadable pieces that no recipe needs, which `pack` and `pull` would reuse.

    They are no damage to `verify`: a gc that is killed can leave a difference without its base.
    """
    stored = set(objects.each(root, "pieces"))
    needed = recipes.needed_pieces(root, objects.each(root, "packs"), lenient=True)
    leftovers = sorted(stored - needed)
    unreadable = [piece for piece in leftovers if verify.check_object(root, "pieces", piece)]
    if not is_sound:
        # One that only lacks its base may be the last copy of a part of a missing file.
        with_bases = pieces.with_bases(root, unreadable, lenient=True)
        at_fault = {problem.what for problem in verify.problems_among(root, with_bases)}
        unreadable = [piece for piece in unreadable if piece in at_fault]
    if not unreadable:
        return []
    with locking.lock(root, "pack"), locking.sweeping(root):
        for piece in unreadable:
            _quarantine(root, "pieces", piece)
    why = "it can't be read, and no packed file names it"
    return [Problem("quarantined", "piece", piece, why) for piece in unreadable]


def _mark_solved(root: Root, problem: Problem) -> None:
    if problem.kind == "log":
        problem.state = "marked"
        problem.why += "; that entry is lost, and all content that no log names is now kept"
    elif objects.kind_of(root, problem.what) or root.has("pieces", problem.what):
        problem.state = "healed"
    else:
        problem.state = "quarantined"


def _quarantine(root: Root, area: str, digest: str) -> None:
    """Move an object aside, if it is still damaged."""
    if verify.check_object(root, area, digest):
        quarantine.add(root, area, digest)


def _heal(
    root: Root, problems: list[Problem], elsewhere: Elsewhere | None, rebuild_piece: RebuildPiece
) -> None:
    """Quarantine damage, and look for its content on this machine and then on the remote."""
    kinds = {p.what: p.kind for p in problems if p.kind in ("blob", "tree", "pack")}
    with locking.sweeping(root):
        for problem in problems:
            if problem.state == "damaged" and problem.kind in ("blob", "tree"):
                _quarantine(root, f"{problem.kind}s", problem.what)
    for digest, path in _sources(root, set(kinds)):
        if not _is_plain(root, digest):
            with suppress(OSError, RunstowError):
                _store_if_same(root, digest, kinds[digest], path)
    _heal_packs(root, problems, elsewhere, rebuild_piece)
    for digest in kinds:
        if elsewhere and not objects.kind_of(root, digest):
            with suppress(RunstowError):
                elsewhere.fetch(digest, members=False)


def _is_plain(root: Root, digest: str) -> bool:
    return root.has("blobs", digest) or root.has("trees", digest)


def _sources(root: Root, wanted: set[str]) -> Iterator[tuple[str, str]]:
    """Paths that once had these bytes: what entries were read from, views, and any file seen."""
    for digest, holder in search.holders(root, wanted):
        record = holder.entry.to_json()
        for top in [record.get("source"), *_views_of(root, record["hash"])]:
            if top:
                yield digest, os.path.join(str(top), holder.path).rstrip("/")
    for digest in wanted:
        for path in _views_of(root, digest):
            yield digest, path
    yield from file_notes.paths_that_had(root, wanted)


def _views_of(root: Root, digest: str) -> list[str]:
    folder = root.at(f"views/{digest}")
    return [f"{folder}/{name}" for name in disk.list_names(folder)]


def _store_if_same(root: Root, digest: str, kind: str, path: str) -> None:
    found = search.identify(root, path).hash if kind == "tree" else hash_file(path)
    if found == digest:
        with Batch(root) as batch:
            ingest.Intake(batch).add(path)
            batch.commit()


def _heal_packs(
    root: Root, problems: list[Problem], elsewhere: Elsewhere | None, rebuild_piece: RebuildPiece
) -> None:
    """Heal the pieces of broken packs, and quarantine the recipes that are of no more use."""
    broken_packs = [problem.what for problem in problems if problem.kind == "pack"]
    broken_pieces = [problem.what for problem in problems if problem.kind == "piece"]
    for digest in broken_packs:
        if elsewhere and not _is_plain(root, digest):
            with suppress(RunstowError):
                elsewhere.fetch_plain(digest)
    tried: set[str] = set()
    while broken_pieces:
        for piece in broken_pieces:
            _heal_piece(root, piece, broken_packs, elsewhere, rebuild_piece)
        tried.update(broken_pieces)
        # A piece's own damage shows only once its bases are whole.
        left = verify.piece_problems(root, broken_packs)
        broken_pieces = [problem.what for problem in left if problem.what not in tried]
    for digest in broken_packs:
        if _is_plain(root, digest):
            _rebuild_unreadable_pieces(root, digest, rebuild_piece)
    with locking.sweeping(root):
        for digest in broken_packs:
            # A pack that lacks one piece stays: that piece may yet be found, and the rest is good.
            if _is_plain(root, digest) or not recipes.pieces_of(root, digest, lenient=True):
                _quarantine(root, "packs", digest)


def _heal_piece(
    root: Root,
    piece: str,
    packs: list[str],
    elsewhere: Elsewhere | None,
    rebuild_piece: RebuildPiece,
) -> None:
    """Quarantine a damaged piece. Then cut it anew from a file that is whole, or else fetch it."""
    with locking.sweeping(root):
        _quarantine(root, "pieces", piece)
    whole = _plain_file_with(root, piece, packs)
    with suppress(RunstowError):
        if whole:
            rebuild_piece(root, whole, piece)
        elif elsewhere:
            # The remote may have this piece intact, though another of the file's is damaged there.
            elsewhere.fetch_piece(piece)


def _rebuild_unreadable_pieces(root: Root, digest: str, rebuild_piece: RebuildPiece) -> None:
    """Cut anew, without a base, each piece of this whole file that still can't be read."""
    for piece in sorted(recipes.pieces_of(root, digest, lenient=True)):
        if verify.check_object(root, "pieces", piece):
            with suppress(RunstowError):
                rebuild_piece(root, digest, piece)


def _plain_file_with(root: Root, piece: str, packs: list[str]) -> str | None:
    for digest in packs:
        if _is_plain(root, digest) and piece in recipes.pieces_of(root, digest, lenient=True):
            return digest
    return None


def _void_lines(root: Root, marks: Marks) -> None:
    """Give up damaged lines. One may have named anything, so all orphans are pinned first."""
    if not marks.bad_lines:
        return
    with locking.keeping(root):
        _pin_orphans(root, marks)
    for line, ref in marks.bad_lines.items():
        if ref:
            ref.void([line])
        else:
            Journal(root).void(line)


def _pin_orphans(root: Root, marks: Marks) -> None:
    """Pin each whole object that nothing names, unless it is inside another such tree."""
    note = refs.note("kept by verify --repair, after a damaged line", None)
    members = Reachable(root)
    for area in ("trees", "blobs", "packs"):
        orphans = [digest for digest in objects.each(root, area) if not marks.keeps(digest)]
        if area == "trees":
            for digest in orphans:
                with suppress(RunstowError):
                    for member in objects.read_tree(root, digest):
                        members.add(member.hash, member.kind)
        for digest in orphans:
            if digest in members.hashes:
                continue
            with suppress(RunstowError):
                node = objects.node_of(root, digest)
                if node:
                    objects.require_whole(root, node)
                    Ref.pin(root, digest).move("put", node, note)
