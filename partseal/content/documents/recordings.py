"""A recording's tags, chapters and subtitles. They are not edited, and its sound and frames are not read here."""

import re

from av.subtitles.subtitle import AssSubtitle

from partseal.content import containers
from partseal.content.documents.visit import NOT_HEARD, Visit
from partseal.content.recordings import opened
from partseal.content.sniffing import examine

# Encoders write these by themselves, and `phi` would take a version or a time for an identifier.
_AUTOMATIC = re.compile(
    r"encoder|creation_time|major_brand|minor_version|compatible_brands|handler_name|vendor_id|language|timecode"
    r"|(?:duration|bps|number_of_\w+|_statistics_\w+)(?:-\w+)?|itunsmpb|itunnorm",
    re.IGNORECASE,
)


def visit_file(data: bytes, visit: Visit) -> bytes:
    recording = data[containers.motion_start(data) or 0 :]
    if not examine(recording).sound:
        return data
    with opened(recording) as file:
        if file.streams.audio:
            visit.gap("speech", NOT_HEARD)
        chapters = (each["metadata"] for each in file.chapters())
        for tags in (file.metadata, *(stream.metadata for stream in file.streams), *chapters):
            for key, value in tags.items():
                visit.text(f"{key}: {value}" if not _AUTOMATIC.fullmatch(key) else "")
        for packet in file.demux(*file.streams.subtitles) if file.streams.subtitles else ():
            for subtitle in packet.decode() if packet.size else ():
                if isinstance(subtitle, AssSubtitle):
                    visit.text(subtitle.dialogue.decode(errors="replace"))
                else:
                    visit.gap("pixels", "its subtitles are pictures")
    return data
