"""A real Kubernetes cluster for tests, with MinIO and Piton installed."""
