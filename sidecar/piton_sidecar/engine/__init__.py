"""What every role runs on: status, retries, background chores and the child process."""
