from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bidray_algos.model import Source, TrainSettings
from bidray_algos.rllib.algorithm import next_stop
from bidray_algos.update import Diverged, Updater, build_model, learning_rate_factor
from toy_model import Toy, ToySettings, make_data


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return Toy.open_data(None, Source(str(make_data(tmp_path_factory.mktemp("data")))))


def updater(seed=0, rank=0, device="cpu", **settings):
    return Updater(build_model(Toy, ToySettings(**settings), {}, seed), seed, rank, device)


def same(one, other):
    return all(map(torch.equal, one.model.state_dict().values(), other.model.state_dict().values(), strict=True))


def test_learning_rate_rises_then_follows_half_a_cosine():
    settings = TrainSettings(updates=10, warmup=0.2)
    assert [learning_rate_factor(settings, update) for update in (0, 1, 2, 6, 10)] == pytest.approx([0.5, 1, 1, 0.5, 0])
    assert learning_rate_factor(TrainSettings(updates=10, schedule="constant"), 9) == 1


def test_updates_equal_a_plain_torch_loop(data):
    ours, plain = (updater(updates=20, warmup=0, weight_decay=0.1, max_grad_norm=0.5) for _ in range(2))
    batch = plain.model.sample(data, np.random.default_rng(0))
    ours.model.sample = lambda data, rng: batch
    ours.model.net[0].p = plain.model.net[0].p = 0
    optimizer = torch.optim.AdamW(plain.model.parameters(), lr=0.1, weight_decay=0.1)
    schedule, errors = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20), []
    for _ in range(20):
        losses = plain.model(batch)
        errors.append(losses["error"].item())
        optimizer.zero_grad()
        (losses["error"] + 1e-3 * losses["size"]).backward()
        torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            plain.model.after_update()
    assert ours.run(data, 20)["error"] == pytest.approx(np.mean(errors), rel=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict())


@given(st.lists(st.integers(1, 5), min_size=2, max_size=4))
def test_weights_do_not_depend_on_where_a_run_is_saved_and_loaded(data, counts):
    whole, cut = updater(), updater()
    whole.run(data, sum(counts))
    for count in counts:
        torch.rand(count)
        cut.run(data, count)
        saved, cut = cut, updater()
        cut.model.load_state_dict(saved.model.state_dict())
        cut.load_state_dict(saved.state_dict())
    assert same(whole, cut)


def test_seeds_and_ranks_draw_differently_and_leave_the_callers_generator_alone(data):
    before = torch.get_rng_state()
    first, other_rank, other_seed = updater(), updater(rank=1), updater(seed=1)
    assert same(first, other_rank) and not same(first, other_seed)
    assert len({each.run(data, 1)["error"] for each in (first, other_rank, other_seed)}) == 3
    assert torch.equal(torch.get_rng_state(), before)


def test_concurrent_threads_get_the_same_weights_as_alone(data):
    def train_weights(seed):
        trained = updater(seed, batch_size=256)
        for _ in range(10):
            trained.run(data, 20)
        return torch.cat([parameter.flatten() for parameter in trained.model.parameters()]).tolist()

    expected = list(map(train_weights, range(3)))
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(train_weights, range(3))) == expected


def test_a_non_finite_loss_or_weight_is_named(data):
    with pytest.raises(Diverged, match="the error loss turned non-finite by update 5"):
        updater(poison_at=3).run(data, 5)
    broken = updater()
    broken.model.net[1].bias.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(Diverged, match="a weight turned non-finite by update 1"):
        broken.run(data, 1)


@given(st.integers(1, 200), st.integers(1, 30))
def test_validations_are_evenly_spread_and_end_on_the_last_update(updates, validations):
    settings, stops = TrainSettings(updates=updates, validations=validations), [0]
    while stops[-1] < updates:
        stops.append(next_stop(settings, stops[-1]))
    assert (len(stops) - 1, stops[-1]) == (min(updates, validations), updates)
    assert np.ptp(np.diff(stops)) <= 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_cuda_graph_learns_and_resumes(data):
    whole, first, second = (updater(device="cuda") for _ in range(3))
    whole.run(data, 60)
    first.run(data, 30)
    second.model.load_state_dict(first.model.state_dict())
    second.load_state_dict(first.state_dict())
    second.run(data, 30)
    assert whole.model.count == 60  # the warm-up updates were undone
    torch.testing.assert_close(second.model.state_dict(), whole.model.state_dict())
    with torch.no_grad():
        assert whole.model.eval().validate(data)["fit"] > 0.95
