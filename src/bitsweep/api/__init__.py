"""What is behind the functions of the package itself."""
