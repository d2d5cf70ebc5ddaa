"""Starting an agent behind its edge."""
