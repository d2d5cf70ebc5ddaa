"""Everything that decides whether a byte may leave a node. It has no I/O, no `async`, no clock and no protocol.

    Message -> Labelled -> Decided -> Recorded -> Cleared

Content leaves a node only as a `Cleared` value. Only `clearing.clear` makes one, from a decision that allows it and
whose record is committed. Each stage is a generator that yields its questions (see `steps`), and `node.driver` answers.
"""
