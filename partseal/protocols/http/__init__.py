"""Any HTTP API, on the routes that the settings list."""
