"""Conversations: their turns, and how they are read from a table's rows."""
