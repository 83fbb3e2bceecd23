"""The implementation of scripts/servers."""
