"""Each vendor's kernels take what expected_support/ says."""

import pytest
from vendor_stand_ins import VENDORS, install


@pytest.mark.parametrize("vendor", VENDORS)
def test_expected_support(expected_support, monkeypatch, vendor):
    expected_support(vendor, install(monkeypatch, vendor), vendor.partition("-")[0])
