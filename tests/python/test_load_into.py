"""Loading under other names."""

import copy
import logging
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import waypost
from waypost import Rule


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def net(body="body", classes=3):
    layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))
    return nn.ModuleDict({body: layers, "head": nn.Linear(6, classes)})


def assert_same(got, expected):
    for a, b in zip(got.state_dict().values(), expected.state_dict().values(), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0)


def refusal(model, path, **options):
    """The error of a load that must change nothing."""
    before = copy.deepcopy(model)
    with pytest.raises(waypost.MismatchError) as caught:
        waypost.load_into(model, path, **options)
    assert_same(model, before)
    return caught.value


def as_proposed(error):
    return eval(f"dict({error.report.proposal})", {"waypost": waypost})


@pytest.mark.parametrize("nested", [False, True])
def test_an_exact_rule_loads_a_tensor_under_another_name(nested):
    np.savez("old.npz", v2=np.arange(3.0))
    array = np.zeros(3)
    report = waypost.load_into(
        {"a": {"b": array}} if nested else {"a/b": array}, "old.npz", rename={"v2": "a/b"}
    )
    assert array.tolist() == [0, 1, 2]
    assert (report.loaded, report.missing, report.unused, report.mismatched) == (
        ["a/b"],
        [],
        [],
        [],
    )
    assert re.search(r"loaded +v2 +a/b +float64\[3\]", str(report))


@pytest.mark.parametrize("strict", [True, False])
def test_loading_nothing_is_an_error_that_proposes_the_rule(strict):
    old, model = net(), net()
    torch.save(nn.DataParallel(old).state_dict(), "best.pt")
    error = refusal(model, "best.pt", strict=strict)
    assert "none of its 9 names is in the model" in str(error)
    assert 'Try rename={"module.*": "*"}.' in str(error)
    waypost.load_into(model, "best.pt", **as_proposed(error))
    assert_same(model, old)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rename": {"bodi.*": "body.*"}, "strict": False}, "matches nothing"),
        ({"only": ["body.*", "neck.*"], "strict": False}, "neck.* matches nothing"),
        ({"skip": "haed.*", "strict": False}, "matches nothing"),
        ({"subtree": "model", "strict": False}, 'no branch "model"'),
        (
            {"rename": {"body.1.bias": "body.0.bias", "body.1.weight": "body.0.bias"}},
            "would both become body.0.bias",
        ),
        ({}, "head.weight is float32[7, 6], but the target is float32[3, 6]"),
        ({"skip": "head.*"}, "strict=False"),
    ],
)
def test_a_bad_plan_is_refused_before_any_tensor_changes(options, words):
    torch.save(net(classes=7).state_dict(), "best.pt")
    assert words in str(refusal(net(), "best.pt", **options))


def test_a_new_head_is_reported_and_the_rest_loads(caplog):
    old, model = net("encoder", classes=7), net()
    head = copy.deepcopy(model.head)
    waypost.save("old", {"model": old, "other": torch.ones(1)})
    with caplog.at_level(logging.WARNING, "waypost"):
        report = waypost.load_into(
            model, "old", subtree="model", rename={"encoder.*": "body.*"}, strict=False
        )
    assert_same(model.body, old.encoder)
    assert_same(model.head, head)
    assert report.mismatched == ["head.weight", "head.bias"]
    assert (len(report.loaded), report.missing, report.unused) == (7, [], [])
    assert "head.weight" in caplog.text


def test_the_report_uses_each_sides_own_names():
    np.savez("old.npz", **{"m.a": np.ones(1), "m.b": np.ones(2), "m.c": np.ones(3)})
    target = {"a": np.zeros(1), "d": np.zeros(4)}
    report = waypost.load_into(target, "old.npz", skip="*.c", rename={"m.*": "*"}, strict=False)
    assert (report.unused, report.skipped, report.missing) == (["m.b"], ["m.c"], ["d"])


def test_a_file_of_one_nameless_array_can_be_given_a_name():
    np.save("vectors.npy", np.ones((5, 3), np.float32))
    model = nn.Embedding(5, 3)
    waypost.load_into(model, "vectors.npy", **as_proposed(refusal(model, "vectors.npy")))
    assert model.weight.eq(1).all()


