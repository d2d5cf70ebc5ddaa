"""A2A over gRPC, on `grpc-listen`. Needs the `grpc` extra."""
