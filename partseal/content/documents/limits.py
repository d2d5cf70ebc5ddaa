"""How far a file is read, and the reasons for which some of it may stay unread. Each limit covers the files inside."""

from typing import Literal, get_args

Reason = Literal["damaged", "encrypted", "pixels", "speech", "too-large", "unsupported"]
REASONS: tuple[Reason, ...] = get_args(Reason)

MAX_DEPTH = 6
MAX_FILES = 10_000
MAX_BYTES = 128 << 20
MAX_TEXT = 16_000_000
MAX_PICTURES = 32
SECONDS = 120  # for all the files of one part
MEMORY = 1 << 30
MEMORY_WITH_OCR = 3 << 30
