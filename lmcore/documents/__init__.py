"""From files to documents: finding, reading, caching and splitting."""
