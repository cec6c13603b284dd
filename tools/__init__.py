"""Commands around a run: planning it, checking its machine, submitting it, importing it, and its
retrieval store.
"""
