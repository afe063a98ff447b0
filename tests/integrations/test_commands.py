"""The flags of generate, chat and server, and bench --model, on a small random model."""

import json
import re
import sys

import mlx.core as mx
import pytest

from mlx_fused._integrations.mlx_lm.paged.store import Store
from mlx_fused._integrations.mlx_lm.replay.step import Step
from mlx_fused._tools.cli import main
from servers import saved, text_of, words
from toolchain import run
from versions import OLD_MLX_LM, skip_old_mlx_lm

PAGED = "2 of 2 attention layers fused, 2 paged, 2 with our attention"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"))


def generate(folder, capsys, *flags):
    prompt = ["--prompt", "w1 w2 w3", "--max-tokens", "20", "--verbose", "False"]
    assert main(["generate", "--model", folder, *prompt, *flags]) == 0
    return capsys.readouterr()


def test_generate_gives_the_same_text_paged_and_with_a_draft(folder, capsys):
    plain, paged = generate(folder, capsys, "--no-paged"), generate(folder, capsys)
    drafted = generate(folder, capsys, "--draft-model", folder)
    assert len(plain.out) > 20
    assert plain.out == paged.out == drafted.out
    assert [one.err.count(PAGED) for one in (plain, paged, drafted)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("flags", "in_use"),
    [
        ("", "the paged cache, of at most"),
        ("--kv-memory 1.5GB", "the paged cache, of at most 1500000000 bytes"),
        ("--paged --kv-bits 8 --kv-group-size 32 --kv-memory 1GiB", "the paged cache at 8 bits"),
        ("--no-paged", "mlx-lm's own cache"),
        ("--max-kv-size 64", "mlx-lm's own cache, since --max-kv-size selects it"),
        ("--kv-bits 8 --kv-group-size 32", "mlx-lm's own cache, since --kv-bits selects it"),
        ("--quantized-kv-start 9", "mlx-lm's own cache, since --quantized-kv-start selects it"),
    ],
)
def test_first_line_says_which_cache_is_in_use(folder, capsys, flags, in_use):
    first = generate(folder, capsys, *flags.split()).err.splitlines()[0]
    assert f"; {in_use}" in first
    assert (PAGED in first) == in_use.startswith("the paged")


@pytest.mark.parametrize(
    ("has_own_file", "flags", "is_compiled"),
    [
        (False, "", True),
        (False, "--no-compile", False),
        (True, "", False),
        (True, "--compile", True),
    ],
)
def test_steps_are_replayed_by_default_unless_the_model_has_its_own_file(
    folder, tmp_path, capsys, monkeypatch, has_own_file, flags, is_compiled
):
    expected, own = generate(folder, capsys, "--no-paged").out, saved(tmp_path / "own")
    if has_own_file:
        source = "from mlx_lm.models import qwen3\nModelArgs = qwen3.ModelArgs\n"
        (tmp_path / "own/own.py").write_text(source + "class Model(qwen3.Model): pass\n")
        config = json.loads((path := tmp_path / "own/config.json").read_text())
        path.write_text(json.dumps(config | {"model_file": "own.py"}))
    steps, replay = [], Step.replay
    monkeypatch.setattr(Step, "replay", lambda *a: (steps.append(0), replay(*a))[1])
    got = generate(own, capsys, "--trust-remote-code", *flags.split())
    assert got.err.splitlines()[0].endswith("; compiled" if is_compiled else "; not compiled")
    assert (got.out, len(steps) > 15) == (expected, is_compiled)


def cache_prompt(folder, file, *flags):
    prompt = ["--prompt", text_of(words(40, 0)), "--prompt-cache-file", file]
    run(sys.executable, "-m", "mlx_lm", "cache_prompt", "--model", folder, *prompt, *flags)
    return "--prompt-cache-file", str(file)


