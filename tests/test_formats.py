"""One table in every format, and real instruments' files."""

import datetime
import gzip
import re
import zipfile
from pathlib import Path

import h5py
import hdf5storage
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
from test_read_table import EXPECTED, ROLES, TABLE

import workbench as wb
from workbench.runtime import memory

FRAME = EXPECTED.rename(columns={"series": "run"})
ARRAYS = {name: column.to_numpy() for name, column in FRAME.items()}


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([None if cell != cell else cell for cell in row])
    book.save(path)
    return path


def hdf5(path, datasets, **options):
    with h5py.File(path, "w", **options) as file:
        file.update(datasets)
    return path


CELLS = [list(FRAME), *FRAME.to_numpy().tolist()]
WRITERS = {
    "plain.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "titled.xlsx": lambda path: workbook(
        path,
        notes=[["Measured on Monday"]],
        data=[[None, *row] for row in [["Runs"], [], CELLS[0], ["-", "s", "m", "N"], *CELLS[1:]]],
    ),
    "plain.parquet": FRAME.to_parquet,
    "indexed.parquet": FRAME.set_index(["run", "t"]).to_parquet,
    "columns.mat": lambda path: scipy.io.savemat(path, ARRAYS, oned_as="column"),
    "version 4.mat": lambda path: scipy.io.savemat(path, ARRAYS, format="4"),
    "struct.mat": lambda path: scipy.io.savemat(path, {"log": ARRAYS, "by": "me", "other": [1, 2]}),
    "version 7.3.mat": lambda path: hdf5storage.savemat(str(path), ARRAYS),
    "groups.h5": lambda path: hdf5(path, {f"log/{name}": x for name, x in ARRAYS.items()}),
    "records.h5": lambda path: hdf5(path, {"log": FRAME.to_records(False)}, userblock_size=512),
    "named.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "records.npy": lambda path: np.save(path, FRAME.to_records(False, {"x": ">f8"})),
    "zipped.csv.gz": lambda path: path.write_bytes(gzip.compress(TABLE.encode())),
    "text called.xls": lambda path: path.write_text(TABLE.replace(",", "\t")),
    "title.csv": lambda path: path.write_text("MATLAB export\n" + TABLE),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_dataset(name, tmp_path):
    WRITERS[name](tmp_path / name)
    found = wb.read_table(tmp_path / name, **ROLES).to_frame()
    pd.testing.assert_frame_equal(found, EXPECTED, check_exact=True)


