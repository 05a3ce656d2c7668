"""The `sweeplab` command: it parses, calls and prints."""
