"""Tiny random checkpoints that transformers saves, and transformers' own results for them."""

import numpy as np
import torch
import transformers

# Odd sizes, so that nothing divides evenly among devices, pages or vector registers.
LLAMA = dict(
    vocab_size=101,
    hidden_size=36,
    intermediate_size=53,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=3,
    head_dim=10,
    max_position_embeddings=256,
)


def save(folder, model_type="llama", *, seed=0, **config):
    """Save a checkpoint with no EOS in `folder`, and return it as a float32 transformers model.

    Its weights are large enough, and its norms and biases far enough from 1 and 0, that a mistake shows.
    """
    no_special_tokens = dict(bos_token_id=None, eos_token_id=None, pad_token_id=None)
    config = transformers.AutoConfig.for_model(model_type, **no_special_tokens | config)
    is_wrapper = "text_config" in config.sub_configs
    auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    saved = model.state_dict()
    buffers = [x for name, x in model.named_buffers() if name in saved and x.is_floating_point()]
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in [*model.parameters(), *buffers]:
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim <= 1:
                parameter += 0.3 * noise
            else:
                parameter.copy_(1.5 * noise / parameter.shape[-1] ** 0.5)
        for name, parameter in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):  # By default most heads forget a token at once.
                noise = torch.randn(parameter.shape, generator=generator)
                parameter.copy_(0.5 * noise - 2 * name.endswith("A_log"))
    model.save_pretrained(folder)
    return model


def logits(reference, ids):
    """transformers' logits, with no cache."""
    with torch.no_grad():
        return reference(torch.tensor([list(ids)]), use_cache=False).logits[0].float().numpy()


def greedy(reference, ids, count):
    """transformers' greedy tokens, with no cache."""
    ids = list(ids)
    for _ in range(count):
        ids.append(int(logits(reference, ids)[-1].argmax()))
    return ids[len(ids) - count :]


def prompt(length, seed=0, vocabulary=101):
    return np.random.default_rng([seed, length]).integers(vocabulary, size=length).tolist()
