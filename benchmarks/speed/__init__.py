"""Times workloads eagerly, under torch.compile and under thunder-magic."""
