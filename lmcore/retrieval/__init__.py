"""What is embedded: items of text, pictures and clips, pairs of them, and their ids. Nothing here loads torch."""
