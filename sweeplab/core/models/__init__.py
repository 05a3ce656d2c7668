"""Small models for text and images. Every one works on tokens (B, T, width) between its stem and its head."""
