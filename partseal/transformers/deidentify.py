"""The `deidentify` operation. It misses some identifiers, so its output is never anonymous."""

import sys
from collections.abc import Callable

from partseal.content import ocr, phi
from partseal.content.sniffing import DICOM, sniff
from partseal.model.errors import Denied, InputError, Malformed
from partseal.transformers import deidentify_text, dicom
from partseal.transformers.deidentify_key import Key


def deidentify(data: bytes, key: bytes) -> bytes | str:
    if DICOM in sniff(data):
        return dicom.deidentify(data, Key(key))
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise Malformed("transform.input", "this is neither DICOM, nor text in UTF-8 or its stated charset")
    if _PHI_LACKS:
        raise Denied("transform.not-installed", _PHI_LACKS)
    return deidentify_text.deidentify(text, Key(key))


def _lacks(load: Callable[[], object], needing: str) -> str:
    """Load a model before the sandbox closes. Without it, the operation still takes the inputs that need none."""
    try:
        load()
    except InputError as error:
        # Callers never see an error's text, so the operator is told here.
        print(f"deidentify refuses {needing}: {error}", file=sys.stderr)
        return str(error)
    return ""


_PHI_LACKS = _lacks(phi.load, "text")
_lacks(ocr.load, "DICOM files that have pixels")
