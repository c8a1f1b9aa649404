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
    unit: str
    config: str
    commands: list[str]


def _shipped(name: str) -> str:
    return resources.files("runstow.systemd").joinpath(name).read_text("utf-8")


def _unit_word(text: str, is_program: bool = False) -> str:
    """Quote for ExecStart, which expands `%` everywhere and `$` in arguments."""
    if is_program and re.search(r"""["'\\\x00-\x1f\x7f]""", text):
        raise InputError(f"systemd can't run {text}: its path has a quote or a backslash")
    safe = "".join(
        chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\x{b:02x}"
        for b in os.fsencode(text)
    )
    safe = safe.replace("%", "%%")
    return '"' + (safe if is_program else safe.replace("$", "$$")) + '"'


def _toml(text: str) -> str:
    if re.search("[\udc80-\udcff]", text):
        raise InputError(f"{text} is not UTF-8, which TOML needs; name a symlink to it")
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def install(folders: list[str], store: str | None, user: str | None, prefix: str = "") -> Installed:
    """With `user`, an instance of the system unit; else a user unit. `prefix` stands for /."""
    if user is None:
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        unit, settings = f"{home}/systemd/user/runstow.service", f"{home}/runstow/agent.toml"
        argument = _unit_word(settings)
        commands = ["systemctl --user daemon-reload", "systemctl --user enable --now runstow"]
        commands.append("loginctl enable-linger")
    else:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.@-]*", user) or not _exists(user):
            raise InputError(f"there is no user {user!r} that a unit can be named after")
        unit, settings = "/etc/systemd/system/runstow@.service", f"/etc/runstow/{user}.toml"
        argument = "/etc/runstow/%i.toml"
        commands = [
            "systemctl daemon-reload",
            f"systemctl enable --now {shell_word(f'runstow@{user}')}",
        ]
    unit, settings = prefix + unit, prefix + settings
    # -P keeps the working directory out of the module path.
    start = (
        f"ExecStart={_unit_word(sys.executable, True)} -P -m runstow.cli agent --config {argument}"
    )
    text = re.sub("(?m)^ExecStart=.*", lambda _: start, _shipped(os.path.basename(unit)))
    for path, content in ((settings, _configuration(settings, folders, store)), (unit, text)):
        disk.make_dirs(os.path.dirname(path), None if user is None else 0o755)
        mode = os.stat(path).st_mode & 0o777 if os.path.exists(path) else 0o644
        with disk.replacing(os.path.realpath(path), mode) as sink:
            sink.write(content.encode())
    return Installed(unit, settings, commands)


def _exists(user: str) -> bool:
    try:
        return bool(pwd.getpwnam(user))
    except KeyError:
        return False


def _configuration(path: str, folders: list[str], store: str | None) -> str:
    """An existing file keeps all that it has, and gains the new watches."""
    known: list[Watch] = []
    if os.path.exists(path):
        existing = config.load(path)
        if store and existing.store and os.path.realpath(existing.store) != store:
            raise InputError(f"{path} names the store {existing.store}; edit it there")
        known, store = existing.watches, None if existing.store else store
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
    else:
        text = _shipped("agent.toml")
    text = f"store = {_toml(store)}\n\n{text}" if store else text
    for watch in map(watches.parse, folders):
        watches.require_folder(watch.path)
        if (watch.name, watch.path) not in [(other.name, other.path) for other in known]:
            for other in known:
                watches.require_apart(watch, other)
            known.append(watch)
            text = f"{text.rstrip()}\n\n[[watch]]\n"
            text += f"name = {_toml(watch.name)}\npath = {_toml(watch.path)}\n"
    return text
