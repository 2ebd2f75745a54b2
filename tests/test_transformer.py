"""The transformer's fast paths for a CPU, against torch's plain ones."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from bidray_algos.transformer import CACHED, UNFUSED_KEYS, Block, Transformer, attend, dropout


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def causal(tokens):
    return torch.ones(1, 1, tokens, tokens, dtype=torch.bool).tril()


@pytest.mark.parametrize("rate", [0.1, 0.9])
def test_dropout_drops_independently_at_its_rate_and_keeps_the_mean(rate):
    result = dropout(torch.ones(100_001, 4), rate)  # a row is one random draw
    assert result.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    assert_close((result == 0).float().mean(0), torch.full((4,), rate), atol=0.005, rtol=0)
    assert_close(result.T.corrcoef(), torch.eye(4), atol=0.02, rtol=0)


def test_dropout_follows_the_seed_at_any_shape():
    def draw(seed):
        torch.manual_seed(seed)
        return dropout(torch.ones(7, 9).T, 0.5)

    assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(2))


def test_unfused_attention_equals_torchs_and_drops_weights():
    tokens = UNFUSED_KEYS[0]
    query, key, value = torch.randn(3, 16, 2, tokens, 8)
    expected = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    assert_close(attend(query, key, value, causal(tokens), False, 0), expected)
    totals = attend(query, key, torch.ones_like(value), causal(tokens), False, 0.2)
    assert totals.mean() == pytest.approx(1, abs=0.03) and totals.std() > 0.05


def test_the_mlp_in_parts_equals_the_mlp_in_one():
    block = Block(width=4, heads=1, inner=1024, dropout=0).double()
    x = torch.randn(5, CACHED // 1024 // 2, 4, dtype=torch.float64, requires_grad=True)
    inputs = [x, *block.up.parameters(), *block.down.parameters()]
    parts, whole = block.train().mlp(x), block.eval().mlp(x)
    assert_close(parts, whole)
    assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in (parts, whole)))


def test_asking_for_the_last_tokens_changes_neither_them_nor_the_memory():
    trunk, x = Transformer(width=8, layers=2, heads=2, inner=8), torch.randn(3, 6, 8)
    everything, memory = trunk(x)
    assert_close(trunk(x, causal(6), last=2), (everything[:, -2:], memory))
