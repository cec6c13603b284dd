"""A tiny encoder and a tiny tokenizer, for retrieval without a download."""

from pathlib import Path


def write_word_tokenizer(folder, size):
    """Id 0 is the separator, and every other id N the word wN."""
    import tokenizers

    from tokenmill.data.text import END_OF_TEXT
    from tokenmill.data.tokenizer import Tokenizer

    vocabulary = {END_OF_TEXT: 0} | {f"w{number}": number for number in range(1, size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, END_OF_TEXT))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([END_OF_TEXT])
    Tokenizer(backend, {}).save(Path(folder))
    return Path(folder)


def write_encoder(folder, texts=None, width=32, seed=0):
    """A random one-layer BERT, under which texts that share words lie close.

    It knows the words of `texts`, by default those of `write_word_tokenizer` up to w255.
    """
    import torch
    from tokenizers.pre_tokenizers import BertPreTokenizer
    from transformers import BertConfig, BertModel, BertTokenizer

    texts = texts or [f"w{number}" for number in range(256)]
    words = sorted({word for text in texts for word, _ in BertPreTokenizer().pre_tokenize_str(text.lower())})
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    shape = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = BertModel(BertConfig(vocab_size=len(vocabulary), max_position_embeddings=256, **shape))
    model.embeddings.word_embeddings.weight.data *= 5  # words count for more than their positions
    model.save_pretrained(folder)
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return Path(folder)
