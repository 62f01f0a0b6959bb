"""Running modules on NVIDIA's cards."""
