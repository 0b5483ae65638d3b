"""The drift-diffusion model on the protocol (Ratcliff 1978, doi:10.1037/0033-295X.85.2.59)."""
