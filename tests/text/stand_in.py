"""A family's tokenizer, formats and grammars, put together without an engine."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from stoker.config.nested import StructuredOutputsConfig
from stoker.llm.grammars import GrammarCompiler
from stoker.text.chat.formats import ModelFormats
from stoker.text.detokenizer import Detokenizer
from stoker.text.parsers.parser import ReplyParser
from stoker.text.parsers.tools import ToolChoice
from tests.server.actor import script, write_family
from tests.server.parrot import EOS
from tests.text.families import FAMILIES, TOOLS
from tests.text.vocabularies import read_tokenizer


class Model:
    def __init__(self, folder, family, with_tokens=True, tool_parser="auto", read=read_tokenizer):
        self.family = family
        self.tokenizer = read(write_family(folder, family, with_tokens=with_tokens))
        self.formats = ModelFormats(self.tokenizer, tool_parser)
        self.compiler = GrammarCompiler(
            self.tokenizer, len(self.tokenizer), {EOS}, StructuredOutputsConfig()
        )

    def form(self, tools=TOOLS, question="Hi", structured=False, **options):
        prompt = self.prompt([{"role": "user", "content": question}])
        form = self.formats.parser_config(ToolChoice(tools, **options))
        return replace(self.formats.after_prompt(self.ids(prompt), form), structured=structured)

    def prompt(self, messages, tools=None):
        return self.formats.prompt(
            messages,
            chat_template=None,
            tools=tools,
            variables={},
            add_generation_prompt=True,
            continue_final_message=False,
        )

    def ids(self, text):
        return script(self.tokenizer, text)

    def marked(self, ids, marks=None):
        detokenizer = Detokenizer(self.tokenizer, marks=(marks or self.formats.marks).by_token)
        return "".join(map(detokenizer.push, ids))

    def follow(self, form, structure=None):
        return self.compiler.constrain(structure, form, ())()

    def allows(self, follower, ids):
        for token in ids:
            if not allowed(follower, token):
                return False
            if token != EOS:
                follower.advance([token])
        return True


@cache
def model_of(name, with_tokens=True):
    with TemporaryDirectory() as folder:
        tool_parser = "openai" if name == "harmony" else "auto"  # even without its tokens
        return Model(Path(folder), FAMILIES[name], with_tokens, tool_parser)


def allowed(follower, token):
    return follower.mask is None or follower.mask[token // 32] >> token % 32 & 1


def parse(form, pieces, is_cut=False):
    reader = ReplyParser(form)
    events = [each for piece in pieces for each in reader.push(piece)]
    texts, calls = {"reasoning": "", "content": ""}, []
    for kind, text in events + reader.finish(is_cut=is_cut):
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            texts[kind] += text
    return texts["reasoning"], texts["content"], calls
