"""Images that are stored as one file for each channel."""
