"""The edge as Envoy's external processor."""
