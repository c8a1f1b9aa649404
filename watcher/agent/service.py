"""Installing and removing a systemd unit and a configuration for the command as it is installed."""

import itertools
import json
import os
import pwd
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from typing import NamedTuple

from runstow.store.errors import InputError, NotFoundError, RunstowError
from runstow.store.repository import Repository
from runstow.store.system import disk
from runstow.store.system.text import shell_word
from runstow.watcher import watches
from runstow.watcher.agent import accounts, config
from runstow.watcher.agent import service_checks as checks
from runstow.watcher.agent.accounts import Account
from runstow.watcher.agent.service_checks import SetupError, as_root
from runstow.watcher.settings import Config, Watch

_SYSTEM_CONFIGS = "/etc/runstow"


class Request(NamedTuple):
    """Which service is meant. `prefix` is a folder that stands for /."""

    is_system: bool
    user: str | None = None  # of the system unit, if it was named
    prefix: str = ""


class Done(NamedTuple):
    """What was done, what the user should know, and the commands that are left to type."""

    actions: list[str]
    notes: list[str]
    commands: list[str]


class _Service:
    """One user's agent, and where its files are."""

    def __init__(self, account: Account, prefix: str) -> None:
        self.account = account
        if account.is_system:
            units = f"{prefix}/etc/systemd/system"
            self.name = f"runstow@{account.name}"
            self.unit = f"{units}/runstow@.service"
            self.link = f"{units}/multi-user.target.wants/{self.name}.service"
            self.config = f"{prefix}{_SYSTEM_CONFIGS}/{account.name}.toml"
            self.config_argument = f"{_SYSTEM_CONFIGS}/%i.toml"
        else:
            top = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
            self.name = "runstow"
            self.unit = f"{prefix}{top}/systemd/user/runstow.service"
            self.link = f"{prefix}{top}/systemd/user/default.target.wants/runstow.service"
            self.config = f"{prefix}{top}/runstow/agent.toml"
            self.config_argument = _argument(f"{top}/runstow/agent.toml")
        self.default_store = f"{account.home}/.local/share/runstow"

    def systemctl(self, *words: str) -> str:
        if self.account.is_system:
            return as_root("systemctl", *words)
        return " ".join(["systemctl", "--user", *words])

    def load(self) -> Config:
        """Its configuration as the agent reads it, or an empty one."""
        if not os.path.exists(self.config):
            return Config()
        with _home_being(self.account.home):
            return config.load(self.config)

    def unit_text(self) -> str:
        options = " ".join(accounts.PROGRAM[1:])
        start = f"ExecStart={_program(sys.executable)} {options} agent"
        start += f" --config {self.config_argument}"
        return re.sub("(?m)^ExecStart=.*", lambda _: start, _shipped(os.path.basename(self.unit)))


@contextmanager
def _home_being(home: str) -> Iterator[None]:
    """Have `~` stand for the agent's home, and not for the installer's."""
    own = os.path.expanduser("~")
    os.environ["HOME"] = home
    try:
        yield
    finally:
        os.environ["HOME"] = own


def _own_account() -> Account:
    try:
        account = Account(pwd.getpwuid(os.geteuid()), is_system=False)
    except KeyError:
        raise InputError(f"uid {os.geteuid()} has no name, and so no systemd of its own") from None
    account.home = os.path.expanduser("~")
    return account


def _require_root(request: Request, verb: str) -> None:
    if request.is_system and not request.prefix and os.geteuid() != 0:
        raise SetupError(f"only root can {verb} the system unit; run this command with sudo")