@pytest.mark.parametrize("name", [x for x in WRITERS if x[-3:] not in {"csv", "xls"}])
def test_a_file_that_was_cut_short_is_refused_by_name(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(wb.DataError, match=name):
        wb.read_table(path, **ROLES)


def test_a_matrix_is_read_by_position_and_a_scalar_serves_every_row(tmp_path):
    scipy.io.savemat(
        path := tmp_path / "m.mat", {"log": [[0, 5], [1, 6], [2, 7]], "k": 3, "z": [1, 2]}
    )
    data = wb.read_table(path, time=0, observed={"x": "log[1]"}, constants=["k"])
    assert (data.t.tolist(), data.observed["x"].tolist()) == ([0, 1, 2], [5, 6, 7])
    assert data.constants["k"].tolist() == [3]
    for column, message in [("log", "as a matrix"), ("z", "different lengths")]:
        with pytest.raises(wb.DataError, match=message):
            wb.read_table(path, time=0, observed=[column])


def test_hdf5_datasets_go_by_their_paths_and_only_the_wanted_are_read(tmp_path):
    datasets = {"a/t": [0, 1], "a/x": [[1, 2], [3, 4]], "b/t": [5, 7], "b/x": ["<0,5", "2"]}
    path = hdf5(tmp_path / "rig.h5", datasets | {"b/mass": 3.5, "b/run": ["é", "é"]})
    with h5py.File(path, "a") as file:
        file.create_dataset("frames", (10**7, 10**7), float, chunks=(1, 100))
        file["a/up"], file["a/gone"] = file["/"], h5py.SoftLink("/nowhere")
        file["level"] = h5py.SoftLink("/packed")
        file["packed"] = np.array([-1, 30], np.int16)
        file["packed"].attrs.update({"_FillValue": [-1], "scale_factor": [0.5], "add_offset": [2]})
    observed = {"p": "a/x[1]", "q": "/b/x", "r": "level"}
    data = wb.read_table(path, time="/b/t", series="run", observed=observed, constants=["mass"])
    assert (data.ids.tolist(), data.t.tolist(), data.constants["mass"]) == (["é"], [5, 7], [3.5])
    np.testing.assert_equal(data.observed, {"p": [2, 4], "q": [0.5, 2], "r": [np.nan, 17]})
    assert data.censored["q"].tolist() == [-1, 0]
    with pytest.raises(wb.DataError, match=r"no column 't'.*'a/t'"):
        wb.read_table(path, time="t", observed=observed)
    with pytest.raises(wb.MemoryLimitError, match="'frames'"):
        wb.read_table(path, dt=1, observed=["frames[0]"])


def test_a_pickle_is_never_loaded(tmp_path):
    np.save(path := tmp_path / "objects.npy", np.array([{}], object))
    with pytest.raises(wb.DataError, match="pickle"):
        wb.read_table(path, dt=1, observed={"x": 0})


def test_sheets_are_never_chosen_in_silence_and_errors_name_the_row(tmp_path):
    bad = [*CELLS[:2], [1, 9, "oops", 7]]
    path = workbook(tmp_path / "two.xlsx", first=CELLS, second=bad)
    with pytest.raises(wb.DataError, match="sheets 'first', 'second'"):
        wb.read_table(path, **ROLES)
    assert "sheet 'first'" in repr(wb.read_table(path, sheet="first", **ROLES))
    with pytest.raises(wb.DataError, match="sheet 'second', row 3, column 'x': 'oops'"):
        wb.read_table(path, sheet=-1, **ROLES)


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ([datetime.datetime(2024, 1, 31, 23, 59), datetime.datetime(2024, 2, 1)], 60),
        ([datetime.time(9, 59, 59), datetime.time(10, 0, 0, 500_000)], 1.5),
        ([datetime.timedelta(hours=23), datetime.timedelta(hours=25)], 7200),
    ],
)
def test_excels_dates_clocks_and_durations_become_seconds(times, seconds, tmp_path):
    path = workbook(tmp_path / "t.xlsx", data=[["t", "x"], *([t, 1.5] for t in times)])
    assert np.diff(wb.read_table(path, time="t", observed=["x"]).t) == [seconds]


@pytest.mark.parametrize("number_format", ["hh:mm:ss.000", "[h]:mm:ss", "yyyy-mm-dd hh:mm:ss"])
def test_excels_times_keep_the_digits_below_a_millisecond(number_format, tmp_path):
    seconds = np.array([86_399, 86_399.00025, 86_399.0005, 86_399.9999])
    book = openpyxl.Workbook()
    book.active.append(["t", "x"])
    for row, days in enumerate(seconds / 86_400 + 45_000 * ("yyyy" in number_format), 2):
        book.active.append([days, 1])
        book.active.cell(row, 1).number_format = number_format
    book.save(path := tmp_path / "fast.xlsx")
    t = wb.read_table(path, time="t", observed=["x"]).t
    assert t[0] == 86_399 + 1_678_838_400 * ("yyyy" in number_format)
    np.testing.assert_allclose(t - t[0], seconds - seconds[0], rtol=0, atol=5e-7)


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!", "#NAME?"])
@pytest.mark.parametrize("row", [2, 3, 4])
def test_a_failed_formula_is_refused_unless_it_is_listed_as_missing(error, row, tmp_path):
    cells = [["x"], *([error if number == row else number] for number in (2, 3, 4))]
    path = workbook(tmp_path / "failed.xlsx", data=cells)
    with pytest.raises(wb.DataError, match=f"row {row}, column 'x': '{re.escape(error)}'"):
        wb.read_table(path, dt=1, observed=["x"])
    x = wb.read_table(path, dt=1, observed=["x"], missing={"x": error}).observed["x"]
    np.testing.assert_equal(x, np.where(np.arange(2, 5) == row, np.nan, [2, 3, 4]))


