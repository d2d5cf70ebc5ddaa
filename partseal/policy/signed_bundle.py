"""Signed, versioned OPA bundles.

A bundle holds the compiled Rego, for OPA, and the policy as it was typed, for nodes: they need its principals and
filters too, and they compile it against their own release's library. The signature is OPA's: one ES256 JWT that lists
the hash of every file. Nothing is unpacked to disk.
"""

import gzip
import hashlib
import io
import json
import tarfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from joserfc import jws
from joserfc.errors import JoseError
from joserfc.jwk import ECKey

from partseal.model.errors import InputError
from partseal.policy.document import shown
from partseal.policy.language import Policy, parse_policy
from partseal.policy.source import read_bytes

FORMAT = 1
MAX_BUNDLE = 16 << 20
MAX_FILES = 512
MAX_VERSION = 2**53

_SOURCE = "source/policy.yaml"
_MANIFEST = ".manifest"
_SIGNATURES = ".signatures.json"


class Bundle(NamedTuple):
    """It exists only after its signature has been verified."""

    version: int
    policy: Policy
    contents: str  # a digest of the signed files


def new_key_pair() -> tuple[bytes, bytes]:
    """Return a private and a public key, as PEM."""
    key = ECKey.generate_key("P-256")
    return key.as_pem(private=True), key.as_pem(private=False)


def read_key(path: Path, *, private: bool) -> ECKey:
    pem, key = read_bytes(path), None
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_pem_private_key(pem, None) if private else serialization.load_pem_public_key(pem)
    if not isinstance(key, ec.EllipticCurvePrivateKey | ec.EllipticCurvePublicKey) or key.curve.name != "secp256r1":
        kind = "an unencrypted private" if private else "a public"
        raise InputError(f"{path}: expected {kind} P-256 key in PEM; `partseal policy keygen` makes a pair")
    return ECKey.import_key(pem)


def is_bundle(content: bytes) -> bool:
    return content.startswith(b"\x1f\x8b")


def write_bundle(policy: Policy, version: int, key: ECKey) -> bytes:
    if not 0 < version <= MAX_VERSION:
        raise InputError(f"a bundle's version is a whole number from 1 to {MAX_VERSION}")
    teams = {name: f"partseal/teams/{each.team}/{each.team}.rego" for name, each in policy.team_modules.items()}
    manifest = {
        "revision": str(version),
        "roots": ["partseal"],
        "rego_version": 1,
        "metadata": {"partseal": {"format": FORMAT, "version": version, "rego": teams}},
    }
    texts = {_MANIFEST: json.dumps(manifest), _SOURCE: policy.source.text, **policy.rego}
    files = {name: text.encode() for name, text in texts.items()}
    listed = [{"name": name, "hash": _hash(name, content), "algorithm": "SHA-256"} for name, content in files.items()]
    token = jws.serialize_compact({"alg": "ES256"}, json.dumps({"files": listed}), key, algorithms=["ES256"])
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in {_SIGNATURES: json.dumps({"signatures": [token]}).encode(), **files}.items():
            entry = tarfile.TarInfo(f"/{name}")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return gzip.compress(archive.getvalue(), mtime=0)


def read_bundle(content: bytes, name: str, key: ECKey) -> Bundle:
    """Return the bundle, or raise InputError for one that is broken, unsigned, changed or signed by another key."""
    files = _unpack(content, name)
    if _SIGNATURES not in files:
        raise InputError(f"{name}: the bundle is not signed")
    try:
        (token,) = json.loads(files.pop(_SIGNATURES))["signatures"]
        listed = json.loads(jws.deserialize_compact(token, key, algorithms=["ES256"]).payload)["files"]
        signed = {each["name"].lstrip("/"): each["hash"] for each in listed}
    except (JoseError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{name}: the bundle's signature does not hold under the bundle key") from None
    try:
        intact = signed == {each: _hash(each, files[each]) for each in files}
    except (ValueError, RecursionError):
        intact = False
    if not intact:
        raise InputError(f"{name}: the bundle's files are not the ones that were signed")
    about = _about(files, name)

    def read(path: str) -> tuple[bytes, str]:
        if (stored := about["rego"].get(path)) not in files:
            raise InputError(f'the bundle lacks "{shown(path)}"')
        return files[stored], f"{name}/{stored}"

    policy = parse_policy(files[_SOURCE], f"{name}/{_SOURCE}", read)
    return Bundle(about["version"], policy, hashlib.sha256(json.dumps(signed, sort_keys=True).encode()).hexdigest())


def _about(files: dict[str, bytes], name: str) -> Any:
    try:
        about = json.loads(files[_MANIFEST])["metadata"]["partseal"]
        if about["format"] != FORMAT:
            raise InputError(f"{name}: bundle format {shown(about['format'])} needs a later release of partseal")
        if type(about["version"]) is int and isinstance(about["rego"], dict) and _SOURCE in files:
            return about
    except (KeyError, TypeError):
        pass
    raise InputError(f"{name}: this bundle was not written by `partseal policy bundle`")


def _unpack(content: bytes, name: str) -> dict[str, bytes]:
    too_large = InputError(f"{name}: a bundle may hold at most {MAX_BUNDLE >> 20} MiB in {MAX_FILES} files")
    files: dict[str, bytes] = {}
    if len(content) > MAX_BUNDLE:
        raise too_large
    try:
        archive = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BUNDLE + 1)
        if len(archive) > MAX_BUNDLE:
            raise too_large
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
            for number, entry in enumerate(tar):
                if number == MAX_FILES or entry.size > MAX_BUNDLE:
                    raise too_large
                path = entry.name.lstrip("/")
                if path in files or entry.issparse() or not entry.isreg() or not (file := tar.extractfile(entry)):
                    raise InputError(f'{name}: "{shown(path)}" is in the bundle twice, or is not a plain file')
                files[path] = file.read()
    except (OSError, EOFError, ValueError, RecursionError, zlib.error, tarfile.TarError):
        raise InputError(f"{name}: the bundle is broken: it is not a whole .tar.gz file") from None
    return files


def _hash(name: str, content: bytes) -> str:
    if name.rpartition("/")[2] in (_MANIFEST, "data.json"):
        # OPA hashes these by value: keys in order, no spaces.
        content = json.dumps(json.loads(content), sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    return hashlib.sha256(content).hexdigest()
