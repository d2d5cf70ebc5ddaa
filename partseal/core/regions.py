"""Protected regions: cut out before a picture leaves its first node, and put back for those who may read them."""

from partseal.content.regions import Patch, Region, covered, cut, declared_regions, restore
from partseal.core.snapshot import Snapshot
from partseal.core.stages import LabelledItem
from partseal.model.errors import Denied, Malformed
from partseal.model.label import Decision
from partseal.model.part import Part


def cut_regions(snapshot: Snapshot, item: LabelledItem, decision: Decision) -> LabelledItem:
    """Return the item with each protected region filled solid. A region that could not be protected refuses it."""
    part, obliged = item.part, "cut-regions" in decision.obligations
    if part is None or item.patches or item.attachments or item.envelope is not None:
        return item
    regions = declared_regions(part) if part.metadata and (obliged or part.kind in ("raw", "url")) else ()
    kinds = {kind for kind, _ in item.label.regions}
    if not {region.kind for region in regions} <= kinds:
        raise Denied("region.undeclared", "the policy names no readers for this kind of region")
    if regions and part.kind != "raw":
        raise Malformed("region.malformed", "regions need the picture's own bytes, in a file part")
    if snapshot.detect_faces and part.kind == "raw" and "face" in kinds:
        from partseal.content.faces import find_faces

        regions += find_faces(part.content)
    if not regions:
        return item
    filled, patches = cut(part.content, regions)
    return item._replace(part=part._replace(content=filled), patches=patches)


def with_regions(snapshot: Snapshot, item: LabelledItem, decision: Decision, part: Part) -> Part:
    """Return the filled picture `part`, with those regions put back that the decision lets the recipient read."""
    allowed = {*decision.regions}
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
