"""Openings from which a model writes its own calibration text. They are short, so it invents the rest."""

# ruff: noqa: RUF001 (the other scripts are meant)

import math
import random
from typing import Any, NamedTuple

from workbench.text.packing import opening_tokens
from workbench.text.templates import Template
from workbench.text.turns import Chat

# Raise it when a change gives other prompts. Recipes record it, so earlier versions must go on giving theirs.
OWN_TEXT_VERSION = 2

_TOPICS = (
    "the history of a city", "a famous battle", "a species of bird", "how vaccines work",
    "a film and its reception", "a river", "the life of a composer", "climate and farming", "a football season",
    "inflation", "a novel's plot", "a railway line", "the planets", "cooking with rice", "a legal dispute",
    "learning a language", "an ancient temple", "computer networks", "a storm at sea", "sleep and memory",
    "a video game", "an election", "volcanoes", "a job interview",
)  # fmt: skip
_TASKS = (
    "parses a log file", "sorts records by date", "caches web requests", "walks a directory tree",
    "merges intervals", "validates a form", "multiplies matrices", "queries a database", "reads a config file",
    "finds a shortest path",
)  # fmt: skip
_THINGS = (
    "apples", "tickets", "a train journey", "wages", "paint", "a garden", "savings", "marbles", "a recipe",
    "ages",
)  # fmt: skip

# Domain: (opening of plain text, request in a chat). A domain with both takes them in turn.
_OPENINGS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "prose": (("The", "In 19", "{Topic}\n\n", "After the", "He was born in", "During", "According to"), ()),
    "chat": (
        ("Question: What should I know about {topic}?\nAnswer:", "Dear all,\n\n", "Interviewer:"),
        ("Tell me about {topic}.", "Write a short story about {topic}.", "Give me advice on {topic}."),
    ),
    "code": (
        ("import os\nimport", "class ", "def ", "#include <", "from typing import", '"""This module {task}.'),
        ("Write a Python function that {task}.", "Write a program that {task}."),
    ),
    "maths": (
        ("Problem: A shop sells", "Theorem 1.", "Example 3. Solve"),
        ("Make up a word problem about {thing} and solve it step by step.",),
    ),
}


# Version 2 adds the rest. For each language: openings of plain text, and last a request in a chat.
_LANGUAGES = (
    ("这座城市的历史可以追溯到", "科学家最近发现，", "那天早上，她", "请介绍一种传统节日。"),
    ("Die Geschichte der Stadt beginnt im", "Forscher haben herausgefunden, dass", "Am nächsten Morgen ging sie",
     "Erkläre mir bitte, wie Gewitter entstehen."),
    ("La historia de la ciudad comienza en", "Los científicos han descubierto que", "A la mañana siguiente, ella",
     "Explícame cómo se hace el pan."),
    ("История города начинается с", "Учёные выяснили, что", "На следующее утро она", "Расскажи о жизни пчёл."),
    ("L'histoire de la ville commence au", "Des chercheurs ont découvert que", "Le lendemain matin, elle",
     "Explique-moi pourquoi la mer est salée."),
    ("この町の歴史は古く、", "最近の研究によると、", "次の朝、彼女は", "お茶の入れ方を教えてください。"),
    ("يعود تاريخ المدينة إلى", "اكتشف العلماء أن", "في صباح اليوم التالي", "اشرح لي كيف يتكون المطر."),
    ("A história da cidade começa em", "Os cientistas descobriram que", "Na manhã seguinte, ela",
     "Explique como funcionam as marés."),
    ("이 도시의 역사는", "최근 연구에 따르면", "다음 날 아침, 그녀는", "김치를 만드는 방법을 알려 주세요."),
    ("इस शहर का इतिहास", "वैज्ञानिकों ने पाया है कि", "अगली सुबह वह", "मानसून के बारे में बताइए।"),
)  # fmt: skip
_ENGLISH = "The history of the city begins in Scientists have found that The next morning she"
_NEARLY_BYTES = 0.7  # Tokens for each byte.
# Name, description, its one parameter, and a request that calls for it.
_TOOLS = (
    ("search", "Search the web.", "query", "Find recent news about {topic}."),
    ("calculate", "Work out a formula.", "expression", "What is 17% of {number}, plus 48?"),
    ("get_weather", "Forecast for a place.", "city", "Will it rain in Lisbon or Osaka tomorrow?"),
    ("run_python", "Run a script.", "code", "Write and run a script that {task}."),
    ("send_email", "Mail the team.", "body", "Tell the team that the talk on {topic} is put off."),
    ("run_sql", "Query the shop's tables.", "statement", "Which customers spent over {number} last month?"),
    ("shell", "Run a command.", "command", "List the files here that have over {number} lines."),
    ("save_note", "Keep a note.", "text", "Note down three facts about {topic}."),
)
_PUZZLES = (
    "How many whole numbers below {number} are divisible by 3 or 7, but not by both?",
    "Design an efficient algorithm that {task}, and work out its complexity.",
    "A tank of {number} litres fills in 6 hours and drains in 10. How long does it take with both taps open?",
    "What do people most often get wrong about {topic}, and why?",
    "Ann is older than Ben, who is not the youngest, and Cem is younger than Ann. Who is the youngest?",
    "Is {number} the sum of two squares? Prove it.",
)


