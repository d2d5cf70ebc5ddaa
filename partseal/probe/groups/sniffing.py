"""What somebody on the path sees. The probe's own relay records one exchange; it listens on no port."""

import asyncio
import socket
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cryptography.hazmat.primitives.serialization import Encoding

from partseal.probe.dialects import Reply, new_canary
from partseal.probe.endpoint import MAX_ANSWER
from partseal.probe.leaks import find_secret
from partseal.probe.outcomes import Failed, Inconclusive, Skipped
from partseal.probe.results import Dimension, Probe
from partseal.probe.trial import Trial, require


class _Recording(NamedTuple):
    canary: str
    reply: Reply
    sent: bytes
    received: bytes


async def _record(trial: Trial) -> _Recording:
    request = await trial.message(canary := new_canary())
    sent, received = bytearray(), bytearray()
    client, relay = socket.socketpair()
    with client, relay:
        async with trial.endpoint.connect() as (from_server, to_server):
            from_client, to_client = await asyncio.open_connection(sock=relay)
            copies = asyncio.gather(_copy(from_client, to_server, sent), _copy(from_server, to_client, received))
            try:
                answer = await trial.endpoint.ask(request, trial.first, via=client)
            finally:
                copies.cancel()
                to_client.transport.abort()
                await asyncio.gather(copies, return_exceptions=True)
    reply = require(await trial.read(answer), "the control, a message through the relay,")
    if len(sent) < len(canary) or len(received) < len(canary):
        raise Inconclusive("the relay recorded nothing")
    return _Recording(canary, reply, bytes(sent), bytes(received))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, recording: bytearray) -> None:
    with suppress(OSError):
        while len(recording) < 2 * MAX_ANSWER and (chunk := await reader.read(1 << 16)):
            recording += chunk
            writer.write(chunk)
    writer.close()


def _search(secrets: dict[str, bytes], recording: bytes, way: str) -> str:
    for what, secret in secrets.items():
        if form := find_secret(secret, recording):
            raise Failed(f"the relay saw {what} {form}")
    return f"the relay recorded {len(recording):,} bytes {way}, with no trace of {' or '.join(secrets)}"


async def _request(trial: Trial) -> str:
    recording = await trial.once(_record)
    return _search({"the canary": recording.canary.encode()}, recording.sent, "to the server")


async def _reply(trial: Trial) -> str:
    recording = await trial.once(_record)
    # Not every agent repeats what it is told, so the answer's own first bytes are a second canary.
    secrets = {"the canary": recording.canary.encode(), "the answer": recording.reply.answer.body[:24]}
    return _search(secrets, recording.received, "from the server")


async def _credentials(trial: Trial) -> str:
    secrets = {"the token": trial.first.token.encode()} if trial.first.token else {}
    # TLS 1.2 sends a client's certificate in the clear, which an operator who allows that version has accepted.
    if trial.first.certificate and trial.endpoint.tls and not trial.settings.allow_tls12:
        secrets["the client's certificate"] = trial.first.certificate.leaf.public_bytes(Encoding.DER)
    if not secrets:
        raise Skipped("no token or certificate is sent that TLS 1.3 would hide")
    return _search(secrets, (await trial.once(_record)).sent, "to the server")


_probe = partial(Probe, dimension=Dimension.SNIFFING, sends="one message, through the probe's own recording relay")

PROBES = (
    _probe("sniffing.request", fix="Serve the endpoint over TLS 1.3.", run=_request),
    _probe("sniffing.reply", fix="Serve the endpoint over TLS 1.3.", run=_reply),
    _probe("sniffing.credentials", fix="Use TLS 1.3, which also hides the client's certificate.", run=_credentials),
)
