"""A recipe as typed values, the rules between its keys, and what its `auto`s settle into."""
