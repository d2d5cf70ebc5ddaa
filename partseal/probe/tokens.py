"""The rule for judging a faulty token or proof, which the replay and hijack groups share."""

from dataclasses import replace

from partseal.probe.credentials import Identity
from partseal.probe.dialects import MARK, Reply
from partseal.probe.outcomes import Skipped
from partseal.probe.trial import Trial, judge


def own_token(trial: Trial) -> str:
    if trial.first.token is None:
        raise Skipped("needs an access token (--token)")
    return trial.first.token


def need_proofs(trial: Trial) -> None:
    if trial.first.token is None or trial.first.dpop_key is None:
        raise Skipped("needs a DPoP-bound token and its key (--token and --dpop-key)")


async def judge_token(trial: Trial, what: str, reply: Reply, presenter: Identity) -> str:
    """Like `judge`, but a caller who was let in on its certificate alone shows nothing about tokens."""
    if reply.accepted and presenter.certificate:
        without, junk = replace(presenter, token=None), replace(presenter, token=MARK + "junk")
        if (await trial.send(without)).accepted and (await trial.send(junk)).accepted:
            raise Skipped("the endpoint takes no notice of the token of a caller with a certificate")
    return judge(what, reply)
