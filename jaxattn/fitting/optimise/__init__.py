"""Finding each group's maximum likelihood."""
