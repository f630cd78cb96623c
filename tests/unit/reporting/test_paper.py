"""What goes into a paper: chosen rows and columns, the main table, LaTeX and references."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import yaml

import fedbench
from fedbench.cli.main import main
from fedbench.core.files import shipped_table
from fedbench.experiment.registry import builtin_methods
from fedbench.reporting.figures.ranks import groups
from fedbench.reporting.paper import references
from fedbench.reporting.paper.latex import escape
from fedbench.reporting.statistics import critical_difference, friedman, ranks
from tests.support.helpers import ROOT
from tests.support.report_folders import (
    LOCAL,
    cells,
    lines_of,
    read_csv,
    report,
    write_run,
    write_seeds,
)

AWKWARD = r"<b>x_$y^$&%#{~\input--é中"


def three_rows(root):
    write_seeds(root, "FedAvg", [0.5, 0.7])
    for mu in (0.1, 1):
        write_seeds(root, "FedProx", [mu / 2] * 2, mu=mu, goal=str(mu), metrics={"drift": mu / 8})


def test_rows_and_columns_are_chosen_ordered_and_named(tmp_path):
    three_rows(tmp_path)
    choices = ["--rows", "FedProx mu=1,FedAvg", "--columns", "f@25,Local,drift", "--decimals", 0]
    names = ["--rename", "FedProx mu=1=Ours,drift=Drift", "--rename", r"toy=Toy\, α=0.3"]
    out = report(tmp_path, *choices, *names)
    assert [[*line.items()] for line in lines_of(out)] == [
        [
            ("Method", "Ours"),
            ("F@25", "**25 ± 0**"),
            ("Local", "<ins>50 ± 0</ins>"),
            ("Drift", "0.125 ± 0"),
        ],
        [("Method", "FedAvg"), ("F@25", "**25 ± 0**"), ("Local", "**60 ± 14**"), ("Drift", "–")],
    ]
    assert cells(out, "Ours", table=1)["Δ Local"] == "-10"
    assert read_csv(out, metric="drift")[0]["setting"] == "Toy, α=0.3"
    assert "deviation over 2 seeds" in (out / "tables" / "toy.tex").read_text()


def test_a_new_name_for_a_method_keeps_its_rows_apart(tmp_path, capsys):
    three_rows(tmp_path)
    out = report(tmp_path, "--rename", "FedProx=Ours,FedAvg=Plain")
    assert [line["Method"] for line in lines_of(out)] == ["Plain", "Ours mu=0.1", "Ours mu=1"]
    assert {line["baseline"] for line in read_csv(out, "comparisons.csv")} == {"Plain"}
    assert main(["report", str(tmp_path), "--rename", "FedProx mu=1=FedAvg"]) == 2
    assert "two rows or tables the name FedAvg" in capsys.readouterr().err


def test_a_variant_keeps_its_name_and_so_do_the_heads_on_it(tmp_path):
    write_run(tmp_path)
    write_run(tmp_path, "CCVR", on=write_run(tmp_path, goal="f", local_learning_rate=0.1))
    study = {"format_version": 1, "runs": [], "variants": {"toy/seed1/FedAvg_f": "fast"}}
    (tmp_path / "study.json").write_text(json.dumps(study))
    out = report(tmp_path)
    assert {line["Method"] for line in lines_of(out)} == {"FedAvg", "fast", "fast + CCVR"}
    assert "fast is a variant of FedAvg lr=0.1." in (out / "tables.md").read_text("utf-8")
    compared = read_csv(report(tmp_path, "--baseline", "FedAvg lr=0.1"), "comparisons.csv")
    assert {line["baseline"] for line in compared} == {"fast"}


def test_the_mean_rank_is_among_the_rows_that_every_setting_has(tmp_path):
    scores = {"x": {"A": 0.9, "B": 0.5, "C": 0.5, "D": 1}, "y": {"A": 0.2, "B": 0.3, "C": 0.1}}
    for setting, own in scores.items():
        for name, local in own.items():
            write_run(tmp_path, name, local=local, setting=setting, data_digest=setting)
    lines = lines_of(report(tmp_path, "--rows", "D,C,B,A", "--columns", "Local"))
    assert [[*line.values()] for line in lines] == [
        ["D", "**100.00**", "–", "–"],
        ["C", "50.00", "10.00", "2.75"],
        ["B", "50.00", "**30.00**", "1.75"],
        ["A", "<ins>90.00</ins>", "<ins>20.00</ins>", "**1.50**"],
    ]


@pytest.mark.slow
def test_friedman_agrees_with_scipy_and_nemenyi_with_demsar():
    from scipy.stats import friedmanchisquare, rankdata

    scores = np.random.default_rng(0).integers(0, 5, (9, 4)) / 10 + [0, 0, 0.125, 0.25]
    np.testing.assert_array_equal(ranks(scores), rankdata(-scores, axis=1))
    assert friedman(ranks(scores)) == pytest.approx(friedmanchisquare(*scores.T).pvalue)
    assert friedman(ranks(np.ones((5, 3)))) == 1
    published = (1.960, 2.343, 2.569, 2.728, 2.850, 2.949, 3.031, 3.102, 3.164)
    for k, q in enumerate(published, 2):
        assert critical_difference(k, 14) == pytest.approx(q * (k * (k + 1) / 84) ** 0.5, rel=5e-4)


def test_a_bar_joins_each_longest_group_of_close_ranks():
    assert groups([1, 1.5, 2.2, 2.4, 4], 1.3) == [(1, 2.2), (1.5, 2.4)]


@pytest.mark.parametrize(
    ("settings", "shares_data", "said"),
    [(5, False, "gives p = 0.819, so it does not"), (5, True, "test is not made"), (4, False, "")],
)
def test_friedmans_test_needs_enough_settings_with_data_of_their_own(
    tmp_path, settings, shares_data, said
):
    # The rank sums are 10, 9 and 11, so χ² is 0.4, and p is exp(-0.2).
    for n in range(settings):
        data = {"setting": f"s{n}", "data_digest": "d" if shares_data else str(n), "model": f"m{n}"}
        for place, name in enumerate("ABC"):
            write_run(tmp_path, name, local=(place + n) % 3 / 10, **data)
    text = (report(tmp_path, "--columns", "Local") / "tables" / "main.tex").read_text()
    assert said in text if said else "Friedman" not in text


def test_latex_tables_have_labels_and_no_names_of_options(tmp_path):
    three_rows(tmp_path)
    more = {"client_drop_rate": 0.5, "data_partition": "dirichlet:0.3, seed 7"}
    write_run(tmp_path, "FedLC", batch_size=5, **more)
    for rate in (0.1, 0.2):
        write_run(tmp_path, goal=f"lr{rate}", local_learning_rate=rate, **more)
    out = report(tmp_path)
    whole = (out / "tables.tex").read_text()
    for file in (out / "tables").iterdir():
        assert rf"\label{{tab:{file.stem}}}" in file.read_text()
        assert file.read_text() in whole
    assert not re.search(r"\\_|\w\w=|dirichlet:", whole + (out / "setup.tex").read_text())
    for words in (r"FedProx ($\mu$ = 0.1)", "FedAvg (learning rate 0.2)", r"toy, 50\% stragglers"):
        assert words in whole


def test_the_setup_says_what_was_run_and_cites_it(tmp_path):
    backbone, _ = write_seeds(tmp_path, "FedAvg", [0.1, 0.2], data_source="Fashion-MNIST")
    write_run(tmp_path, "CCVR", on=backbone, batch_size=999)
    write_run(tmp_path, "Mine", batch_size=64, citation="Ng and Öz, On It, Again, ICML 2031")
    write_run(tmp_path, "FedProx", algorithm_class="mine:FedProx")
    out = report(tmp_path)
    text = (out / "setup.txt").read_text("utf-8")
    for words in (
        "We compare FedAvg (McMahan et al., 2017), FedProx, Mine (Ng and Öz, 2031) and CCVR (Luo",
        "Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) is split among 3 clients",
        "11 rounds, 1 local epoch, learning rate 0.005, batch size 10 or 64 and",
        "over 1 to 2 seeds",
    ):
        assert words in text
    bib = (out / "references.bib").read_text("ascii")
    cited = re.findall(r"\\cite\{(.*?)\}", (out / "setup.tex").read_text("ascii"))
    assert {*cited} == {*re.findall(r"@\w+\{(.*),", bib)}
    assert 'author = {Ng and \\"{O}z},\n  title = {{On It, Again}},\n  booktitle = {ICML},' in bib


def setup_of(root, *flags):
    return (report(root, *flags) / "setup.txt").read_text("utf-8")


def test_the_setup_gives_options_that_only_some_runs_have(tmp_path):
    data = {"data_partition": "table:/home/me/counts.csv, seed 0", "data_noise": 0.1}
    write_run(tmp_path, augment="none", clients_per_round=None, optimizer="sgd", **data)
    write_run(tmp_path, "FedLC", augment="jitter", clients_per_round=2, optimizer="sgd", **data)
    write_run(tmp_path, "FedLog", optimizer="sgd", **data)
    text = setup_of(tmp_path)
    for words in (
        "(partition by the class counts in counts.csv, seed 0)",
        "Gaussian noise with a standard deviation of up to 0.1 is added to the images.",
        "clients per round 2 in some runs and colour-jitter augmentation in some runs.",
        "FedLog has an optimizer and a learning rate of its own.",
    ):
        assert words in text


def test_the_setup_describes_a_real_target_in_a_users_folder_named_digits(tmp_path):
    random = np.random.default_rng(0)
    (source := tmp_path / "digits").mkdir()
    images = random.integers(0, 256, (600, 8, 8, 1), dtype=np.uint8)
    np.savez(source / "train.npz", x=images, y=np.arange(600) % 2)
    flags = ["--target=shift", "--noise=0.5", "--num_clients=2", "--partition=iid"]
    assert main(["prepare", str(source), *flags, "--target_share=1", f"--out={source}-2"]) == 0
    options = {"model": "mlp", "rounds": 1, "runtime": "inline", "output_root": tmp_path / "runs"}
    fedbench.run(dataset=f"{source}-2", target_batch_size=4, target_learning_rate=0.02, **options)
    text = setup_of(tmp_path / "runs")
    assert "digits (own data) is split" in text
    assert "standard deviation of 0.5 is added to the target's images" in text
    assert "target learning rate 0.02 and target batch size 4" in text


def test_a_new_name_reaches_the_heads_and_the_setup(tmp_path):
    three_rows(tmp_path)
    write_run(tmp_path, "CCVR", on=write_run(tmp_path, "FedYoYo"))
    text = setup_of(tmp_path, "--rename", "FedYoYo=Ours,FedProx mu=1=Strong")
    assert "FedYoYo" not in text
    assert "Ours (Yan et al., 2025) and CCVR (Luo" in text
    assert "Strong is FedProx (μ = 1)." in text
    assert "Ours + CCVR" in {line["label"] for line in read_csv(tmp_path / "report")}


def test_a_row_keeps_its_rank_where_only_one_setting_has_its_siblings(tmp_path):
    for setting, mus in (("a", (0.1, 1)), ("b", (0.1,))):
        data = {"setting": setting, "data_digest": setting * 64}
        write_run(tmp_path, local=0.5, local_learning_rate=len(mus), **data)
        for mu in mus:
            write_run(tmp_path, "FedProx", local=0.9, mu=mu, goal=str(mu), **data)
    lines = lines_of(report(tmp_path, "--columns", "Local"))
    assert {line["Method"]: line["Mean rank"].strip("*") for line in lines} == {
        "FedAvg": "2.00",
        "FedProx mu=0.1": "1.00",
        "FedProx mu=1": "–",
    }


@pytest.mark.parametrize(
    ("columns", "said"), [("Local,train_acc", r"Local in \%,"), ("train_acc", "As recorded,")]
)
def test_a_caption_says_percent_only_of_columns_in_percent(tmp_path, columns, said):
    for method in ("FedAvg", "FedLC"):
        write_run(tmp_path, method, metrics={"train_acc": 2 / 3})
    text = (report(tmp_path, "--columns", columns) / "tables" / "toy.tex").read_text()
    assert said in text
    assert ("is bold" in text) == ("Local" in columns)


def test_the_flag_for_metrics_can_be_repeated(tmp_path):
    three_rows(tmp_path)
    out = report(tmp_path, "--metric", "Local", "--metric", "F@25")
    assert {line["metric"] for line in read_csv(out, "comparisons.csv", None)} == {LOCAL, "f25"}


def test_latex_prints_the_letters_and_marks_that_it_has():
    assert escape("Erdős’ Σ≤λ---Łağ–") == (
        r"Erd\H{o}s{'} $\Sigma$$\leq$$\lambda$-{}-{}-\L{}a\u{g}--"
    )


def test_every_shipped_citation_has_authors_a_title_and_a_year():
    shipped = shipped_table("citations.toml")
    texts = [m.citation for m in builtin_methods().values() if m.family != "yardstick"]
    texts += [*shipped["software"].values(), *(entry["citation"] for entry in shipped["data"])]
    for text in texts:
        fields = dict(references.parse(text).fields)
        assert fields["title"] in text
        assert text.removeprefix("A baseline in ").startswith(fields["author"].split()[0])
        assert 1990 < int(fields["year"]) < 2100
    assert references.parse(builtin_methods()["Local"].citation) is None


def test_the_citation_file_names_this_release():
    found = yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))
    assert found.keys() >= {"cff-version", "message", "title", "authors"}
    assert found["version"] == fedbench.__version__


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_a_real_tex_compiles_everything_at_both_widths(tmp_path):
    for setting in ("x", AWKWARD.replace("\\", "")):
        data = {"setting": setting, "data_digest": setting}
        write_seeds(tmp_path, "FedAvg", [0.5, 0.7], caveat="ours", **data)
        write_seeds(tmp_path, AWKWARD, [0.1, 0.4], citation=f"Ng, {AWKWARD}, ICML 2031", **data)
    for number in range(70):
        write_run(tmp_path, f"M{number}", setting="tall", data_digest="tall")
    private = {"dp_clip": 1, "dp_epsilon": 4, "dp_delta": 1e-5, "dp_randomness": "seeded"}
    write_run(tmp_path, goal="dp", metrics={"dp_epsilon": 3.9}, **data, **private)
    out = report(tmp_path, "--figures")
    files = [*out.glob("tables/*.tex"), *out.glob("figures/*-strength.tex"), out / "setup.tex"]
    files.append(out / "letters.tex")
    printed = map(escape, filter(str.isprintable, map(chr, range(0x2270))))
    files[-1].write_text(" ".join(text for text in printed if "U+" not in text))
    body = "".join(f"\\input{{{file.relative_to(out)}}}\\clearpage\n" for file in files)
    for columns in ("onecolumn", "twocolumn"):
        (out / f"{columns}.tex").write_text(
            rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs,graphicx}}"
            rf"\begin{{document}}\sloppy See Table~\ref{{tab:main}}. {body}"
            r"\bibliographystyle{plain}\bibliography{references}\end{document}"
        )
        tex = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape"]
        for command in (tex, ["bibtex"], tex, tex):
            done = subprocess.run([*command, columns], cwd=out, capture_output=True, check=False)
            said = done.stdout.decode(errors="replace")
            assert done.returncode == 0, said
            assert "Warning--" not in said
        assert not re.search(r"Overfull \\hbox|undefined|multiply.defined|Float too large", said)


def test_renaming_the_method_local_leaves_the_column_alone(tmp_path):
    write_run(tmp_path, "Local")
    (line,) = lines_of(report(tmp_path, "--rename", "Local=Alone,rare_class_acc=Few"))
    assert (line["Method"], line["Local"], line["Few"]) == ("Alone", "50.00", "25.00")


@pytest.mark.parametrize("origins", ["abcde", "aaaaa"])
def test_partitions_that_differ_only_in_their_seed_are_not_several_settings(tmp_path, origins):
    for number, origin in enumerate(origins):
        data = {"setting": f"s{number}", "data_digest": f"{number}" * 64, "data_origin": origin}
        for method, local in (("FedAvg", 0.5), ("FedLC", 0.6), ("FedROD", 0.7)):
            write_run(tmp_path, method, 1, local, **data)
    text = (report(tmp_path) / "tables.md").read_text("utf-8")
    assert ("test over 5 settings" in text) == (origins == "abcde")


def test_validation_tables_do_not_count_in_a_mean_rank(tmp_path):
    for setting, holdout, local in (("a", 0.0, 0.4), ("b", 0.0, 0.4), ("a", 0.1, 0.9)):
        for method, score in (("FedAvg", local), ("FedLC", 0.5)):
            data = {"setting": setting, "data_digest": setting * 64, "holdout": holdout}
            write_run(tmp_path, method, 1, score, goal=str(holdout), **data)
    assert "2.00" in cells(report(tmp_path, "--columns", "Local"), "FedAvg")["Mean rank"]


@pytest.mark.parametrize(
    ("citation", "short"),
    [
        ("Li, He, and Song, Model-Contrastive Federated Learning, CVPR 2021", "Song, 2021"),
        ("Li, Sahu et al., A Title, MLSys 2020", "Li, Sahu et al., 2020"),
        ("Li, He, Song, A Title, CVPR 2021", "Li, He, Song, A Title, CVPR 2021"),
        ("Ng, Title, CVPR 2021", "Ng, 2021"),
        ("Sen et al., A Title, arXiv:2509.11819v2", "Sen et al., 2025"),
        ("Smith, J., A Title, ICML 2020", "Smith, J., A Title, ICML 2020"),
    ],
)
def test_other_forms_of_a_citation_are_read_or_kept_whole(citation, short):
    assert references.parse(citation).short.endswith(short)


def test_a_journal_and_a_comma_before_the_last_author_make_a_sound_entry():
    found = references.parse("Li, He, and Song, A Title, IEEE TPAMI 2024")
    assert (found.kind, dict(found.fields)["author"]) == ("article", "Li and He and Song")
