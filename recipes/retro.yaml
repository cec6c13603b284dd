# `retro-gpt` with the retriever on. Fill the store first: tokenmill retro build retro
# It stops after the same 2,037,248 samples, so that the two compare. The original goes on for
# 750,000 steps (budget.steps=750000): 94 epochs, 99% of them at the minimum learning rate.
# For all of Wikipedia, the original's index is far quicker to search:
# retrieval.index=OPQ32_64,IVF65536_HNSW8,PQ32
extends: retro-gpt
output: checkpoints/retro
retrieval: {store: retro-work, neighbors: 2, chunk_length: 64, encoder_layers: 2}
