"""The flags of generate, chat and server, and bench --model, on a small random model."""

import json
import re
import sys

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlx_fused._integrations.mlx_lm.paged.store import Store
from mlx_fused._tools.cli import main
from small_models import small
from toolchain import run
from versions import skip_old_mlx_lm

PAGED = "2 of 2 attention layers fused, 2 paged, 2 with our attention"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("model"), small()
    mx.save_safetensors(str(folder / "model"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(vars(model.args)))
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(100)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w0", chat_template=template
    ).save_pretrained(folder)
    return str(folder)


def generate(folder, capsys, *flags):
    prompt = ["--prompt", "w1 w2 w3", "--max-tokens", "20", "--verbose", "False"]
    assert main(["generate", "--model", folder, *prompt, *flags]) == 0
    return capsys.readouterr()


def test_generate_gives_the_same_text_paged_and_with_a_draft(folder, capsys):
    plain, paged = generate(folder, capsys), generate(folder, capsys, "--paged")
    drafted = generate(folder, capsys, "--paged", "--draft-model", folder)
    assert len(plain.out) > 20
    assert plain.out == paged.out == drafted.out
    assert [one.err.count(PAGED) for one in (plain, paged, drafted)] == [0, 1, 2]


def test_model_that_the_server_loads_again_can_batch_with_its_old_caches(folder, monkeypatch):
    def serve(host, port, provider):
        old = provider.load(folder)[0].make_cache()[0]
        provider.load(folder + "/")
        new = provider.load(folder)[0].make_cache()[0]
        merged.append(old.merge([old, new]))

    merged = []
    monkeypatch.setattr("mlx_lm.server.run", serve)
    assert main(["server", "--model", folder, "--paged"]) == 0
    assert merged[0].offset.tolist() == [0, 0]


def test_server_ends_if_its_model_cannot_have_the_options(folder):
    flags = ["--model", folder, "--host", "127.0.0.1", "--port", "0", "--paged", "--kv-bits", "8"]
    with pytest.raises(RuntimeError, match=r"ended with 1:(?s:.*)mlx-fused: --kv-bits needs"):
        run(sys.executable, "-m", "mlx_fused", "server", *flags, timeout=120)


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_kv_bits_quantize_the_pools(folder, monkeypatch, command):
    formats, write, lines = set(), Store.write, iter(["w1 w2", "w3", "q"])
    monkeypatch.setattr(Store, "write", lambda s, *a: formats.add(s.format) or write(s, *a))
    monkeypatch.setattr("builtins.input", lambda *_: next(lines))
    flags = ["--max-tokens", "3", "--paged", "--kv-bits", "4", "--kv-group-size", "32"]
    assert main([command, "--model", folder, *flags]) == 0
    assert formats == {(4, 32)}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate --paged --max-kv-size 64", "--max-kv-size cannot be used with --paged"),
        ("chat --paged --max-kv-size 64", "--max-kv-size cannot be used with --paged"),
        ("generate --paged --prompt-cache-file x", "--prompt-cache-file cannot be used with"),
        ("generate --paged --quantized-kv-start 5000", "--quantized-kv-start cannot be used with"),
        pytest.param(
            "server --paged --quantized-kv-start 9",
            "--quantized-kv-start cannot be used with",
            marks=skip_old_mlx_lm("has no such flag"),
        ),
        ("server --paged --kv-bits 6", "--kv-bits must be None, 4 or 8, but got 6"),
        ("generate --paged --kv-group-size 32", "--kv-group-size needs --kv-bits"),
        ("chat --kv-bits 8", "--kv-bits and --kv-group-size need --paged"),
    ],
)
def test_flag_that_cannot_be_honoured_is_refused_by_name(folder, capsys, line, message):
    before = sys.argv
    with pytest.raises(SystemExit, match="2"):
        main([*line.split(), "--model", folder])
    assert message in capsys.readouterr().err
    assert sys.argv is before


def test_option_that_the_model_cannot_take_ends_the_command(folder, capsys):
    with pytest.raises(SystemExit, match=r"^mlx-fused: .*--kv-group-size must divide the head"):
        generate(folder, capsys, "--paged", "--kv-bits", "8")


@pytest.mark.parametrize("command", ["generate", "chat", "server"])
def test_help_lists_our_flag_among_those_of_mlx_lm(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert {"--paged", "--kv-bits", "--model"} <= set(capsys.readouterr().out.split())


def test_bench_of_a_model_writes_a_table_json_and_a_plot(folder, tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    assert main(["bench", "--model", folder, "--prompt", "40", "--batch", "3", *files]) == 0
    document, out = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    rows = [(one["workload"], one["way"]) for one in document["results"]]
    ways = "stock", "accelerated", "paged"
    assert rows == [(workload, way) for workload in ("1 x 40", "3 x 2-40") for way in ways]
    assert re.findall(r"^\| (\d.*?) +\| (\w+)", out, re.MULTILINE) == rows
    figures = "tokens_per_second", "first_token_seconds", "peak_bytes"
    assert all(one[name] > 0 for one in document["results"] for name in figures)
    assert PAGED in document["report"]
    assert PAGED in out
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model {} --tokens 4", "--tokens cannot be used with --model"),
        ("--kv-bits 8", "--kv-bits needs --model"),
        ("--model {} --kv-bits 8", "cannot time .* must divide the head size"),
        ("--model {}/..", "cannot time .*config.json"),
        ("--model {}/no/such/folder", "cannot time .*no/such/folder"),
    ],
)
def test_bench_names_what_it_cannot_time(folder, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["bench", *flags.format(folder).split()])
