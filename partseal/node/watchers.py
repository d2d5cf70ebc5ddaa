"""Whoever in this process wants to hear of decisions and refusals as they happen. No content reaches them."""

from typing import Protocol

from partseal.audit.entry import Entry
from partseal.model.errors import Refused


class Watcher(Protocol):
    def recorded(self, audit_id: str, entry: Entry) -> None:
        """A decision is on record. For a denial, `refused` follows."""

    def refused(self, error: Refused, sender: str, recipient: str) -> None:
        """A caller is about to be told this. A name is empty if the call was refused before it was known."""


watchers: list[Watcher] = []
