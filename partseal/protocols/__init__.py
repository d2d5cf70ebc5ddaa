"""A codec for each protocol, and what they share. No I/O."""
