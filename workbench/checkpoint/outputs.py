"""What a model gives: next tokens, or an output of its own, as an encoder does."""

from __future__ import annotations

from typing import Any

from torch import nn

from workbench.base.errors import UsageError
from workbench.trace.schema import Output

# transformers' classes that generate nothing, with their tables in `modeling_auto`.
_AUTO_CLASSES = {
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "AutoModel": "MODEL_MAPPING_NAMES",
    "AutoModelForTextEncoding": "MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES",
}
_GENERATORS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
_AUDIO_INPUTS = ("input_features", "input_values")


def _of_head(name: str, config: Any) -> Output | None:
    if name.endswith("ForSequenceClassification"):
        apart = config.problem_type in ("regression", "multi_label_classification")
        return "scores" if apart or config.num_labels == 1 else "labels"
    if name.endswith(("ForTokenClassification", "ForMaskedLM")):
        return "labels"
    return "scores" if name.endswith("ForQuestionAnswering") else None


def output_of(model: nn.Module) -> Output:
    """A module that is not transformers' is taken to map token ids to logits."""
    own: Any = model
    if not hasattr(model, "can_generate") or own.can_generate():
        declared: Output = vars(model).get("workbench_output", "tokens")
        return declared
    name, size = type(model).__name__, getattr(own.config, "vocab_size", None)
    if kind := _of_head(name, own.config):
        return kind
    heads = (m for n, m in model.named_modules() if n.count(".") < 2 and isinstance(m, nn.Linear))
    predicts = any(head.out_features == size != head.in_features for head in heads)
    return "tokens" if predicts or name.endswith(_GENERATORS) else "vectors"


def named_head(config: Any, root: str | None = None) -> tuple[str, Output] | None:
    """The auto class and the output of a checkpoint that names a class which generates nothing.

    `root`, the class that a trace was made with, comes before the checkpoint's word.
    """
    from transformers.models.auto import modeling_auto

    name = root or next(iter(config.architectures or ()), "")
    if name.endswith(_GENERATORS):
        return None
    own = getattr(config, "auto_map", None) or {}
    for auto, table in _AUTO_CLASSES.items():
        stock = getattr(modeling_auto, table).get(config.model_type)
        if name and name in (stock, str(own.get(auto)).rpartition(".")[2]):
            # These are saved with no head of their own, and take it from their embeddings.
            is_whole = any(
                getattr(config, n, None) for n in ("is_encoder_decoder", "vision_config")
            )
            if auto != "AutoModel" or not is_whole:
                return auto, _of_head(name, config) or "vectors"
    return None


def require_text_model(model_class: object) -> None:
    takes = getattr(model_class, "main_input_name", "input_ids")
    if takes in _AUDIO_INPUTS:
        raise UsageError(
            f"{getattr(model_class, '__name__', '')} is an audio model, and audio is not supported "
            "yet. Compare two of its modules on example tensors, with inputs=."
        )


def require_text_checkpoint(config: Any) -> None:
    import transformers

    for name in config.architectures or ():
        require_text_model(getattr(transformers, name, None))


def without_pooler(model: nn.Module) -> nn.Module:
    """Many embedding checkpoints leave BERT's pooler out. Their output does not depend on it."""
    if "pooler" in model._modules and output_of(model) == "vectors":
        model._modules["pooler"] = None
    return model
