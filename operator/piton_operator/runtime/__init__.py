"""The operator's input and output."""
