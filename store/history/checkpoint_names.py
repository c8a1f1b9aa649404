"""Which of a run's files are checkpoints, as far as their names tell, whatever wrote them."""

import functools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

# The folders of a dataset repeat the same few file names.
_REMEMBERED_NAMES = 4096
_WORD_STARTS = r"(?<![a-z])"
_NUMBER = r"[0-9]{1,18}(?![0-9]|-of-)"
# In the order in which they give a name's step: `epoch=2-step=300.ckpt` is step 300.
_COUNTERS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_WORD_STARTS}(?:step|iter|iteration|update)[-_=]?(?P<number>{_NUMBER})",
        rf"(?<![0-9])(?P<number>{_NUMBER})[-_]?steps(?![a-z])",
        rf"{_WORD_STARTS}(?:checkpoint|ckpt)[-_=]?(?P<number>{_NUMBER})",
        rf"{_WORD_STARTS}(?:epoch|ep)[-_=]?(?P<number>{_NUMBER})",
    )
]
_METRIC = re.compile(r"-?[0-9]+\.[0-9]+")
# A run's own name may have a count in it, as `bert_epoch3` does. A step folder starts with one.
_STEP_FOLDER = re.compile(
    r"(?:(?:global|model|best|checkpoint|ckpt)[-_]?)?"
    r"(?:step|iter|iteration|update|checkpoint|ckpt|epoch)[-_=]?[0-9]",
    re.IGNORECASE,
)
_BARE_NUMBER = re.compile(r"[0-9]{1,18}")
_SERIES_FOLDERS = ("checkpoints", "checkpoint", "ckpts", "ckpt")
_FOLDER = re.compile(r"(?:last|latest|best|final|checkpoint|ckpt)(?:[-_].*)?|.*\.ckpt", re.DOTALL)
_SURE_WORD = re.compile(rf"{_WORD_STARTS}(?:checkpoint|ckpt)(?![a-z])", re.IGNORECASE)
_LIKELY_WORD = re.compile(
    rf"{_WORD_STARTS}(?:last|latest|best|state|snapshot|model|weights|optimizer)(?![a-z])",
    re.IGNORECASE,
)
# Settings, logs, tables and samples often have a step in their names too.
_OTHER_SUFFIXES = (
    *(".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".md", ".py", ".sh", ".ipynb"),
    *(".jsonl", ".csv", ".tsv", ".txt", ".log", ".out", ".err", ".parquet", ".html", ".pdf"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".wav", ".mp3", ".flac", ".mp4"),
)
# A folder with one of these is a checkpoint, whatever its own name is.
_MARKER = re.compile(
    r"""
    _CHECKPOINT_METADATA | commit_success\.txt    # Orbax
    | random_states_[0-9]+\.pkl                   # accelerate
    | \.metadata                                  # torch.distributed.checkpoint
    """,
    re.VERBOSE,
)


class Checkpoint(NamedTuple):
    """A file or a folder that a job saved to resume from, by its path within the run.

    Checkpoints of one `family` are in one folder, and their names differ only in steps and
    metrics. One without a step, such as `last.pt`, is its own family.
    """

    path: str
    family: str
    step: int | None


def step_in(name: str) -> int | None:
    """The step or the epoch that a file's or a folder's name has, if any."""
    for counter in _COUNTERS:
        match = counter.search(name)
        if match:
            return int(match["number"])
    return None


def is_marker(name: str) -> bool:
    """Whether this is a file that frameworks write as they finish a checkpoint folder."""
    return _MARKER.fullmatch(name) is not None


def step_of_folder(name: str, parent_name: str, file_names: Iterable[str]) -> int | None:
    """A folder's step. A bare number needs more evidence: shards and trials have those too."""
    if _STEP_FOLDER.match(name):
        return step_in(name)
    if not _BARE_NUMBER.fullmatch(name):
        return None
    if parent_name in _SERIES_FOLDERS or any(map(is_marker, file_names)):
        return int(name)
    return None


def numbered_folder_around(path: str) -> Checkpoint | None:
    """The checkpoint that the nearest folder with a bare number would be, if it had a marker."""
    folder = path.rpartition("/")[0]
    while folder:
        parent, _, name = folder.rpartition("/")
        if _BARE_NUMBER.fullmatch(name):
            return _checkpoint(folder, int(name))
        folder = parent
    return None


def is_setting_or_log(name: str) -> bool:
    """Whether a file has no weights, though it may be in a checkpoint's folder."""
    return name.lower().endswith(_OTHER_SUFFIXES) or name.startswith("events.out.tfevents.")


def is_step_folder(path: str, families: Collection[str]) -> bool:
    """For a folder whose files are not known. A bare number counts beside others of `families`."""
    parent, slash, name = path.rpartition("/")
    if step_of_folder(name, parent.rpartition("/")[2], ()) is not None:
        return True
    return _BARE_NUMBER.fullmatch(name) is not None and f"{parent}{slash}#" in families


@functools.lru_cache(_REMEMBERED_NAMES)
def is_checkpoint_file(name: str) -> bool:
    if name.lower().endswith(_OTHER_SUFFIXES):
        return name.endswith(".json") and _SURE_WORD.match(name) is not None
    return bool(_SURE_WORD.search(name) or _LIKELY_WORD.search(name)) or step_in(name) is not None


def is_surely_checkpoint_file(name: str) -> bool:
    """Whether the name shows a training run, where `model.bin` may be a mere download."""
    if not is_checkpoint_file(name):
        return False
    has_sure_word = _SURE_WORD.search(name) is not None
    return has_sure_word or name.startswith(("last.", "latest.")) or step_in(name) is not None


def is_checkpoint_folder(name: str) -> bool:
    """Whether a folder without a step is named like a checkpoint, as `last/` and `final/` are."""
    return _FOLDER.fullmatch(name) is not None


def checkpoints_among(files: Collection[str]) -> dict[str, Checkpoint]:
    """For each file that is a checkpoint or is in one, that checkpoint. Paths are relative."""
    names_by_folder: dict[str, list[str]] = {}
    for path in files:
        folder, _, name = path.rpartition("/")
        names_by_folder.setdefault(folder, []).append(name)

    # A numbered folder that has no marker yet is known by those beside it.
    marked_families = {
        _checkpoint(folder, 0).family
        for folder, names in names_by_folder.items()
        if _BARE_NUMBER.fullmatch(folder.rpartition("/")[2]) and any(map(is_marker, names))
    }
    found = {}
    for folder, names in names_by_folder.items():
        whole_folder = _step_folder_around(folder, marked_families) or _plain_folder(folder, names)
        for name in names:
            path = f"{folder}/{name}" if folder else name
            if whole_folder:
                found[path] = whole_folder
            elif is_checkpoint_file(name):
                found[path] = _checkpoint(path, step_in(name))
    return found


def _step_folder_around(folder: str, marked_families: set[str]) -> Checkpoint | None:
    """The nearest step folder, or the outermost of the same step: checkpoint-9/global_step9."""
    found = None
    while folder:
        parent, _, name = folder.rpartition("/")
        step = None
        if is_step_folder(folder, marked_families):
            step = int(name) if name.isdecimal() else step_in(name)
        if step is not None and (found is None or found.step == step):
            found = _checkpoint(folder, step)
        folder = parent
    return found


def _plain_folder(folder: str, names: list[str]) -> Checkpoint | None:
    """The checkpoint that a folder without a step is, unless it holds a series of them."""
    if not folder:
        return None
    if any(map(is_marker, names)):
        return Checkpoint(folder, folder, None)
    if not is_checkpoint_folder(folder.rpartition("/")[2]):
        return None
    if any(step_in(name) is not None for name in names):
        return None
    return Checkpoint(folder, folder, None)


def _checkpoint(path: str, step: int | None) -> Checkpoint:
    if step is None:
        return Checkpoint(path, path, None)
    folder, slash, name = path.rpartition("/")
    return Checkpoint(path, folder + slash + _without_counts(name), step)


def _without_counts(name: str) -> str:
    if _BARE_NUMBER.fullmatch(name):
        return "#"
    for counter in _COUNTERS:
        name = counter.sub(lambda match: match[0].replace(match["number"], "#"), name)
    return _METRIC.sub("#", name)
