"""The shared words: part, label, formula, principal, errors. No I/O."""
