"""An architecture that transformers has never heard of, and its torch twin.

Its layers differ in their KV heads, its values are narrower than its keys, and it has a score function.
"""

import torch

import nxgraph as nx
from nxgraph import nn

CONFIG = dict(model_type="novel", vocab_size=101, width=20, heads=6, kv_heads=[3, 1], key_width=[8, 4])
VALUE_WIDTH = 3


def score(scores, head, q_pos, k_pos):
    return scores * (1 + 0.1 * head) - 0.05 * (q_pos - k_pos) + 0.3 * (k_pos % 3)


def novel(cfg, w, ids, cache, score=score, mistake=lambda n, x, cache: x):
    x = nn.embedding(w["embed"], ids, nx.split(cfg.vocab_size), cfg.width)
    for n, (count, key_width) in enumerate(zip(cfg.kv_heads, cfg.key_width, strict=True)):
        layer, (heads, kv_heads) = w["layers"][n], nx.heads(cfg.heads, count)
        q = nx.tap(layer["q"].path, nn.linear(layer["q"], x, (heads, key_width)))
        k = nn.linear(layer["k"], x, (kv_heads, key_width))
        v = nn.linear(layer["v"], x, (kv_heads, VALUE_WIDTH))
        out, cache = cache.attend(q, k, v, score=score if n else None)
        x = nx.tap(layer.path, mistake(n, x + nn.linear(layer["o"], out.flatten(1), cfg.width), cache))
    return x, lambda x: nn.head(w["head"], x, cfg.vocab_size), cache


class Layer(torch.nn.Module):
    def __init__(self, kv_heads, key_width, scored):
        super().__init__()
        self.kv_heads, self.scored = kv_heads, scored
        self.q, self.k, self.v = (
            torch.nn.Linear(20, size, bias=False)
            for size in (6 * key_width, kv_heads * key_width, kv_heads * VALUE_WIDTH)
        )
        self.o, self.dropout = torch.nn.Linear(6 * VALUE_WIDTH, 20, bias=False), torch.nn.Dropout(0.5)

    def forward(self, x):
        tokens = x.shape[1]
        q = self.q(x).view(tokens, 6, -1)
        k, v = (
            f(x).view(tokens, self.kv_heads, -1).repeat_interleave(6 // self.kv_heads, 1)
            for f in (self.k, self.v)
        )
        scores, at = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5, torch.arange(tokens)
        if self.scored:
            scores = score(scores, torch.arange(6)[:, None, None], at[:, None], at)
        shares = scores.masked_fill(at > at[:, None], -torch.inf).softmax(-1)
        return x + self.dropout(self.o(torch.einsum("hqk,khd->qhd", shares, v).flatten(1)))


class Novel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = torch.nn.Embedding(101, 20), torch.nn.Linear(20, 101, bias=False)
        self.layers = torch.nn.ModuleList([Layer(3, 8, scored=False), Layer(1, 4, scored=True)])

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)
