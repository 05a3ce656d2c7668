"""The built-in jobs. Each signature lives apart from its code, so that submitting imports no torch."""