def test_a_failed_formula_is_refused_in_opendocument(tmp_path):
    cells = [
        'office:value-type="string"><text:p>x</text:p>',
        'office:value-type="float" office:value="1">',
        'office:value-type="string" office:string-value="" calcext:value-type="error">'
        "<text:p>#DIV/0!</text:p>",
    ]
    rows = "".join(
        f"<table:table-row><table:table-cell {cell}</table:table-cell></table:table-row>"
        for cell in cells
    )
    with zipfile.ZipFile(path := tmp_path / "failed.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="a">{rows}</table:table>')
    with pytest.raises(wb.DataError, match="row 3, column 'x': '#DIV/0!'"):
        wb.read_table(path, dt=1, observed=["x"])


def test_a_gap_is_reported_where_it_may_hide_a_failed_formula():
    path = Path(__file__).with_name("failed_formula.xls")  # Its cell A3 is #DIV/0!.
    with pytest.warns(wb.WorkbenchWarning, match=r"row 3, column 'x'.*#DIV/0!.*xlsx"):
        assert wb.read_table(path, time="t", observed=["x"]).t.tolist() == [43_201, 43_202, 43_203]


def test_a_day_in_a_sheet_labels_a_series_without_a_time(tmp_path):
    path = workbook(tmp_path / "days.xlsx", data=[["day", "x"], [datetime.date(2024, 1, 13), 1]])
    assert wb.read_table(path, dt=1, series="day", observed=["x"]).ids.tolist() == ["2024-01-13"]


def test_a_matlab_object_is_named_and_its_handle_never_read_as_numbers(tmp_path):
    hdf5storage.savemat(str(path := tmp_path / "log.mat"), {"z": np.ones(6), "x": np.arange(6.0)})
    with h5py.File(path, "a") as file:
        file["t"] = np.array([[0xDD000000, 2, 1, 1, 1, 1]], np.uint32)
        file["t"].attrs.update(MATLAB_class=np.bytes_("duration"), MATLAB_object_decode=3)
    for column in ("t", 0, "t.level"):
        with pytest.raises(wb.DataError, match=r"MATLAB objects.*in 't'.*writetable"):
            wb.read_table(path, dt=1, observed={"y": column})
    assert wb.read_table(path, dt=1, observed={"x": 1}).observed["x"].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("separator", ["\t", ","])
def test_the_segments_of_a_labview_file_are_joined_or_kept_apart(separator, tmp_path):
    def written(*starts):
        text = "LabVIEW Measurement,\nWriter_Version,2\nMulti_Headings,Yes\n***End_of_Header***,\n"
        for start in starts:
            text += ",\nNotes,rig 2\nChannels,1,\nSamples,2,\nDelta_X,0.5,\n***End_of_Header***,,\n"
            text += f"X_Value,Volt,Comment\n{start},7,ok\n{start + 0.5},8\n"
        (path := tmp_path / "log.lvm").write_text(text.replace(",", separator))
        return path

    for time, column in [("X_Value", "Volt"), (0, 1)]:
        data = wb.read_table(written(0, 1), time=time, observed={"v": column})
        assert (data.t.tolist(), data.observed["v"].tolist()) == ([0, 0.5, 1, 1.5], [7, 8, 7, 8])
    with pytest.raises(wb.DataError, match=r"line 21.*repeated"):
        wb.read_table(written(0, 0), time=0, observed=["Volt"])
    data = wb.read_table(written(0, 0), time=0, observed=["Volt"], series="segment")
    assert (data.ids.tolist(), data.t.tolist()) == ([1, 2], [0, 0.5, 0, 0.5])
    with pytest.warns(wb.WorkbenchWarning, match="2 segments.*series='segment'"):
        wb.read_table(written(0, 0), dt=0.5, observed=["Volt"])


def test_an_empty_first_column_of_a_labview_file_does_not_shift_the_others(tmp_path):
    text = "LabVIEW Measurement\t\n***End_of_Header***\nX_Value\ta b\tc\n\t0,5\t1,5\n\t0,7\t1,7\n"
    (path := tmp_path / "log.lvm").write_text(text)
    assert wb.read_table(path, dt=1, observed={"x": 1}).observed["x"].tolist() == [0.5, 0.7]
    with pytest.raises(wb.DataError, match=r"log\.lvm"):
        wb.read_table(path, time=0, observed={"x": 1})


def test_a_folder_or_pattern_gives_a_series_per_file(tmp_path):
    (tmp_path / "run10.csv").write_text("x;t\n3,5;0\n4;1\n")
    (tmp_path / "run2.csv").write_text("t,x\n0,1\n")
    (tmp_path / "photo.jpg").write_bytes(b"\xff")
    for source in (tmp_path, tmp_path / "run*.csv", sorted(tmp_path.glob("*.csv"), reverse=True)):
        data = wb.read_table(source, time="t", observed=["x"])
        assert data.to_frame().to_numpy().tolist() == [
            ["run2", 0, 1],
            ["run10", 0, 3.5],
            ["run10", 1, 4],
        ]
    assert "left out 'photo.jpg'" in repr(wb.read_table(tmp_path, time="t", observed=["x"]))
    (tmp_path / "run3.csv").write_text("t,x,u\n0,1,1\n1,1,1\n0,2,1\n")
    with pytest.raises(wb.DataError, match=r"run3.csv, line 4, column 't': this time is repeated"):
        wb.read_table(tmp_path, time="t", observed=["x"])
    with pytest.raises(wb.DataError, match="no table files"):
        wb.read_table(tmp_path / "*.mat", time="t", observed=["x"])


def test_settings_in_a_preamble_are_not_taken_for_data(tmp_path):
    preamble = "Version\t2\nOperator\tJS\nMode\tfast\nRange\t10\t10\nUnit\tV\tV\nt\ta\tb\n"
    (path := tmp_path / "log.txt").write_text(preamble + "0\t1\t2\n1\t3\t4\n")
    assert wb.read_table(path, dt=1, observed={"x": 1}).observed["x"].tolist() == [1, 3]


def test_the_display_says_what_was_understood(tmp_path):
    rows = "1;2,5;0\n0;;0\n2;3;1\n# pause\n3;4;1\n9;5;1\n"
    (path := tmp_path / "log.csv").write_bytes(f"Gerät\nt;x;u\n{rows}".encode("cp1252"))
    shown = repr(wb.read_table(path, time="t", observed=["x"], inputs=["u"]))
    facts = "1 series of 5 samples|0 to 9, every 1, with 1 gap of up to 6|1 missing|hold (guessed)|"
    facts += "semicolons|cp1252|decimal commas|data from line 3|1 line of remarks|sorted by time"
    assert [fact for fact in facts.split("|") if fact not in shown] == []


def test_a_file_too_large_for_memory_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "large.csv").write_text("x\n" + "1.5\n" * 500_000)
    monkeypatch.setattr(memory, "host_rooms", lambda: [(5e6, "a small machine")])
    with pytest.raises(wb.MemoryLimitError, match=r"large.csv needs about 12 MB"):
        wb.read_table(path, dt=1, observed=["x"])


