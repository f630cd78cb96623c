"""A mistake in a user's method gets one line before the run, and a sound method gets none."""

import re

import pytest

import fedbench
from fedbench import InputError, RunError
from fedbench.cli.main import main
from fedbench.contract.trials import Trials
from fedbench.experiment.experiment import Experiment
from fedbench.experiment.registry import builtin_methods
from fedbench.runtime.rehearsal import verdict
from tests.support.helpers import assert_same_run, fewer, flags, npz_federation, slow_unless
from tests.support.newcomer import SOURCE, write_module

PLAN = '[Exchange("train", t, "all") for t in range(self.options.rounds)]'
UPLOAD = 'Bundle(protos={"sums": sums.numpy(), "counts": self.class_counts})'
PRIVATE = """    @private
    def personal(self):
        return copy.deepcopy(self.initial_model)
"""
IN_THE_CONSTRUCTOR = """    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.personal = copy.deepcopy(self.initial_model)
"""
IN_PLACE = 'self.own, torch.from_numpy(download["protos"]["means"]).add_(1)'
STORE = '        self.state["model"] = new\n'
V_AS_ATTRIBUTE = ('state["v"] = {', "self.v = {", 'self.state["v"]', "self.v")
#: For each slip: the method, the edits, the function or class to blame, and a part of the cause.
SLIPS = {
    "list": ("Proto", ('t, "all")', "t, [0, 1])"), "Proto.plan", "override `participants`"),
    "word": ("Proto", ('t, "all")', 't, "sampled")'), "Proto.plan", "Did you mean sample?"),
    "empty": ("Proto", (PLAN, "[]"), "Proto.plan", "must return a list"),
    "order": ("Proto", (PLAN, f"{PLAN}[::-1]"), "Proto.plan", "must never go back"),
    "reserved": ("Proto", ('"train", t', '"evaluate", t'), "Proto.plan", "is fedbench's"),
    "export": ("Proto", ('"train", t', '"export", t'), "Proto.plan", "is fedbench's"),
    "no-after": ("Proto", ('"train", t', '"learn", t'), "Proto.plan", "`after_learn(replies)`"),
    "no-on": ("Proto", ("def on_train", "def work"), "ProtoClient", "`on_train(download)`"),
    "nobody": ("Proto", ('t, "all")', 't, "none")'), "Proto.plan", "would never run"),
    "no-model": ("Proto", ("model={}, ", ""), "Proto.initial_state", "the group `model`"),
    "after_training": (
        "Adam",
        ("after_train(self, replies):\n        old", "after_training(self, replies):\n        old"),
        "Adam.after_training",
        "Did you mean after_train?",
    ),
    "local_updates": (
        "Ditto",
        ("def local_update", "def local_updates"),
        "DittoClient.local_updates",
        "Did you mean local_update?",
    ),
    "wrong-half": (
        "Ditto",
        ("    client = DittoClient", "    def loss(self, x, y): ..."),
        "Ditto.loss",
        "belongs in the client's class",
    ),
    "client_class": ("Ditto", ("client = Ditto", "client_class = Ditto"), "Ditto", "mean client?"),
    "constant": ("Ditto", ("options: DittoOptions", "lr = 0.1"), "DittoClient", "Give --lr"),
    "assigned": ("Ditto", ("options: Ditto", "options = Ditto"), "DittoClient", "with a colon"),
    "base": ("Ditto", ("Options(Client", "Options(Strategy"), "DittoClient", "of ClientOptions"),
    "no-client": ("Ditto", ("= DittoClient", "= DittoOptions"), "Ditto", "`client` must be"),
    "no-predictor": (
        "Proto",
        ("def predictor(self, download):\n        self.own", "def _p(self):\n        self.own"),
        "ProtoClient",
        "must define `predictor",
    ),
    "tensor": ("Proto", ("sums.numpy()", "sums"), "ProtoClient.on_train", "of type Tensor"),
    "dict": ("Proto", (UPLOAD, "{}"), "ProtoClient.on_train", "must return a Bundle"),
    "not-sent": (
        "Proto",
        ('replies, "protos"', 'replies, "proto"'),
        "Proto.after_train",
        "send no group 'proto': they send protos",
    ),
    "not-downloaded": (
        "Adam",
        ("Bundle(model=self.state", "Bundle(weights=self.state"),
        "Adam.download",
        "FedAvgClient cannot use what this class sends: this Bundle has no group 'model'",
    ),
    "layer": (
        "Ditto",
        ("Affine.of(self.model.head)", "self.model.head"),
        "DittoClient.predictor",
        "must hold a `Head`",
    ),
    "shape": ("Proto", ("means[y]", "means[y].T"), "ProtoClient.on_train.<locals>.loss", "size"),
    "head": ("Proto", ("features, self.means", "features, self.mean"), "Nearest.__call__", "mean"),
    "returned": (
        "Proto",
        ('self.state["protos"] = {', "return {"),
        "Proto.after_train",
        "nothing reads what it returns",
    ),
    "in-place": (
        "Proto",
        ('self.own, self.tensor(download["protos"]["means"])', IN_PLACE),
        "ProtoClient.on_train",
        "changes its download in place",
    ),
    "not-loaded": (
        "Ditto",
        ("        load_weights(self.model, weights_of(self.personal))\n", ""),
        "DittoClient.predictor",
        "weights that another client has left",
    ),
    "attribute": ("Ditto", (PRIVATE, IN_THE_CONSTRUCTOR), "DittoClient", "`@private`"),
}
QUICK = ("list", "after_training", "assigned", "not-sent", "tensor", "attribute")


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Return the options of a small run of one of the newcomer's methods, after some edits."""
    dataset = npz_federation(tmp_path / "tiny", [40, 30, 24, 20, 20], shape=(6,))

    def options(method, *edits, source=SOURCE, **more):
        module = write_module(tmp_path, monkeypatch, *edits, source=source)
        chosen = {"algorithm": f"{module}:{method}", "dataset": dataset, "model": "mlp"}
        chosen |= {"output_root": tmp_path / "results", "data_root": tmp_path / "data"}
        return chosen | {"runtime": "inline", "device": "cpu", "rounds": 4} | more

    return options


