"""Steering and patching a transformers model with torch's hooks."""

import contextlib

import numpy as np
import tiny
import torch


def noise(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@contextlib.contextmanager
def edited(reference, steer=None, patch=None):
    """Each named module's output is replaced over the first tokens, and then has a vector added."""

    def hook(name):
        def edit(module, inputs, output):
            x = (output[0] if isinstance(output, tuple) else output).clone()
            rows = x.view(-1, x.shape[-1])
            if name in (patch or {}):
                rows[: len(patch[name])] = torch.as_tensor(patch[name])
            rows += torch.as_tensor((steer or {}).get(name, 0))
            return (x, *output[1:]) if isinstance(output, tuple) else x

        return reference.get_submodule(name).register_forward_hook(edit)

    with contextlib.ExitStack() as stack:
        for name in {*(steer or ()), *(patch or ())}:
            stack.enter_context(hook(name))
        yield reference


def logits(reference, ids, **edits):
    with edited(reference, **edits):
        return tiny.logits(reference, ids)