def install(request: Request, folders: list[str], store: str | None, *, is_named: bool) -> Done:
    """Write a unit and a configuration, unless the agent could not work.

    `store` is the installer's, if that is not the default one. Unless it `is_named` on the command
    line, another user's agent gets it only if it is that user's too.
    """
    _require_root(request, "install")
    new = [watches.parse(folder) for folder in folders]
    paths = [watch.path for watch in new]
    for path in paths:
        watches.require_folder(path)
    if not request.is_system:
        account = _own_account()
    elif request.user:
        account = checks.account_named(request.user)
    else:
        account = checks.owner_of_runs(paths)
    service = _Service(account, request.prefix)
    existing = service.load()

    notes = checks.notes_on_watches(account, paths)
    if store and not is_named and not checks.is_own_store(account, store):
        notes.append(f"the store {store} is not {account.name}'s, so their agent doesn't use it")
        store = None
    text = _configuration(service.config, existing, new, store)
    store = os.path.realpath(existing.store or store or service.default_store)
    if not os.path.exists(service.config) and os.path.isdir(store):
        notes.append(
            f"the agent will pack older entries, after which runstow 0.1 can't open {store};"
            f" if that is still in use, set pack = false in {service.config}"
        )
    checks.require_watches(account, paths)
    checks.require_store(account, store, paths)
    try:
        checks.require_program(account)
    except SetupError as error:
        if not request.prefix:  # An image may get its program later.
            raise
        notes.append(str(error))

    commands = _commands_to_start(service)
    unit_text = service.unit_text()
    folder_mode = 0o755 if request.is_system else None
    _write(service.config, text, folder_mode)
    _write(service.unit, unit_text, folder_mode)
    status = "runstow status"
    if store != os.path.realpath(service.default_store):
        status += f" --store {shell_word(store)}"
    actions = [f"wrote {service.unit}", f"wrote {service.config}"]
    actions.append(f"The agent runs as {account.name}, with the store {store}.")
    actions.append(f"As {account.name}, `{status}` shows how it is doing.")
    return Done(actions, notes, commands)


def _commands_to_start(service: _Service) -> list[str]:
    commands = [service.systemctl("daemon-reload")]
    if os.path.lexists(service.link):
        commands.append(service.systemctl("restart", service.name))
    else:
        commands.append(service.systemctl("enable", "--now", service.name))
    if not service.account.is_system:
        commands.append("loginctl enable-linger")
    return commands


def uninstall(request: Request) -> Done:
    """Disable the service and remove its unit. The configuration is only renamed."""
    _require_root(request, "uninstall")
    account = _installed_account(request) if request.is_system else _own_account()
    service = _Service(account, request.prefix)
    has_config = os.path.lexists(service.config)
    has_own_unit = not request.is_system and os.path.lexists(service.unit)
    if not (has_config or has_own_unit or os.path.lexists(service.link)):
        raise NotFoundError(f"{service.name} is not installed: there is no {service.config}")
    try:
        store = service.load().store or service.default_store
        left = [f"left the store {store}, and all runs"]
    except (OSError, RunstowError):
        left = ["left the store, and all runs"]

    actions = _remove(service.link)
    if has_config:
        actions.append(f"renamed {service.config} to {_rename_aside(service.config)}")
    others = _installed_users(request.prefix) if request.is_system else []
    if others:
        left.append(f"left {service.unit}, for {', '.join(others)}")
    else:
        actions += _remove(service.unit)
    credentials = service.config.removesuffix(".toml") + ".env"
    drop_ins = f"{os.path.dirname(service.unit)}/{service.name}.service.d"
    left += [f"left {path}" for path in (credentials, drop_ins) if os.path.lexists(path)]
    commands = [service.systemctl("stop", service.name), service.systemctl("daemon-reload")]
    return Done(actions + left, [], commands)


def require_store_for_status(repository: Repository, prefix: str = "") -> None:
    """Whoever installed an agent with sudo has no store; tell them how to see the agent's."""
    if repository.exists() or not os.access(prefix + _SYSTEM_CONFIGS, os.R_OK):
        return
    commands = []
    for user in _installed_users(prefix):
        with suppress(OSError, RunstowError):
            service = _Service(checks.account_named(user), prefix)
            store = service.load().store or service.default_store
            if os.path.realpath(store) == repository.path:
                return
            words = ["runstow", "status", "--store", store]
            if service.account.uid != os.geteuid():
                words = ["sudo", "-u", user, *words]
            commands.append(" ".join(map(shell_word, words)))
    if commands:
        raise SetupError(f"no store at {repository.path}; to see an agent's, run", commands)


