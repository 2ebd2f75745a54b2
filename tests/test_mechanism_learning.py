"""Deep GSP, CGA and the `mechanism` commands."""

import json
import shutil

import numpy as np
import pytest
import torch

from bidray import mechanisms
from bidray_algos.mechanisms.cga import Cga
from bidray_algos.mechanisms.deep_gsp import DeepGsp
from bidray_algos.model import Source
from bidray_algos.update import Updater, build_model
from bidray_envs.errors import BidrayError
from bidray_envs.mechanisms import metrics
from bidray_envs.mechanisms.auction import EMPTY
from bidray_envs.mechanisms.optimal import Enumerated
from bidray_envs.mechanisms.ranked import Ugsp
from bidray_envs.storage import Location

SMALL = {"requests": 100, "candidates": 6}
QUICK = {**SMALL, "width": 16, "batch_size": 32}


def trained(model_type, dataset, updates, **settings):
    settings = model_type.settings_type.parse(QUICK, {"updates": max(updates, 1)}, settings)
    data = model_type.open_data(settings, Source(str(dataset)))
    model = build_model(model_type, settings, model_type.describe(data), 0)
    if updates:
        Updater(model, 0).run(data, updates)
    return model, data


def exported(model, folder):
    model.export(Location.of(folder), {})
    return folder


@pytest.fixture(scope="module")
def deep_gsp(small_dataset):
    return trained(DeepGsp, small_dataset, 150, tolerance=1, learning_rate=0.01)


@pytest.fixture(scope="module")
def cga(small_dataset):
    return trained(Cga, small_dataset, 120, learning_rate=0.01)


def test_deep_gsp_starts_as_gsp(small_dataset):
    model, data = trained(DeepGsp, small_dataset, 0)
    np.testing.assert_allclose(model.mechanism().run(data.validation), Ugsp().run(data.validation), rtol=1e-5)


def test_deep_gsp_learns_to_win_clicks_at_nearly_exact_prices(deep_gsp):
    model, data = deep_gsp
    found = model.validate(data)
    assert found["ctr_over_gsp"] > 1.15
    assert found["monotonicity"] > 0.98 and found["payment_error"] < 0.05
    assert metrics.above_bid(data.validation, model.mechanism().run(data.validation)) == 0


def test_smooth_transition_protects_advertisers(small_dataset, deep_gsp, monkeypatch):
    monkeypatch.setattr("bidray_algos.mechanisms.deep_gsp.MULTIPLIER_RATE", 0.08)  # for a run an eighth as long
    free, data = deep_gsp
    held, _ = trained(DeepGsp, small_dataset, 150, **free.settings.model_dump(exclude={"updates"}) | {"tolerance": 0})
    floor = metrics.utilities(data.train, Ugsp().run(data.train))
    lost_free, lost_held = (
        (floor - metrics.utilities(data.train, model.mechanism().run(data.train))).clip(0).sum()
        for model in (free, held)
    )
    assert not free.multipliers.any() and held.multipliers.any()
    assert lost_held < 0.8 * lost_free


def test_the_monotonicity_loss_measures_falling_scores(small_dataset):
    model, data = trained(DeepGsp, small_dataset, 0)
    batch = model.sample(data, np.random.default_rng(0))
    for power, loss in ((-0.5, 0), (-3, 2)):  # the score is bid^(1 + power)
        model.act = lambda features, bid, advertiser, power=power: power * bid
        assert model(batch)["monotonicity"].item() == pytest.approx(loss, abs=1e-3)
        assert model(batch)["sensitivity"].item() == pytest.approx(power**2, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "trains"),
    [
        ("deep_gsp", {"critic": {"critic"}, "actor": {"actor", "boost"}, "transition": {"multipliers"}}),
        ("cga", {part: {part} for part in ("evaluator", "generator", "payment", "multiplier")}),
    ],
)
def test_each_loss_trains_its_own_net(request, name, trains):
    model, data = request.getfixturevalue(name)
    losses = model(model.sample(data, np.random.default_rng(0)))
    names, parameters = zip(*model.named_parameters(), strict=True)
    for loss, expected in trains.items():
        gradients = torch.autograd.grad(losses[loss], parameters, retain_graph=True, allow_unused=True)
        assert {key.split(".")[0] for key, found in zip(names, gradients, strict=True) if found is not None} == expected


def test_cga_learns_clicks_pages_and_prices(small_dataset, cga):
    (model, data), (fresh, _) = cga, trained(Cga, small_dataset, 0)
    requests = data.train
    virtual = requests.bidding(model.prior.virtual_value(requests.bid, model.prior.forecast(requests)))
    pages = (one.run(requests).page for one in (fresh.mechanism(), model.mechanism(), Enumerated(model.prior)))
    before, after, best = ((requests.clicks(page) * virtual.on(page).bid).sum() for page in pages)
    assert before < after <= best and after > 0.97 * best
    start, end = fresh.validate(data), model.validate(data)
    assert end["click_error"] < 0.4 * start["click_error"]
    fresh.load_state_dict({key: value for key, value in model.state_dict().items() if "payment" not in key}, False)
    unpriced = fresh.validate(data)
    assert end["regret"] < 0.05 * end["rpm"] and end["objective"] > unpriced["objective"]


