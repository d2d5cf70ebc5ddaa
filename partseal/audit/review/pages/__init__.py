"""The views. Each takes a visit, asks the audit modules, and fills a template."""