@pytest.mark.parametrize("slip", slow_unless(QUICK, SLIPS))
def test_a_slip_gets_one_line_that_points_at_it(slip, mine, capsys):
    method, edits, place, cause = SLIPS[slip]
    options = mine(method, *edits)
    assert main(["run", *flags(options)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.match(rf"error: mine\d+\.py, line \d+, in {re.escape(place)}[.:]", line), line
    assert cause in line
    assert not re.search(r"client \d", line)
    assert not options["output_root"].exists()


def test_the_line_is_the_one_that_fails_and_a_certain_mistake_needs_no_second_try(
    mine, monkeypatch
):
    monkeypatch.setattr(verdict, "_MOST_SAMPLES", 0)
    number = SOURCE[: SOURCE.index("sent = total")].count("\n") + 1
    with pytest.raises(InputError, match=f"line {number}, in Proto.after_train: NameError"):
        fedbench.run(**mine("Proto", "sent = total", "sent = totl"))


@pytest.mark.parametrize("method", slow_unless(["Ditto"], ["Proto", "Ditto", "Adam"]))
def test_a_sound_method_draws_no_warning(method, mine, capsys):
    fedbench.run(**mine(method))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("most_samples", slow_unless([5000], [5000, 1]))
def test_a_method_may_need_more_clients_than_the_rehearsal_has(most_samples, mine, monkeypatch):
    monkeypatch.setattr(verdict, "_MOST_SAMPLES", most_samples)
    assert fedbench.run(**mine("Adam", STORE, f"{STORE}        replies[4]\n")).path.exists()


@pytest.mark.slow
def test_a_rehearsal_changes_no_bit_of_a_run_that_uses_variables_of_its_module(mine, monkeypatch):
    shared = "seen, noise = [], np.random.default_rng(0)\nclass Adam(FedAvg):\n    count = 0"
    uses = "        seen.append(1)\n        Adam.count += 1\n"
    uses += '        new["head.bias"][0] += noise.random() + len(seen) + Adam.count\n'
    edits = "class Adam(FedAvg):", shared, STORE, uses + STORE
    rehearsed = fedbench.run(**mine("Adam", *edits, goal="rehearsed"))
    monkeypatch.setattr(verdict, "findings_of", lambda _: ([], []))
    assert_same_run(fedbench.run(**mine("Adam", *edits)).path, rehearsed.path)


def test_state_in_an_attribute_of_the_strategy_draws_a_warning_and_forbids_resuming(mine, capsys):
    stop = f"{STORE}        assert self.state.scalars.setdefault('n', 0) < 3\n"
    stop += "        self.state.scalars['n'] += 1\n"
    options = mine("Adam", *V_AS_ATTRIBUTE, STORE, stop, rounds=6)
    with pytest.raises(RunError, match=r"round 3, the server: AssertionError.*in Adam.after_train"):
        fedbench.run(**options)
    assert "it depends on `self.v` from an earlier exchange" in capsys.readouterr().err
    with pytest.raises(InputError, match="`self.v`.* to start anew"):
        fedbench.run(**options, resume=True)


@pytest.mark.slow
def test_an_upload_that_nobody_reads_and_a_value_left_for_the_next_round(mine, capsys):
    extra = """\
        super().local_update(download)
        if getattr(self, "previous", None) is not None:
            load_weights(self.personal, self.previous)
        self.previous = weights_of(self.model)
        return Bundle(extra={"counts": self.class_counts})
"""
    fedbench.run(**mine("Ditto", "        super().local_update(download)\n", extra))
    kept, unread = capsys.readouterr().err.splitlines()
    assert "one message changes `self.previous` and another reads it" in kept
    assert "never read the group 'extra'" in unread


@pytest.mark.slow
def test_a_late_mistake_of_the_server_is_not_laid_on_the_clients_code(mine):
    late = "Bundle() if exchange.step == 2 else Bundle(model=self.state"
    with pytest.raises(RunError, match=r"no group 'model'.*what is sent by mine.*, in Adam\)"):
        fedbench.run(**mine("Adam", "Bundle(model=self.state", late))


@pytest.mark.slow
def test_changed_inputs_need_a_declaration_on_a_frozen_backbone(mine, tmp_path):
    noisy = "personal(x)", "personal(x + torch.randn_like(x))"
    with pytest.raises(InputError, match="personal_loss: .* set `changes_inputs = True`"):
        fedbench.run(**mine("Ditto", *noisy, freeze="backbone"))
    assert not (tmp_path / "data" / "features").exists()
    declared = "    options: DittoOptions", "    options: DittoOptions\n    changes_inputs = True"
    for edits, stores in ((noisy + declared, False), ((), True)):
        options = mine("Ditto", *edits, freeze="backbone", goal=str(stores))
        assert Experiment.load([*options.items()]).blueprint.stores_features is stores
        fedbench.run(**options)


@pytest.mark.slow
def test_a_sweep_rehearses_once_and_before_its_first_run(mine, tmp_path, monkeypatch, capsys):
    rehearsed, rehearse = [], verdict.findings_of
    monkeypatch.setattr(verdict, "findings_of", lambda e: rehearsed.append(e) or rehearse(e))

    def sweep(options):
        lists = f'methods = ["FedAvg", "{options.pop("algorithm")}"]\nseeds = [1, 2]\n'
        (study := tmp_path / "study.toml").write_text(
            f"{lists}settings = ['{options.pop('dataset')}']"
        )
        return main(["sweep", str(study), *flags(options | {"rounds": 1})])

    assert sweep(mine("Proto", UPLOAD, "{}")) == 2
    assert "must return a Bundle" in capsys.readouterr().err
    assert not [*tmp_path.rglob("metrics.json")]
    rehearsed.clear()
    assert sweep(mine("Proto")) == 0
    assert (len(rehearsed), len([*tmp_path.rglob("metrics.json")])) == (1, 4)


@pytest.mark.parametrize("method", slow_unless([], builtin_methods()))
def test_no_built_in_method_fails_its_miniature_or_draws_a_warning(method, tmp_path, monkeypatch):
    monkeypatch.setattr(verdict, "_confirmed", lambda _, failure, __: failure.line)
    options = Trials(method, tmp_path, fewer(method)).options()
    assert verdict.findings_of(Experiment.load([*options.items()])).warnings == []


@pytest.mark.slow
def test_a_sweep_rehearses_a_head_before_its_backbone_is_trained(mine, tmp_path, capsys):
    head = "from fedbench.strategies import FedAvg, FedNCM\nclass Base(FedAvg): ...\n"
    head += "class Mine(FedNCM):\n    def fit_head(self, replies): return super().fit_head(replies)"

    def sweep(*edits):
        options = mine("Mine", *edits, source=head, rounds=1)
        algorithm, dataset = options.pop("algorithm"), options.pop("dataset")
        study = f"methods = ['{algorithm}']\nseeds = [1]\nsettings = ['{dataset}']\n"
        study += f"options.backbone = '{algorithm.replace(':Mine', ':Base')}'"
        (tmp_path / "study.toml").write_text(study)
        return main(["sweep", str(tmp_path / "study.toml"), *flags(options)])

    assert sweep("super().fit_head", "super().fit") == 2
    assert "in Mine.fit_head: AttributeError" in capsys.readouterr().err
    assert not [*tmp_path.rglob("metrics.json")]
    assert sweep() == 0
    assert len([*tmp_path.rglob("metrics.json")]) == 2
