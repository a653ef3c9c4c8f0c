import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gtscale.data.transforms.dates import Dates
from gtscale.errors import UserError
from tests.data.helpers import dense

TIMES = pd.to_datetime(np.random.default_rng(0).integers(15_000 * 1440, 19_000 * 1440, 60), unit="m")
DAYS = TIMES.normalize()


def features(data):
    return dense(data.features)


def spelled(times, spelling="%Y-%m-%d %H:%M:%S"):
    return list(times.strftime(spelling))


def test_the_features_are_a_trend_and_the_phases_of_year_week_and_day(prepare):
    data = prepare([*spelled(TIMES), ""], dates="c")
    first, last = np.sort(TIMES)[[3, -4]]
    trend, year, week, day, missing = np.split(features(data)[:-1], [1, 3, 5, 7], axis=1)
    np.testing.assert_allclose(trend[:, 0], 2 * (TIMES - first) / (last - first) - 1, atol=1e-6)
    hours = (TIMES.hour + TIMES.minute / 60).to_numpy()
    for found, turns, tolerance in [
        (year, (TIMES.day_of_year.to_numpy() - 1) / 365, 0.03),
        (week, (TIMES.day_of_week.to_numpy() - 3 + hours / 24) / 7, 1e-6),
        (day, hours / 24, 1e-6),
    ]:
        np.testing.assert_allclose(found.T, [np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)], atol=tolerance)
    assert not missing.any() and features(data)[-1].tolist() == [0] * 7 + [1]
    assert data.warnings == []


@pytest.mark.parametrize(
    ("times", "cycles"),
    [
        (DAYS, ["year", "week"]),
        (pd.date_range("2020-01-05", periods=60, freq="7D"), ["year"]),
        (pd.date_range("2020-01-05", periods=60, freq="h"), ["day"]),
        (pd.date_range("2020-01-01", periods=60, freq="MS"), ["year"]),
        (pd.date_range("1980-01-01", periods=60, freq="YS"), []),
    ],
)
def test_only_what_varies_in_training_is_a_feature(prepare, times, cycles):
    data = prepare(spelled(times), dates="c")
    assert data.transforms.node_columns.encoders[0].cycles == cycles
    assert data.features.shape[1] == 1 + 2 * len(cycles)


@pytest.mark.parametrize(
    "spelling",
    [
        "%d/%m/%Y",
        "%-m/%-d/%Y",
        "%d.%m.%Y",
        "%Y/%m/%d",
        "%Y%m%d",
        "%Y%m%d.0",
        "%d %b %Y",
        "%A, %B %-dth, %Y",
        "%d-%b-%Y",
        "%Y年%-m月%-d日",
    ],
)
def test_days_are_read_in_their_usual_spellings(prepare, spelling):
    data = prepare(spelled(DAYS, spelling), dates="c")
    np.testing.assert_array_equal(features(data), features(prepare(spelled(DAYS), dates="c")))
    assert data.warnings == []


@pytest.mark.parametrize(
    "cells",
    [
        spelled(TIMES, "%Y-%m-%dT%H:%M:%S.250Z"),
        spelled(TIMES, "%-m/%-d/%Y %-I:%M %p"),
        spelled(TIMES, "%a, %d %b %Y %H:%M:%S GMT"),
        spelled(TIMES, "%a %b %d %H:%M:%S +0000 %Y"),
        [time.isoformat() for time in TIMES.tz_localize("UTC").tz_convert("America/St_Johns")],
        [str(int(time.timestamp())) for time in TIMES],
        pa.array([1000 * time.timestamp() for time in TIMES]),
        pa.array(TIMES.as_unit("ns")),
        pa.array(TIMES.tz_localize("UTC").tz_convert("Asia/Tokyo").as_unit("ms")),
        pa.array(spelled(TIMES)).dictionary_encode(),
    ],
)
def test_times_are_read_in_their_usual_spellings_and_types(prepare, cells):
    np.testing.assert_array_equal(features(prepare(cells, dates="c")), features(prepare(spelled(TIMES), dates="c")))


def test_parquets_dates_and_every_kind_of_gap(prepare):
    trained = prepare(pa.array([*DAYS.date, None]), dates="c")
    data = prepare([f"{DAYS[0]:%d %B %Y}", "", r"\N", "NaT", "0000-00-00", "9999-12-31", "0001-01-01"], trained)
    np.testing.assert_array_equal(features(data), features(trained)[[0, *[-1] * 6]])
    np.testing.assert_array_equal(features(prepare(pa.nulls(1), trained)), features(trained)[-1:])


def test_one_late_row_settles_the_order_for_the_whole_column(prepare):
    days = pd.to_datetime(["2020-01-02"] * 50 + ["2020-03-04", "2020-05-13"])
    for spelling in ("%d/%m/%Y", "%m/%d/%Y"):
        found = features(prepare(spelled(days, spelling), dates="c"))
        np.testing.assert_array_equal(found, features(prepare(spelled(days), dates="c")))


