"""oneDNN's path is forced here, since most machines would not take it."""

import pytest
import torch

from workbench.runtime import devices

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def by_onednn(monkeypatch):
    monkeypatch.setattr(devices, "_MOST_ROWS", 2**20)
    monkeypatch.setattr(devices, "_FEWEST_TERMS", 1)
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [(1,), (16,), (37,), (3, 7)])
@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.T.contiguous().T, lambda x: x.repeat(1, 2)[:, ::2]])
def test_a_product_is_torchs_for_any_shape_and_strides(rows, layout):
    left, right = torch.randn(*rows, 24), layout(torch.randn(24, 10))
    torch.testing.assert_close(devices.product(left, right), left @ right)


@pytest.mark.parametrize("batch", [1, 3])
def test_sums_of_products_are_torchs(batch):
    start, left, right = torch.randn(batch, 5, 10), torch.randn(batch, 24, 5).mT, torch.randn(batch, 24, 10)
    expected = start + left @ right
    torch.testing.assert_close(devices.plus_product(start, left, right), expected)
    devices.add_product(start[0], left[0], right[0])
    torch.testing.assert_close(start[0], expected[0])


@pytest.mark.parametrize("bias", [False, True])
def test_a_layer_passes_gradients_back_and_its_output_may_be_changed_in_place(bias):
    plain, ours = torch.nn.Linear(24, 10, bias), devices.Linear(24, 10, bias).requires_grad_(False)
    ours.load_state_dict(plain.state_dict())
    x = torch.randn(2, 7, 24, requires_grad=True)
    found, expected = (layer(x).relu_() for layer in (ours, plain))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))