def test_a_proposal_turns_and_casts_another_frameworks_layers():
    rng = np.random.default_rng(0)
    shapes = {"conv/kernel": (3, 3, 2, 4), "conv/bias": 4, "dense/kernel": (5, 5), "dense/bias": 5}
    arrays = {name: rng.random(shape) for name, shape in shapes.items()}
    np.savez("keras.npz", **arrays)
    model = nn.ModuleDict({"stem": nn.Conv2d(2, 4, 3), "fc": nn.Linear(5, 5)})
    model.to(memory_format=torch.channels_last)

    waypost.load_into(model, "keras.npz", **as_proposed(refusal(model, "keras.npz")))

    kernel = torch.tensor(arrays["conv/kernel"]).float()
    assert torch.equal(model.stem.weight, kernel.permute(3, 2, 0, 1))
    assert torch.equal(model.fc.weight, torch.tensor(arrays["dense/kernel"]).float().T)


@pytest.mark.parametrize("cast", [True, "bfloat16", torch.bfloat16, ml_dtypes.bfloat16])
def test_a_dtype_is_cast_only_on_request(cast):
    old, model = net(), net().bfloat16()
    torch.save(old.state_dict(), "best.pt")
    assert 'waypost.Rule(cast="bfloat16")' in str(refusal(model, "best.pt"))
    waypost.load_into(model, "best.pt", rename={"*": Rule(cast=cast)})
    assert_same(model, old.bfloat16())


@pytest.mark.parametrize("form", ["compiled", "text", "pairs", "file", "path"])
def test_rules_come_in_several_forms(form, tmp_path):
    old, model = net("layer_12"), net("blocks12")
    safetensors.torch.save_file(old.state_dict(), "old.safetensors")
    (tmp_path / "rules.txt").write_bytes(b"\xef\xbb\xbf\r\n  layer_*  ->blocks* \r\n\r\n")
    rename = {
        "compiled": {re.compile(r"LAYER_(?P<n>\d+)(.*)", re.I): r"blocks\g<n>\2"},
        "text": {r"re:layer_(.*)": r"blocks\1"},
        "pairs": [("layer_*", Rule("blocks*"))],
        "file": "rules.txt",
        "path": tmp_path / "rules.txt",
    }[form]
    waypost.load_into(model, "old.safetensors", rename=rename)
    assert_same(model, old)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rename": {"a": None}}, "use skip"),
        ({"rename": "a=b"}, "a dict or the path"),
        ({"rename": ["a"]}, "pairs"),
        ({"rename": len}, "a dict or the path"),
        ({"rename": {"a": Rule(cast="half-ish")}}, "a dtype such as"),
        ({"rename": {"a": Rule(permute=[-1, 0])}}, "axes from 0"),
        ({"rename": {"a": Rule(permute=[0, 0])}}, "each axis once"),
        ({"rename": {"a": "*"}}, "wildcards"),
        ({"only": []}, "nothing would load"),
        ({"skip": 3}, "as text"),
    ],
)
def test_wrong_arguments_are_named(options, words):
    np.savez("a.npz", a=np.ones(1))
    with pytest.raises(waypost.UsageError, match=words):
        waypost.load_into({"a": np.zeros(1)}, "a.npz", **options)


def test_swapped_arguments_are_named():
    with pytest.raises(waypost.UsageError, match="a model or a dict"):
        waypost.load_into("best.pt", net())


def tied():
    model = nn.ModuleDict({"wte": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)})
    model.head.weight = model.wte.weight
    return model


def test_tied_weights_load_through_any_one_name():
    weight, model = torch.randn(5, 3), tied()
    torch.save({"head.weight": weight}, "one.pt")
    assert sorted(waypost.load_into(model, "one.pt").loaded) == ["head.weight", "wte.weight"]
    assert model.head.weight is model.wte.weight
    assert torch.equal(model.wte.weight, weight)

    torch.save({"wte.weight": weight + 1, "head.weight": weight + 2}, "two.pt")
    assert "differ" in str(refusal(model, "two.pt", strict=False))


def test_lazy_modules_take_the_checkpoints_shapes():
    old = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    model = nn.Sequential(nn.LazyLinear(6), nn.LazyLinear(2))
    torch.save({"k": old[0].weight.T.contiguous(), "b": old[0].bias}, "old.pt")
    rename = {"k": Rule("0.weight", transpose=True), "b": "0.bias"}
    report = waypost.load_into(model, "old.pt", rename=rename, strict=False)
    assert_same(model[0], old[0])
    assert report.missing == ["1.weight", "1.bias"]
    assert model(torch.ones(1, 4)).shape == (1, 2)


def test_wrappers_make_no_difference():
    old, model = net(), net()
    torch.save(old.state_dict(), "best.pt")
    waypost.load_into(nn.DataParallel(model), "best.pt")
    assert_same(model, old)


