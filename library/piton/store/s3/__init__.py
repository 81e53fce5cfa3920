"""The S3 back end. minio signs; the requests are our own, so that they stream."""
