"""Protected regions: cut out at the first node of a picture or video, and put back for those who may read them."""

from collections.abc import Sequence
from contextlib import suppress

from partseal.content import video_regions
from partseal.content.faces import Detector
from partseal.content.patches import is_of_video
from partseal.content.regions import Mark, Patch, Region, covered, cut, declared_marks, restore
from partseal.content.sniffing import sniff
from partseal.content.video_regions import Tracked, video_type
from partseal.core.snapshot import Snapshot
from partseal.core.stages import LabelledItem
from partseal.model.errors import Denied, Malformed, MissingExtra, Refused
from partseal.model.label import Decision
from partseal.model.part import Part

_FACE = "face"
_SHOWS_FACES = ("image/", "video/", "application/dicom")
_CURE = str(MissingExtra("Finding faces", "faces"))


def face_objection(snapshot: Snapshot, item: LabelledItem, decision: Decision) -> Denied | None:
    """Refuse what may show a region that cannot be cut out, to a recipient who would get it and may not see that."""
    if decision.outcome in ("sealed", "denied") or item.role != "content":
        return None
    if item.envelope is not None:
        return None if {*item.envelope.statement.region_kinds} <= {*decision.regions} else _not_searched()
    try:
        marks = _marks(item.part) if item.part is not None else ()
    except Refused:
        return None  # `cut_regions` refuses the part with their fault.
    unseen = {*_at_stake(item, marks)}.difference(decision.regions)
    try:
        # A run's chunks are searched in their order, whoever gets them.
        if unseen or item.scene is not None:
            _search(snapshot, item, marks)
    except Refused as error:
        if unseen and not (marks and error.rule == "region.malformed"):
            seen = "faces" if unseen == {_FACE} else "its regions"
            return Denied(error.rule, f"it is only for those who may see {seen}: {error.reason}", part=item.position)
    return None


def cut_regions(snapshot: Snapshot, item: LabelledItem, decision: Decision) -> LabelledItem:
    """Return the item with each protected region filled solid. A region that could not be protected refuses it.

    An unmarked picture or video that cannot be searched counts as a face from edge to edge.
    """
    part, obliged = item.part, "cut-regions" in decision.obligations
    if part is None or item.patches or item.attachments or item.envelope is not None:
        return item
    marks = _marks(part) if part.metadata and (obliged or part.kind in ("raw", "url")) else ()
    if not (marks or item.label.regions):
        return item
    if not {mark.region.kind for mark in marks} <= {kind for kind, _ in item.label.regions}:
        raise Denied("region.undeclared", "the policy names no readers for this kind of region")
    if marks and part.kind != "raw":
        raise Malformed("region.malformed", "regions need the picture's own bytes, in a file part")
    try:
        found = _search(snapshot, item, marks)
    except Refused:
        if not (kinds := _at_stake(item, marks)):
            raise
        item = item._replace(region_kinds=kinds)
        found = _locate(item._replace(scene=None), marks, None) if marks else ()
    if isinstance(found, Tracked):
        filled, patches = video_regions.cut(part.content, found, [_FACE] * _protects_faces(item))
    else:
        filled, patches = cut(part.content, found) if found else (part.content, ())
    return item._replace(part=part._replace(content=filled), patches=patches) if patches else item


def with_regions(snapshot: Snapshot, item: LabelledItem, decision: Decision, part: Part) -> Part:
    """Return the filled `part`, with those regions put back that the decision lets the recipient read."""
    allowed = {*decision.regions}
    whole_is = item.region_kinds if item.envelope is None else item.envelope.statement.region_kinds
    if not (allowed.issuperset(whole_is) or snapshot.shadow):
        raise _not_searched()
    patches = [patch for patch in item.patches if allowed.issuperset(patch.kinds)]
    if item.given is not None and item.patches and len(patches) == len(item.patches):
        return item.given
    for sealed in () if item.patches else item.attachments:
        if allowed.issuperset(sealed.statement.region_kinds) and snapshot.sealer.can_open(sealed):
            patches.append(Patch(sealed.statement.region_kinds, snapshot.sealer.open(sealed).content))
    if not patches or part.kind != "raw":
        return part
    if is_of_video(patches[0].data):
        if original := _original(snapshot, item, part, patches):
            return original
        whole, regions = video_regions.restore(part.content, patches)
    elif any(each.startswith("image/") for each in item.facts.types):
        whole, regions = restore(part.content, [patch.data for patch in patches]), []
        for patch in () if _marks(part) else patches:
            left, top, right, bottom = covered(whole, patch.data)
            regions += [Region(kind, left, top, right - left, bottom - top) for kind in patch.kinds]
    else:
        return part
    if _marks(part) or not regions:
        return part._replace(content=whole)
    # A transformer's output declares nothing, nor does a face that was detected. Without a declaration, the regions
    # would have no protection when the reader's agent repeats the part or passes it on.
    return part._replace(content=whole, metadata={**(part.metadata or {}), "regions": [*map(Region._asdict, regions)]})


