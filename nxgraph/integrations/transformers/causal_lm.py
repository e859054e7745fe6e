"""What `model.as_transformers()` returns. transformers prepares every call; only the computing is ours."""

import contextlib
import copy
import warnings
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation.utils import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

from nxgraph.checkpoint.generation_config import READERS, file_of, read
from nxgraph.errors import Error
from nxgraph.integrations.transformers import sampling
from nxgraph.integrations.transformers.source import LoadedModel
from nxgraph.integrations.transformers.stepping import PagedCache, unpadded

# They configure torch's cache and compiler, which take no part here.
_TORCH_ONLY = ("cache_implementation", "cache_config", "max_cache_len", "compile_config")
_MEDIA_INPUTS = ("pixel_values", "pixel_values_videos", "input_features")
_USUAL_INPUTS = {"attention_mask", "cache", "use_cache", "logits_to_keep", "tokenizer"}


@dataclass
class _Call:
    """What the hooks under one `generate` need to know of it."""

    most_columns: int  # With more, the longest row would pass the model's limit.
    customised: bool  # whether the caller gave processors or criteria
    shortened: bool = False
    caches: list[PagedCache] = field(default_factory=list)


_call: ContextVar[_Call | None] = ContextVar("nxgraph_generate", default=None)


def _refuse(arguments: dict[str, Any]) -> None:
    if names := [name for name, value in arguments.items() if value is not None and value is not False]:
        raise Error(f"as_transformers() does not support {', '.join(names)}: see docs/transformers.md")


def _refuse_media(config: Any, rows: list[list[int]]) -> None:
    """A multimodal chat template leaves a placeholder token for each image, audio or video part."""
    for kind, name in (("an image", "image"), ("audio", "audio"), ("a video", "video")):
        token = getattr(config, f"{name}_token_id", None)
        if hasattr(config, "text_config") and any(token in row for row in rows):
            raise Error(
                f"nxgraph runs text models, and the prompt has the placeholder of {kind}, token {token}"
            )


class NxgraphForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[no-untyped-call]
    """It has no parameters of its own: `source` is the `nx.Model` that computes."""

    def __init__(self, source: LoadedModel) -> None:
        config = copy.deepcopy(source.config)
        config._attn_implementation, config.vocab_size = "eager", source.vocab_size
        _set_context_length(config, source.max_length)
        super().__init__(config)
        self.source, self.name_or_path = source, source.name
        self.generation_config = _generation_config(source.generation_config)
        self.training = False

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def _get_name(self) -> str:
        """The name that `repr` shows."""
        return type(self).__qualname__

    def save_pretrained(self, *_: Any, **__: Any) -> NoReturn:
        raise Error("as_transformers() holds no weights to save")

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        cache = others.pop("past_key_values", None) if cache is None else cache
        others.pop("tokenizer", None)  # `generate` uses it for stop strings, and then hands it on
        _refuse(others)
        input_ids = _checked(input_ids)
        if not isinstance(logits_to_keep, int) or logits_to_keep < 0:
            raise Error(f"logits_to_keep must be a whole number of at least 0, not {logits_to_keep!r}")
        rows, columns = self._open(cache), input_ids.shape[1]
        logits: Any = rows.advance(input_ids, attention_mask, min(logits_to_keep or columns, columns))
        kept: Any = None if cache is None and use_cache is False else rows
        if kept is None:
            rows.release()
        output = CausalLMOutputWithPast(logits=logits, cache=kept)
        return output.to_tuple() if return_dict is False else output

    def generate(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: Any = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        """transformers' `generate`. Each row continues from its last real token, wherever its padding is."""

        def setting(name: str) -> Any:
            configured = (getattr(c, name, None) for c in (generation_config, self.generation_config))
            return options.get(name, next((value for value in configured if value is not None), None))

        if setting("cache_implementation") not in (None, "dynamic", "hybrid"):
            _refuse({"cache_implementation": True})
        _refuse({name: setting(name) for name in (*_TORCH_ONLY[1:], "inputs_embeds", "position_ids")})
        _refuse({name: setting(name) for name in ("output_attentions", "output_hidden_states")})
        _refuse({name: options.get(name) for name in _MEDIA_INPUTS})
        if setting("stop_strings"):
            options.setdefault("tokenizer", self.source.tokenizer)

        prompts = options.pop("input_ids", None) if inputs is None else inputs
        call = _Call(self.source.max_length, bool(logits_processor or stopping_criteria))
        if prompts is not None:
            prompts, mask = _checked(prompts), options.get("attention_mask")
            if mask is None:
                mask = _inferred_mask(prompts, setting("pad_token_id"), setting("eos_token_id"))
            _require_whole(prompts, mask, options.get("cache", options.get("past_key_values")))
            rows = [self.source.encode(row) for row in unpadded(prompts, mask)]
            _refuse_media(self.config, rows)
            longest = max(map(len, rows))
            if longest == self.source.max_length:
                raise Error(f"the prompt has {longest} tokens, the model's limit, so none can follow")
            call.most_columns += prompts.shape[1] - longest
            # transformers' processors and loops take padding to be on the left.
            order = (mask != 0).argsort(dim=1, stable=True)
            inputs, options["attention_mask"] = prompts.gather(1, order), mask.gather(1, order).long()

        outer = _call.set(call)
        try:
            output: Any = super().generate(
                inputs, generation_config, logits_processor, stopping_criteria, *arguments, **options
            )
        finally:
            for cache in call.caches:
                cache.release()
            _call.reset(outer)

        sequences = getattr(output, "sequences", output)
        if prompts is not None and inputs is not None and not prompts.equal(inputs):
            for ids in (sequences, getattr(getattr(output, "cache", None), "ids", None)):
                if ids is not None:
                    ids[:, : prompts.shape[1]] = prompts.repeat_interleave(len(ids) // len(prompts), 0)
        if call.shortened and sequences.shape[1] == call.most_columns:
            warnings.warn(
                f"generation ended at the model's limit of {self.source.max_length} tokens", stacklevel=2
            )
        return output

    def _open(self, cache: Any) -> PagedCache:
        rows = PagedCache(self.source) if cache is None else cache
        if not isinstance(rows, PagedCache) or rows.model is not self.source:
            raise Error(f"cache must be one that this model returned, not a {type(cache).__name__}")
        if (call := _call.get()) and rows not in call.caches:
            call.caches.append(rows)
        return rows

    # Hooks that transformers' `generate` calls, in this order.

    def _prepare_generated_length(self, *arguments: Any, **options: Any) -> Any:
        config = super()._prepare_generated_length(*arguments, **options)  # type: ignore[misc]
        if (call := _call.get()) and config.max_length > call.most_columns:
            config.max_length, call.shortened = call.most_columns, True
        return config

    def _prepare_cache_for_generation(  # type: ignore[override]
        self, generation_config: Any, model_kwargs: dict[str, Any], *_: Any, **__: Any
    ) -> None:
        given = model_kwargs.pop("cache", None)
        if generation_config.use_cache is not False:
            model_kwargs["cache"] = self._open(given)
            model_kwargs["cache"].reset()  # the prompts hold its tokens, and prefix reuse finds their pages

    def _sample(
        self,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        call, config = _call.get(), generation_config
        ordinary = call and not call.customised and not synced_gpus and inputs.keys() <= _USUAL_INPUTS
        if not (ordinary and sampling.covers(config, [*logits_processor, *stopping_criteria])):
            return super()._sample(  # type: ignore[misc]
                input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **inputs
            )
        sequences: Any = sampling.sample(
            self.source, input_ids, inputs.get("attention_mask"), config, streamer
        )
        if (cache := inputs.get("cache")) is not None:
            cache.ids = sequences[:, :-1].cpu().clone()
        return (
            GenerateDecoderOnlyOutput(sequences, cache=cache) if config.return_dict_in_generate else sequences
        )


def _set_context_length(config: Any, length: int) -> None:
    """Tools such as lm-evaluation-harness truncate their inputs to the length that they read here."""
    text_config = getattr(config, "text_config", None) or config
    text_config.max_position_embeddings = length
    if hasattr(text_config, "n_positions"):  # They read this name first.
        text_config.n_positions = length


def _generation_config(written: Mapping[str, Any]) -> GenerationConfig:
    """The generation config, with the values normalised that transformers would refuse, such as top_k=-1."""
    values = {name: value for name, value in written.items() if name not in _TORCH_ONLY}
    for name in values.keys() & READERS.keys():
        with contextlib.suppress(Error):  # a call may override a bad value, and else transformers reports it
            value = read(written, name)
            values[name] = value[0] if name == "eos_token_id" and len(value or ()) == 1 else value
    try:
        return GenerationConfig.from_dict(values)
    except (TypeError, ValueError) as error:
        raise Error(f"{file_of(written)}: {error}") from None


def _checked(ids: Any) -> torch.Tensor:
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel():
        found = f"the shape {tuple(ids.shape)}" if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise Error(f"input_ids must be a tensor of [rows, tokens] that is not empty, not {found}")
    return ids


def _require_whole(ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> None:
    """`generate` reads the earlier tokens from `ids`, and so would lose those that only a cache has."""
    cached = cache.get_seq_length() if isinstance(cache, PagedCache) else 0
    if cached and (ids.shape[1] < cached or ids.shape[1] < mask.shape[-1]):
        raise Error(
            f"with a cache, input_ids must be the whole sequence, its {cached} cached tokens included"
        )


def _inferred_mask(ids: torch.Tensor, pad: Any, eos: Any) -> torch.Tensor:
    """transformers' rule for a call with no mask: the pad id is padding, unless it is also an EOS."""
    if pad is None or (eos is not None and (torch.as_tensor(eos) == pad).any()):
        return torch.ones_like(ids)
    return ids.ne(pad)


# `pipeline` logs an error unless the class's `__name__` is on its list, where this is the only name for a
# wrapper around any causal model. Renaming our own class leaves transformers' tables as they are.
NxgraphForCausalLM.__name__ = "PeftModelForCausalLM"