@pytest.mark.parametrize(
    ("cells", "keys", "message"),
    [
        (["1/1/2020", "01/02/2020"], {}, "row 3, column 'c': '01/02/2020' may have the day or the month first.*=dmy"),
        (["13/1/2020", "1/13/2020"], {}, "row 3.*'1/13/2020' is not a date in the order dmy, which '13/1/2020' has"),
        (["13/1/2020"], {"date_order": "mdy"}, "not a date in the order mdy, as data.nodes.date_order says"),
        *[(["2020-01-01", x], {}, f"row 3.*'{x}' is not a date") for x in ("soon", "2021-02-29", "1.2.3", "10:11:12")],
        (["2024.01", "2024.5"], {}, "may be a month or a fraction of a year"),
        (["202403311415"], {}, "is not a date"),
        (["99-Mar-15"], {}, "must have the year first.*date_order=ymd"),
        (["43831"], {}, "may be a spreadsheet's number for a date"),
        (["2020-01-01 25:00"], {}, "is not a date"),
    ],
)
def test_a_doubtful_date_is_refused_by_row(prepare, cells, keys, message):
    with pytest.raises(UserError, match=message):
        prepare(cells, dates="c", **keys)


def test_a_year_of_two_digits_draws_a_warning_until_the_order_is_given(prepare):
    expected = features(prepare(spelled(DAYS), dates="c"))
    data = prepare(spelled(DAYS, "%m/%d/%y"), dates="c")
    np.testing.assert_array_equal(features(data), expected)
    assert f"'{DAYS[0]:%m/%d/%y}' is read as {DAYS[0]:%Y-%m-%d}" in data.warnings[0]
    data = prepare(spelled(DAYS, "%y-%m-%d"), dates="c", date_order="ymd")
    np.testing.assert_array_equal(features(data), expected)
    assert data.warnings == []


def test_a_new_file_that_does_not_show_its_order_takes_that_of_training(prepare):
    trained, plain = prepare(spelled(DAYS, "%m/%d/%Y"), dates="c"), prepare(spelled(DAYS), dates="c")
    february = features(prepare(["2020-02-01"], trained))
    np.testing.assert_array_equal(features(prepare(["02/01/2020"], trained)), february)
    np.testing.assert_array_equal(features(prepare(["01/02/2020", "13/02/2020"], trained))[:1], february)
    np.testing.assert_array_equal(features(prepare(["01/02/2020"], trained, date_order="dmy")), february)
    with pytest.raises(UserError, match="may have the day or the month first"):
        prepare(["01/02/2020"], plain)


def test_later_dates_continue_the_trend_up_to_a_limit(prepare):
    trained = prepare(spelled(DAYS), dates="c")
    soon = prepare(["2022-02-01", "2023-02-01"], trained)
    assert features(trained)[:, 0].max() < features(soon)[0, 0] < features(soon)[1, 0] < 2 and soon.warnings == []
    far = prepare(["2300-01-01", "1800-01-01", ""], trained)
    assert features(far)[:, 0].tolist() == [2, -2, 0]
    assert "3 rows with a date unlike any in training ('2300-01-01', '1800-01-01', an empty cell)" in far.warnings[0]


def test_a_mistyped_year_does_not_squash_the_trend(prepare):
    assert np.ptp(features(prepare(["0219-01-01", *spelled(DAYS)], dates="c"))[1:, 0]) > 2


@pytest.mark.parametrize("cells", [["2020-03", "Sept 2021"], ["03/2020", "1 September 2021"]])
def test_a_month_is_its_first_day(prepare, cells):
    trained = prepare(spelled(DAYS), dates="c")
    expected = features(prepare(["2020-03-01", "2021-09-01"], trained))
    np.testing.assert_array_equal(features(prepare(cells, trained)), expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{k % 12 + 1}/1/2024" for k in range(40)] + ["13/1/2024"], "row 42, column 'c': '13/1/2024' sets the order"),
        (["3/4/2024", "13.02.2024"], "sets the order dmy for dates such as '3/4/2024'"),
        (["24-Mar-15", "25-Mar-15"], "If the year comes first, set data.nodes.date_order=ymd"),
        (["2024033114", "2024040114"], "'2024033114' is read as 2034-02-20, since it is taken for Unix time"),
    ],
)
def test_a_doubtful_reading_is_pointed_out(prepare, cells, message):
    (warning,) = prepare(cells, dates="c").warnings
    assert message in warning


def test_the_year_may_come_before_a_months_name_and_milliseconds_may_be_early(prepare):
    trained = prepare(["1990-01-01", "2030-06-02"], dates="c")
    expected = features(prepare(["2024-03-15", "1999-01-01"], trained))
    np.testing.assert_array_equal(features(prepare(["24-Mar-15", "915148800000"], trained, date_order="ymd")), expected)


def test_an_order_from_training_is_named_as_such(prepare):
    trained = prepare(spelled(DAYS, "%m/%d/%Y"), dates="c")
    with pytest.raises(UserError, match="in the order mdy, which the training table had"):
        prepare(["99/03/15"], trained)


def test_a_small_batch_counts_for_its_rows_only():
    many, few = np.linspace(1e9, 2e9, 100_000), np.full(1000, -2e9)
    fitted = Dates.fit("c", [Dates.summarize(pa.array(times)) for times in (many, few)], None)
    assert fitted.period == pytest.approx(np.quantile(np.concatenate([many, few]), [0.05, 0.95]), rel=1e-3)
