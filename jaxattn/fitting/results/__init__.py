"""What a fit gives: tables, predictions and files."""
