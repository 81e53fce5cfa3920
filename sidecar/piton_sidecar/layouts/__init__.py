"""When a save has ended, and what it replaces. No I/O: files are seen through an Inspector."""
