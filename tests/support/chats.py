"""Chat templates."""

WITH_TOOLS = (
    "{% if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}{% for m in messages %}<s>{{ m.role }}: "
    "{% if m.reasoning_content %}[{{ m.reasoning_content }}]{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}</s>{% endfor %}"
)