def test_saved_prompt_is_paged(folder, tmp_path, capsys):
    file = cache_prompt(folder, tmp_path / "cache.safetensors")
    paged = generate(folder, capsys, *file)
    whole = generate(folder, capsys, "--no-paged", "--prompt", text_of([*words(40, 0), 1, 2, 3]))
    assert "; the paged cache" in paged.err
    assert paged.out == whole.out != generate(folder, capsys).out


def test_saved_prompt_that_has_dropped_keys_keeps_its_own_cache(folder, tmp_path, capsys):
    file = cache_prompt(folder, tmp_path / "cache.safetensors", "--max-kv-size", "16")
    assert "since the file has a quantized or a bounded one" in generate(folder, capsys, *file).err
    with pytest.raises(SystemExit, match=r"^mlx-fused: Cache 0 has dropped keys"):
        generate(folder, capsys, "--paged", *file)


def test_prompt_that_does_not_fit_ends_the_command_with_the_sizes(folder, capsys):
    with pytest.raises(SystemExit, match=r"needs \d+ bytes, but --kv-memory is 100000 bytes"):
        generate(folder, capsys, "--kv-memory", "100kB", "--prompt", text_of(words(200, 0)))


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


@pytest.mark.parametrize("flag", ["--model", "--draft-model", "--adapter-path"])
def test_server_ends_if_a_model_s_files_are_missing(folder, tmp_path, flag):
    if OLD_MLX_LM and flag == "--adapter-path":
        pytest.skip("this mlx-lm's server never reads that flag")
    flags = ["--model", folder, flag, tmp_path, "--host", "127.0.0.1", "--port", "0"]
    with pytest.raises(RuntimeError, match=r"ended with 1:(?s:.*)cannot be loaded: FileNotFound"):
        run(sys.executable, "-m", "mlx_fused", "server", *flags, timeout=120)


@pytest.mark.parametrize("kind", ["missing", "empty", "cut short", "weights"])
def test_unreadable_prompt_cache_ends_the_command_with_its_name(folder, tmp_path, capsys, kind):
    flags = cache_prompt(folder, file := tmp_path / "cache.safetensors")
    whole = file.read_bytes()
    file.unlink()
    if kind == "weights":
        mx.save_safetensors(file, {"weight": mx.zeros(4)})
    elif kind != "missing":
        file.write_bytes(whole[: len(whole) // 2 if kind == "cut short" else 0])
    with pytest.raises(SystemExit, match=r"cache\.safetensors cannot be read as a prompt cache"):
        generate(folder, capsys, *flags)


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
        ("server --kv-memory lots", "must be a size such as 8GB, but got 'lots'"),
        ("server --kv-memory 0", "must be positive"),
        ("chat --compile --no-paged", "--compile replays steps with the paged cache"),
        ("server --kv-memory 8GB --no-paged", "--kv-memory limits the paged cache"),
        ("generate --kv-memory 8GB --max-kv-size 64", "--kv-memory limits the paged cache"),
        ("generate --kv-memory 8GB --kv-bits 8", "own cache is in use, since --kv-bits selects"),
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
def test_help_lists_our_flags_among_those_of_mlx_lm(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert all(flag in text for flag in ("--paged, --no-paged", "--kv-memory SIZE", "--model"))
    assert "With --paged, 4 or 8 quantize the pools, and batching stays on." in text


def test_bench_of_a_model_writes_a_table_json_and_a_plot(folder, tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    assert main(["bench", "--model", folder, "--prompt", "40", "--batch", "3", *files]) == 0
    document, out = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    rows = [(one["workload"], one["way"]) for one in document["results"]]
    ways = "stock", "accelerated", "paged", "compiled"
    assert rows == [(workload, way) for workload in ("1 x 40", "3 x 2-40") for way in ways]
    assert re.findall(r"^\| (\d.*?) +\| (\w+)", out, re.MULTILINE) == rows
    figures = "tokens_per_second", "first_token_seconds", "peak_bytes"
    assert all(one[name] > 0 for one in document["results"] for name in figures)
    assert PAGED in document["report"]
    assert PAGED in out
    assert "Launches of a step" in out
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
