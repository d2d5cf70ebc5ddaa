"""Keys on disk: homes, their renewal, and the files sealed with them."""
