"""What every role runs on: status, retries, background workers and the child process."""