def _original(snapshot: Snapshot, item: LabelledItem, filled: Part, patches: Sequence[Patch]) -> Part | None:
    """Return the sender's own video, unless it holds more than was labelled and filtered in the filled one."""
    data = video_regions.original(filled.content, patches)
    if data is None or sniff(data) != sniff(filled.content):
        return None
    part, content = filled._replace(content=data), snapshot.policy.content
    if not _marks(part) and any(patch.kinds != (_FACE,) for patch in patches):
        return None  # Its regions are an earlier chunk's, and must now be declared.
    with suppress(Refused):
        is_clean = content.filter(part, item.label.filters) == (part, False, 0)
        if is_clean and {*content.facts(part).detected} <= {*item.facts.detected}:
            return part
    return None


def _marks(part: Part) -> tuple[Mark, ...]:
    if not part.metadata or "regions" not in part.metadata:
        return ()
    return declared_marks(part, timed=part.kind == "raw" and video_type(part.content) is not None)


def _protects_faces(item: LabelledItem) -> bool:
    return any(kind == _FACE for kind, _ in item.label.regions)


def _at_stake(item: LabelledItem, marks: Sequence[Mark]) -> tuple[str, ...]:
    """Return the kinds of region that may be anywhere in the item, if it cannot be searched."""
    kinds = {mark.region.kind for mark in item.scene.kept} if item.scene is not None else set()
    if _protects_faces(item) and all(mark.region.kind != _FACE for mark in marks):
        kinds.add(_FACE)
    return tuple(sorted(kinds))


def _search(snapshot: Snapshot, item: LabelledItem, marks: Sequence[Mark]) -> tuple[Region, ...] | Tracked:
    """Return a picture's regions, or a video's. Raise Refused if the item may show some, and cannot be searched."""
    part, types = item.part, [each for each in item.facts.types if each.startswith(_SHOWS_FACES)]
    if part is None or not (marks or (part.content and types and _at_stake(item, marks))):
        return ()
    every_mark = (*marks, *(item.scene.kept if item.scene is not None else ()))
    must_find = _protects_faces(item) and all(mark.region.kind != _FACE for mark in every_mark)
    if (must_find or not marks) and not _can_be_searched(part, types):
        cause = "only a picture or a video that decodes alone can be searched, as a file part's own bytes"
        raise Denied("region.unsupported", cause)
    if must_find and snapshot.detect_faces is None:
        raise Denied("region.no-detector", f"no face is marked, and this node has no detector. {_CURE}")
    return _locate(item, marks, snapshot.detect_faces if _protects_faces(item) else None)


def _can_be_searched(part: Part, types: Sequence[str]) -> bool:
    """`types` are those of the part's whole run, in which pictures and videos may take turns."""
    if part.kind != "raw" or "application/dicom" in types:
        return False
    own = sniff(part.content) or types
    return video_type(part.content) is not None or all(each.startswith("image/") for each in own)


def _locate(item: LabelledItem, marks: Sequence[Mark], detector: Detector | None) -> tuple[Region, ...] | Tracked:
    assert item.part is not None
    data, scene = item.part.content, item.scene
    if video_type(data):
        return (video_regions.track if scene is None else scene.track)(data, marks, detector)
    if scene is not None and not marks and (scene.kept or (not scene.is_first and video_regions.is_installed())):
        return scene.track(data, (), detector).regions()
    if scene is not None and marks:
        with suppress(Refused):  # Then only the later chunks that rely on these marks are refused.
            scene.track(data, marks, None)
    regions = tuple(mark.region for mark in marks)
    return regions + (detector(data, [each for each in regions if each.kind == _FACE]) if detector else ())


def _not_searched() -> Denied:
    reason = f"it is only for those who may see faces, since its first node could not look for them. {_CURE}"
    return Denied("region.no-detector", reason)
