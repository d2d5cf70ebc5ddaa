"""Keys that never leave a PKCS#11 module or a transit engine. Each is named by one URL."""
