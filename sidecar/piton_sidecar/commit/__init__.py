"""From a snapshot to the bucket: a pure plan, and one executor that pins, sends and records."""
