"""The log's and the verifier's side of C2SP tlog-witness. A witness that is slow or down never holds up traffic."""

import threading
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from urllib.parse import urlsplit

import structlog
from yarl import URL

from partseal.audit.backends import open_store
from partseal.audit.checkpoints import MAX_NOTE, Checkpoint
from partseal.audit.merkle import consistency_proof
from partseal.audit.store import Store
from partseal.audit.tree import Tree
from partseal.model.errors import BadUpstream, Denied, InputError, PartsealError
from partseal.settings.egress import http_client

_TIMEOUT = 5.0

_logger = structlog.get_logger()


class Cosigning:
    """Offers a log's latest checkpoint to each witness, from a thread per witness, and keeps the cosignatures."""

    def __init__(self, location: str | Path, node: str, witnesses: Sequence[str]) -> None:
        self._location, self._node = location, node
        self._pending = {witness_url(url): threading.Event() for url in witnesses}
        for url in self._pending:
            http_client(url, _TIMEOUT).close()  # an unusable proxy setting stops the start
        self._closing = False
        self._threads: list[threading.Thread] = []

    def offer(self) -> None:
        if not self._threads:
            self._threads = [threading.Thread(target=self._serve, args=(url,), daemon=True) for url in self._pending]
            for thread in self._threads:
                thread.start()
        for pending in self._pending.values():
            pending.set()

    def close(self, timeout: float) -> None:
        self._closing = True
        for pending in self._pending.values():
            pending.set()
        for thread in self._threads:
            thread.join(timeout)

    def _serve(self, url: str) -> None:
        size, last_error, last = 0, "", False
        while not last:
            self._pending[url].wait()
            self._pending[url].clear()
            last = self._closing
            try:
                with open_store(self._location, self._node, write=True) as store:
                    size, last_error = cosign(store, url, size), ""
            except PartsealError as error:
                if str(error) != last_error:
                    last_error = str(error)
                    with suppress(OSError, ValueError):
                        _logger.error("checkpoint not cosigned", node=self._node, witness=url, cause=last_error)


def cosign(store: Store, url: str, old: int = 0) -> int:
    """Have the latest checkpoint cosigned by a witness that is thought to know `old` entries. Return its size."""
    tree = Tree(store)
    for _ in range(3):  # another worker may get there first
        if (latest := tree.latest()) is None or old > latest.size:
            raise Denied("audit.rolled-back", f"the witness has seen {old} entries, more than the log has signed")
        checkpoint = latest
        proof = b"".join(b64encode(each) + b"\n" for each in consistency_proof(tree.subtree, old, checkpoint.size))
        status, answer = _request(url, "add-checkpoint", b"old %d\n%b\n%b" % (old, proof, checkpoint.to_bytes()))
        if status != 409 or not answer.strip().isdigit() or len(answer) > 19:
            break
        old = int(answer)
    if status != 200:
        raise BadUpstream("witness.refused", f"the witness answered {status}")
    sql = "INSERT INTO cosigned VALUES (?, ?) ON CONFLICT (witness) DO UPDATE SET note = excluded.note"
    store.run(sql, url, Checkpoint.parse(checkpoint.to_bytes() + answer).to_bytes())
    return checkpoint.size


def last_witnessed(url: str, origin: str) -> Checkpoint | None:
    """Return the last checkpoint that a witness cosigned for a log, not yet verified."""
    status, answer = _request(url, f"{sha256(origin.encode()).hexdigest()}/checkpoint")
    if status not in (200, 404):
        raise BadUpstream("witness.refused", f"the witness {url} answered {status}")
    return Checkpoint.parse(answer) if status == 200 else None


def witness_url(text: str) -> str:
    with suppress(ValueError):
        url = urlsplit(text.strip())
        if (
            url.scheme in ("http", "https")
            and url.hostname
            and url.port != 0
            and "@" not in url.netloc
            and URL(url.geturl()).host
        ):
            return url.geturl().rstrip("/")
    raise InputError("a witness is an http:// or https:// URL, without a user or password")


def _request(url: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    import httpx

    method, headers = "POST" if body else "GET", {"accept-encoding": "gzip"}
    try:
        with (
            http_client(url, _TIMEOUT) as client,
            client.stream(method, f"{url}/{path}", content=body, headers=headers) as reply,
        ):
            # One round of gzip grows a chunk by at most a thousand times. Other encodings have no such bound.
            if reply.headers.get("content-encoding", "identity").lower() not in ("identity", "gzip"):
                raise BadUpstream("witness.refused", "the witness's answer has a content encoding other than gzip")
            answer = b""
            for chunk in reply.iter_bytes():
                if len(answer := answer + chunk) > MAX_NOTE:
                    raise BadUpstream("witness.refused", "the witness's answer is too long")
            return reply.status_code, answer
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BadUpstream("witness.unreachable", f"{urlsplit(url).netloc}: {type(error).__name__}") from None
