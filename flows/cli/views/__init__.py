"""The text that each command prints without --json."""
