"""What one file says about itself: whether it is whole, and its step and metrics."""
