"""From keywords and a table to checked trials, packed for the device."""
