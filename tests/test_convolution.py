"""The fast convolutions match `conv2d` in the forward and backward passes."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from auxbench.model.nn.convolution import MIN_CHANNELS, MIN_TILES, TILE_SIZE, Convolution
from auxbench.model.nn.device import Device


@settings(max_examples=12)
@given(st.integers(1, 13), st.integers(1, 13), st.integers(0, 9), st.integers(0, 9))
@example(2, 2, 0, 3)
@example(8, 8, 0, 0)
def test_outputs_and_gradients_match_conv2d(height, width, extra_in_channels, extra_out_channels):
    torch.manual_seed(0)
    layer = Convolution(MIN_CHANNELS + extra_in_channels, MIN_CHANNELS + extra_out_channels, 3)
    Device("cpu").move_module(layer)
    batch_size = MIN_TILES * TILE_SIZE**2 // (height * width) + 1
    feature_maps = torch.randn(batch_size, layer.in_channels, height, width)
    inputs = (feature_maps.requires_grad_(), layer.weight)
    output, expected_output = layer(feature_maps), functional.conv2d(*inputs, padding=1)
    output_gradient = torch.randn_like(expected_output)
    for actual, expected in zip(
        (output, *torch.autograd.grad(output, inputs, output_gradient)),
        (expected_output, *torch.autograd.grad(expected_output, inputs, output_gradient)),
        strict=True,
    ):
        assert actual.shape == expected.shape
        relative_error = float((actual - expected).detach().norm() / expected.detach().norm())
        assert relative_error == pytest.approx(0, abs=2e-5)
