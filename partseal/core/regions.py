"""Protected regions: cut out before a picture leaves its first node, and put back for those who may read them."""

from partseal.content.regions import Patch, Region, covered, cut, declared_regions, restore
from partseal.core.snapshot import Snapshot
from partseal.core.stages import LabelledItem
from partseal.model.errors import Denied, Malformed, MissingExtra, Refused
from partseal.model.label import Decision
from partseal.model.part import Part

_FACE = "face"
_SHOWS_FACES = ("image/", "video/", "application/dicom")
_CURE = str(MissingExtra("Finding faces", "faces"))


def face_objection(snapshot: Snapshot, item: LabelledItem, decision: Decision) -> Denied | None:
    """Refuse what may show a face that cannot be cut out, to a recipient who would get it and may not see faces."""
    if decision.outcome in ("sealed", "denied") or _FACE in decision.regions or item.role != "content":
        return None
    if item.envelope is not None:
        return _not_searched() if item.envelope.statement.region_kinds else None
    try:
        if not _marks_a_face(item):
            _find_faces(snapshot, item)
    except Refused as error:
        return Denied(error.rule, f"it is only for those who may see faces: {error.reason}", part=item.position)
    return None


def cut_regions(snapshot: Snapshot, item: LabelledItem, decision: Decision) -> LabelledItem:
    """Return the item with each protected region filled solid. A region that could not be protected refuses it.

    An unmarked picture that cannot be searched counts as a face from edge to edge.
    """
    part, obliged = item.part, "cut-regions" in decision.obligations
    if part is None or item.patches or item.attachments or item.envelope is not None:
        return item
    regions = declared_regions(part) if part.metadata and (obliged or part.kind in ("raw", "url")) else ()
    if not {region.kind for region in regions} <= {kind for kind, _ in item.label.regions}:
        raise Denied("region.undeclared", "the policy names no readers for this kind of region")
    if regions and part.kind != "raw":
        raise Malformed("region.malformed", "regions need the picture's own bytes, in a file part")
    if marked := tuple(region for region in regions if region.kind == _FACE):
        regions += snapshot.detect_faces(part.content, marked) if snapshot.detect_faces else ()
    else:
        try:
            regions += _find_faces(snapshot, item)
        except Refused:
            item = item._replace(region_kinds=(_FACE,))
    if not regions:
        return item
    filled, patches = cut(part.content, regions)
    return item._replace(part=part._replace(content=filled), patches=patches)


def with_regions(snapshot: Snapshot, item: LabelledItem, decision: Decision, part: Part) -> Part:
    """Return the filled picture `part`, with those regions put back that the decision lets the recipient read."""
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
    if not patches or part.kind != "raw" or not any(each.startswith("image/") for each in item.facts.types):
        return part
    whole = restore(part.content, [patch.data for patch in patches])
    if declared_regions(part):
        return part._replace(content=whole)
    # A transformer's output declares nothing, nor does a face that was detected. Without a declaration, the regions
    # would have no protection when the reader's agent repeats the part or passes it on.
    regions = []
    for patch in patches:
        left, top, right, bottom = covered(whole, patch.data)
        regions += [Region(kind, left, top, right - left, bottom - top)._asdict() for kind in patch.kinds]
    return part._replace(content=whole, metadata={**(part.metadata or {}), "regions": regions})


def _marks_a_face(item: LabelledItem) -> bool:
    """Regions that cannot be read count as marks, since `cut_regions` then refuses the part with their fault."""
    try:
        return item.part is not None and any(region.kind == _FACE for region in declared_regions(item.part))
    except Refused:
        return True


def _find_faces(snapshot: Snapshot, item: LabelledItem) -> tuple[Region, ...]:
    """Raise Refused if the item may show protected faces, and cannot be searched."""
    types = [each for each in item.facts.types if each.startswith(_SHOWS_FACES)]
    if item.part is None or not types or all(kind != _FACE for kind, _ in item.label.regions):
        return ()
    if item.part.kind != "raw" or not all(each.startswith("image/") for each in types):
        raise Denied("region.unsupported", "faces are looked for only in a still picture's own bytes, in a file part")
    if snapshot.detect_faces is None:
        raise Denied("region.no-detector", f"no face is marked, and this node has no detector. {_CURE}")
    return snapshot.detect_faces(item.part.content, ())


def _not_searched() -> Denied:
    reason = f"it is only for those who may see faces, since its first node could not look for them. {_CURE}"
    return Denied("region.no-detector", reason)
