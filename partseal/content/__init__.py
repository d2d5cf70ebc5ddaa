"""What is in the bytes: sniffing, detectors, redaction and pictures. No I/O."""
