"""Check a part that was signed and not sealed, such as a frame of public video. It takes only the public roster."""

import os
from collections.abc import Mapping
from pathlib import Path

from partseal.crypto.envelope import attach
from partseal.crypto.verification import verify_envelope
from partseal.keys.home import Folder
from partseal.model.errors import Denied
from partseal.model.part import Json, Part


def verify_part(
    content: bytes,
    media_type: str | None,
    metadata: Mapping[str, Json] | None,
    filename: str | None = None,
    *,
    home: str | os.PathLike[str],
    name: str,
) -> str:
    """Return who signed a file part, as it was received, or raise Refused. The roster is that in the folder of `name`.

    A proof says nothing of a chunk's place in its stream, and holds even if its signer has been revoked since.
    """
    rest = {**(metadata or {})}
    ours = rest.pop("partseal", None)
    if not isinstance(ours, dict) or "proof" not in ours:
        raise Denied("signature.invalid", "the part has no proof in metadata.partseal")
    envelope = attach(ours["proof"], Part("raw", content, media_type, filename, rest or None))
    verify_envelope(Folder.find(Path(home), name).roster(), envelope, live=False)
    return envelope.statement.signer
