"""The base layer: loading, exit, argument checks, and other helpers that know no arena."""
