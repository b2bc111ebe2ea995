"""The mathematics of `paper` and `step`, on arbitrary gradients and metrics."""

import itertools
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import LlamaConfig

from geounlearn.distributed.backend import Backend
from geounlearn.distributed.launch import Launch
from geounlearn.trainer_ext.geometry import GEOMETRIES, history
from geounlearn.trainer_ext.geometry.metric import OptimizerMetric

SIZE = 23


class OneTensor(nn.Module):
    dtype, device, config = torch.float64, torch.device("cpu"), LlamaConfig()

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(SIZE, dtype=torch.float64))


@st.composite
def problems(draw):
    """(U [n, k], g [n], H [n]), where columns of U may be zero, tiny, repeated or sums of others."""
    source = torch.Generator().manual_seed(draw(st.integers(0, 10**6)))

    def normal():
        return torch.randn(SIZE, generator=source, dtype=torch.float64)

    columns = []
    for kind in draw(
        st.lists(st.sampled_from(["new", "new", "zero", "tiny", "twin", "sum"]), min_size=1, max_size=6)
    ):
        earlier = columns or [normal()]
        kinds = {"new": normal(), "zero": 0 * normal(), "tiny": 1e-9 * normal(), "twin": -3 * earlier[0]}
        columns.append(
            kinds.get(kind, earlier[0] + earlier[0].norm() * nn.functional.normalize(earlier[-1], dim=0))
        )
    return torch.stack(columns, dim=1), normal(), normal().mul(1.5).exp()


def primed(name, u, h, **settings):
    """A geometry that has seen the columns of U as retain gradients, under an Adam whose metric is H."""
    model = OneTensor()
    optimizer = torch.optim.AdamW(model.parameters(), eps=0.0)
    optimizer.state[model.weight] = {"step": torch.tensor(3.0), "exp_avg_sq": (1 - 0.999**3) / h**2}
    geometry = GEOMETRIES[name](model, GEOMETRIES[name].Settings(project_scope="all", **settings))
    geometry.prepare(optimizer, list, Launch())
    geometry.start(Backend(model, Launch()))
    for step, column in enumerate(u.T):
        if step:
            geometry.end_step(False)
        geometry.add_retain_gradient([column], 1.0)
    return geometry, model.weight


def paper(u, g, h, alpha=0.0, **settings):
    geometry, weight = primed("paper", u, h, **settings)
    weight.grad = g + alpha * u[:, -1]
    with patch.object(history, "CPU_COLUMNS", 7):
        geometry.project_gradient(alpha, True)
    return weight.grad - alpha * u[:, -1], geometry.logs


def step(u, d, h):
    geometry, weight = primed("step", u, h)
    geometry.project_gradient(1.0, False)
    geometry.before_step(True)
    weight.data += d
    with patch.object(history, "CPU_COLUMNS", 7):
        geometry.after_step(True)
    return weight.detach()


def unit(u):
    return nn.functional.normalize(u, dim=0, eps=1e-300)


def dense(u, g, h):
    u = unit(u)
    return g - u @ torch.linalg.pinv(u.T @ (h[:, None] * u), rtol=1e-12) @ u.T @ (h * g)


def h_norm(x, h):
    return (x * h * x).sum().sqrt()


@given(problems(), st.sampled_from([0.0, 1.0, 10.0]))
def test_paper_is_the_dense_formula_and_orthogonal_to_every_retain_gradient(problem, alpha):
    u, g, h = problem
    projected, logs = paper(u, g, h, alpha)
    torch.testing.assert_close(projected, dense(u, g, h))
    assert (unit(u).T @ (h * projected)).abs().max() < 1e-9 * h_norm(g, h)
    assert logs["gradient_removed"] == pytest.approx(float(h_norm(g - projected, h) / h_norm(g, h)), abs=1e-7)


@given(problems())
def test_paper_is_idempotent(problem):
    u, g, h = problem
    once, _ = paper(u, g, h)
    torch.testing.assert_close(paper(u, once, h)[0], once)


