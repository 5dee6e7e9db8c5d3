"""Places for the prefix cache beyond the device: host memory, a directory, and Mooncake."""
