"""What closed loops leave behind, as plain data."""
