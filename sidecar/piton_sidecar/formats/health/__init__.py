"""Finding NaN and infinity in a file's tensors, while its bytes pass for upload."""
