"""torchkiln beside its peers: `make bench`."""
