"""A real PostgreSQL server for tests: `with postgres_server() as server: url = server.new_database()`."""

import os
import secrets
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.support.programs import free_port, program

NOBODY = 65534


class Postgres:
    def __init__(self, folder):
        self.port, self.password = free_port(), secrets.token_hex(12)
        self._folder, self._process = folder, None
        (folder / "password").write_text(self.password)
        self._prefix, self._options = _not_as_root(folder)
        words = ["-D", "data", "-U", "partseal", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8"]
        assert self._run("initdb", *words, "--no-sync", "--no-locale").wait() == 0, self._output()

    @property
    def pid(self):
        return self._process.pid

    def url(self, database="postgres"):
        return f"postgresql://partseal:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self, encoding="UTF8"):
        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'")
        return self.url(name)

    def start(self):
        words = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-c", "shared_buffers=32MB"]
        self._process = self._run("postgres", *words)
        deadline = time.monotonic() + 90
        while True:
            try:
                return psycopg.connect(self.url()).close()
            except psycopg.OperationalError:
                assert self._process.poll() is None and time.monotonic() < deadline, self._output()
                time.sleep(0.05)

    def stop(self):
        """Stop at once, as a crash would. `start` then recovers whatever was committed."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    def _run(self, name, *words):
        with (self._folder / "output").open("ab") as output:
            command = [*self._prefix, program(name), *words]
            return subprocess.Popen(command, cwd=self._folder, stdout=output, stderr=output, **self._options)

    def _output(self):
        return (self._folder / "output").read_text()


@contextmanager
def postgres_server():
    # Not under pytest's own folder, which no other user may enter.
    with tempfile.TemporaryDirectory(prefix="partseal-postgres-") as folder:
        server = Postgres(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()


def _not_as_root(folder):
    """PostgreSQL refuses to run as root. Return the command prefix and the Popen options for another user."""
    if os.geteuid():
        return [], {}
    if all(parent.stat().st_mode & 1 for parent in (*Path(program("postgres")).resolve().parents, *folder.parents)):
        for path in (folder, *folder.iterdir()):
            os.chown(path, NOBODY, NOBODY)
        return [], {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    # The programs lie where only root can reach them, so the other user is one of a user namespace.
    return [program("unshare"), f"--map-user={NOBODY}", f"--map-group={NOBODY}"], {}
