"""Small model folders to take apart, written without torch."""

import base64
import json
import math

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

CONFIG = dict(
    model_type="llama",
    vocab_size=600,  # so that the embedding is large enough to be mapped
    hidden_size=32,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=64,
    eos_token_id=None,
)
IDS = [3, 599, 41, 7, 0]


def weights(*, tied=False):
    shapes = {"model.embed_tokens": (600, 32), "model.norm": (32,), "lm_head": (600, 32)}
    for n in range(2):
        layer = {f"self_attn.{name}_proj": (32, 32) for name in "qkvo"}
        layer |= {"mlp.gate_proj": (24, 32), "mlp.up_proj": (24, 32), "mlp.down_proj": (32, 24)}
        layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random.standard_normal(shape, np.float32)
        / math.sqrt(shape[-1] if len(shape) > 1 else 1)
        for name, shape in shapes.items()
    }
    return tensors | ({"lm_head.weight": tensors["model.embed_tokens.weight"].copy()} if tied else {})


def without(tensors, *keys):
    return {key: value for key, value in tensors.items() if key not in keys}


def write_json(file, values):
    file.write_text(json.dumps(values, indent=2))


def write(folder, tensors=None, **config):
    """A Llama's config.json and, if there are `tensors`, its model.safetensors."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", CONFIG | config)
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    return folder


def write_shards(folder, tensors, save=save_file, name="model.safetensors"):
    """Three shards and their index. Returns the shards' names."""
    names = [name.replace(".", f"-{n}-of-3.") for n in (1, 2, 3)]
    places = {key: names[n % 3] for n, key in enumerate(tensors)}
    for shard in names:
        save({key: value for key, value in tensors.items() if places[key] == shard}, folder / shard)
    write_json(folder / f"{name}.index.json", {"weight_map": places})
    return names


def write_tokenizer(folder, words="abcdef", **settings):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate("?" + words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | settings)
    return folder


def _named_templates(folder):
    write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("a")
    (folder / "additional_chat_templates").mkdir()
    for name in ("tool_use", "rag"):
        (folder / f"additional_chat_templates/{name}.jinja").write_text(name)


def _versioned(folder):
    write_tokenizer(folder, "bacdef")
    (folder / "tokenizer.json").rename(folder / "tokenizer.4.0.0.json")
    write_tokenizer(folder, fast_tokenizer_files=["tokenizer.4.0.0.json"])


def _vocabulary_and_merges(folder):
    write_json(folder / "vocab.json", {"a": 0, "b": 1, "Ġ": 2, "Ġa": 3, "<|endoftext|>": 4})
    (folder / "merges.txt").write_text("#version: 0.2\nĠ a\n", encoding="utf-8")
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})


def _sentencepiece(folder):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto(trainer_spec=dict(model_type="BPE"), normalizer_spec=dict(name="identity"))
    kinds = {"<unk>": "UNKNOWN", "<s>": "CONTROL", "</s>": "CONTROL"}
    for n, piece in enumerate([*kinds, "▁a", "▁", "a", "b"]):
        proto.pieces.add(piece=piece, score=-n, type=kinds.get(piece, "NORMAL"))
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})


def _tekken(folder):
    special = [dict(rank=n, token_str=s, is_control=True) for n, s in enumerate(["<unk>", "<s>", "</s>"])]
    pieces = [bytes([n]) for n in range(256)] + [b" a"]
    vocab = [dict(rank=n, token_bytes=base64.b64encode(piece).decode()) for n, piece in enumerate(pieces)]
    config = dict(pattern=r" ?\w+", default_vocab_size=260, default_num_special_tokens=3, version="v7")
    write_json(folder / "tekken.json", dict(config=config, vocab=vocab, special_tokens=special))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"})


# Each writes a tokenizer into a folder, in one of the layouts that transformers reads.
TOKENIZERS = {
    "named templates": _named_templates,
    "versioned": _versioned,
    "vocabulary and merges": _vocabulary_and_merges,
    "sentencepiece": _sentencepiece,
    "tekken": _tekken,
}
