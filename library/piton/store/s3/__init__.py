"""The S3 back end. The requests are our own, so that they stream."""
