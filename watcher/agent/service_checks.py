"""Before a service is installed: whom it runs as, and whether that user can reach all it needs."""

import os
import pwd
import re
import sys
from collections.abc import Sequence

from runstow.store.errors import InputError
from runstow.store.system.paths import is_within
from runstow.store.system.text import shell_word, some_of
from runstow.watcher.agent import accounts, owners
from runstow.watcher.agent.accounts import Account
from runstow.watcher.agent.owners import Owned

_READ_ONLY_FOR_SYSTEM_UNIT = ("/usr", "/etc", "/boot", "/efi")


class SetupError(InputError):
    """The service would not work. `commands` are what to type instead."""

    def __init__(self, message: str, commands: Sequence[str] = ()) -> None:
        if commands:
            message += ": " + " and ".join(f"`{command}`" for command in commands)
        super().__init__(message)
        self.commands = commands


def as_root(*words: str) -> str:
    """A command for the person who is installing to type."""
    is_root_shell = os.geteuid() == 0 and "SUDO_USER" not in os.environ
    line = " ".join(map(shell_word, words))
    return line if is_root_shell else f"sudo {line}"


def _install_command(user: str, *arguments: str) -> str:
    return as_root("runstow", "service", "install", "--run-as", user, *arguments)


def account_named(user: str) -> Account:
    try:
        if re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.@-]*", user):
            return Account(pwd.getpwnam(user), is_system=True)
    except KeyError:
        pass
    raise InputError(f"there is no user {user!r} that a unit can be named after")


def owner_of_runs(folders: list[str]) -> Account:
    """The one user whose runs are in `folders`, or who is going to put some there."""
    owned = owners.owners_in(folders)
    names = {uid: accounts.name_of(uid) for uid in owned}
    users = {uid: name for uid, name in names.items() if uid and name}
    where = some_of(folders)
    if len(users) > 1:
        raise SetupError(
            f"{where} has runs of {some_of(list(users.values()))}, and an agent can repair only"
            " its own user's; install one for each, best on a folder that has all their runs",
            _commands_for(owned),
        )
    if users:
        return account_named(*users.values())
    if 0 in owned:
        return account_named("root")
    if owned:
        uid = min(owned)
        raise SetupError(
            f"the runs in {where} belong to uid {uid}, which needs a name first",
            [as_root("useradd", "--create-home", "--uid", str(uid), f"runs{uid}")],
        )
    return _future_owner(folders)


def _future_owner(folders: list[str]) -> Account:
    """For root's empty folders: whoever ran sudo."""
    account = account_named(os.environ.get("SUDO_USER") or accounts.name_of(os.geteuid()) or "")
    closed = [folder for folder in folders if not account.can_write(folder)]
    if closed:
        raise SetupError(
            f"{some_of(closed)} has no user's runs yet, and {account.name} can't write there;"
            " if jobs are to run as root, add --run-as root; else hand it over",
            [
                as_root("chown", f"{account.name}:", *closed),
                _install_command(account.name, *folders),
            ],
        )
    return account


def require_watches(account: Account, folders: list[str]) -> None:
    for folder in folders:
        _require_writable_mount(account, folder)
        if account.can_read(folder):
            continue
        owned = owners.owners_in([folder])
        if account.uid in owned or not owned:
            raise SetupError(
                f"{account.name} can't read {folder}; open the folders that this lists",
                [f"namei -l {shell_word(folder)}"],
            )
        raise SetupError(
            f"{account.name} can't read {folder}; run the agent as the owner of the runs",
            _commands_for(owned),
        )


def _commands_for(owned: Owned) -> list[str]:
    names = {uid: accounts.name_of(uid) for uid in owned}
    return [_install_command(name, *owned[uid]) for uid, name in names.items() if name]


def notes_on_watches(account: Account, folders: list[str]) -> list[str]:
    """What this agent will leave undone."""
    notes = []
    others = {uid: paths for uid, paths in owners.owners_in(folders).items() if uid != account.uid}
    for uid, paths in others.items():
        name = accounts.name_of(uid) or f"uid {uid}"
        note = f"{account.name}'s agent can't repair {name}'s runs in {some_of(paths)}"
        for command in _commands_for({uid: paths}):
            note += f"; for those, run `{command}`"
        notes.append(note)
    if account.is_system and account.uid == 0:
        notes.append(
            "root's agent has no capabilities: it can't repair other users' runs, and doesn't see"
            " root's ordinary jobs die, so their repairs wait; `runstow run` does see that"
        )
    return notes


def can_use_store(account: Account, store: str) -> bool:
    is_readable = account.can_read(store) or not os.path.exists(store)
    return is_readable and account.can_write(store)


def is_own_store(account: Account, store: str) -> bool:
    """Whether a store that the installer's environment names is meant for this user too."""
    if account.uid == os.geteuid():
        return True
    # Whoever comes first makes a store, and closes it to all others.
    is_theirs = os.stat(accounts.nearest_existing(store)).st_uid == account.uid
    return can_use_store(account, store) and (is_theirs or os.path.exists(store))


def require_store(account: Account, store: str, folders: list[str]) -> None:
    _require_writable_mount(account, store)
    for folder in folders:
        if is_within(folder, store):
            raise SetupError(f"{folder} is inside the store")
    if can_use_store(account, store):
        return
    problem = f"{account.name} can't write to the store {store}"
    if not account.is_system:
        raise SetupError(f"{problem}; name another with --store")
    own = f"/var/lib/runstow/{account.name}"
    raise SetupError(
        f"{problem}; give them one of their own, best on the runs' disk",
        [
            as_root("install", "-d", "-o", account.name, own),
            _install_command(account.name, "--store", own, *folders),
        ],
    )


def _require_writable_mount(account: Account, path: str) -> None:
    for top in _READ_ONLY_FOR_SYSTEM_UNIT:
        if account.is_system and is_within(path, top):
            raise SetupError(f"the system unit can't write in {top}, so {path} must be elsewhere")


def require_program(account: Account) -> None:
    if account.can_run_runstow():
        return
    raise SetupError(
        f"{account.name} can't run runstow with {sys.executable}; from a clone, install it where"
        " everyone can read it, with a Python outside any home, and use /opt/runstow/bin/runstow",
        [
            as_root("/usr/bin/python3", "-m", "venv", "/opt/runstow"),
            as_root("/opt/runstow/bin/pip", "install", "."),
        ],
    )
