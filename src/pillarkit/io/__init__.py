"""Reading and writing scans, labels and results, one file a format."""
