"""A2A over HTTP without I/O: bytes become checked documents of parts, and documents become bytes again."""
