"""A causal transformer that runs over whole days in training and token by token in serving."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

# Keys and values of the tokens so far, two tensors a layer, each (batch, heads, tokens, width / heads).
Memory = list[Tensor]

CACHED = 1 << 18  # floats that stay in a CPU core's cache
LEVELS = 1 << 16  # of the random number that decides whether an element is dropped
UNFUSED_KEYS = range(48, 129)  # here plain products beat torch's fused CPU attention, which also lacks dropout


def dropout(x: Tensor, rate: float) -> Tensor:
    """On a CPU one 64-bit draw decides four elements, where torch's own dropout makes a draw for each."""
    if not rate or not x.is_cpu:
        return functional.dropout(x, rate)
    bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    dropped = int(rate * LEVELS)
    kept = bits.view(torch.int16)[: x.numel()].view_as(x) >= dropped - LEVELS // 2
    return x * kept.view(torch.uint8).to(x.dtype).mul_(LEVELS / (LEVELS - dropped))


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, rate: float) -> Tensor:
    """Attention, with dropout at this `rate` on its weights."""
    if mask is not None and query.is_cpu and (rate or key.shape[2] in UNFUSED_KEYS):
        scores = torch.where(mask, 0.0, -math.inf).add(query @ key.mT, alpha=query.shape[-1] ** -0.5)
        return dropout(scores.softmax(-1), rate) @ value
    return functional.scaled_dot_product_attention(query, key, value, mask, rate, causal)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x: Tensor, mask: Tensor | None, past: Memory | None, last: int | None) -> tuple[Tensor, Memory]:
        parts = self.qkv(self.attention_norm(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        if past:
            key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
        if last and mask is not None:
            x, query, mask = x[:, -last:], query[:, :, -last:], mask[:, :, -last:]
        rate = self.dropout * self.training
        mixed = attend(query, key, value, mask, mask is None and not past, rate)
        x = x + dropout(self.out(mixed.transpose(1, 2).flatten(2)), rate)
        return x + dropout(self.mlp(self.mlp_norm(x)), rate), [key, value]

    def mlp(self, x: Tensor) -> Tensor:
        """On a CPU, a layer whose weights fit the cache trains on as many tokens at a time as fit there too."""
        rows = CACHED // self.up.out_features
        if self.training and x.is_cpu and self.up.weight.numel() <= CACHED // 4 and x.shape[:2].numel() > rows:
            return torch.cat([self.down(self.up(part).relu_()) for part in x.flatten(0, 1).split(rows)]).view_as(x)
        return self.down(self.up(x).relu())


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, inner: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.blocks = nn.ModuleList(Block(width, heads, inner, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def empty_memory(self, batch: int) -> Memory:
        return [torch.zeros(batch, self.heads, 0, self.width // self.heads) for _ in range(2 * len(self.blocks))]

    def forward(
        self, x: Tensor, mask: Tensor | None = None, memory: Memory | None = None, last: int | None = None
    ) -> tuple[Tensor, Memory]:
        """(batch, tokens, width) in and out, and the memory extended by these tokens.

        Without a `mask` (true where a token may look), attention is causal; with `memory`, pass one token or a mask.
        With a mask, `last` asks for that many tokens' outputs alone, which spares the top block the others' work.
        """
        extended: Memory = []
        for index, block in enumerate(self.blocks):
            past = memory[2 * index : 2 * index + 2] if memory else None
            x, kept = block(x, mask, past, last if index + 1 == len(self.blocks) else None)
            extended += kept
        return self.norm(x), extended
