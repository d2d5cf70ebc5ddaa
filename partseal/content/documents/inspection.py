"""Search the files of one part for what some declarations look for, and say what could not be read."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from partseal.content import budget, containers, listening
from partseal.content.documents.limits import Reason
from partseal.content.documents.reading import Contents, Edits, Files
from partseal.content.matching import REDACTED, Hit, Matcher, search
from partseal.content.sniffing import examine, falls_under
from partseal.content.wrapped import is_recording, to_read
from partseal.model.errors import Denied
from partseal.model.label import Facts


class Scope(NamedTuple):
    """Of a declaration that filters or detects: the parts that it is about, and its `allow-unread`."""

    media: Sequence[str] = ("*/*",)
    allows: Sequence[str] = ()
    name: str = ""
    holds: Callable[[Facts], bool] = lambda facts: True  # its `category`, `from` and `tool`


class File(NamedTuple):
    data: bytes
    types: tuple[str, ...]  # none if the bytes do not show the type that is stated
    stated: str = ""
    editable: bool = True


class Inspection:
    """`replace` redacts a text. Without it, files are only searched."""

    def __init__(
        self,
        matchers: Sequence[Matcher],
        scopes: Sequence[Scope],
        replace: Callable[[str, Iterable[Hit], str], tuple[str, int]] | None = None,
    ) -> None:
        self._matchers, self._scopes, self._replace = matchers, scopes, replace
        self._files: Files | None = None
        self.detected: set[str] = set()
        self.blocked = False
        self.redactions = 0
        self.refusal: Denied | None = None  # some of a file is unread, and may not be

    def open(self, file: File) -> bytes:
        """Return the file, redacted if that can be done."""
        if self.refusal is not None:
            return file.data
        if not file.types:
            self.check(file.stated, "damaged", "its bytes are not of the type that it states")
            return file.data
        recordings = [*filter(is_recording, file.types)]
        if len(recordings) < len(file.types) or to_read(examine(file.data)):
            file = file._replace(data=self._read(file))
        return self._hear(file, recordings) if recordings else file.data

    def check_later_sound(self, data: bytes, earlier: Sequence[str]) -> None:
        """Each chunk of a recording is heard alone, so a match that is spoken across two would be missed."""
        unless_mute = self._about(filter(is_recording, earlier))
        if any("speech" not in each.allows for each in unless_mute) and listening.has_sound(data):
            for each in filter(is_recording, earlier):
                self.check(each, "speech", "its speech comes in chunks; send it as one part")

    def _about(self, types: Iterable[str]) -> list[Scope]:
        return [scope for each in types for scope in self._scopes if falls_under(each, scope.media)]

    def _hear(self, file: File, types: Sequence[str]) -> bytes:
        if self.blocked or self.refusal is not None or not self._about(types):
            return file.data
        try:
            found = listening.matches(file.data[containers.motion_start(file.data) or 0 :], self._matchers)
        except listening.Unheard as unheard:
            for each in types:
                self.check(each, "speech", str(unheard))
            return file.data
        self.detected.update(each.hit.detector for each in found if each.hit.detector)
        self.blocked = any(each.hit.blocks for each in found)
        if not found or self.blocked or self._replace is None:
            return file.data
        edited = listening.silenced(file.data, found, self._matchers) if file.editable else None
        self.blocked, self.redactions = edited is None, self.redactions + listening.count(found)
        return file.data if edited is None else edited

    def _read(self, file: File) -> bytes:
        self._files = self._files or Files()
        contents = self._files.read(file.data, file.stated)
        for reason, cause in contents.gaps.items():
            # A recording's own speech is heard next.
            for each in () if reason == "speech" and any(map(is_recording, file.types)) else file.types:
                self.check(each, reason, cause)
        edits = self._edits(contents)
        if not edits or self.blocked or self._replace is None:
            return file.data
        may_edit = file.editable and self.refusal is None
        edited = self._files.edited(file.data, file.stated, edits, self._edits) if may_edit else None
        self.blocked = self.blocked or edited is None
        return file.data if edited is None else edited

    def check(self, media_type: str, reason: Reason, cause: str) -> None:
        """A picture or recording inside a text falls under the text's filter too, which leaves it to its own rules."""
        has_own_rules = media_type.startswith("image/") or is_recording(media_type)
        about = (each for each in self._scopes if not has_own_rules or falls_under(media_type, each.media))
        if self.refusal is None and (names := {each.name for each in about if reason not in each.allows}):
            places = " and ".join(f"`modalities.{name}`" for name in sorted(names))
            way_out = f"To let such a file through unread, add `allow-unread: {reason}` to {places} in the policy"
            self.refusal = Denied("part.unreadable", f"a file must be searched, but {cause}. {way_out}")

    def _edits(self, contents: Contents) -> Edits:
        edits: dict[str, list[tuple[int, int, str]]] = {}
        for text in contents.texts:
            budget.check()
            if hits := search(text, self._matchers):
                self.detected.update(hit.detector for hit in hits if hit.detector)
                self.blocked = self.blocked or any(hit.blocks for hit in hits)
                # A stand-in is found too, and is left as it is.
                if spans := [
                    (start, end, new) for start, end, new in self._spans(text, hits) if new != text[start:end]
                ]:
                    edits[text] = spans
                    self.redactions += len(spans)
        return edits

    def _spans(self, text: str, hits: list[Hit]) -> Iterable[tuple[int, int, str]]:
        """Yield each group of overlapping hits, with what takes its place."""
        groups: list[tuple[int, int, list[Hit]]] = []
        for hit in hits:
            start, end, group = groups.pop() if groups and hit.start < groups[-1][1] else (hit.start, hit.end, [])
            group.append(hit._replace(start=hit.start - start, end=hit.end - start))
            groups.append((start, max(end, hit.end), group))
        for start, end, group in groups:
            yield start, end, self._replace(text[start:end], group, REDACTED)[0] if self._replace else ""
