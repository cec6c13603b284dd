"""The Transformers model. Importing this package registers it with the Auto classes.

The model's files are copied into every checkpoint, so this folder stays flat, imports nothing else
of tokenmill, and reaches its own files only by `from .sibling import name`.
"""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from .configuration_tokenmill import TokenmillConfig
from .modeling_tokenmill import TokenmillForCausalLM, TokenmillModel
from .retrieval import RetrievalCache

__all__ = ["RetrievalCache", "TokenmillConfig", "TokenmillForCausalLM", "TokenmillModel"]

AutoConfig.register(TokenmillConfig.model_type, TokenmillConfig)
AutoModel.register(TokenmillConfig, TokenmillModel)
AutoModelForCausalLM.register(TokenmillConfig, TokenmillForCausalLM)

TokenmillConfig.register_for_auto_class()
TokenmillModel.register_for_auto_class("AutoModel")
TokenmillForCausalLM.register_for_auto_class("AutoModelForCausalLM")
