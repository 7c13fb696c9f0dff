"""A model as entries of steps over one arena, for any backend. results/program.py is the record."""
