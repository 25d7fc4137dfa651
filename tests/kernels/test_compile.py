import pytest
import torch

import polymoe
from polymoe.kernels import triton_backend
from tests.kernels.cases import OWN_BACKWARD, Case, needs_cuda, slow_on_triton

# PyTorch's compiler trips its own deprecation warnings.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(("backend", "device"), slow_on_triton(OWN_BACKWARD))
@pytest.mark.parametrize("options", [{}, {"bias": True, "rank": 2, "transposed": True, "frozen": ["x", "down"]}])
def test_one_graph_serves_any_routing_and_token_count(backend, device, options):
    compiled = torch.compile(polymoe.experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((19, "default"), (33, "fail_on_recompile")):
        case = Case(tokens, seed=tokens, device=device, **options)
        with torch.compiler.set_stance(stance):
            case.check(case.run(backend, compiled))


def test_the_compiler_takes_the_choice_of_backend_for_a_gpu_as_a_constant(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    compiled = torch.compile(lambda x: x + triton_backend.suits(0), backend="eager", fullgraph=True)
    assert compiled(torch.zeros(())) == triton_backend.suits(0)


@needs_cuda
def test_auto_stays_in_one_graph_on_cuda():
    case = Case(device="cuda")
    case.check(case.run("auto", torch.compile(polymoe.experts, backend="aot_eager", fullgraph=True)))


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_custom_activation_runs_outside_the_graph():
    case = Case(activation="custom")
    case.check(case.run("auto", torch.compile(polymoe.experts, backend="aot_eager")))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"bias": True, "rank": 2, "transposed": True}])
def test_inductor(options):
    case = Case(**options)
    compiled = torch.compile(lambda *args, **kwargs: polymoe.experts(*args, **kwargs) * 2 / 2, fullgraph=True)
    case.check(case.run("auto", compiled))
    with torch.no_grad():
        torch.testing.assert_close(case.run("auto", compiled), case.oracle().float())
