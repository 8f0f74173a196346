"""A run's results: their file, their tables and plots, and the page that shows them."""
