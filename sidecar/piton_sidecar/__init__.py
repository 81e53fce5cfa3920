"""What runs beside a trainer, and the `piton` command. Nothing here is a public API."""
