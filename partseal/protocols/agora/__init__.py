"""Agora: queries and conversations, in natural language or under a protocol document."""
