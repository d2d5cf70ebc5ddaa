"""Get a node ready to parse files that cannot be trusted: its sandbox, and its face detector."""

from partseal import sandbox
from partseal.content import faces
from partseal.model.errors import MissingExtra
from partseal.policy.language import Policy
from partseal.settings.config import Config


def prepare(config: Config, policy: Policy) -> faces.Detector | None:
    """Raise InputError if the policy has files parsed and no sandbox can be had. Return the detector, if any."""
    keys = (config.identity.key, config.upstream_key_file, *(each.key_file for each in config.services.values()))
    sandbox.hide(config.home, *keys)
    if config.unsafe_no_sandbox or _parses_files(policy):
        sandbox.require(
            "a policy with `regions`, a `filter`, `detects` or `picture-metadata`", unsafe=config.unsafe_no_sandbox
        )
    try:
        return None if config.detect_faces is False else faces.detector(config.face_model)
    except MissingExtra:
        if config.detect_faces or config.face_model:
            raise
        return None


def _parses_files(policy: Policy) -> bool:
    declarations = policy.declarations.values()
    detects = any(each.detects for each in policy.conditions)
    return detects or any(each.regions or each.filter or each.picture_metadata for each in declarations)
