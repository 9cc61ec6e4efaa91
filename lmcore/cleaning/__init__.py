"""The clean stage: filters, benchmark leaks and duplicates."""
