"""The TrainingJob operator. Nothing here is a public API."""
