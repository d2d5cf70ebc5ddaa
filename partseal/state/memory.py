"""The generation of its store that a node saw last, kept outside that store so that it outlives an emptying."""

import hashlib
import json
import os
from pathlib import Path

import structlog

from partseal.model.errors import InputError
from partseal.state.backend import VERSION

_log = structlog.get_logger()


class Memory:
    def __init__(self, folder: Path | None, store: str) -> None:
        self._path = folder and folder / f"state-{hashlib.sha256(os.fsencode(store)).hexdigest()[:12]}.seen"
        self.generation = _read(self._path) if self._path else None

    def keep(self, generation: int) -> None:
        self.generation = generation
        if self._path is None:
            return
        draft = self._path.with_suffix(f".{os.getpid()}")
        try:
            with draft.open("w") as file:
                json.dump({"version": VERSION, "generation": generation}, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            _log.warning(
                "a store that is emptied while this node is down will go unnoticed",
                path=str(self._path),
                cause=error.strerror,
            )


def _read(path: Path) -> int | None:
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] != VERSION:
            raise InputError(f"{path}: this file's version is not {VERSION}; it needs a newer partseal")
        return int(fields["generation"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path}: this file is unreadable; remove it if the state store has lost nothing") from None
