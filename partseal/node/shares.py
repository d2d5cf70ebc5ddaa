"""A worker's places, streams or bytes, shared so that no principal can take them all."""

# Choudhury and Hahne's dynamic threshold: a principal may hold this many times what it leaves free. So a lone one
# gets four fifths, a second four fifths of the rest, and so on.
_TIMES_THE_FREE = 4


class Shares:
    def __init__(self, size: int) -> None:
        self.free = size
        self.held: dict[str, int] = {}

    def take(self, owner: str, amount: int = 1) -> bool:
        """Say whether it was within the owner's share. One who holds nothing may have the last unit."""
        held, left = self.held.get(owner, 0) + amount, self.free - amount
        if left < 0 or held - 1 > _TIMES_THE_FREE * left:
            return False
        self.held[owner], self.free = held, left
        return True

    def give(self, owner: str, amount: int = 1) -> None:
        self.free += amount
        if held := self.held.pop(owner, 0) - amount:
            self.held[owner] = held
