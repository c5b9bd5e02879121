"""A server's own tokenizer, chat template, end tokens and sampling defaults, set against the reference's."""

import contextlib
import json

import pytest

from enginegate.backends import choose_backend
from enginegate.errors import Unsupported
from enginegate.harness.conversion import judge_conversion
from enginegate.harness.engine import EngineHandle
from enginegate.modeling.conversion import corpus
from enginegate.plan.server import Server
from enginegate.tools.drill import gguf_files
from enginegate.tools.drill.servers import vllm_command

from .mocks import Generic, Sglang, Trtllm13, Vllm
from .proxy import Proxy

TEMPLATE = """{{ bos_token }}<|system|>Today is {{ strftime_now('%d %b %Y') }}.
{%- if tools %} Tools:{% for tool in tools %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}{% endif %}<|turn|>
{%- for m in messages %}<|{{ m.role }}|>{{ m.content }}
{%- for call in m.tool_calls or [] %}<call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</call>{% endfor %}<|turn|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>
{%- if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


@pytest.fixture
def model(llama, edited):
    """Makes a copy of the miniature, with a template that knows tools and with changes to its JSON files."""

    def model(template=TEMPLATE, **files):
        folder = edited(llama)
        (folder / "chat_template.jinja").write_text(template)
        for name, values in files.items():
            file = folder / f"{name}.json"
            file.write_text(json.dumps(json.loads(file.read_text()) | values))
        return folder

    return model


@pytest.fixture
def compared(load):
    """Gives the problems of each gate that was reached, and what was not."""

    def compared(reference, url):
        with contextlib.closing(load(reference, url=url)) as engine:
            comparison = engine.compare_text(reference)
        return {one.gate: "\n".join(one.problems) for one in comparison.evidence}, "\n".join(comparison.unreached)

    return compared


@pytest.fixture
def fewer_characters(monkeypatch):
    monkeypatch.setattr(corpus, "_LAST_CODE_POINT", 0x3FF)


@pytest.mark.usefixtures("fewer_characters")
@pytest.mark.parametrize(
    ("kind", "gates", "unreached"),
    [
        (Vllm, ["tokenizer", "chat template", "end tokens"], "generation settings (it does not show its defaults)"),
        (Sglang, ["tokenizer", "chat template", "end tokens"], "most of the server's vocabulary"),
        (Trtllm13, ["tokenizer", "chat template", "end tokens"], "which tokens the server reads"),
        (Generic, ["tokenizer", "chat template"], "end tokens (no logit bias"),
    ],
)
def test_each_dialect_compares_what_it_can_and_lists_the_rest(serve, model, compared, kind, gates, unreached):
    reference = model()
    found, listed = compared(reference, serve(kind, reference).url)
    assert found == dict.fromkeys(gates, "") and unreached in listed

    careless = model(
        TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
        tokenizer={"normalizer": {"type": "NFKC"}},
        generation_config={"eos_token_id": [2, 3]},
    )
    found, _ = compared(reference, serve(kind, careless).url)
    assert "the server turns the text" in found["tokenizer"] and "U+" in found["tokenizer"]
    assert '[{"role": "system", "content": "Be brief."}]' in found["chat template"]
    if "end tokens" in gates:
        assert "ends an output at token 3" in found["end tokens"] and "goes on past token 5" in found["end tokens"]


@pytest.mark.usefixtures("fewer_characters")
def test_a_lost_template_and_another_decoder_fail(serve, model, compared):
    found, _ = compared(model(), serve(Vllm, model("", tokenizer={"decoder": {"type": "Fuse"}})).url)
    assert "an error: HTTP 400" in found["chat template"]
    assert "the server turns these tokens into another text" in found["tokenizer"]


@pytest.mark.integration
def test_a_server_that_shows_nothing_is_a_skip_and_one_that_shows_some_lists_the_rest(
    serve, llama, session, open_case, monkeypatch
):
    def judged(mock, hidden):
        url = serve(Proxy, mock.url, lambda path, number: hidden.get(path)).url
        return judge_conversion(EngineHandle(open_case(llama, server=Server(url=url))))

    class Silent(Generic):
        v1_chat_completions = None

        def counted(self, body):
            return {}

    monkeypatch.setattr(session, "backend", choose_backend("openai"))
    with pytest.raises(Unsupported, match="nothing could be compared: the server's tokenizer"):
        judged(serve(Silent, llama), {})
    verdict = judged(serve(Vllm, llama), {"/tokenize": 404})
    assert [(one.gate, one.outcome) for one in verdict.findings] == [
        ("end tokens", "passed"),
        ("not reached", "passed"),
    ]
    assert verdict.findings[1].details[0].startswith("the server's tokenizer (HTTP 404")


@pytest.mark.integration
def test_a_real_llama_server(program, start_server, model, compared, tmp_path):
    def served(folder):
        gguf_files.write(folder, "F32", tmp_path)
        where = ("--host", "{host}", "--port", "{port}", "--threads", "1", "--ctx-size", "512")
        with start_server(program("llama-server"), "--model", str(tmp_path / gguf_files.FILE), *where) as url:
            return compared(reference, url)[0]

    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20}
    reference = model(generation_config=sampling)
    assert served(reference) == dict.fromkeys(("tokenizer", "chat template", "end tokens", "generation settings"), "")

    merged = json.loads((reference / "tokenizer.json").read_text())["model"]
    careless = model(
        TEMPLATE.replace("if tools", "if false"),
        tokenizer={"model": merged | {"merges": merged["merges"][:-1]}},
        generation_config=sampling | {"temperature": 0.9, "eos_token_id": [2, 300]},
    )
    found = served(careless)
    assert "the server turns the text" in found["tokenizer"]
    assert "with the tools get_depth" in found["chat template"]
    assert "ends an output at token 300" in found["end tokens"] and "goes on past token 5" in found["end tokens"]
    assert "leaves temperature out gets 0.9 from the server" in found["generation settings"]


@pytest.mark.integration
@pytest.mark.slow
def test_a_real_vllm(program, start_server, model, compared):
    program("vllm")
    served = model()
    with start_server(*vllm_command(str(served), "--dtype", "float32")) as url:
        assert compared(served, url)[0] == dict.fromkeys(("tokenizer", "chat template", "end tokens"), "")
        other = model(
            TEMPLATE.replace("<call>", "<tool>"),
            tokenizer={"normalizer": {"type": "NFC"}},
            generation_config={"eos_token_id": [2, 3]},
        )
        found, _ = compared(other, url)
    assert all(found.values()), found
