"""Model folders: finding, reading and writing them."""