class Prompt(NamedTuple):
    domain: str
    tokens: list[int]


def prompts(tokenizer: Any, count: int, length: int, seed: int, version: int = OWN_TEXT_VERSION) -> list[Prompt]:
    """One for each sequence, the domains taking turns. Each leaves room in a sequence for the model to write."""
    chance, template = random.Random(seed), Template(tokenizer)
    languages = _languages(tokenizer) if version > 1 else []
    reasons = version > 1 and template.reasons()
    has = {"languages": bool(languages), "tools": version > 1 and template.takes_tools(), "reasoning": reasons}
    domains = [*_OPENINGS, *filter(has.get, has)]

    def plain(text: str) -> list[int]:
        return opening_tokens(tokenizer) + tokenizer(text, add_special_tokens=False).input_ids

    def asked(request: str, tools: tuple[Any, ...] = (), think: bool = False) -> list[int]:
        # A sequence is too short for both reasoning and an answer, so only one domain reasons.
        chat = Chat([{"role": "user", "content": request}], tools)
        text, tokens, _ = template.render(chat, reply_next=True, think=think if reasons else None)
        return tokens or tokenizer(text, add_special_tokens=False).input_ids

    result = []
    for index in range(count):
        turn, position = divmod(index, len(domains))
        domain, topic = domains[position], chance.choice(_TOPICS)
        words: dict[str, Any] = {"topic": topic, "Topic": topic.capitalize()}
        words |= {"task": chance.choice(_TASKS), "thing": chance.choice(_THINGS)}
        if domain in _OPENINGS:
            openings, requests = _OPENINGS[domain]
            in_chat = requests and template.exists and (domain == "chat" or turn % 2)
            tokens = (asked if in_chat else plain)(chance.choice(requests if in_chat else openings).format(**words))
        elif domain == "languages":
            *starts, request = languages[turn % len(languages)]
            tokens = asked(request) if template.exists and turn % 3 == 2 else plain(chance.choice(starts))
        elif domain == "tools":
            *tool, request = _TOOLS[turn % len(_TOOLS)]
            tokens = asked(request.format(**words, number=chance.randrange(100, 1000)), (_tool(*tool),))
        else:
            request = _PUZZLES[turn % len(_PUZZLES)].format(**words, number=chance.randrange(100, 1000))
            tokens = asked(request, think=True)
        if version == 1:
            tokens = tokens[: max(1, length // 2)]
        elif len(tokens) > (room := length * 3 // 4 if domain == "tools" else length // 2):
            tokens = tokens[:1] + tokens[len(tokens) - room + 1 :]  # The request is at the end.
        result.append(Prompt(domain, tokens))
    return result


def _languages(tokenizer: Any) -> list[tuple[str, ...]]:
    """Those that the vocabulary can spell, and not nearly byte by byte unless it spells English so too."""

    def tokens_a_byte(text: str) -> float:
        tokens = tokenizer(text, add_special_tokens=False).input_ids
        spelled = set(filter(str.isalpha, text.lower())) <= set(tokenizer.decode(tokens).lower())
        return len(tokens) / len(text.encode()) if spelled else math.inf

    most = max(_NEARLY_BYTES, 2 * min(1.0, tokens_a_byte(_ENGLISH)))
    return [language for language in _LANGUAGES if tokens_a_byte(" ".join(language)) <= most]


def _tool(name: str, description: str, parameter: str) -> dict[str, Any]:
    properties = {parameter: {"type": "string", "description": f"The {parameter}."}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
