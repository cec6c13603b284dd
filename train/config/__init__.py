"""A recipe as typed values, the rules between its keys, and the settings that its `auto`s settle
into.
"""
