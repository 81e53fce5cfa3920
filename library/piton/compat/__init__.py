"""Drop-in replacements for older interfaces. docs/migration.md lists what differs."""
