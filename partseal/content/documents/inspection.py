"""Search the files of one part for what some declarations look for, and say what could not be read."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from partseal.content import budget
from partseal.content.documents.limits import Reason
from partseal.content.documents.reading import Contents, Edits, Files
from partseal.content.matching import REDACTED, Hit, Matcher, search
from partseal.content.sniffing import falls_under
from partseal.model.errors import Denied


class Scope(NamedTuple):
    """Of a declaration that filters or detects: the types that it is about, and its `allow-unread`."""

    media: Sequence[str] = ("*/*",)
    allows: Sequence[str] = ()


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
        self._files = self._files or Files()
        contents = self._files.read(file.data, file.stated)
        for reason, cause in contents.gaps.items():
            for each in file.types:
                self.check(each, reason, cause)
        edits = self._edits(contents)
        if not edits or self.blocked or self._replace is None:
            return file.data
        may_edit = file.editable and self.refusal is None
        edited = self._files.edited(file.data, file.stated, edits, self._edits) if may_edit else None
        self.blocked = self.blocked or edited is None
        return file.data if edited is None else edited

    def check(self, media_type: str, reason: Reason, cause: str) -> None:
        """A picture inside a text falls under the text's filter too, which may leave it to the picture's own rules."""
        is_picture = media_type.startswith("image/")
        for media, allows in self._scopes:
            if reason not in allows and (not is_picture or falls_under(media_type, media)):
                way_out = f"To let such a file through unread, give its declaration `allow-unread: {reason}`"
                refusal = Denied("part.unreadable", f"a file must be searched, but {cause}. {way_out}")
                self.refusal = self.refusal or refusal

    def _edits(self, contents: Contents) -> Edits:
        edits: dict[str, list[tuple[int, int, str]]] = {}
        for text in contents.texts:
            budget.check()
            if hits := search(text, self._matchers):
                self.detected.update(hit.detector for hit in hits if hit.detector)
                self.blocked = self.blocked or any(hit.blocks for hit in hits)
                edits[text] = [*self._spans(text, hits)]
                self.redactions += len(edits[text])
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
