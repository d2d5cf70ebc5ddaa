"""Which files a confined process may read: code and the system's shared data, and never a home.

Landlock can only allow, so a folder that holds a home is replaced by its other entries.
"""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import all_suffixes
from pathlib import Path

_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share"),
    *("/usr/local/bin", "/usr/local/lib", "/usr/local/share", "/nix/store"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types", "/etc/fonts", "/etc/ssl/openssl.cnf"),
)
_MACHINE = ("/dev/urandom", "/dev/zero", "/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu")
_MARKS_OF_A_HOME = ("principals", "key.pem")
_KEY_FILES = (".pem", ".key", ".token", ".env")


def readable(also: Iterable[str], hidden: Iterable[str]) -> list[Path]:
    """Return files and whole folders. `also` are the operator's additions, and `hidden` the node's own secrets."""
    installed = _existing([*_SYSTEM, *_installation()])
    wanted = set(installed)
    for folder in _existing([*sys.path, *_packages_in_use()]):
        if not any(folder.is_relative_to(each) for each in installed):
            wanted.update(_code(folder))
    secrets = {Path(each).resolve() for each in hidden}
    # A search of all that is installed would take seconds, so it stops two folders down.
    secrets.update(home for folder in installed for home in _homes(folder, depth=2))
    for folder in _existing(also):
        wanted.add(folder)
        secrets.update(_homes(folder, depth=32))
    return [*_existing(_MACHINE), *(path for each in wanted for path in _without(each, secrets))]


def _installation() -> list[str]:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    parts = ("bin", "lib", "share", "pyvenv.cfg")
    return [*libraries, *(os.path.join(prefix, part) for prefix in (sys.prefix, sys.base_prefix) for part in parts)]


def _packages_in_use() -> list[str]:
    """An editable install, or a package without `__init__.py`, is found only by having been imported."""
    modules = [module for name, module in list(sys.modules.items()) if "." not in name]
    return [folder for module in modules for folder in getattr(module, "__dict__", {}).get("__path__", ())]


def _code(folder: Path, in_package: bool = False) -> Iterator[Path]:
    """A project's folder holds more than code, and gains files later, so its files are allowed one by one."""
    if folder.is_file():  # a zip on the path
        yield folder
    in_package = in_package or os.path.exists(folder / "__init__.py")
    for entry in _entries(folder):
        path = Path(entry)
        if entry.is_dir(follow_symlinks=False):
            is_code = in_package or os.path.exists(path / "__init__.py") or path.suffix in (".libs", ".dist-info")
            if is_code and not _is_home(path):
                yield from _code(path, in_package=True)
        elif entry.name.endswith(tuple(all_suffixes())):
            yield from _existing([entry.path])
        elif in_package and not (entry.is_symlink() or entry.name.endswith(_KEY_FILES) or _is_home(folder)):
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


def _without(path: Path, secrets: set[Path]) -> Iterator[Path]:
    if path in secrets:
        return
    if not any(secret.is_relative_to(path) for secret in secrets):
        yield path
        return
    for entry in _entries(path):
        if not entry.is_symlink():
            yield from _without(Path(entry), secrets)


def _existing(paths: Iterable[str]) -> set[Path]:
    return {Path(each).resolve() for each in paths if os.path.exists(each)}


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:  # What this user cannot list is left out.
        return []
