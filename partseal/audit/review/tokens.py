"""Values that the browser carries for the page, and can neither read nor make.

Each is good for one purpose and one reviewer, for as long as a session, and only while this process runs.
"""

import json
from typing import Literal, TypeAlias

from cryptography.fernet import Fernet, InvalidToken

from partseal.audit.review.sessions import LIFE

# `patient` stands in a URL for a patient's id. `form` shows that a post comes from one of these pages.
Use: TypeAlias = Literal["patient", "form"]

_PADDED = 128  # so that a token's length does not tell one patient's id from another


class Tokens:
    def __init__(self) -> None:
        self._fernet = Fernet(Fernet.generate_key())

    def make(self, use: Use, reviewer: str, value: str = "") -> str:
        return self._fernet.encrypt(json.dumps([use, reviewer, value]).ljust(_PADDED).encode()).decode()

    def read(self, use: Use, reviewer: str, token: str) -> str | None:
        try:
            *made_for, value = json.loads(self._fernet.decrypt(token.encode(errors="replace"), LIFE))
        except InvalidToken:
            return None
        return str(value) if made_for == [use, reviewer] else None
