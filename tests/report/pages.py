"""What the tests of the report's page share."""

import numpy as np

from tests.sample_results import SUITE


def address(case, pipeline=""):
    return f"#suite={SUITE}&case={case}&pipeline={pipeline}"


def listed(page):
    return page.locator(".matrix tbody th").all_text_contents()


def tone(seconds, rate=16_000):
    return np.sin(np.arange(int(seconds * rate)) * 2 * np.pi * 220 / rate).astype(np.float32) / 2
