"""What `partseal run` says on standard error: what it protects, and each refusal with its reason. Never content."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from cachetools import LRUCache

from partseal.adapters.launch.home import policy_in_force
from partseal.audit.entry import Entry, PartRecord
from partseal.audit.refusals import meaning
from partseal.keys.home import Folder
from partseal.model.errors import Refused
from partseal.policy.document import shown
from partseal.policy.language import Policy
from partseal.settings.config import Config
from partseal.settings.values import is_url

_FILTERED = {"redact": "redacts", "pseudonymise": "puts stand-ins for", "block": "refuses"}
_EDITS = {
    "part.undeclared": "add its type to a declaration's `media`",
    "category.undeclared": "list its category under `categories`",
    "principal.unknown": "add it under `principals`",
    "sender.not-allowed": "widen that declaration's `senders`",
    "purpose.not-allowed": "set `purpose` in the settings, or widen that declaration's `purposes`",
    "reader.not-allowed": "call one that may read it, or widen that declaration's `readers` or the reader's attributes",
    "node.caches": "call one that does not cache, or take out that `cache`",
    "node.not-allowed": "widen that declaration's `nodes`",
    "node.not-certified": "give `certified` to the node, if it is",
    "content.blocked": "leave that out of the call, or change that `filter`",
    "part.too-large": "send less, or raise that `max-size`",
    "part.unreadable": "install the extra that reads it, or give `allow-unread` to each declaration that searches it",
    "picture.metadata": "send a whole picture in a usual format, or take out `picture-metadata`",
}
_ADVICE = {
    "token.missing": "the agent sent a key of its own, as from its code or a .env file. Export that key before "
    "`partseal run`, and let the SDK take it from its usual variable",
    "route.unknown": "partseal passes on only what it can inspect, so the agent must do without this endpoint",
    "upstream.unreachable": "check its base URL; `partseal doctor` tries it",
}
_NO_SERVICE = "export that provider's key, or list it under `services` in the settings"
_OTHERWISE = "change the call, or check the set-up with `partseal doctor`"


class Console:
    """It watches the node in each worker."""

    def __init__(self, settings: Config) -> None:
        self._settings, self._folder = settings, Folder.find(settings.home, settings.name)
        self._home = shlex.quote(_near(settings.home))
        policy = settings.policy or self._folder.policy
        self._policy = "the policy" if is_url(str(policy)) else _near(policy)
        self._apply = f"`partseal policy apply --home {self._home} --yes`"
        self._reachable = {settings.name, *settings.services, *settings.peers, *settings.routes}
        self._denied: LRUCache[str, Entry] = LRUCache(1024)
        self._said: LRUCache[object, bool] = LRUCache(1024)

    def introduce(self, hidden: Sequence[str], *, is_new: bool) -> None:
        """`hidden` are the variables that the agent loses, and that no service takes its key from."""
        settings, (policy, waiting) = self._settings, policy_in_force(self._settings, self._folder)
        services = [
            f"{name} ({each.url.split('/')[2]})" if each.url else name for name, each in settings.services.items()
        ]
        lines = [f"guarding calls to {', '.join([*services, *settings.peers])}; the agent gets no real key"]
        lines += [f"  {each}" for each in (_protections(policy) if policy else ())]
        if settings.shadow:
            lines.append("  SHADOW MODE: what the policy denies is recorded, and goes through")
        if hidden:
            lines.append(f"  also kept from the agent: {', '.join(hidden)}")
        log = "PostgreSQL" if is_url(settings.audit or "") else _near(settings.audit or self._folder.audit_db)
        lines.append(f"  policy: {self._policy}" + (" (new; git ignores its folder)" if is_new else ""))
        lines.append(f"  log: {log}; read it with `partseal audit query --home {self._home}`")
        if waiting:
            lines.append(f"  YOUR EDIT IS NOT IN FORCE, since it weakens the policy. To take it, run {self._apply}")
            lines += [f"    {each}" for each in waiting[:10]]
        _say(*lines)

    def recorded(self, audit_id: str, entry: Entry) -> None:
        if entry.event != "decision":
            return
        if entry.decision == "deny" and not entry.shadow:
            self._denied[audit_id] = entry
            return
        what = _what(entry.origin or "", entry.recipient or "", self._settings.name)
        if entry.shadow:
            self._say_once(f"would have refused {what}: {', '.join(entry.rules)}", *_causes(entry.parts))
        elif withheld := [part for part in entry.parts if part.outcome == "withheld"]:
            rules = [*dict.fromkeys(rule for part in withheld for rule in part.rules)]
            head = f"withheld part of {what}: {', '.join(rules)} (audit id {audit_id})"
            _say(head, *_causes(withheld), *self._advice(rules))
        # A conversation repeats its history, so every later call would say the same.
        if any(part.redactions for part in entry.parts):
            self._say_once(f"a filter changed {what}; the log counts each match, and this is not shown again")

    def refused(self, error: Refused, sender: str, recipient: str) -> None:
        entry = self._denied.pop(error.audit_id or "", None)
        causes = [*_causes(entry.parts)] if entry else [f"  {each.text}" for each in error.why if each.text]
        reason = error.reason or ("" if causes else meaning(error.rule))
        advice = [*self._advice(error.rules)]
        if error.rule == "route.unknown" and recipient not in {"", *self._reachable}:
            reason, advice = "there is no such service", [f"  what to do: {_NO_SERVICE}"]
        head = f"refused {_what(sender, recipient, self._settings.name)}: {', '.join(error.rules)}"
        head += (f": {reason}" if reason else "") + (f" (audit id {error.audit_id})" if error.audit_id else "")
        _say(head, *causes, *advice)

    def _advice(self, rules: Sequence[str]) -> Iterator[str]:
        if edits := [_EDITS[rule] for rule in rules if rule in _EDITS]:
            yield f"  to allow it: {'; '.join(edits)}. After editing {self._policy}, run {self._apply}"
        else:
            yield f"  what to do: {_ADVICE.get(rules[0] if rules else '', _OTHERWISE)}"

    def _say_once(self, *lines: str) -> None:
        if not self._said.get(lines):
            self._said[lines] = True
            _say(*lines)


def _protections(policy: Policy) -> Iterator[str]:
    by_action: dict[str, list[str]] = {}
    for rule in policy.filters.values():
        more = {"word": len(rule.words), "pattern": len(rule.patterns)}
        by_action.setdefault(rule.action, []).extend([*rule.detectors, *_counted(more)])
    said = [f"{_FILTERED[action]} {', '.join(dict.fromkeys(found))}" for action, found in by_action.items()]
    if said:
        yield "; ".join(said)
    limited = [name for name, each in policy.declarations.items() if each.readers or each.compliance]
    said = ["strips the metadata of pictures"] * bool(policy.stripping)
    said += [f"limits who reads {', '.join(limited)}"] * bool(limited)
    yield "; ".join([*said, "refuses types that the policy does not declare"])


def _counted(counts: Mapping[str, int]) -> list[str]:
    return [f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]


def _what(sender: str, recipient: str, agent: str) -> str:
    if recipient == agent and sender:
        return f"a message from {sender}"
    return f"a call to {recipient}" if recipient else "a call"


def _causes(parts: Sequence[PartRecord]) -> Iterator[str]:
    """Name each cause once, with the first part that it applies to."""
    seen = set()
    for part in parts:
        for cause in part.why:
            if cause not in seen:
                seen.add(cause)
                yield f"  part {part.index}: {cause.text or meaning(cause.rule)}"
                yield from (f"    {line}" for line in cause.lines)


def _near(path: Path | str) -> str:
    whole = Path(os.path.abspath(path))
    with suppress(ValueError, OSError):
        return str(whole.relative_to(Path.cwd()))
    return str(whole)


def _say(head: str, *rest: str) -> None:
    """One write, so that the lines stay together among the agent's own. A closed stream must not fail a call."""
    with suppress(OSError, ValueError):
        sys.stderr.write("".join(f"{shown(line, 600)}\n" for line in (f"partseal: {head}", *rest)))
        sys.stderr.flush()
