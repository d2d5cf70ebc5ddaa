"""The service's memory of each node's last call. It is written to the authority's folder, where `status` reads it."""

import asyncio
import re
import time
from collections.abc import Mapping
from pathlib import Path

from partseal.keys.contact import NODE_HEADER, POLICY_HEADER, Contact, read_contacts, write_contacts

_MAX_REPLICAS = 32
_WORD = re.compile(r"[\w./:-]{1,80}", re.ASCII)
_ROSTER_TAG = re.compile(r'"[0-9a-f]+-([0-9]{1,15})-[0-9]+"')


class Contacts:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: dict[str, dict[str, Contact]] = {}
        for each in read_contacts(folder):
            self._latest.setdefault(each.name, {})[each.node] = each
        self._written: dict[tuple[str, str], Contact] = {}
        self._news = False

    def note(self, name: str, headers: Mapping[str, str], certificate: bytes | None) -> None:
        node, policy = (_word(headers.get(each.lower(), "")) for each in (NODE_HEADER, POLICY_HEADER))
        tag = _ROSTER_TAG.fullmatch(headers.get("if-none-match", ""))
        contact = Contact(name, node, policy, int(tag[1]) if tag else None, certificate or b"", int(time.time()))
        # The mapping is replaced, not changed, since a join reads it from another thread.
        others = [(key, each) for key, each in self._latest.get(name, {}).items() if key != node]
        self._latest[name] = dict([*others, (node, contact)][-_MAX_REPLICAS:])
        self._news = self._news or contact.is_news(self._written.get((name, node)))

    def of(self, name: str) -> list[Contact]:
        return list(self._latest.get(name, {}).values())

    async def save(self) -> None:
        if self._news:
            self._news = False
            self._written = {(each.name, each.node): each for name in self._latest for each in self.of(name)}
            await asyncio.to_thread(write_contacts, self._folder, list(self._written.values()))


def _word(text: str) -> str:
    return text if _WORD.fullmatch(text) else ""
