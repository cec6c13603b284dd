"""A plug-in with a class of its own, which does all that stock models make hard."""

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class OwnConfig(PreTrainedConfig):
    model_type = "own"
    vocab_size: int = 8
    hidden_size: int = 16
    penalty: float = 0.0
    peeks: bool = False
    loops: int = 1
    by_keyword: bool = False
    tie_word_embeddings: bool = True


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.peeks = config.peeks
        self.mix = nn.Linear(width, width)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.idle = nn.Linear(width, width)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, ids):
        x = x + self.mix(x.flip(1).cumsum(1).flip(1) if self.peeks else x.cumsum(1)) / 8
        routes = (ids == 5).long() + 2 * (ids == 61)  # the second is rare, and the third never taken
        result = x.clone()
        for route in routes.unique().tolist():
            result[routes == route] += self.experts[route](x[routes == route]).tanh()
        if self.training:
            self.seen += 1
        return result


class OwnForCausalLM(PreTrainedModel):
    config_class = OwnConfig
    _tied_weights_keys = {"head.weight": "embedding.weight"}  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Layer(config) for _ in range(2))
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.embedding

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None):
        x = self.embedding(input_ids)
        for block in [*self.blocks] * self.config.loops:
            x = block(x=x, ids=input_ids) if self.config.by_keyword else block(x, input_ids)
        logits, loss = self.head(x), None
        if labels is not None:
            loss = nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
            loss = loss + self.config.penalty * logits.logsumexp(-1).square().mean()
        return CausalLMOutput(loss=loss, logits=logits)


AutoConfig.register("own", OwnConfig)
AutoModelForCausalLM.register(OwnConfig, OwnForCausalLM)
