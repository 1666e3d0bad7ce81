"""Flags, config files, presets and stored runs: which wins, and files as people write them."""

from types import SimpleNamespace

import pytest
from parsing import parse_settings
from tiny_runs import settings_of, train, words

from mabn_fast.errors import UserError
from mabn_fast.runs.config.file import MAX_BYTES, read_config

CLEAN = 'method = "mabn"\njoint_steps = 1000\ninner_lr = 1.0\nsplits = ["val"]\nflip = true\n'


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "settings.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def parse(*arguments):
    return SimpleNamespace(**parse_settings(words(*arguments)).values())


def test_flags_beat_the_config_file_which_beats_the_preset(config):
    path = config('dataset = "iwildcam"\nsupport = 5\nquery = 6\nfirst_order = true')
    settings = parse("--config", path, "--query 32 --no-first-order")
    assert (settings.backbone, settings.support) == ("resnet50", 5)
    assert (settings.query, settings.first_order) == (32, False)  # though these are the defaults too


@pytest.mark.parametrize(
    ("text", "flags", "steps", "epochs"),
    [
        ("", "", 4000, 20),
        ("", "--joint-epochs 20", None, 20),
        ("joint_epochs = 2", "", None, 2),
        ("joint_steps = 7", "--joint-epochs 2", None, 2),
        ("joint_epochs = 2", "--joint-steps 7", 7, 2),
        ("joint_epochs = 2\njoint_steps = 7", "", 7, 2),
        ("", "--joint-epochs 2 --joint-steps 7", 7, 2),
    ],
)
def test_epochs_beat_the_steps_of_a_weaker_source(config, text, flags, steps, epochs):
    settings = parse("--dataset pacs --config", config(text), flags)
    assert (settings.joint_steps, settings.joint_epochs) == (steps, epochs)


def test_epochs_become_steps(trained, tmp_path):
    assert parse("--meta-epochs 1").meta_steps is None  # not the demo's
    source = trained("--method mabn-plus")
    results = train(tmp_path, "--reuse-joint", source, "--meta-epochs 2")
    assert settings_of(tmp_path)["meta_steps"] == -(-2 * results["train_images"] // 16) == 5


@pytest.mark.parametrize(
    ("flags", "domains"),
    [("--method mabn-plus", 1), ("--method mabn-plus --micro-batch 3", 3), ("--method mabn", None)],
)
def test_only_mabn_plus_takes_own_data_one_domain_a_pass(trained, flags, domains):
    for start in "--data a", f"--reuse-joint {trained('--method mabn')}":
        assert parse(f"{start} {flags}").micro_batch == domains


def test_a_preset_takes_all_domains_in_one_pass():
    assert parse("--data a --dataset rxrx1 --method mabn-plus").micro_batch is None


@pytest.mark.parametrize("start", ["", "--data a", "--data a --dataset rxrx1"])
def test_a_run_holds_its_own_methods_options_and_defaults(start):
    plus, mabn = (vars(parse(f"{start} --method {method}")) for method in ("mabn-plus", "mabn"))
    assert (plus["meta_steps"], plus["adabn"], mabn["meta_steps"], mabn["adabn"]) == (200, True, None, False)
    assert "restyle" in plus.keys() - mabn.keys() and "scope" in mabn.keys() - plus.keys()
    assert not {"penalty", "online_lr"} & {*plus, *mabn}


def test_a_presets_weights_and_penalty_follow_the_backbone_and_the_method():
    assert parse("--dataset iwildcam").weights == "IMAGENET1K_V1"
    settings = parse("--dataset iwildcam --backbone small --method coral")
    assert (settings.weights, settings.penalty) == ("none", 10)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "# a comment\n\n" + CLEAN.replace(" = ", "\t=").rstrip(),
        CLEAN.replace("_", "-"),
        CLEAN.replace("joint_steps", "--joint-steps").replace("method", "Method"),
        CLEAN.replace('"', "'").replace("1000", "1e3").replace("1.0", "1"),
        CLEAN.replace('["val"]', '"val"').replace("1000", "1_000"),
    ],
)
def test_ordinary_variations_mean_the_same(config, text):
    expected = {"method": "mabn", "joint_steps": 1000, "inner_lr": 1.0, "splits": ("val",), "flip": True}
    assert read_config(config(text)) == expected


def test_dots_in_text_and_comments_and_a_planes_number(config):
    lines = r'target = "1.2.8\"4.0.1.1" # a.b.c.d.e', "val_domains = ['a.b.c.d.e', '''it's.a.b.c.d''']"
    source = parse("--config", config("\n".join([*lines, "stack = 3"])))
    assert (source.target, source.val_domains) == ('1.2.8"4.0.1.1', ("a.b.c.d.e", "it's.a.b.c.d"))
    assert source.stack == "3"


def test_paths_start_at_the_config_file(config, tmp_path):
    (tmp_path / "start.pt").touch()
    settings = parse("--config", config('data = "photos"\nweights = "start.pt"'))
    assert (settings.data, settings.weights) == (str(tmp_path / "photos"), str(tmp_path / "start.pt"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("suport = 3", "Did you mean 'support'"),
        ("[train]\nsupport = 3", "top level"),
        ("meta_lr = 1\nmeta-lr = 2", "set twice"),
        ('support = "3"', "integer"),
        ("support = 2.5", "integer"),
        ("support = true", "integer"),
        ('flip = "false"', "boolean"),
        ("target = 7", "string"),
        ('scope = "gamma"', "should be 'affine'"),
        ("method: mabn", "not valid TOML.*line 1"),
        ("support = " + "9" * 5000, "not valid TOML"),
        ("a." * 30_000 + "a = 1", "several dots"),
        ("[" + '"a" . ' * 30_000 + "a]", "several dots"),
        ("x = { y = '#', " + "a." * 30_000 + "a = 1 }", "several dots"),
        ('stack = "sum"', "max, min or mean"),
        ("legacy_decoding = true", "unknown setting"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"#" * (MAX_BYTES + 1), "limit"),
        ("inner_lr = nan", "--inner-lr must be a finite"),
        ("support = 1" + "0" * 400, "--support must be above 0"),
        ('data = "a\\u0000b"', "null"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_faulty_config_file_is_explained(config, content, cause):
    with pytest.raises(UserError, match=cause):
        parse("--config", config(content))


def test_none_asks_for_the_methods_default():
    settings = parse("--method mabn-plus --adabn None --meta-steps None")
    assert (settings.adabn, settings.meta_steps) == (True, 200)
    assert parse("--method mabn-plus --meta-steps None --meta-epochs 2").meta_steps is None
