"""The benchmarks' workloads at full size, as plans for an H100. These are counts, not times."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from cudnnwrap.cuda.nvrtc import Nvrtc
from tests.cuda.plans import ONE_PLAN, planned
from tests.tools import need_cuda_wheels


def figure(name, words):
    return int(re.search(rf"([\d,]+) {words}", planned(name).text)[1].replace(",", ""))


@pytest.mark.parametrize(("name", "most"), [("tiny", 15), ("cnn", 32)])
def test_launches_in_a_step(name, most):
    assert figure(name, "launches") <= most
    assert sum("in place" in line for line in planned(name).text.splitlines()) == 1


@pytest.mark.long
def test_the_traffic_and_the_activations_of_resnet50():
    assert 150e6 < figure("resnet50", "bytes moved") / 256 <= 203e6
    assert 9e9 < figure("resnet50", "temporary") <= 10.8e9
    assert figure("resnet50", "multiplications") / 256 == pytest.approx(3 * 4.1e9, rel=0.03)


def test_resnet50_copies_no_activation_and_has_filter_gradients_on_a_branch():
    text = planned("resnet50").text
    assert re.findall(r"\[([\d, ]*)\]: copy", text) == ["64, 4, 4, 2, 2, 4"]  # the first filters'
    assert len(re.findall("side branch: .* convolution_backward_filter", text)) == 52


def steps(name, words):
    return [line for line in planned(name).text.splitlines() if words in line]


def test_resnet50_keeps_the_masks_of_its_identity_blocks_as_bits():
    assert len(steps("resnet50", "left_shift where sum")) == 11  # no convolution reads the last's


@pytest.mark.long
def test_one_kernel_of_gpt_uses_the_logits_and_their_products_are_aligned():
    assert len(steps("gpt", "16384, 50257]")) == len(steps("gpt", "[16384, 7]: copy")) == 1
    assert len(steps("gpt", "matmul: bias")) == 12


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt", "vit"])
def test_the_gradient_of_q_k_and_v_is_a_concatenation(name):
    assert len(steps(name, "less_equal less bitwise_and")) < 6  # a few paddings, none in a block


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("gpt", 39), ("vit", 50), ("unet", 6), ("mobilenet", 28.5)],
)
def test_the_traffic_of_a_step(name, gigabytes):
    assert figure(name, "bytes moved") <= gigabytes * 1e9


def test_inference_folds_batch_norm_into_epilogues():
    text = planned("resnet18-infer").text
    assert "sqrt" not in text and text.count("convolution_forward: bias relu") == 8
    assert "matmul: bias" in text


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ONE_PLAN)
def test_no_kernel_spills(name, capability):
    sources, compiler = planned(name).sources, Nvrtc(capability)
    with ThreadPoolExecutor(2) as pool:
        for source, report in zip(sources, pool.map(compiler.resources, sources)):
            spills = re.findall(r"(\d+) bytes spill stores", report)
            assert len(spills) >= source.count("__global__") and set(spills) == {"0"}, report


def test_a_planted_spill_is_seen():
    need_cuda_wheels()
    loads = "".join(f"float v{n} = x[{n}];" for n in range(200))
    stores = "".join(f"x[{n}] = v{199 - n};" for n in range(200))
    source = 'extern "C" __global__ void __launch_bounds__(1024) f(volatile float* x)'
    source += f"{{ {loads} {stores} }}"
    assert re.search(r"[1-9]\d* bytes spill stores", Nvrtc(90).resources(source))
