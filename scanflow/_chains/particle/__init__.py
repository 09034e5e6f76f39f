"""A particle filter, for the latent series that can be neither summed nor integrated out."""
