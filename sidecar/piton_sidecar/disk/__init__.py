"""The local file system: what is on it, who is writing, and when it changes."""