class Noted(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_hooks_and_extra_state_see_only_what_is_loaded():
    def double(module, state, *_):
        state.update({key: 2 * state[key] for key in ("weight", "bias") if key in state})

    old, model = Noted(2, 3), Noted(2, 3)
    old.note = {"seen": torch.arange(2), "by": "me"}
    waypost.save("old", old)
    bias = model.bias.clone()
    model.register_load_state_dict_pre_hook(double)
    waypost.load_into(model, "old", skip="bias", strict=False)
    assert torch.equal(model.weight, 2 * old.weight)
    assert torch.equal(model.bias, bias)
    assert (model.note["seen"].tolist(), model.note["by"]) == ([0, 1], "me")


def test_a_dict_gets_values_and_new_arrays_too():
    frozen = np.zeros(2)
    frozen.flags.writeable = False
    waypost.save("old", {"a": np.ones(2), "b": np.full(2, 2.0), "log": [1, 2], "cfg": {"n": 5}})
    target = {"a": frozen, "b": frozen, "history": [], "cfg": {"n": 0, "new": 1}}
    report = waypost.load_into(target, "old", rename={"log": "history"}, strict=False)
    assert (target["a"].tolist(), target["b"].tolist()) == ([1, 1], [2, 2])
    assert (target["history"], target["cfg"]) == ([1, 2], {"n": 5, "new": 1})
    assert report.missing == ["cfg/new"]


def test_a_run_loads_without_its_generators_and_with_its_optimizer():
    old, model = net("encoder"), net()
    optimizer = torch.optim.Adam(old.parameters())
    with waypost.Run("run", {"model": old, "optimizer": optimizer}) as run:
        old.head(old.encoder(torch.randn(2, 4))).sum().backward()
        optimizer.step()
        run.advance()
    target = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    generator = torch.manual_seed(1).get_state()

    report = waypost.load_into(target, "run", rename={"model/encoder.*": "model/body.*"})

    assert_same(model, old)
    moments = target["optimizer"].state[model.body[0].weight]["exp_avg"]
    assert torch.equal(moments, optimizer.state[old.encoder[0].weight]["exp_avg"])
    assert torch.equal(torch.get_rng_state(), generator)
    assert "rng" not in str(report)
    assert 'subtree="model"' in str(refusal(model, "run"))


EIGHT_BITS = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
FLOATS = [f"float8_{kind}" for kind in EIGHT_BITS] + ["bfloat16", "float16", "float32", "float64"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("source", FLOATS)
def test_casts_agree_with_ml_dtypes(source):
    """Every value of a small type; of a large one, the small types' ties and neighbours."""
    size = np.dtype(source).itemsize
    if size <= 2:
        values = np.arange(256**size).astype(f"u{size}").view(source)
    else:
        tails = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
        values = (np.arange(65536)[:, None] << 16 | tails).astype("u4").view("f4").astype(source)
    waypost.save("values", dict.fromkeys(FLOATS, values))
    target = {name: np.zeros(values.shape, name) for name in FLOATS}

    waypost.load_into(target, "values", rename={"*": Rule(cast=True)})

    for name, got in target.items():
        got, expected = got.astype("f8"), values.astype("f4").astype(name).astype("f8")
        np.testing.assert_array_equal(got, expected, err_msg=name)
        assert (np.signbit(got) == np.signbit(expected))[~np.isnan(got)].all(), name


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_model_on_a_gpu_is_filled_turned_and_cast():
    old, model = nn.Linear(3000, 4000), nn.Linear(3000, 4000).half().cuda()
    torch.save({"kernel": old.weight.T.contiguous(), "bias": old.bias}, "old.pt")
    rename = {"kernel": Rule("weight", transpose=True), "*": Rule(cast=True)}
    waypost.load_into(model, "old.pt", rename=rename)
    assert_same(model.cpu(), old.half())


def trained_checkpoint():
    old = net()
    optimizer = torch.optim.Adam(old.parameters())
    old.head(old.body(torch.randn(2, 4))).sum().backward()
    optimizer.step()
    waypost.save("old", {"model": old, "optimizer": optimizer, "ema": net()})
    model = net()
    return old, {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


@pytest.mark.parametrize("pattern", ["optimizer", "optimizer/*"])
def test_only_takes_an_optimizer_by_its_name_or_by_those_of_its_tensors(pattern):
    old, target = trained_checkpoint()
    waypost.load_into(target, "old", only=["model/*", pattern])
    assert_same(target["model"], old)
    assert len(target["optimizer"].state) == len(list(old.parameters()))


@pytest.mark.parametrize("pattern", ["optimizer/*", "*head*"])
def test_a_skipped_tensor_is_not_loaded_as_part_of_an_optimizer(pattern):
    _, target = trained_checkpoint()
    report = waypost.load_into(target, "old", skip=pattern, strict=False)
    assert "optimizer" in report.missing
    assert not target["optimizer"].state
