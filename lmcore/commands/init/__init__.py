"""`lmcore init`: from a folder of files to a recipe that runs."""
