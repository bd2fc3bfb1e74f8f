"""The published chat templates that trl ships, read where it is installed, and imitations of some that it lacks."""

from importlib.metadata import distribution

_FOLDER = distribution("trl").locate_file("trl/chat_templates")
PUBLISHED = {path.stem: path.read_text(encoding="utf-8") for path in sorted(_FOLDER.glob("*.jinja"))}

IMITATIONS = {
    # As Mistral Nemo: instructions show only in a user's turn that ends the chat, and plain turns must alternate.
    "late system": (
        "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
        "{% for m in rest | rejectattr('role', 'eq', 'tool') | rejectattr('tool_calls') %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Turns must alternate') }}{% endif %}"
        "{% endfor %}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}"
        "{% for m in rest %}{% if m.role == 'user' %}"
        "[INST]{% if loop.last and rest != messages %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
        "{% elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}</s>"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    ),
    # As SmolLM3: only the first message can instruct, and calls aren't shown.
    "first system": (
        "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    ),
    # As Seed-OSS: its own tags, values that Python wrote, and tools that must list their properties.
    "seed": (
        "{% for tool in tools or [] %}def {{ tool.function.name }}({{ tool.function.parameters.properties.keys() "
        "| join(', ') }}): {{ tool.function.description }}\n{% endfor %}"
        "{% for m in messages %}<seed:bos>{{ m.role + '\n' }}"
        "{% if m.reasoning_content %}<seed:think>{{ m.reasoning_content }}</seed:think>{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ '\n' }}<seed:tool_call>\n<function={{ call.function.name }}>\n"
        "{% for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>\n"
        "{% endfor %}</function>\n</seed:tool_call>{% endfor %}<seed:eos>{% endfor %}"
        "{% if add_generation_prompt %}<seed:bos>assistant\n"
        "{% if thinking_budget == 0 %}<seed:think><seed:cot_budget_reflect>{% endif %}{% endif %}"
    ),
}
ALL = PUBLISHED | IMITATIONS
