"""Pure decisions: from what is seen of a job to what should be done about it."""
