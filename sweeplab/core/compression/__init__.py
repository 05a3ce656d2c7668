"""Making wide layers physically smaller: choose channels, drop the others, and fold them into the next layer."""
