"""Reading tables from source: a small tree for each shape that releases have, and facts of the shipped tables."""

import json
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from textwrap import dedent

import jsonschema
import msgspec
import pytest

from sparkserve.core.table import Flag, JsonValue, Table
from sparkserve.engines.sglang.extract import extract as sglang
from sparkserve.engines.transformers.extract import extract as transformers
from sparkserve.engines.vllm.extract import extract as vllm

ROOT = Path(__file__).parents[2]
SHIPPED = sorted((ROOT / "profiles/engines").glob("*.toml"))
SWITCH = Flag("nothing")


@pytest.fixture
def read(tmp_path):
    def read(extract, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(dedent(text))
        return extract(tmp_path, "1.0")

    return read


def load(path):
    return msgspec.convert(tomllib.loads(path.read_text()), Table)


def shipped(release):
    return load(ROOT / f"profiles/engines/{release}.toml")


def vllm_field(hint, lines='parser.add_argument("--size", **box["size"])'):
    return {
        "config/__init__.py": "from .box import *",
        "config/box.py": f"""
            Small = Literal["s"]
            Size = Literal[Small, "m"]
            class Base:
                size: {hint}
            class Box(Base): ...
        """,
        "engine/arg_utils.py": f"""
            from vllm.config import Box
            def add_cli_args(parser):
                box = get_kwargs(Box)
                {lines}
        """,
    }


@pytest.mark.parametrize(
    ("hint", "flag"),
    [
        ("int | None", Flag()),
        ("'Elsewhere'", Flag()),
        ("bool | str | None", Flag("optional")),
        ("Optional[list[str]]", Flag("many")),
        ("list[Size]", Flag("many", choices=("m", "s"))),
        ("SkipValidation[Size]", Flag(choices=("m", "s"))),
        ("Size | None", Flag(choices=("m", "s", "None"))),
        ("Size | str", Flag()),
        ("Literal[8, 16]", Flag(choices=("16", "8"))),
    ],
)
def test_vllm_flag_follows_its_fields_type(read, hint, flag):
    assert read(vllm, vllm_field(hint)).flags == {"--size": flag}


def test_vllm_boolean_has_a_negation(read):
    files = vllm_field("bool | None", 'parser.add_argument("--size", "-s", **{**box["size"], "default": None})')
    assert read(vllm, files).flags == {"--size": Flag("nothing", ("-s",)), "--no-size": SWITCH}


def test_vllm_negation_may_have_a_plain_spelling(read):
    files = vllm_field("bool", 'parser.add_argument("--enable-size", **box["size"])')
    files["utils/argparse_utils.py"] = 'PAIRS = {"--enable-": "--disable-"}'
    assert read(vllm, files).flags["--no-enable-size"] == Flag("nothing", ("--disable-size",))


@pytest.mark.parametrize(
    ("edit", "flag"),
    [
        ('del box["size"]["nargs"]', Flag(choices=("m", "s"))),
        ('box["size"]["choices"].remove("m")', Flag("many", choices=("s",))),
        ('box["size"]["choices"] += more()', Flag("many")),
    ],
)
def test_vllm_corrections_in_place(read, edit, flag):
    files = vllm_field("list[Size]", f'{edit}; size = box["size"]; parser.add_argument("--size", **size)')
    assert read(vllm, files).flags == {"--size": flag}


def test_vllm_server_flags_are_found_wherever_they_live(read):
    server = """
        class FrontendArgs:
            api_key: list[str] | None = None
        def make_arg_parser(parser):
            parser.add_argument("model_tag", nargs="?")
            parser.add_argument("--headless", action="store_true")
    """
    table = read(vllm, {"entrypoints/moved/cli_args.py": server})
    assert table == Table("vllm", "1.0", {"--api-key": Flag("many"), "--headless": SWITCH})


def test_vllm_lists(read):
    names = ("attention-backend", "moe-backend", "reasoning-parser", "tool-call-parser")
    files = {
        "engine/arg_utils.py": "\n".join(f'parser.add_argument("--{name}")' for name in names),
        "config/attention.py": 'DEFAULT = "auto"',
        "config/kernel.py": 'class KernelConfig:\n moe_backend: Literal["marlin"] | str',
        "config/speculative.py": """
            class SpeculativeConfig:
                method: Literal["mtp"] | None
                model: str
                derived: int = field(init=False)
        """,
        "v1/attention/backends/registry.py": 'class AttentionBackendEnum(Enum):\n FAST = "a.b"',
        "tool_parsers/__init__.py": '_TOOL_PARSERS_TO_REGISTER = {"hermes": ()}',
        "reasoning/__init__.py": '_REASONING_PARSERS_TO_REGISTER = {"qwen3": (), **discover()}',
        "envs.py": 'environment_variables: dict = {"VLLM_A": lambda: 1}',
        "model_executor/models/registry.py": '_TEXT = {"New": ()}\n_GONE = {"Old": ""}\n_VLLM_MODELS = {**_TEXT}',
        "transformers_utils/config.py": '_CONFIG_REGISTRY = LazyConfigDict(a="A", **{"b-c": "B"})',
    }
    table = read(vllm, files)
    assert [flag.choices for flag in table.flags.values()] == [("FAST", "auto"), ("marlin",), (), ("hermes",)]
    assert (table.variables, table.architectures, table.model_types) == (("VLLM_A",), ("New",), ("a", "b-c"))
    assert (table.speculative_methods, table.speculative_keys) == (("mtp",), ("method", "model"))


def test_vllm_json_values(read):
    source = """
        class Mode(enum.IntEnum):
            FAST = 1
        @config
        class Inner:
            size: int | None = None
            mode: Mode = None
            names: list[str] = None
            other: torch.dtype = None
            @field_validator("mode", "names", mode="before")
            def convert(cls, value):
                return None if value == "auto" else value
        class Outer:
            inner: Inner | None
        parser.add_argument("--inner", **get_kwargs(Outer)["inner"])
    """
    assert read(vllm, {"engine/arg_utils.py": source}).flags["--inner"].json.keys == {
        "size": JsonValue(("integer",)),
        "mode": JsonValue(choices=("1", "FAST", "auto")),
        "names": JsonValue(),
        "other": JsonValue(),
    }


def test_sglang_flags_from_calls(read):
    server = """
        from sglang.srt.parsers import Parser
        class Ignored(argparse.Action):
            def __init__(self, option_strings, dest, nargs=0): ...
        def add_cli_args(parser):
            tools = list(Parser.known.keys())
            parser.add_argument("--tensor-parallel-size", "--tp-size", type=int)
            parser.add_argument("--tool-call-parser", choices=["auto"] + tools)
            parser.add_argument("--device", choices=["cpu", *detect()])
            parser.add_argument("--speculative-algorithm", choices=["NEXTN"])
            parser.add_argument("--old", action=Ignored)
            parser.add_argument("--removed", action=Ignored, error_message="no")
    """
    table = read(sglang, {"srt/server_args.py": server, "srt/parsers.py": 'class Parser:\n known = {"qwen": 1}'})
    assert table.flags == {
        "--tp-size": Flag(aliases=("--tensor-parallel-size",)),
        "--tool-call-parser": Flag(choices=("auto", "qwen")),
        "--device": Flag(),
        "--speculative-algorithm": Flag(choices=("NEXTN",)),
        "--old": SWITCH,
    }
    assert table.speculative_methods == ("NEXTN",)


@pytest.mark.parametrize("place", ["srt/server_args.py", "srt/arg_groups/fields/model.py"])
def test_sglang_flags_from_fields(read, place):
    fields = """
        A = Annotated
        class Group:
            quiet: A[bool, "help"] = False
            sizes: A[Optional[List[int]], "help"] = None
            ranks: A[List[int], Arg(type_parser=json.loads)] = None
            mode: A[Literal[None, "a"], "help"] = None
            runner: A[str, Arg(cli_name="--gemm", aliases=["--mm"], choices=["x"])] = "x"
            think: A[bool, Arg(action="store", action_kwargs={"nargs": "?"})] = False
            hidden: A[int, Arg(no_cli=True)] = 0
            plain: int = 0
    """
    assert read(sglang, {place: fields}).flags == {
        "--quiet": SWITCH,
        "--sizes": Flag("many"),
        "--ranks": Flag(json=JsonValue()),
        "--mode": Flag(choices=("a",)),
        "--gemm": Flag(aliases=("--mm",), choices=("x",)),
        "--think": Flag("optional"),
    }


def test_sglang_group_listed_from_elsewhere(read):
    files = {
        "srt/server_args.py": "from sglang.srt.configs.ocr import Ocr\n_INPUT_NAMESPACES = [Ocr]",
        "srt/configs/ocr.py": 'class Ocr:\n split: Annotated[bool, "help"] = False',
    }
    assert read(sglang, files).flags == {"--split": SWITCH}


def test_sglang_lists(read):
    files = {
        "srt/server_args.py": 'parser.add_argument("--port")',
        "srt/environ.py": "class Envs:\n SGLANG_A = EnvBool(False)",
        "srt/speculative/spec_info.py": "class SpeculativeAlgorithm(Enum):\n EAGLE = auto()\n NONE = auto()",
        "srt/models/plain.py": "\nclass One: ...\nclass Two: ...\nclass Layer: ...\nEntryClass = [One, Two]",
        "srt/models/alias.py": "from sglang.srt.models.parts.three import Three as Other\nEntryClass = Other",
        "srt/models/parts/three.py": "class Three: ...",
        "srt/configs/one.py": 'class One:\n model_type = "one"\nclass Unused:\n model_type = "unused"',
        "srt/utils/hf_transformers_utils.py": """
            from sglang.srt.configs.one import One
            CONFIGS = [One]
            CONFIGS = {config.model_type: config for config in CONFIGS}
            CONFIGS["alias"] = One
            for name, config in CONFIGS.items():
                AutoConfig.register(name, config)
        """,
    }
    table = read(sglang, files)
    assert (table.variables, table.speculative_methods) == (("SGLANG_A",), ("EAGLE", "NEXTN"))
    assert (table.architectures, table.model_types) == (("One", "Three", "Two"), ("alias", "one"))


def test_transformers_lists(read):
    files = {
        "models/auto/generated.py": 'CONFIG_MAPPING_NAMES = OrderedDict([("a", "AConfig")])',
        "models/auto/configuration_auto.py": """
            from .generated import CONFIG_MAPPING_NAMES
            CONFIG_MAPPING_NAMES.update({"b": "BConfig"})
            CONFIG_MAPPING_NAMES = OrderedDict(**{"c": "CConfig"}, **CONFIG_MAPPING_NAMES)
        """,
        "models/auto/modeling_auto.py": """
            MODEL_MAPPING_NAMES = OrderedDict([("a", "AModel")])
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES = OrderedDict([("a", "AForCausalLM")])
        """,
    }
    table = read(transformers, files)
    assert (table.architectures, table.model_types) == (("AForCausalLM",), ("a", "b", "c"))


@pytest.mark.parametrize("extract", [vllm, sglang])
@pytest.mark.parametrize("text", ["", "def broken(", "\0", "raise SystemExit"])
def test_source_without_flags_is_refused(read, extract, text):
    with pytest.raises(ValueError, match=r"found no \w+ flags"):
        read(extract, {"engine/arg_utils.py": text, "srt/server_args.py": text})


def test_script_writes_a_wrapped_table_that_loads(tmp_path):
    choices = tuple(f"choice_{number:03}" for number in range(40))
    wheel = tmp_path / "sglang-9.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("sglang/srt/server_args.py", f'parser.add_argument("--a", "-a", choices={choices})')
    subprocess.run([sys.executable, ROOT / "scripts/extract_table.py", wheel, "--into", tmp_path], check=True)
    written = tmp_path / "sglang-9.0.toml"
    assert load(written) == Table("sglang", "9.0", {"--a": Flag("one", ("-a",), choices)})
    assert max(map(len, written.read_text().splitlines())) <= 120


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped_table_is_whole(path):
    schema = json.loads((ROOT / "profiles/schemas/engines.json").read_text())
    table = load(path)
    jsonschema.validate(tomllib.loads(path.read_text()), schema)
    assert path.stem == f"{table.engine}-{table.release}"
    if table.engine == "llama.cpp":
        assert "llama" in table.architectures
        assert {"--ctx-size", "--n-cpu-moe", "--fit"} <= table.flags.keys()
        return
    assert "LlamaForCausalLM" in table.architectures
    assert table.model_types
    if table.engine != "transformers":
        assert table.variables
        assert table.speculative_methods
        assert "qwen3_coder" in table.flags["--tool-call-parser"].choices
    if table.engine == "sglang":
        assert {"--tp-size", "--pp-size", "--dp-size", "--model-path", "--fp4-gemm-backend"} <= table.flags.keys()


def test_known_drift_in_vllm():
    old, new = shipped("vllm-0.20.2"), shipped("vllm-0.35.0")
    assert "--linear-backend" in new.flags.keys() - old.flags.keys()
    assert "VLLM_NVFP4_GEMM_BACKEND" in set(old.variables) - set(new.variables)
    assert "medusa" in set(old.speculative_methods) - set(new.speculative_methods)
    assert {"auto", "marlin"} <= set(new.flags["--moe-backend"].choices)


def test_known_drift_in_sglang():
    old, new = shipped("sglang-0.5.9"), shipped("sglang-1.0.1")
    assert {"--cuda-graph-max-bs", "--disable-cuda-graph"} <= old.flags.keys() - new.flags.keys()
    assert old.accepts("--tool-call-parser", "qwen25")
    assert not new.accepts("--tool-call-parser", "qwen25")
