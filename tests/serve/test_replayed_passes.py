"""An adapter replays the passes that keep coming, if it knows all of the model's code."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

from mabn_fast import Adapter
from mabn_fast.engine import tapes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the guard's, on models that know nothing
MODELS = {
    "resnet": lambda: torchvision.models.resnet18(num_classes=5),
    "mobilenet": lambda: torchvision.models.mobilenet_v3_small(num_classes=5),
    "patches": lambda: nn.Sequential(nn.Conv2d(3, 6, 4, 4), nn.GELU(), nn.Flatten(), nn.Linear(384, 5)),
    "group norm": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 2, 1)),
}


@pytest.fixture
def replays(monkeypatch):
    """After two calls of a kind. The replay that checks a tape counts too."""
    monkeypatch.setattr(tapes, "_FEWEST_CALLS", 2)
    with mock.patch.object(tapes._Tape, "__call__", autospec=True, side_effect=tapes._Tape.__call__) as spy:
        yield spy


def images(count, gain=1):
    return torch.randn(count, 3, 32, 32).cumsum(2).cumsum(3) / 16 * gain


def calibrated(name):
    model = MODELS[name]()
    torch.optim.swa_utils.update_bn([images(16)], model)
    return model.eval()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_every_site_gets_its_own_outputs_from_one_tape(replays, name, layout):
    adapter = Adapter(calibrated(name).to(memory_format=layout), reference=images(32))
    sites = [None, *(adapter.adapt(images(12, gain) + gain, method="blend") for gain in (0.3, 0.6, 2))]
    for site in sites * 3:
        x = images(2).contiguous(memory_format=layout)
        found = adapter.outputs(x, site)
        with adapter.served.borrowed() as subject:
            assert torch.equal(found, subject(adapter.served.prepare([*x]), adapter.change_of(site)))
    assert replays.call_count == 12 - 2 and len({id(call.args[0]) for call in replays.call_args_list}) == 2
    assert_close(found, adapter.folded(site)(x), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_threads_share_a_tape_and_a_pickle_has_none(replays):
    adapter, batches = Adapter(model := calibrated("resnet")), images(12).split(1)
    adapter.outputs(batches[0])
    size = len(pickle.dumps(adapter))
    with ThreadPoolExecutor(3) as pool:
        assert_close([*pool.map(adapter.outputs, batches)], [*map(model, batches)], rtol=1e-3, atol=1e-3)
    adapter.outputs(batches[0])
    assert replays.call_count > 1 and len(stored := pickle.dumps(adapter)) == size
    assert torch.equal(pickle.loads(stored).outputs(batches[0]), adapter.outputs(batches[0]))


CALLS = []


def counted(x):
    CALLS.append(x)
    return x.sin()


class Counting(nn.Module):
    def forward(self, x):
        return counted(x)


def as_a_graph(_):
    graph = torch.fx.Graph()
    graph.output(graph.call_function(counted, (graph.placeholder("x"),)))
    return torch.fx.GraphModule({}, graph)


def patched(monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", Counting.forward)
    return nn.Tanh()


@pytest.mark.parametrize("last", [lambda _: Counting(), as_a_graph, patched])
def test_a_users_own_code_always_runs(replays, monkeypatch, last):
    adapter = Adapter(nn.Sequential(nn.Conv2d(3, 2, 1), last(monkeypatch)))
    CALLS.clear()
    for x in images(6):
        adapter.outputs(x)
    assert len(CALLS) == 6 and not replays.called


def test_a_callers_mode_counts_while_it_lasts(replays):
    class Silencing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return 0 * result if function is torch.tanh else result

    adapter, x = Adapter(nn.Sequential(nn.Conv2d(3, 2, 1), nn.Tanh())), images(1)
    for _ in range(2):
        with Silencing():
            assert not any(adapter.outputs(x).any() for _ in range(3))
        assert all(adapter.outputs(x).any() for _ in range(3)) and replays.called


def test_a_global_hook_that_comes_later_is_called(replays):
    adapter, x = Adapter(nn.Conv2d(3, 2, 1)), images(1)
    assert all(adapter.outputs(x).any() for _ in range(3)) and replays.called
    with register_module_forward_hook(lambda _, __, y: 0 * y):
        assert not adapter.outputs(x).any()
