"""What a reply must look like, and the guide that holds the sampler to it."""
