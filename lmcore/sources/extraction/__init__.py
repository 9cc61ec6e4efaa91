"""Getting the text out of pages and documents. Each extractor is a function of bytes that runs in a child process."""
