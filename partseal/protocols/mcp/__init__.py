"""The Model Context Protocol over streamable HTTP: revision 2026-07-28, and those with sessions before it."""
