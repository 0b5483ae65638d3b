"""Files as people save them give the clean file's fit, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
from comparisons import assert_allclose

import jaxattn
from jaxattn.tables import table as table_module

OPTIONS = {"by": "subject", "drift": "0 + value", "boundary": "constant", "non_decision_range": 0}


def fit(data, **options):
    return jaxattn.fit(data, **OPTIONS | options)


def written(folder, content, name="trials.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def csv(frame, **options):
    return frame.to_csv(index=False, **options)


def edited(frame, line, column, value):
    """Return CSV text with one cell replaced. The header is line 1."""
    lines = [row.split(",") for row in csv(frame).splitlines()]
    lines[line - 1][list(frame).index(column)] = value
    return "\n".join(map(",".join, lines)) + "\n"


def in_ms(frame, form="{:.0f}"):
    return frame.assign(rt=(1000 * frame.rt).map(form.format))


@pytest.fixture(scope="module")
def clean(study):
    return fit(study).table


def assert_same(fits, clean):
    assert fits.table.n_trials.tolist() == clean.n_trials.tolist()
    for column in ("log_likelihood", "height", "drift[value]", "non_decision"):
        assert_allclose(fits.table[column], clean[column], rtol=1e-7)


TEXTS = {
    "tabs": lambda d: csv(d, sep="\t"),
    "semicolons and decimal commas": lambda d: csv(d, sep=";", decimal=","),
    "semicolons and points": lambda d: csv(d, sep=";"),
    "tabs and decimal commas": lambda d: csv(d, sep="\t", decimal=","),
    "quoted decimal commas": lambda d: csv(d, decimal=","),
    "byte-order mark and CRLF": lambda d: "\ufeff" + csv(d, lineterminator="\r\n"),
    "carriage returns": lambda d: csv(d, lineterminator="\r"),
    "blank rows": lambda d: "\n" + csv(d).replace("\n2,", "\n\n,,,\n  \n2,") + "\n\n",
    "title": lambda d: "Study 1: rt and choice data\nExported today,,,\n\n" + csv(d),
    "sep line": lambda d: "sep=;\n" + csv(d, sep=";", decimal=","),
    "stray spaces": lambda d: csv(d).replace(",", " , ").replace("\n", "\u00a0\n "),
    "spaces round quotes": lambda d: csv(d, quoting=1).replace(",", " , "),
    "capitals": lambda d: csv(d.rename(columns=str.upper)),
    "trailing delimiters": lambda d: csv(d).replace("\n", ",,\n"),
    "empty last cells left off": lambda d: (
        csv(d).replace("choice", "choice,note").replace("\n3,", ",ok\n3,")
    ),
    "index column": lambda d: d.to_csv(),
    "unused columns": lambda d: csv(d.assign(note='one, "two"\nthree', empty=None)),
    "typographic minus": lambda d: csv(d).replace("-", "\u2212"),
    "full-width digits": lambda d: csv(d).replace("\n1,", "\n\uff11,", 5),
    "codes as floats": lambda d: csv(d.astype(float)),
    "aligned with spaces": lambda d: d.to_string(index=False),
    "fast-dm": lambda d: (
        "# SUBJECT VALUE RT CHOICE\n\t" + csv(d, sep="\t", header=False).replace("\n", "\n  \t")
    ),
    "commented header": lambda d: "# made by a script\n# " + csv(d),
}


@pytest.mark.parametrize("variant", TEXTS)
def test_text_variants(variant, study, clean, tmp_path):
    assert_same(fit(written(tmp_path, TEXTS[variant](study))), clean)


def test_binary_formats(study, clean, tmp_path):
    study.to_parquet(tmp_path / "a.parquet")
    study.to_stata(tmp_path / "a.dta")
    with pd.ExcelWriter(tmp_path / "a.XLSX", engine="openpyxl") as book:
        pd.DataFrame({"About": ["A study"]}).to_excel(book, sheet_name="notes")
        study.to_excel(book, sheet_name="trials", startrow=3, startcol=2)
    for name in ("a.parquet", "a.dta", "a.XLSX"):
        assert_same(fit(tmp_path / name), clean)


def test_two_sheets_of_trials_need_a_choice(study, clean, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        study.head(9).to_excel(book, sheet_name="pilot")
        study.to_excel(book, sheet_name="main")
    with pytest.raises(ValueError, match=r"sheets pilot, main\. Choose one with --sheet"):
        fit(tmp_path / "a.xlsx")
    assert_same(fit(tmp_path / "a.xlsx", sheet="main"), clean)


def test_a_file_for_each_subject(study, clean, tmp_path):
    styles = {1: {}, 2: {"sep": ";", "decimal": ","}, 3: {"sep": "\t"}}
    paths = [
        written(tmp_path, csv(trials.drop(columns="subject"), **styles[subject]), f"s{subject}.csv")
        for subject, trials in study.groupby("subject")
    ]
    fits = fit(paths, by=None)
    assert_same(fits, clean)
    assert fits.table.file.tolist() == ["s1", "s2", "s3"]
    with pytest.raises(ValueError, match="given twice"):
        fit([*paths, paths[0]], by=None)


@pytest.mark.parametrize(
    ("content", "options", "remedy"),
    [
        (
            lambda d: csv(d.assign(note="é")).encode("cp1252"),
            {"encoding": "cp1252"},
            "--encoding cp1252",
        ),
        (lambda d: csv(d, sep="\t").encode("utf-16"), {"encoding": "utf-16"}, "--encoding utf-16"),
        (
            lambda d: csv(d, sep=" ", header=False),
            {"columns": "subject value rt choice"},
            "--columns",
        ),
        (lambda d: csv(in_ms(d)), {"rt_unit": "ms"}, "--rt-unit ms"),
    ],
)
def test_the_remedy_named_works(content, options, remedy, study, clean, tmp_path):
    path = written(tmp_path, content(study))
    with pytest.raises(ValueError, match=remedy):
        fit(path)
    assert_same(fit(path, **options), clean)


@pytest.mark.parametrize(("thousands", "decimal"), [(",", "."), (".", ",")])
def test_thousands_marks_are_never_guessed(thousands, decimal, study, clean, tmp_path):
    grouped = in_ms(study, "{:,.0f}")
    grouped["rt"] = grouped.rt.str.replace(",", thousands)
    path = written(tmp_path, csv(grouped, sep=";", decimal=decimal))
    with pytest.raises(ValueError, match="--decimal"):
        fit(path, rt_unit="ms")
    assert_same(fit(path, rt_unit="ms", decimal=decimal), clean)


@pytest.mark.parametrize(
    ("labels", "upper"),
    [
        ((-1, 1), "1"),
        (("left", "right"), "right"),
        ((False, True), "True"),
        (("error", "correct"), "correct"),
    ],
)
def test_choice_labels(labels, upper, study, clean, tmp_path):
    relabelled = study.assign(choice=np.array(labels)[study.choice])
    for data in (relabelled, written(tmp_path, csv(relabelled))):
        fits = fit(data)
        assert_same(fits, clean)
        assert f"{upper} is the upper boundary" in repr(fits)


def test_upper_mirrors_the_drift(study, clean):
    shouting = np.where(study.choice, "a", np.where(study.index % 2, "l", "L "))
    assert_same(fit(study.assign(choice=shouting), upper="A"), clean)
    assert_allclose(fit(study, upper=0).table["drift[value]"], -clean["drift[value]"], rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda d: edited(d, 5, "choice", "2"), "line 5: column 'choice' has '2'"),
        (lambda d: edited(d, 5, "rt", ""), "line 5: column 'rt' has no value.*--drop-missing"),
        (lambda d: edited(d, 6, "value", "NA"), "line 6: column 'value' has no value"),
        (lambda d: edited(d, 6, "subject", ""), "line 6: column 'subject' has no value"),
        (lambda d: edited(d, 6, "subject", "#REF!"), "line 6: column 'subject' has no value"),
        (lambda d: edited(d, 7, "rt", "fast"), "line 7: 'fast' in column 'rt' is not a number"),
        (lambda d: edited(d, 7, "value", "l.5"), "line 7: 'l.5' in column 'value' is not a number"),
        (lambda d: edited(d, 8, "rt", "-1"), "line 8: the response time -1"),
        (lambda d: edited(d, 8, "rt", "0,5"), "line 8 has 5 fields, but the header has 4"),
        (lambda d: edited(d, 8, "rt", '"0,5"'), "line 8: column 'rt' mixes decimal points"),
        (lambda d: csv(d.assign(block=1))[:-3], "line 361 has 4 fields, but the header has 5"),
        (
            lambda d: csv(d.assign(value=d.value.map("{:.0%}".format))),
            "'-150%' in column 'value' is not",
        ),
        (
            lambda d: csv(d).replace("-1.5", "(1.5)").replace("-0.5", "0.5-"),
            "in column 'value' is not",
        ),
        (lambda d: edited(d, 9, "value", '"1.5'), "line 9 has a quote"),
        (lambda d: edited(d, 1, "rt", "rts"), "no column 'rt'.*Did you mean 'rts'"),
        (lambda d: edited(d, 1, "value", "valeu"), r"no column 'value' \(--drift\)"),
        (lambda d: edited(d, 1, "subject", "id"), r"no column 'subject' \(--by\)"),
        (lambda d: edited(d, 1, "value", "rt"), "2 columns named 'rt'"),
        (
            lambda d: edited(d.assign(subject="ab"), 4, "subject", "AB"),
            "line 4: column 'subject' has 'AB'",
        ),
        (lambda d: "1,0.5,0.7,1\n" + csv(d), "line 1 looks like data"),
        (lambda d: csv(d.head(0)), "no rows"),
        (lambda d: "", "is empty"),
    ],
)
def test_faults_name_their_place(content, message, study, tmp_path):
    with pytest.raises(ValueError, match=message):
        fit(written(tmp_path, content(study)))


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.dta"])
def test_a_damaged_file_is_named(name, tmp_path):
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        fit(written(tmp_path, "rt,choice\n1,1\n", name))


def test_every_row_left_out_is_reported(study, clean, tmp_path):
    extra = "# a comment\nsubject,value,rt,choice\n1,0.5,,1\n1,0.5,99,1\n"
    fits = fit(written(tmp_path, csv(study) + extra), drop_missing=True, where="rt != 99")
    assert_same(fits, clean)
    for report in (
        "1 comment",
        "1 repeated header",
        "1 row by --where",
        "1 row with a missing",
        "line 364",
    ):
        assert report in repr(fits)


def test_units_are_judged_by_the_median_of_each_group(study):
    outlier = study.assign(rt=study.rt.mask(study.index == 3, 1174.0))
    assert (fit(outlier).table.status == "converged").all()
    with pytest.raises(ValueError, match="--rt-unit ms"):
        fit(study.assign(rt=study.rt.mask(study.subject == 2, 1000 * study.rt)))
    with pytest.raises(ValueError, match="looks like seconds"):
        fit(study, rt_unit="ms")


def test_codes_of_subjects_stay_apart(study, tmp_path):
    coded = study.assign(subject=study.subject.map({1: "01", 2: "1", 3: "1.10"}))
    assert fit(written(tmp_path, csv(coded))).table.subject.tolist() == ["01", "1", "1.10"]


def test_limits_on_size(study, tmp_path, monkeypatch):
    path = written(tmp_path, csv(study))
    monkeypatch.setattr(table_module, "MOST_ROWS", 100)
    for data in (study, path):
        with pytest.raises(ValueError, match="over 100 rows"):
            fit(data)
    with path.open("r+b") as file:
        file.truncate(2 * 10**9 + 1)
    with pytest.raises(ValueError, match="over 2 GB"):
        fit(path)
