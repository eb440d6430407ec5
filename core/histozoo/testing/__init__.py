"""Conformance checks, which a plugin runs under pytest.

@pytest.mark.parametrize("check", histozoo.testing.checks("my-method"), ids=str)
def test_contract_conformance(check):
    check()
"""

from histozoo.testing.aggregators import aggregator_checks
from histozoo.testing.check import Check
from histozoo.testing.conformance import checks
from histozoo.testing.detectors import detector_checks
from histozoo.testing.opencv import run_in_opencv
from histozoo.testing.subject import sample_patches

__all__ = ["Check", "aggregator_checks", "checks", "detector_checks", "run_in_opencv", "sample_patches"]
