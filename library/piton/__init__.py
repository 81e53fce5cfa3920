"""Crash-safe checkpoints for training jobs."""
