import pytest
import torch

from vllm_ssd_kernels import native
from vllm_ssd_kernels.bf16_linear import Bf16Linear

pytestmark = pytest.mark.skipif(
    not native.LANES or torch.cpu.get_capabilities().get("amx_bf16"),
    reason="needs AVX2, and no AMX",
)


@pytest.mark.parametrize("rows", [*range(1, 14), 25, 96, 109])
def test_each_row_is_the_rounded_product_whatever_the_batch(rows):
    torch.manual_seed(rows)
    weight, bias = torch.randn(96, 590).bfloat16(), torch.randn(96).bfloat16()
    x = torch.randn(1, rows, 590).bfloat16()
    assert Bf16Linear.suits(weight)
    linear = Bf16Linear(weight)
    product = linear(x, None)
    exact = x.float() @ weight.float().T
    torch.testing.assert_close(product.float(), exact, rtol=2**-8, atol=1e-3)
    assert torch.equal(linear(x, bias), product + bias)
    assert torch.equal(linear(x[:, -1], None), product[:, -1])


def test_other_shapes_and_types_are_left_alone():
    for weight in (torch.zeros(33, 64), torch.zeros(32, 63)):
        assert not Bf16Linear.suits(weight.bfloat16())
    assert not Bf16Linear.suits(torch.zeros(32, 64))
