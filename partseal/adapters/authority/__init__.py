"""The key authority's HTTP service."""
