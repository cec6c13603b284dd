"""The retrieval store: the training documents in chunks, an index over them, and every sample's
neighbours.

Reading a store needs only numpy. Torch, Transformers and Faiss come with `build` and with a
`Searcher`.
"""

from tokenmill.data.retrieval.searcher import Found, Searcher
from tokenmill.data.retrieval.store import Store

__all__ = ["Found", "Searcher", "Store"]
