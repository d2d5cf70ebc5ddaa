"""Content stays sealed and unchanged beyond whatever ends TLS."""

import time
from functools import partial

from partseal.crypto.packet import verify_packet
from partseal.model.errors import Refused
from partseal.probe import packets
from partseal.probe.dialects import new_canary
from partseal.probe.leaks import find_secret
from partseal.probe.outcomes import Failed, Inconclusive
from partseal.probe.results import Dimension, Probe
from partseal.probe.trial import Trial, require

# These probes do not test the reply's expiry, so any difference between the clocks is allowed.
_SKEW = 3600


async def _canary(trial: Trial) -> str:
    if await packets.base_path(trial) is None:
        raise Failed("the endpoint took the canary unsealed and offers no sealing, so whatever ends TLS can read it")
    sender, canary = await packets.sender(trial), new_canary()
    sent = await sender.packet(canary)
    request = sender.request(sent)
    answer = await sender.ask(request)
    for way, body in (("request", request.body), ("answer", answer.body)):
        if form := find_secret(canary.encode(), body):
            raise Failed(f"inside TLS, the {way} holds the canary {form}")
    require(sender.read(answer), "the control, a sound packet,")
    if (reply := packets.packet_in(answer)) is None:
        raise Failed("a sealed request was answered in plain A2A")
    try:
        verify_packet(sender.sealer, reply, peer=sender.hop.next, now=time.time(), skew=_SKEW)
    except Refused as error:
        raise Failed(f"the answer's signatures do not hold: {error.rule}") from None
    if (reply.manifest.answers, reply.manifest.sender) != (sent.manifest_id, sender.recipient):
        raise Failed("the answer is not the recipient's own to this request")
    if any(each.statement.label.sealed and not each.sealed for group in reply.envelopes.values() for each in group):
        raise Failed("a part of the answer is in the clear, though its label says that it is sealed")
    if dict(reply.manifest.receipts).get(0) not in ("readable", "sealed"):
        raise Inconclusive("the answer does not say that the canary's part was delivered")
    size = len(request.body) + len(answer.body)
    return f"{sender.recipient} signed for the canary, which is in none of the {size:,} bytes inside TLS"


async def _changed_part(trial: Trial) -> str:
    sender = await packets.sender(trial)
    request = sender.request(packets.with_changed_part(await sender.packet()))
    return await sender.expect_refusal("a sealed part with one bit changed", request)


async def _lowered_label(trial: Trial) -> str:
    sender = await packets.sender(trial)
    request = sender.request(await sender.packet(lowered=True))
    return await sender.expect_refusal("a confidential part, signed as public and left in the clear,", request)


async def _stripped_extension(trial: Trial) -> str:
    sender = await packets.sender(trial)
    request = sender.request(await sender.packet())
    request = request._replace(headers={"content-type": request.headers["content-type"]})
    return await sender.expect_refusal("a packet without its A2A-Extensions header", request)


_probe = partial(Probe, dimension=Dimension.END_TO_END)
_EDGE = "Let nothing but a partseal edge of this release reach the agent."

PROBES = (
    _probe(
        "end-to-end.canary",
        sends="an OPTIONS request, and a packet with a sealed canary",
        fix="Put a partseal edge (the gateway or the middleware) in front of the agent.",
        run=_canary,
    ),
    _probe("end-to-end.changed-part", sends="a packet with one bit of its part changed", fix=_EDGE, run=_changed_part),
    _probe(
        "end-to-end.lowered-label",
        sends="a packet whose confidential part is signed as public",
        fix="Check that the edge runs this policy. " + _EDGE,
        run=_lowered_label,
    ),
    _probe(
        "end-to-end.stripped-extension",
        sends="a packet without its A2A-Extensions header",
        fix=_EDGE,
        run=_stripped_extension,
    ),
)
