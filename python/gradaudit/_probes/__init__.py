"""What users place and inspect by hand."""
