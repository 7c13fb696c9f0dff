"""What Snakemake's rules need: paths, cache keys, resources and scheduling."""
