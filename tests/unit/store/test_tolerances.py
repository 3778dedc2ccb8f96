from array import array
from datetime import UTC, datetime

import pytest

from verify.store.compare import compare_stores
from verify.store.snapshot import Store

EPOCH_MS = 1_781_234_567_890
HOUR_MS = 3_600_000
TIME_FORMATS = {
    "seconds": lambda milliseconds: milliseconds // 1000,
    "float seconds": lambda milliseconds: milliseconds / 1000,
    "milliseconds": int,
    "float milliseconds": float,
    "microseconds": lambda milliseconds: milliseconds * 1000,
    "nanoseconds": lambda milliseconds: milliseconds * 10**6,
    "digits": str,
    "ISO 8601": lambda milliseconds: datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(),
}


def find_losses(key, before_values, after_values, exact=False):
    stores = [
        Store([{"id": f"n{index}", key: value} for index, value in enumerate(values)])
        for values in (before_values, after_values)
    ]
    return {change.detail for change in compare_stores(*stores, exact=exact)}


@pytest.mark.parametrize("format_name", TIME_FORMATS)
def test_compare_stores_reports_moved_time_in_every_format(format_name):
    format_time = TIME_FORMATS[format_name]
    for start in (EPOCH_MS, 1_700_000_000_000):
        for offset in (-HOUR_MS, -60_000, -2000, 2000, 60_000, HOUR_MS):
            values = [format_time(start)], [format_time(start + offset)]
            for key in ("created_at", "creationTime"):
                assert find_losses(key, *values) == {f"{key} changed"}, offset
            for key in ("updated_at", "suppression_until", "deadline"):
                assert find_losses(key, *values, exact=True) == {f"{key} changed"}, offset


@pytest.mark.parametrize(
    "saved_time",
    [
        *(format_time(EPOCH_MS) for format_time in TIME_FORMATS.values()),
        float(f"{EPOCH_MS:g}"),
        float(f"{EPOCH_MS / 1000:g}"),
        float(f"{EPOCH_MS:.9g}"),
        array("f", [EPOCH_MS])[0],
    ],
)
def test_compare_stores_accepts_converted_or_rounded_time(saved_time):
    assert find_losses("created_at", [EPOCH_MS], [saved_time], exact=True) == set()


@pytest.mark.parametrize("key", ["last_accessed", "expires_at", "deadline"])
@pytest.mark.parametrize("offset", [-HOUR_MS, -3000, 3000, HOUR_MS])
def test_compare_stores_reports_mutable_times_shifted_by_one_offset(key, offset):
    times = [EPOCH_MS + index * HOUR_MS for index in range(8)]
    assert find_losses(key, times, [time + offset for time in times]) == {f"{key} was shifted by a constant offset"}


def test_compare_stores_accepts_refreshed_mutable_times():
    times = [EPOCH_MS + index * HOUR_MS for index in range(8)]
    after_clock_step_back = [EPOCH_MS - HOUR_MS] * 8
    after_daily_sweep = [time + 24 * HOUR_MS for time in times]
    for refreshed in ([EPOCH_MS + 9 * HOUR_MS] * 8, after_clock_step_back, after_daily_sweep):
        assert find_losses("last_accessed", times, refreshed) == set()


@pytest.mark.parametrize(
    ("key", "before", "after", "exact", "is_loss"),
    [
        ("access_count", 12_345_678, 12_345_677, True, True),
        ("reference", 123_456_789, 123_456_791, True, True),
        ("owner_id", 1_000_001.0, 1_000_002.0, False, True),
        ("members", [1_000_001, 2_000_001], [1_000_002, 2_000_001], True, True),
        ("access_count", 12_345_678, 12_345_679, False, False),
        ("access_count", 12_345_678, 1.23457e7, True, False),
        ("members", [1_000_001, 2_000_001], [1e6, 2e6], True, False),
    ],
)
def test_compare_stores_gives_large_numbers_no_relative_tolerance(key, before, after, exact, is_loss):
    assert bool(find_losses(key, [before], [after], exact)) == is_loss
