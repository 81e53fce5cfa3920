"""Several nodes that start from one checkpoint and commit as one, through the bucket alone."""
