"""Small chat templates that treat tools and reasoning as each family's own does."""

LIST_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
NINE = "{% if call.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
CALL = '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}'


def turns(calls="", before="", after=""):
    written = "{% for call in m.tool_calls or [] %}" + calls + "{% endfor %}" if calls else ""
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}" + written + after + "<|im_end|>"
    return "{% for m in messages %}" + before + turn + "{% endfor %}" + OPEN


ALTERNATE = (
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
)
FIRST_SYSTEM = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}"
ONE_CALL = "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
ARGUMENTS = "[ARGS]{{ call.function.arguments | tojson }}"

TOOL_TEMPLATES = {
    "hermes": LIST_TOOLS + turns("<tool_call>\n" + CALL + "}\n</tool_call>"),
    "smollm3": "{% if xml_tools %}Use <tool_call>: {{ xml_tools | tojson }}{% endif %}" + turns(),
    "smollm2": "{% if messages[0].role != 'system' %}An AI named SmolLM, at your service{% endif %}"
    + turns(),
    "llama3": LIST_TOOLS + turns(CALL.replace('"arguments"', '"parameters"') + "}", before=ONE_CALL),
    "mistral_nemo": LIST_TOOLS + turns(NINE + "[TOOL_CALLS][" + CALL + ', "id": "{{ call.id }}"}]'),
    "ministral3": LIST_TOOLS + turns("[TOOL_CALLS]{{ call.function.name }}" + ARGUMENTS),
    "mistral_small": LIST_TOOLS
    + turns(NINE + "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}" + ARGUMENTS),
    "granite3": "{% if tools %}Start with <|tool_call|>{% endif %}" + LIST_TOOLS + turns(),
    "phi4_mini": turns(after="{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"),
    "none of its own": turns(before=ALTERNATE),
    "unknown": LIST_TOOLS + turns("<tool_call><unheard-of {{ call.function.arguments }}></tool_call>"),
}

SWITCHED = turns() + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
OPENED = turns() + "<think>\n"
BRACKETS = "Reason between [THINK] and [/THINK]." + turns()
RESPONSE = "{% if thinking %}Write <think></think> and then <response></response>.{% endif %}" + turns()
CHANNEL = turns() + "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}"

EACH_ARGUMENT = "{% for key, value in call.function.arguments.items() %}"
OTHER_SYNTAXES = {
    "qwen35": LIST_TOOLS
    + turns(
        "<tool_call>\n<function={{ call.function.name }}>\n"
        + EACH_ARGUMENT
        + "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "lfm2": "{% if tools %}List of tools: {{ tools | tojson }}{% endif %}" + turns(),
    "gemma4": LIST_TOOLS
    + turns(
        "<|tool_call>call:{{ call.function.name }}{{ '{' }}"
        + EACH_ARGUMENT
        + '{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>'
    ),
}
HARMONY = (
    LIST_TOOLS + "{% for message in messages %}"
    "{% if message.thinking %}<|channel|>analysis<|message|>{{ message.thinking }}<|end|>{% endif %}"
    "{% if message.tool_calls %}{% set function = message.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ function.name }}<|message|>{{ function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ message.role }}<|channel|>final<|message|>{{ message.content }}<|end|>{% endif %}"
    "{% endfor %}<|start|>assistant"
)