def test_cga_pages_are_sound_and_ignore_the_order_of_candidates(cga):
    model, data = cga
    requests = data.validation.bidding(data.validation.bid * (np.arange(6) != 0))
    page, price = outcome = model.mechanism().run(requests)
    assert (page != 0).all() and metrics.above_bid(requests, outcome) == 0
    assert (np.diff((page == EMPTY).astype(int)) >= 0).all() and not price[page == EMPTY].any()
    assert all(len(set(row[row != EMPTY])) == (row != EMPTY).sum() for row in page)
    mirrored = model.mechanism().run(requests.on(np.tile(np.arange(6)[::-1], (len(requests), 1))))
    assert (np.where(page == EMPTY, EMPTY, 5 - page) == mirrored.page).mean() > 0.99


@pytest.mark.parametrize("name", ["deep_gsp", "cga"])
def test_an_exported_mechanism_runs_the_same_auction(request, name, tmp_path):
    model, data = request.getfixturevalue(name)
    loaded = mechanisms.load(exported(model, tmp_path))
    np.testing.assert_array_equal(loaded.run(data.validation), model.mechanism().run(data.validation))
    assert {file.name for file in tmp_path.iterdir()} == {"mechanism.json", "mechanism.safetensors"}


def test_mistakes_get_one_clear_line(small_dataset, cga, deep_gsp, tmp_path):
    good, other = exported(cga[0], tmp_path / "good"), exported(deep_gsp[0], tmp_path / "other")
    about = json.loads((good / "mechanism.json").read_text())

    def changed(name, **changes):
        folder = shutil.copytree(good, tmp_path / name)
        (folder / "mechanism.json").write_text(json.dumps(about | changes))
        return folder

    cut = changed("cut")
    (cut / "mechanism.safetensors").write_bytes(b"short")
    for names, settings, message in [
        (["optimum"], {}, "did you mean 'optimal'"),
        ([tmp_path], {}, "no mechanism at"),
        ([cut], {}, "damaged"),
        ([changed("kind", kind="net.py:Net")], {}, "damaged"),
        ([changed("new", version=2)], {}, "upgrade"),
        ([good], {"slots": 2}, "trained for 3 slots"),
        ([changed("wide", settings=about["settings"] | {"candidates": 8}), other], {}, "choose with candidates="),
    ]:
        with pytest.raises(BidrayError, match=message):
            mechanisms.evaluate(names, small_dataset, **settings)
    for options, message in [
        ({"metric": "rpm"}, "unknown metric"),
        ({"weights": [2]}, "0 to 1"),
        ({"ctr_weight": 1}, "itself"),
    ]:
        with pytest.raises(BidrayError, match=message):
            mechanisms.frontier(small_dataset, tmp_path / "never", **options)
    assert not (tmp_path / "never").exists()


def test_frontier_trains_tunes_resumes_and_agrees_with_evaluate(small_dataset, tmp_path):
    options = {**QUICK, "weights": [0.5], "seeds": 2, "updates": 4, "validations": 1, "requests": 30}
    result = mechanisms.frontier(small_dataset, tmp_path, **options)
    (point,) = result["points"]
    assert json.loads((tmp_path / "frontier.json").read_text())["points"] == [point]
    objectives = [(point[name]["rpm_over_gsp"] + point[name]["ctr_over_gsp"]) / 2 for name in ("deep_gsp", "ugsp")]
    assert point["lead"] == pytest.approx(objectives[0] - objectives[1], abs=0.005)
    assert mechanisms.frontier(small_dataset, tmp_path, resume=True, **options) == result
    with pytest.raises(BidrayError, match="metric=ctr"):
        mechanisms.frontier(small_dataset, tmp_path, resume=True, metric="gpm", **options)

    folders = sorted(tmp_path.glob("*-0.5*"))
    judged = mechanisms.evaluate(folders, small_dataset, regret_probes=0)
    assert [(row["kind"], row["seeds"]) for row in judged["results"]] == [("deep-gsp", 2), ("ugsp", 1)]
    assert judged["results"][0]["rpm"] == point["deep_gsp"]["rpm"] and not judged["notes"]
    notes = mechanisms.evaluate(folders[-1], small_dataset, split="train", regret_probes=0)["notes"]
    assert "trained or chosen on 16 of these 16 days" in notes[0]


def test_the_commands(cli, small_dataset, tmp_path):
    assert mechanisms.tune(small_dataset, tmp_path, requests=30, gpm_weight=2)["validation"]["objective"] >= 1
    words = "gsp", "first-price", "optimal", tmp_path, "--data", small_dataset, "slots=1", "regret_probes=20"
    result = cli("mechanism", "evaluate", *words, "--json")
    gsp, first, optimal, _ = result["results"]
    assert result["days"] == [18, 19] and result["settings"]["requests"] == 30
    assert gsp["isic"] == pytest.approx(1, abs=0.1) and first["isic"] == pytest.approx(0, abs=1e-3)
    assert gsp["regret"] < 1e-3 < first["regret"] and optimal["rpm_over_optimal"] == 1
    assert first["rpm"] == pytest.approx(gsp["rpm"] + gsp["utility"], rel=1e-3)