def _installed_users(prefix: str) -> list[str]:
    names = sorted(disk.list_names(prefix + _SYSTEM_CONFIGS))
    return [name.removesuffix(".toml") for name in names if name.endswith(".toml")]


def _installed_account(request: Request) -> Account:
    users = [request.user] if request.user else _installed_users(request.prefix)
    if not users:
        raise NotFoundError("no agent is installed as a system unit; for a user unit, add --user")
    if len(users) > 1:
        commands = [as_root("runstow", "service", "uninstall", "--run-as", user) for user in users]
        raise SetupError("several users have an agent; say whose to remove", commands)
    (user,) = users
    if user in _installed_users(request.prefix):
        with suppress(InputError):
            return checks.account_named(user)
        # The user may have been deleted since.
        return Account(pwd.struct_passwd((user, "", -1, -1, "", f"~{user}", "")), is_system=True)
    return checks.account_named(user)


def _remove(path: str) -> list[str]:
    if not os.path.lexists(path):
        return []
    os.unlink(path)
    return [f"removed {path}"]


def _rename_aside(path: str) -> str:
    numbered = (f"{path}.old{number}" for number in itertools.count(2))
    names = itertools.chain([f"{path}.old"], numbered)
    free = next(name for name in names if not os.path.lexists(name))
    os.rename(path, free)
    return free


def _shipped(name: str) -> str:
    return resources.files("runstow.systemd").joinpath(name).read_text("utf-8")


def _write(path: str, text: str, folder_mode: int | None) -> None:
    """A file that exists keeps its mode, and a symlink its target."""
    disk.make_dirs(os.path.dirname(path), folder_mode)
    mode = os.stat(path).st_mode & 0o777 if os.path.exists(path) else 0o644
    with disk.replacing(os.path.realpath(path), mode) as sink:
        sink.write(text.encode())


def _program(path: str) -> str:
    """Quote the first word of ExecStart."""
    if re.search(r"""["'\\\x00-\x1f\x7f]""", path):
        raise InputError(f"systemd can't run {path}: its path has a quote or a backslash")
    return _quoted(path)


def _argument(text: str) -> str:
    """Quote a later word of ExecStart, in which systemd also expands `$`."""
    return _quoted(text).replace("$", "$$")


def _quoted(text: str) -> str:
    escaped = ""
    for byte in os.fsencode(text):
        if 32 <= byte < 127 and chr(byte) not in '"\\':
            escaped += chr(byte)
        else:
            escaped += f"\\x{byte:02x}"
    return '"' + escaped.replace("%", "%%") + '"'


def _toml_string(text: str) -> str:
    if re.search("[\udc80-\udcff]", text):
        raise InputError(f"{text} is not UTF-8, which TOML needs; name a symlink to it")
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _configuration(path: str, existing: Config, new: list[Watch], store: str | None) -> str:
    """The text of the configuration. An existing file keeps all it has, and gains the watches."""
    known = list(existing.watches)
    named_store = existing.store
    if os.path.exists(path):
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
    else:
        text = _shipped("agent.toml")
    if store and named_store and os.path.realpath(named_store) != store:
        raise InputError(f"{path} names the store {named_store}; edit it there")
    if store and not named_store:
        text = f"store = {_toml_string(store)}\n\n{text}"
    for watch in new:
        if any(watches.is_same(watch, other) for other in known):
            continue
        for other in known:
            watches.require_apart(watch, other)
        known.append(watch)
        text = f"{text.rstrip()}\n\n[[watch]]\n"
        text += f"name = {_toml_string(watch.name)}\npath = {_toml_string(watch.path)}\n"
    return text
