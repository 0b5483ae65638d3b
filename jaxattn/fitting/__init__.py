"""Maximum-likelihood fits of any declared model: tables in, tables out."""
