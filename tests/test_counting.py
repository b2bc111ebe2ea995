"""The count of FLOPs and bytes in the benchmarks."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks import counting


@pytest.mark.parametrize("key_heads", [8, 2])
@pytest.mark.parametrize("is_masked", [False, True])
def test_attention_is_counted_without_torchs_formula(key_heads, is_masked, monkeypatch):
    """Two products forward and five backward, of which a causal kernel makes half."""
    monkeypatch.setattr(counting, "flop_registry", {})
    query, key, value = (
        torch.empty(3, heads, 16, 32, device="meta", dtype=torch.bfloat16, requires_grad=True)
        for heads in (8, key_heads, key_heads)
    )
    mask = query.new_empty(3, 8, 16, 16) if is_masked else None
    flops, *_ = counting.counted(
        lambda: F.scaled_dot_product_attention(query, key, value, attn_mask=mask).sum().backward()
    )
    assert flops == 7 * 2 * (3 * 8 * 16 * 16 * 32) / (1 if is_masked else 2)


@pytest.mark.parametrize(
    ("work", "passes"),
    [
        (torch.empty_like, 0),
        (lambda x: x.new_empty(x.shape), 0),
        (lambda x: x.view(-1), 0),
        (lambda x: x.new_zeros(x.shape), 1),
        (lambda x: x.zero_(), 1),
        (lambda x: x.copy_(torch.empty_like(x)), 2),
        (lambda x: x.neg_(), 2),
        (lambda x: x.add_(torch.empty_like(x)), 3),
        (lambda x: torch.mul(x, x, out=torch.empty_like(x)), 3),
    ],
)
def test_only_what_is_read_or_written_counts_as_bytes(work, passes):
    matrix = torch.empty(8, 16, device="meta")
    assert counting.counted(lambda: work(matrix))[1] == passes * matrix.nbytes
