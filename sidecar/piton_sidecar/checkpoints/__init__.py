"""From the checkpoint directory to the bucket, and back."""
