"""Print, as JSON, what `transformers` makes of some conversations with each chat template.

Usage: render_templates.py TEMPLATE.jinja...    Needs: pip install transformers jinja2
"""

# mypy: disable-error-code="import-not-found, import-untyped"
import json
import sys
from pathlib import Path

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

CONVERSATIONS = [
    [("user", " What's <b>2 & 2</b>, café? ")],
    [("system", "Be brief.\n"), ("user", "Hi"), ("assistant", "<think>\nso\n</think>\n\nHello"), ("user", "Go on")],
    [("user", "One"), ("user", "Two")],
]


def render(template: str, messages: list[dict[str, str]]) -> str | None:
    """None where the template refuses."""
    try:
        prompts, _ = render_jinja_template(
            [messages], chat_template=template, add_generation_prompt=True, bos_token="<s>", eos_token="</s>"
        )
    except TemplateError:
        return None
    return str(prompts[0])


def main() -> None:
    cases = []
    for path in map(Path, sys.argv[1:]):
        for turns in CONVERSATIONS:
            template, messages = path.read_text(), [{"role": role, "content": text} for role, text in turns]
            try:
                prompt = render(template, messages)
            except TypeError:
                # Templates made only for tools crash without any, and leave nothing to compare with.
                continue
            cases.append({"name": path.stem, "template": template, "messages": messages, "prompt": prompt})
    json.dump(cases, sys.stdout)


if __name__ == "__main__":
    main()
