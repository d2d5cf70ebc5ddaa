"""How far a node's store had got, kept in a file outside it, so that an emptied or rolled-back store is noticed."""

import hashlib
import json
import os
from pathlib import Path
from threading import Lock

import structlog

from partseal.model.errors import InputError
from partseal.state.backend import VERSION

_log = structlog.get_logger()


class Watermark:
    """`position` is the store's generation and its latest batch, as this node last saw them."""

    def __init__(self, folder: Path | None, store: str) -> None:
        self._path = folder and folder / f"state-{hashlib.sha256(os.fsencode(store)).hexdigest()[:12]}.seen"
        self.position = self._saved = _read(self._path) if self._path else (None, 0)
        self._lock = Lock()
        self._warned = False

    def save(self) -> None:
        """Write the position if it has changed. Any thread may call this."""
        with self._lock:
            position = self.position
            if self._path is None or position == self._saved:
                return
            draft = self._path.with_suffix(f".{os.getpid()}-{id(self)}")
            try:
                with draft.open("w") as file:
                    json.dump({"version": VERSION, "generation": position[0], "batch": position[1]}, file)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self._path)
                self._saved = position
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    _log.warning(
                        "a store that is emptied while this node is down will go unnoticed",
                        path=str(self._path),
                        cause=error.strerror,
                    )


def _read(path: Path) -> tuple[int | None, int]:
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] != VERSION:
            raise InputError(f"{path}: this file's version is not {VERSION}; it needs a newer partseal")
        return int(fields["generation"]), int(fields.get("batch", 0))
    except (FileNotFoundError, NotADirectoryError):
        return None, 0
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path}: this file is unreadable; remove it if the state store has lost nothing") from None
