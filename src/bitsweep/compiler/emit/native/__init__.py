"""A CPU library's functions as a table of calls over one arena, which plain C runs."""
