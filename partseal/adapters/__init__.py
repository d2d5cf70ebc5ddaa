"""The ways into a node: gateway, middleware, client transport and Envoy."""
