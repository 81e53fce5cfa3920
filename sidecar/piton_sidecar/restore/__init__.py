"""From the bucket to a directory: a pure plan, and one executor that fetches and installs."""