@given(problems(), st.integers(0, 100), st.sampled_from([1e-3, 0.1, 10.0]))
def test_no_safe_direction_of_equal_norm_forgets_faster(problem, seed, distance):
    u, g, h = problem
    projected, _ = paper(u, g, h)
    noise = torch.randn(SIZE, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    rival = dense(u, projected + distance * noise, h)
    rival *= h_norm(projected, h) / h_norm(rival, h)
    assert (g * h * rival).sum() < (g * h * projected).sum()


@given(problems(), st.integers(1, 3))
def test_paper_knows_only_the_last_gradients(problem, rank):
    u, g, h = problem
    torch.testing.assert_close(paper(u, g, h, rank=rank)[0], dense(u[:, -rank:], g, h))


@given(problems(), st.sampled_from([0.05, 0.5]))
def test_the_kept_in_span_part_is_capped_and_never_raises_the_retain_loss(problem, cap):
    u, g, h = problem
    orthogonal = dense(u, g, h)
    kept = paper(u, g, h, in_span=cap)[0] - orthogonal
    assert h_norm(kept, h) <= cap * h_norm(orthogonal, h) * (1 + 1e-9)
    assert (unit(u)[:, -1] * h * kept).sum() >= -1e-9
    assert dense(u, kept, h).norm() < 1e-8


def test_an_in_span_part_is_kept_only_with_the_harmless_sign():
    u, orthogonal = torch.eye(SIZE, dtype=torch.float64)[:2]
    h = torch.ones_like(u)
    assert paper(u[:, None], orthogonal + 2 * u, h, in_span=0.5)[0][0] == pytest.approx(0.5)
    assert paper(u[:, None], orthogonal - 2 * u, h, in_span=0.5)[0][0] == pytest.approx(0.0)


@given(problems())
def test_step_is_the_nearest_point_of_the_cone(problem):
    u, d, h = problem
    # The nearest point lies on a face: try them all.
    faces = (
        list(face) for k in range(u.shape[1] + 1) for face in itertools.combinations(range(u.shape[1]), k)
    )
    candidates = [h * dense(u[:, face], d / h, h) if face else d for face in faces]
    feasible = [x for x in candidates if (unit(u).T @ x).max() < 1e-9]
    torch.testing.assert_close(step(u, d, h), min(feasible, key=lambda x: h_norm(x - d, 1 / h)))


@pytest.mark.parametrize("apart", [1, 0.03, 0])
@pytest.mark.parametrize("seed", range(3))
def test_products_in_bfloat16_give_the_exact_projections(apart, seed, monkeypatch):
    """As on a GPU, with retain gradients that are far apart, close together or multiples of one."""
    monkeypatch.setitem(globals(), "SIZE", 2000)
    source = torch.Generator().manual_seed(seed)
    shared, own, metric, *others = torch.randn(9, SIZE, generator=source, dtype=torch.float64)
    u = (shared + apart * torch.stack(others)).T * torch.arange(1, 7)
    g, h = own + shared + apart * others[0], metric.mul(1.5).exp()
    exact = paper(u, g, h)[0], step(u, h * g, h) / h
    monkeypatch.setattr(history, "factor_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(history, "inner_products", lambda left, right: left.float() @ right.float().T)
    monkeypatch.setattr(torch, "finfo", {torch.float64: torch.finfo(torch.float32)}.get)
    for found, wanted in zip((paper(u, g, h)[0], step(u, h * g, h) / h), exact, strict=True):
        assert 0 < h_norm(found - wanted, h) < 0.01 * h_norm(g, h)


def test_the_metric_is_on_the_parameters_device_when_the_state_is_paged():
    parameter = torch.nn.Parameter(torch.zeros(4, device="meta"))
    optimizer = torch.optim.AdamW([parameter])
    optimizer.state[parameter] = {"state2": torch.ones(4), "step": 1}
    assert OptimizerMetric(optimizer).inverse(parameter, slice(0, 2)).device == parameter.device


def test_a_combination_of_a_bfloat16_history_survives_terms_that_cancel():
    source = torch.Generator().manual_seed(0)
    first, difference = torch.randn(2, 4000, generator=source)
    u = torch.stack([first, first + difference / 30]).bfloat16()
    c = torch.tensor([30.123, -30.0456], dtype=torch.float64)
    found = history.HistoryGeometry.combination(SimpleNamespace(dtype=torch.float32), u, c, slice(None))
    exact = c @ u.double()
    assert (found - exact).norm() < 0.004 * exact.norm() < ((c.bfloat16() @ u) - exact).norm() / 10
