"""Writing a systemd unit and a configuration for the command as it is installed."""

import json
import os
import pwd
import re
import sys
from importlib import resources
from typing import NamedTuple

from runstow.store.errors import InputError
from runstow.store.system import disk
from runstow.store.system.text import shell_word
from runstow.watcher import watches
from runstow.watcher.agent import config
from runstow.watcher.settings import Watch


class Installed(NamedTuple):
    """The files that were written, and the commands that start the agent."""

    unit: str
    config: str
    commands: list[str]


def install(folders: list[str], store: str | None, user: str | None, prefix: str = "") -> Installed:
    """Write an instance of the system unit for `user`, or without one, a user unit.

    `prefix` is a folder that stands for /.
    """
    if user is None:
        places = _places_of_user_unit()
        config_argument = _argument(places.config)
        folder_mode = None
    else:
        places = _places_of_system_unit(user)
        config_argument = "/etc/runstow/%i.toml"
        folder_mode = 0o755
    installed = Installed(prefix + places.unit, prefix + places.config, places.commands)
    # -P keeps the working directory out of the module path.
    start = f"ExecStart={_program(sys.executable)} -P -m runstow.cli agent"
    start += f" --config {config_argument}"
    unit = re.sub("(?m)^ExecStart=.*", lambda _: start, _shipped(os.path.basename(places.unit)))
    _write(installed.config, _configuration(installed.config, folders, store), folder_mode)
    _write(installed.unit, unit, folder_mode)
    return installed


def _places_of_user_unit() -> Installed:
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    commands = [
        "systemctl --user daemon-reload",
        "systemctl --user enable --now runstow",
        "loginctl enable-linger",
    ]
    return Installed(f"{home}/systemd/user/runstow.service", f"{home}/runstow/agent.toml", commands)


def _places_of_system_unit(user: str) -> Installed:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.@-]*", user) or not _is_user(user):
        raise InputError(f"there is no user {user!r} that a unit can be named after")
    instance = shell_word(f"runstow@{user}")
    commands = ["systemctl daemon-reload", f"systemctl enable --now {instance}"]
    return Installed("/etc/systemd/system/runstow@.service", f"/etc/runstow/{user}.toml", commands)


def _is_user(name: str) -> bool:
    try:
        pwd.getpwnam(name)
    except KeyError:
        return False
    return True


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


def _configuration(path: str, folders: list[str], store: str | None) -> str:
    """The text of the configuration. An existing file keeps all it has, and gains the watches."""
    known: list[Watch] = []
    named_store = None
    if os.path.exists(path):
        existing = config.load(path)
        known = existing.watches
        named_store = existing.store
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
    else:
        text = _shipped("agent.toml")
    if store and named_store and os.path.realpath(named_store) != store:
        raise InputError(f"{path} names the store {named_store}; edit it there")
    if store and not named_store:
        text = f"store = {_toml_string(store)}\n\n{text}"
    for watch in map(watches.parse, folders):
        watches.require_folder(watch.path)
        if any(watches.is_same(watch, other) for other in known):
            continue
        for other in known:
            watches.require_apart(watch, other)
        known.append(watch)
        text = f"{text.rstrip()}\n\n[[watch]]\n"
        text += f"name = {_toml_string(watch.name)}\npath = {_toml_string(watch.path)}\n"
    return text
