"""What the first release wrote and promised must keep working. See `record` for the fixtures."""
