"""A dataset in the formats that other trainers read."""
