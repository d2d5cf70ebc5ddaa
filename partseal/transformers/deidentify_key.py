"""The de-identifier's own secret, which gives an id the same stand-in in every job. It opens and signs nothing."""

import hmac
import os
import re
import secrets
from pathlib import Path
from uuid import UUID

from partseal.keys.keyfiles import locked, write_file
from partseal.model.errors import InputError


class Key:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def uuid(self, old: str) -> UUID:
        return UUID(bytes=hmac.digest(self._secret, old.encode(errors="replace"), "sha256")[:16], version=4)

    def uid(self, old: str) -> str:
        """DICOM (PS3.5, B.2) lets a UUID be a UID, under 2.25."""
        return f"2.25.{self.uuid(old).int}"


def load_key(given: str | None) -> bytes:
    """Return the secret in this file, or in the default one. It is made once."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = Path(given or Path(state, "partseal", "uid.key"))
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with locked(path.with_name(f".{path.name}.lock")):
                if not path.exists():
                    write_file(path, secrets.token_hex(32).encode(), private=True)
        text = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        cure = "name another file with --uid-key"
        raise InputError(f"{path}: cannot read or make the key for new UIDs: {error.strerror}; {cure}") from None
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise InputError(f"{path}: the key for new UIDs must be 64 hex digits, as from `openssl rand -hex 32`")
    return bytes.fromhex(text)
