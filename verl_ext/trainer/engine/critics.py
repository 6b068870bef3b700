"""A value model for any family: its decoder, and one number for each token."""

from functools import cache
from typing import Any

import torch
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, MODEL_MAPPING, AutoModelForTokenClassification
from transformers.modeling_layers import GenericForTokenClassification
from transformers.modeling_outputs import TokenClassifierOutput

from verl_ext.popmask.families import decoder_of


def value_model_class(config: Any) -> Any:
    """transformers' class for token classification. Where a family has none, one is made from its generic head."""
    kind: Any = type(config)
    if kind in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING or kind not in MODEL_MAPPING:  # the second brings its own code
        return AutoModelForTokenClassification
    return _with_generic_head(MODEL_MAPPING[kind], kind)


def load_value_model(
    local_path: str, torch_dtype: torch.dtype, model_config: Any, trust_remote_code: bool
) -> torch.nn.Module:
    """In place of verl's `load_valuehead_model`."""
    options = {"dtype": torch_dtype, "trust_remote_code": trust_remote_code, "output_loading_info": True}
    model, report = value_model_class(model_config).from_pretrained(local_path, config=model_config, **options)
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(f"{model.base_model_prefix}.")):
        raise ValueError(f"{local_path} gives the critic no {missing[0]}. Set critic.model.path to another model.")
    return model


class _ValueHead(GenericForTokenClassification):
    def forward(self, input_ids: torch.Tensor, **inputs: Any) -> TokenClassifierOutput:
        """The generic one reads outputs that a recurrent decoder, or Llama 4's wrapper, lacks."""
        return TokenClassifierOutput(logits=self.score(decoder_of(self.base_model)(input_ids, **inputs)[0]))


@cache
def _with_generic_head(decoder: Any, config: type) -> type:
    family = next(base for base in decoder.__mro__ if base.__name__.endswith("PreTrainedModel"))
    traits = {"__module__": decoder.__module__, "config_class": config, "base_model_prefix": decoder.base_model_prefix}
    return type(family.__name__.replace("PreTrainedModel", "ForTokenClassification"), (_ValueHead, family), traits)
