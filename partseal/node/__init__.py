"""The driver: the only place where the core, the codecs, keys and state meet I/O."""
