import zlib

import pytest
import torch

from polymoe.kernels.quantize import quantize

GROUPS = {"int4": 32, "fp8": 128}


def nearest(row, format):
    """Tries every code for each value of one group."""
    farthest = row[row.abs().argmax()]
    if format == "int4":
        grid = torch.arange(-8.0, 8) * (farthest / -8).bfloat16().float()
    else:
        codes = torch.arange(256).byte().view(torch.float8_e4m3fn).float().nan_to_num(0)
        grid = codes * (farthest.abs() / 448).bfloat16().float()
    return (row[:, None] - grid).abs().amin(dim=1)


@pytest.mark.parametrize("format", GROUPS)
@pytest.mark.parametrize("seed", range(6))
def test_each_value_takes_its_nearest_code(format, seed):
    torch.manual_seed(seed)
    size_in = int(torch.randint(1, 300, ()))
    weight = torch.randn(2, size_in, 3).mT * torch.logspace(-6, 2, 3)[:, None]
    before = weight.clone()
    error = (quantize(weight, format).widen(torch.float32) - weight).abs()
    least = [nearest(part, format) for row in weight.flatten(0, 1) for part in row.split(GROUPS[format])]
    torch.testing.assert_close(error.flatten(), torch.cat(least), rtol=1e-3, atol=0)
    assert torch.equal(weight, before)


@pytest.mark.parametrize("format", GROUPS)
def test_zeros_stay_zero_and_a_nan_stays_one(format):
    weight = torch.zeros(2, 40)
    weight[1, 3] = torch.nan
    values = quantize(weight, format).widen(torch.float32)
    assert not values[0].any()
    assert values[1, 3].isnan()


@pytest.mark.parametrize(("format", "checksum"), [("int4", 2464287258), ("fp8", 3380992145)])
def test_the_codes_are_those_that_stored_runs_were_trained_on(format, checksum):
    weight = (torch.arange(900 * 300) ** 2 % 1009 - 504).view(900, 300).float().div(4096).bfloat16()
    packed = quantize(weight, format)
    assert zlib.crc32(torch.cat([packed.codes, packed.scales.view(torch.uint8)], dim=1).numpy()) == checksum
