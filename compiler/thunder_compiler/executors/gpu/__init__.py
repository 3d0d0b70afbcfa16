"""What the executors that generate GPU kernels share."""
