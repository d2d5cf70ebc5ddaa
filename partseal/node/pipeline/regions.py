"""Protected regions: cut out before a picture leaves its first node, and put back for those who may read them."""

import asyncio

from partseal.content.regions import Patch, Region, covered, cut, declared_regions, restore
from partseal.model.errors import Denied, Malformed, Refused
from partseal.model.part import Part
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.held import Held


def regions_of(held: Held) -> tuple[Region, ...]:
    """Return the regions that a fresh part declares. One that could not be protected refuses the part."""
    part = held.part
    if part is None or not part.metadata or not (held.label.regions or part.kind in ("raw", "url")):
        return ()
    try:
        regions = declared_regions(part)
    except Refused as error:
        error.part = held.index
        raise
    if not {region.kind for region in regions} <= {kind for kind, _ in held.label.regions}:
        raise Denied("region.undeclared", "the policy names no readers for this kind of region", part=held.index)
    if regions and part.kind != "raw":
        raise Malformed("region.malformed", "regions need the picture's own bytes, in a file part", part=held.index)
    return regions


async def cut_regions(call: Call, held: Held) -> None:
    """Fill each protected region of `held.part` solid, and keep what was there in `held.patches`."""
    part = held.part
    if part is None or held.patches or held.attachments or held.envelope is not None:
        return
    regions = regions_of(held)
    try:
        if call.node.config.detect_faces and part.kind == "raw" and "face" in dict(held.label.regions):
            from partseal.content.faces import find_faces

            regions += await asyncio.to_thread(find_faces, part.content)
        if regions:
            filled, held.patches = await asyncio.to_thread(cut, part.content, regions)
            held.part = part._replace(content=filled)
    except Refused as error:
        error.part = held.index
        raise


async def with_regions(call: Call, held: Held, part: Part) -> Part:
    """Return the filled picture `part`, with those regions put back that the decision lets the recipient read."""
    allowed = {*held.decision.regions}
    patches = [patch for patch in held.patches if allowed.issuperset(patch.kinds)]
    if not held.patches:
        for sealed in held.attachments:
            if allowed.issuperset(sealed.statement.region_kinds) and call.sealer.can_open(sealed):
                opened = await asyncio.to_thread(call.sealer.open, sealed)
                patches.append(Patch(sealed.statement.region_kinds, opened.content))
    if not patches or part.kind != "raw" or not any(each.startswith("image/") for each in held.types):
        return part
    try:
        return await asyncio.to_thread(_restored, part, patches)
    except Refused as error:
        error.part = held.index
        raise


def _restored(part: Part, patches: list[Patch]) -> Part:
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
