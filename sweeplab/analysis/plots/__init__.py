"""The figures. Each function gives matplotlib figures with their captions, and does no statistics."""
