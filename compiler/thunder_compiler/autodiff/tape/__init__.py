"""What a recorded call tells about its backward: autograd's nodes, grouped into segments."""
