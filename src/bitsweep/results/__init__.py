"""A typed record for each stored file, with its format number and migrations."""
