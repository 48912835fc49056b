"""Three kinds of text for engine.py, from that which drafts guess best to that which they guess least."""

from pathlib import Path

PROSE = (Path(__file__).parent.parent / "crates/ref-engine/fixtures/prose.txt").read_text().split("\n\n")
FUNCTIONS = {
    "Rename the variable `total` to `amount`": """def price_of(order, prices, tax_rate):
    total = 0
    for item in order.items:
        if item.name not in prices:
            raise KeyError(f"no price for {item.name}")
        total += prices[item.name] * item.count
    if order.has_coupon:
        total -= min(total, order.coupon.value)
    return round(total * (1 + tax_rate), 2)""",
    "Add type hints": """def merge_spans(spans):
    merged = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged""",
    "Change the number of attempts from 3 to 5": """def fetch_with_retry(session, url):
    for attempt in range(3):
        try:
            reply = session.get(url, timeout=10)
            reply.raise_for_status()
            return reply.json()
        except ConnectionError:
            time.sleep(2 ** attempt)
    raise RuntimeError(f"giving up on {url}")""",
    "Make it skip empty lines": """def read_settings(path):
    settings = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            if "=" not in line:
                raise ValueError(f"line {number} has no equals sign")
            name, value = line.split("=", maxsplit=1)
            settings[name.strip()] = value.strip()
    return settings""",
}
PROMPTS = {
    "code edits": [f"{change}, and give the whole function again.\n\n```python\n{code}\n```" for change, code in FUNCTIONS.items()],
    "summaries": ["Summarize this text.\n\n" + "\n\n".join(PROSE[first : first + 3]) for first in range(4)],
    "open chat": [
        "What should I see on a first weekend in Lisbon?",
        "Why is the sky red in the evening?",
        "Tell me a short story about a baker who cannot sleep.",
        "How do I start running without hurting my knees?",
    ],
}
