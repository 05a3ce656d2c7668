"""Statistics as pure functions on polars frames, and apart from them the plots and the report."""
