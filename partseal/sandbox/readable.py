"""Which files a confined process may read: code and the system's shared data, and never a home.

Landlock can only allow, so a folder that holds a home is replaced by its other entries.
"""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import all_suffixes
from pathlib import Path

_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share"),
    *("/usr/local/bin", "/usr/local/lib", "/usr/local/share", "/nix/store"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types", "/etc/fonts", "/etc/ssl/openssl.cnf"),
)
_MACHINE = ("/dev/urandom", "/dev/zero", "/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu")
_MARKS_OF_A_HOME = ("roster.cbor", "key.pem")
_MODULES = tuple(all_suffixes())
_KEY_FILES = (".pem", ".key", ".token", ".env")


def readable(also: Sequence[str], hidden: Iterable[str]) -> list[Path]:
    """Return files and whole folders. `also` are the operator's additions, and `hidden` the node's own secrets."""
    installed = _existing([*_SYSTEM, *_installation()])
    secrets = {Path(each).resolve() for each in hidden}
    # A search of all that is installed would take seconds, so it stops two folders down.
    secrets.update(home for folder in installed for home in _homes(folder, depth=2))
    secrets.update(home for folder in _existing(also) for home in _homes(folder, depth=32))
    wanted = installed | _existing([*_MACHINE, *also])
    for folder in _existing(_import_folders()):
        if installed.isdisjoint((folder, *folder.parents)):
            wanted.update(_code(folder, secrets))
    holders = {folder for secret in secrets for folder in secret.parents}
    return [path for each in wanted for path in _without(each, secrets, holders)]


def lies_among_code(path: str) -> bool:
    return any(Path(path).is_relative_to(each) for each in _existing([*_SYSTEM, *_installation(), *_import_folders()]))


def _installation() -> list[str]:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    parts = ("bin", "lib", "share", "pyvenv.cfg")
    return [*libraries, *(os.path.join(prefix, part) for prefix in (sys.prefix, sys.base_prefix) for part in parts)]


def _import_folders() -> list[str]:
    """An editable install, or a package without `__init__.py`, is found only by having been imported."""
    folders = [each or "." for each in sys.path]
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if "." not in name or not names.get("__file__"):
            folders += names.get("__path__", ())
    return folders


def _code(folder: Path, secrets: set[Path], in_package: bool = False) -> Iterator[Path]:
    """A project's folder holds more than code, and gains files later, so its files are allowed one by one."""
    if folder.is_file():  # a zip on the path
        yield folder
    has_data = (in_package or os.path.exists(folder / "__init__.py")) and not _is_home(folder)
    for entry in _entries(folder):
        path = folder / entry.name
        if entry.is_dir(follow_symlinks=False):
            is_code = has_data or os.path.exists(path / "__init__.py") or path.suffix in (".libs", ".dist-info")
            if is_code and path not in secrets and not _is_home(path):
                yield from _code(path, secrets, in_package=True)
        elif entry.name.endswith(_MODULES):
            # A link is followed, and Landlock would allow all that lies under a folder.
            yield from [path] if entry.is_file() else ()
        elif has_data and not (entry.is_symlink() or entry.name.endswith(_KEY_FILES)):
            yield path


def _homes(folder: Path, depth: int) -> Iterator[Path]:
    if _is_home(folder):
        yield folder
    elif depth:
        for entry in _entries(folder):
            if entry.is_dir(follow_symlinks=False):
                yield from _homes(Path(entry), depth - 1)


def _is_home(folder: Path) -> bool:
    return any(os.access(f"{folder}/{mark}", os.F_OK) for mark in _MARKS_OF_A_HOME)


def _without(path: Path, secrets: set[Path], holders: set[Path]) -> Iterator[Path]:
    if path in secrets:
        return
    if path not in holders:
        yield path
        return
    for entry in _entries(path):
        if not entry.is_symlink():
            yield from _without(path / entry.name, secrets, holders)


def _existing(paths: Iterable[str]) -> set[Path]:
    return {Path(each).resolve() for each in paths if os.path.exists(each)}


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:  # What this user cannot list is left out.
        return []
