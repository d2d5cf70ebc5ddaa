"""A node's settings, and the kinds of value that they take."""
