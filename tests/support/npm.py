"""Install the packages that a folder's lock file names."""

import fcntl
import subprocess

from tests.support.programs import missing, program


def node_with(folder):
    """Return the path of `node`, once the folder's packages are installed."""
    found, lock = program("node"), (folder / "package-lock.json").read_bytes()
    stamp = folder / "node_modules" / "installed-from.json"
    with (folder / "package.json").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # another test process may be installing
        if not stamp.exists() or stamp.read_bytes() != lock:
            command = [program("npm"), "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--fetch-retries=0"]
            try:
                subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=200)
            except subprocess.SubprocessError:
                missing(f"the packages of {folder}, and `npm ci` failed there")
            stamp.write_bytes(lock)
    return found
