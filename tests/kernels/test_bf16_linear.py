import pytest
import torch

from vllm_ssd_kernels import native
from vllm_ssd_kernels.bf16_linear import Bf16Linear

pytestmark = pytest.mark.skipif(not native.LANES, reason="needs AVX2")


@pytest.mark.parametrize("inputs", [590, 4096])  # AMX takes only the second.
@pytest.mark.parametrize("rows", [*range(1, 14), 16, 17, 25, 33, 96, 109, 300])
def test_each_row_is_the_rounded_product_whatever_the_batch(rows, inputs):
    torch.manual_seed(rows)
    weight, bias = torch.randn(96, inputs).bfloat16(), torch.randn(96).bfloat16()
    x = torch.randn(1, rows, inputs).bfloat16()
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
