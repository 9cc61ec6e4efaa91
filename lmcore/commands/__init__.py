"""What each command does. These return records, and flows/cli prints them."""
