"""The start-up check, which compares each kernel with its reference on random inputs."""
