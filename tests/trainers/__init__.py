"""Trainers that Piton has never seen, on a disk, a clock and a bucket in memory."""
