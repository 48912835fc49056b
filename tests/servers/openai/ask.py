"""usage: ask.py BASE_URL QUESTION. Streams the first model's answer and prints its pieces as a JSON list."""

# mypy: disable-error-code="import-not-found"
import json
import sys

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1], api_key="none", max_retries=0)
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": sys.argv[2]}],
    max_tokens=24,
    temperature=0,
    stream=True,
)
print(json.dumps([choice.delta.content for chunk in stream for choice in chunk.choices if choice.delta.content]))
