"""The output, in a folder or a bucket: its layout, its locks and its cache of job results."""