@pytest.mark.parametrize(
    ("name", "time", "columns", "rows", "first", "span"),
    [
        ("instruments/tektronix_rlc.csv", 3, [4], 2500, -9.8, 2499 * 2e-7),
        (
            "instruments/labview_decimal_comma.lvm",
            None,
            ["Excitation (Trigger)", 1],
            10,
            0.914018,
            9,
        ),
        ("instruments/labview_comments.lvm", 0, ["Pressão ABS. (MPa)", 1], 9, 1.833787, 9.723275),
        ("instruments/rigol_units_row.csv", 0, ["CH1", 1], 600, -1.28, 599 * 2e-6),
        ("lynx_hare/hudson-bay-lynx-hare.csv", "year", ["hare", 2], 21, 30, 20),
        ("lynx_hare/hudson_bay_data.dat", 0, [1], 21, 30, 20),
        ("cascaded_tanks/dataBenchmark.csv", None, ["yEst", 2], 1024, 5.205, 1023),
        ("silverbox/SNLS80mV.csv", None, ["V2"], 131_072, 0.0093978, 131_071),
        ("silverbox/SNLS80mV.mat", None, ["V2"], 131_072, 0.0093978, 131_071),
    ],
)
def test_real_files_read_right(name, time, columns, rows, first, span, public):
    for column in columns:
        dt = 1 if time is None else None
        data = wb.read_table(public(name), time=time, dt=dt, observed={"x": column})
        assert data.lengths.tolist() == [rows]
        assert (data.observed["x"][0], np.ptp(data.t)) == pytest.approx((first, span), rel=1e-5)
