"""The `gtscale` and `agp` commands: parse, call, print."""
