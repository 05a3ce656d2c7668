"""Lp sketches: a few weighted rows of a basis that keep the Lp norm of everything in its span."""
